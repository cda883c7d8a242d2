"""What the user asks for, from a magic's flags or from `nb_ddp.run`'s arguments."""

import argparse
import difflib
import math
import re
import shlex
import textwrap
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any, Literal, NoReturn

from nb_ddp.model import features
from nb_ddp.model.features import Flag

# ssh may put a host's name into a shell command, such as the user's ProxyCommand.
_HOST = re.compile(r"(\w[\w.-]*@)*[\w:][\w.:-]*", re.ASCII)


class BadOption(ValueError):
    pass


def _flag(default: Any, *declaration: Any, **details: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(*declaration, **details)})


def _keyword(default: Any, *declaration: Any, **details: Any) -> Any:
    """Declares a flag that `nb_ddp.run` and the other functions accept as a keyword too."""
    return _flag(default, *declaration, is_keyword=True, **details)


@dataclass(frozen=True)
class Request:
    """The pool to run on. With nothing set, any running pool will do."""

    gpus: int | Literal["all"] | None = _keyword(
        None,
        "--gpus",
        "N ranks with one GPU each (NCCL or RCCL), idle GPUs first. On a machine with no GPU, "
        "a rehearsal on N CPU ranks.",
        "N|all",
        int,
    )
    devices: tuple[int, ...] | None = _keyword(
        None, "--devices", "these GPUs, numbered as the kernel sees them", "1,3", int, is_list=True
    )
    cpus: int | None = _keyword(None, "--cpus", "N CPU ranks (gloo)", "N", int)
    share_gpu: bool = _keyword(False, "--share-gpu", "let ranks share GPUs (gloo on GPU tensors)")
    hosts: tuple[str, ...] | None = _keyword(
        None,
        "--hosts",
        "on these machines, through ssh. The flags above are for each of them.",
        "a,b",
        is_list=True,
    )
    nodes: int | None = _keyword(
        None, "--nodes", "the same on N nodes of a Slurm allocation, through srun", "N", int
    )

    def __post_init__(self) -> None:
        if self.hosts is not None:
            _require_hosts(self.hosts)
        if self.nodes is not None:
            _require_count("--nodes", self.nodes)
        if self.hosts and self.nodes:
            raise BadOption("--hosts (ssh) cannot go with --nodes (Slurm). Give one of them.")
        if self.gpus not in (None, "all"):
            _require_count("--gpus", self.gpus, ", or `all`")
        if self.cpus is not None:
            _require_count("--cpus", self.cpus)
        if self.devices is not None:
            _require_distinct("--devices", self.devices)
        if self.cpus and (self.gpus or self.devices or self.share_gpu):
            raise BadOption("--cpus cannot go with --gpus, --devices or --share-gpu.")
        if self.devices and self.gpus not in (None, len(self.devices)) and not self.share_gpu:
            raise BadOption(f"--gpus {self.gpus} disagrees with --devices. Give only one of them.")

    @property
    def host_count(self) -> int:
        return len(self.hosts) if self.hosts else self.nodes or 1

    @property
    def ranks_per_host(self) -> int | None:
        """The number of ranks on each host, or None if that depends on the machine's hardware."""
        count = self.cpus or self.gpus or len(self.devices or ())
        return count if isinstance(count, int) and count else None

    def for_one_host(self) -> "Request":
        return replace(self, hosts=None, nodes=None)


