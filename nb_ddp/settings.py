"""Defaults, changed with `%config DDP.name = value`."""

from typing import Any

from traitlets import Bool, Dict, Float, Int, List, Unicode, Union, validate
from traitlets.config import Configurable
from traitlets.traitlets import TraitError

CHECKS = (
    *("drift", "nan", "optimizer", "graph", "schedule", "no_sync"),
    *("same_batches", "sampler_epoch", "data", "noise"),
    *("shared_file", "file_race", "differs", "devices", "auto"),
)


class DDP(Configurable):
    """Settings of nb_ddp."""

    cpu_ranks = Int(
        2, min=1, help="Ranks of a pool that no flag sizes, on a machine with no GPU."
    ).tag(config=True)
    rehearse = Bool(
        True, help="With no GPU at all, run `--gpus N` on N CPU ranks. False makes it an error."
    ).tag(config=True)
    max_ranks = Int(256, min=1, help="A larger pool is refused as a typing mistake.").tag(
        config=True
    )
    plain = Bool(False, help="Always show text lines in place of widgets.").tag(config=True)
    timeout = Float(
        None, allow_none=True, min=0, help="Seconds after which a cell is stopped. None: never."
    ).tag(config=True)
    kill_after = Float(
        10, min=0, help="Seconds until a rank that does not react to a stop is killed."
    ).tag(config=True)
    startup_timeout = Float(
        180, min=0, help="Seconds that a pool may take to start, or to form its group again."
    ).tag(config=True)
    trial_timeout = Float(
        45, min=0, help="Seconds that NCCL's first all-reduce may take before a retry without P2P."
    ).tag(config=True)
    return_limit = Int(
        2 << 30, min=0, help="Bytes that come back after a cell. The rest is fetched when read."
    ).tag(config=True)
    kept_runs = Int(
        None,
        allow_none=True,
        min=0,
        help="A notebook's detached runs that stay on disk after a kernel has had them. None: all.",
    ).tag(config=True)
    checkpoint_every = Float(
        600, min=0, help="Seconds between a run's checkpoints. 0 turns them off."
    ).tag(config=True)
    skip_checks = List(Unicode(), help=f"Warnings to turn off: {', '.join(CHECKS)}.").tag(
        config=True
    )
    remote_python = Union(
        [Unicode(), Dict(Unicode())],
        help="The Python on other hosts, or a dict by host. Empty: the kernel's path, or python3.",
    ).tag(config=True)
    remote_directory = Union(
        [Unicode(), Dict(Unicode())],
        help="Where ranks on other hosts work, or a dict by host. Empty: the notebook's, or home.",
    ).tag(config=True)
    slurm_options = Unicode(
        None,
        allow_none=True,
        help="salloc's options, with which --nodes requests an allocation where there is none.",
    ).tag(config=True)
    interface = Unicode(
        help="The network interface between hosts. Empty: the fastest that they share."
    ).tag(config=True)
    connect_timeout = Float(20, min=1, help="Seconds that a host may take to log us in.").tag(
        config=True
    )
    link_timeout = Float(
        10, min=2, help="Seconds of silence after which a host counts as lost, and ends its ranks."
    ).tag(config=True)

    @validate("remote_python")
    def _plain_paths(self, proposal: dict[str, Any]) -> Any:
        value = proposal["value"]
        for path in value.values() if isinstance(value, dict) else [value]:
            if path.startswith("-") or not path.isprintable():
                raise TraitError(f"remote_python takes the path of a Python, not {path!r}.")
        return value

    def for_host(self, setting: str, host: str) -> str:
        value = getattr(self, setting)
        return str(value.get(host, "") if isinstance(value, dict) else value)

    @validate("skip_checks")
    def _known_checks(self, proposal: dict[str, list[str]]) -> list[str]:
        for name in proposal["value"]:
            if name not in CHECKS:
                raise TraitError(f"There is no check {name!r}. The checks: {', '.join(CHECKS)}.")
        return proposal["value"]

    @property
    def checks(self) -> frozenset[str]:
        return frozenset(CHECKS) - set(self.skip_checks)