@dataclass(frozen=True)
class Options:
    request: Request = field(default_factory=Request)
    ranks: tuple[int, ...] | None = _keyword(
        None, "--ranks", "run on these ranks only", "0,2", int, is_list=True
    )
    send: tuple[str, ...] = _flag(
        (), "--in", "send these too, as for `eval` or `globals()`", "a,b", is_list=True
    )
    bring: tuple[str, ...] | None = _flag(
        None, "--out", "bring back only these", "a,b", is_list=True
    )
    """The variables to bring back. None means all that changed."""
    timeout: float | None = _keyword(None, "--timeout", "stop after S seconds", "S", float)
    fresh: bool = _keyword(False, "--fresh", "start a new pool first")
    discard: bool = _keyword(
        False, "--discard", "if the pool is replaced, drop what cannot be copied to the kernel"
    )
    plain: bool = _keyword(False, "--plain", "`[rank N]` text lines in place of widgets")
    everywhere: bool = _flag(
        False,
        "--everywhere",
        "a set-up cell: run it in the kernel too, and again in every later pool",
        excludes=("--ranks", "--out", "--no-out", "--background", "--detach"),
    )
    background: bool = _keyword(
        False, "--background", "return at once. The results come in between two later cells."
    )
    detach: bool = _flag(
        False, "--detach", "the same, and go on if the kernel dies: `%ddp attach` collects it"
    )
    features: tuple[str, ...] = ()
    """The features whose flags were given."""
    switches: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ranks is not None:
            _require_distinct("--ranks", self.ranks)
        is_number = isinstance(self.timeout, int | float) and math.isfinite(self.timeout)
        if self.timeout is not None and not (is_number and self.timeout > 0):
            raise BadOption(f"--timeout takes a number of seconds above 0, not {self.timeout!r}.")
        for flag, names in (("--in", self.send), ("--out", self.bring or ())):
            for name in names:
                if not name.isidentifier():
                    raise BadOption(
                        f"{flag} takes variable names, as in `{flag} a,b`, not {name!r}."
                    )


def _require_count(flag: str, value: object, other: str = "") -> None:
    if type(value) is not int or value < 1:
        raise BadOption(f"{flag} takes a whole number from 1 up{other}, not {value!r}.")


def _require_distinct(flag: str, numbers: tuple[Any, ...]) -> None:
    if not numbers:
        raise BadOption(f"{flag} needs at least one number, as in `{flag} 0,1`.")
    for number in numbers:
        if type(number) is not int or number < 0:
            raise BadOption(f"{flag} takes numbers from 0 up, as in `{flag} 0,1`, not {number!r}.")
        if numbers.count(number) > 1:
            raise BadOption(f"{flag} names {number} twice.")


def _require_hosts(hosts: tuple[Any, ...]) -> None:
    if not hosts:
        raise BadOption("--hosts needs at least one name, as in `--hosts a,b`.")
    for host in hosts:
        if not (isinstance(host, str) and _HOST.fullmatch(host)):
            raise BadOption(
                f"--hosts takes names as ssh does, such as `gpu1` or `me@gpu1`, not {host!r}. "
                "Ports and keys go in ~/.ssh/config."
            )
        if hosts.count(host) > 1:
            raise BadOption(f"--hosts names {host} twice.")


def _converted(flag: Flag, text: str) -> Any:
    """Converts a flag's value. Invalid text is kept, so that the checks above can quote it."""
    try:
        return flag.convert(text)
    except ValueError:
        return text


def _items(words: list[str] | None) -> list[str]:
    """`0,1`, `0, 1` and `[0, 1]` are the same list."""
    joined = ",".join(words or ())
    return [item for piece in joined.split(",") if (item := piece.strip("[]()'\" "))]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadOption(f"{message.removeprefix('argument ')}.")


def _declared(cls: Any) -> dict[str, Flag]:
    return {each.name: each.metadata["flag"] for each in fields(cls) if each.metadata}


POOL_FLAGS = _declared(Request)
FEATURE_FLAGS = {name: it.flag for name, it in features.declared().items() if it.flag}
_SWITCHES = {
    flag.name.removeprefix("--"): (name, flag)
    for name, feature in features.declared().items()
    for flag in feature.switches
}
CELL_FLAGS = FEATURE_FLAGS | {key: flag for key, (_, flag) in _SWITCHES.items()}
CELL_FLAGS |= _declared(Options) | {"no_out": Flag("--no-out", "bring back nothing")}
KEYWORDS = {key: flag for key, flag in (POOL_FLAGS | CELL_FLAGS).items() if flag.is_keyword}
_POOL_FLAGS, _CELL_FLAGS = ([it.name for it in each.values()] for each in (POOL_FLAGS, CELL_FLAGS))
COMMANDS: dict[str, tuple[str, ...]] = {
    "start": (*_POOL_FLAGS, "--discard"),
    "stop": ("--discard",),
    "restart": (*_POOL_FLAGS, "--discard"),
    "on": (*_POOL_FLAGS, *_CELL_FLAGS),
    "off": (),
    "run": (*_POOL_FLAGS, *_CELL_FLAGS),
    "status": (),
    "wait": (),
    "cancel": (),
    "attach": ("--background",),
    "ls": (),
    "rm": (),
    "pull": (),
    "logs": ("--save",),
    "debug": (),
    "doctor": (*_POOL_FLAGS, "--json", "--selftest"),
    "export": ("--slurm", "--force"),
}
"""The subcommands of `%ddp`, each with its flags."""
FEATURE_COMMANDS = {it.command: name for name, it in features.declared().items() if it.command}
COMMANDS |= {each.name: (*_POOL_FLAGS, *each.flags) for each in FEATURE_COMMANDS}


def split(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise BadOption(f"{error} in the flags.") from None


def _parse(words: list[str], flags: dict[str, Flag]) -> dict[str, Any]:
    """Returns the values of the flags that were given."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for key, flag in flags.items():
        action = "extend" if flag.is_list else "store" if flag.example else "store_true"
        count: dict[str, Any] = {"nargs": "+"} if flag.is_list else {}
        parser.add_argument(flag.name, dest=key, action=action, **count)
    found, unknown = parser.parse_known_args(words)
    if unknown:
        known = [flag.name for flag in flags.values()]
        close = difflib.get_close_matches(unknown[0].partition("=")[0], known, n=1)
        usual = " ".join(it.name for key, it in flags.items() if key not in ("discard", *_SWITCHES))
        advice = f"Did you mean {close[0]}?" if close else f"Flags: {usual}"
        raise BadOption(f"{unknown[0]!r} is not a flag here. {advice}")
    values = vars(found)
    for key, value in values.items():
        if flags[key].is_list:
            values[key] = tuple(_converted(flags[key], each) for each in _items(value))
        elif flags[key].example:
            values[key] = _converted(flags[key], value)
    return values


def _options(given: dict[str, Any]) -> Options:
    flags = POOL_FLAGS | CELL_FLAGS
    present = {flags[key].name for key in given}
    for flag in map(flags.__getitem__, given):
        if clash := next((name for name in flag.excludes if name in present), None):
            raise BadOption(f"{flag.name} cannot go with {clash}.")
    if given.pop("no_out", False):
        if "bring" in given:
            raise BadOption("--out cannot go with --no-out.")
        given["bring"] = ()
    request = Request(**{key: given.pop(key) for key in POOL_FLAGS if key in given})
    chosen = tuple(key for key in FEATURE_FLAGS if given.pop(key, False))
    switches = tuple(key for key in _SWITCHES if given.pop(key, False))
    for feature, flag in map(_SWITCHES.__getitem__, switches):
        if feature not in chosen:
            raise BadOption(f"{flag.name} goes only with {FEATURE_FLAGS[feature].name}. Add that.")
    return Options(request, features=chosen, switches=switches, **given)


def parse_request(words: list[str]) -> Request:
    return Request(**_parse(words, POOL_FLAGS))


@lru_cache(maxsize=64)
def parse_options(line: str) -> Options:
    return _options(_parse(split(line), POOL_FLAGS | CELL_FLAGS))


def from_keywords(function: str, given: dict[str, Any]) -> Options:
    if unknown := given.keys() - KEYWORDS.keys():
        raise TypeError(f"nb_ddp.{function} has no option `{min(unknown)}`")
    values = {key: value for key, value in given.items() if value is not None}
    for key, value in values.items():
        if KEYWORDS[key].is_list:
            values[key] = tuple(value.split(",") if isinstance(value, str) else value)
    return _options(values)


def help_page(flags: dict[str, Flag]) -> str:
    rows = []
    for flag in flags.values():
        start = f"  {flag.name} {flag.example}".ljust(17)
        rows += textwrap.wrap(flag.help, 92, initial_indent=start, subsequent_indent=" " * 17)
    return "\n".join(rows)
