"""A replacement for accelerate's `notebook_launcher` that runs the function on the pool."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from nb_ddp import api
from nb_ddp.errors import PreflightError, RankError

_PRECISION = "ACCELERATE_MIXED_PRECISION"
_PRECISIONS = ("no", "fp16", "bf16", "fp8")


def notebook_launcher(
    function: Callable[..., object],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str = "29500",
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: dict[str, Any] | None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
) -> None:
    """Call `function(*args)` on `num_processes` GPUs, with accelerate's arguments.

    It is `nb_ddp.run`, so the kernel may have used a GPU, and a model that is passed in is trained
    afterwards. The pool finds its own port and watches its own ranks: the arguments about
    rendezvous, monitoring and log prefixes are accepted and have no effect.
    """
    if num_nodes != 1 or node_rank != 0:
        raise PreflightError(
            f"one notebook drives every host, so it cannot be node {node_rank} of {num_nodes}. "
            "Run `%ddp start --hosts a,b` first, and leave out num_processes, num_nodes and "
            "node_rank."
        )
    precision = str(mixed_precision).lower()
    if precision not in _PRECISIONS:
        raise ValueError(f"mixed_precision is one of {_PRECISIONS}, not {mixed_precision!r}.")
    for name, value, least in (
        ("num_processes", num_processes, 1),
        ("max_restarts", max_restarts, 0),
    ):
        if value is not None and (type(value) is not int or value < least):
            raise ValueError(f"{name} takes a whole number from {least} up, not {value!r}.")
    before = os.environ.get(_PRECISION)
    os.environ[_PRECISION] = precision  # the ranks get the kernel's environment variables
    try:
        for restarts_left in range(max_restarts or 0, -1, -1):
            try:
                api.run(_call, function, tuple(args), gpus=num_processes)
                return
            except RankError as error:
                if not restarts_left:
                    raise
                print(f"[ddp] Starting again, after: {error}")
    finally:
        os.environ.pop(_PRECISION, None)
        if before is not None:
            os.environ[_PRECISION] = before


def _call(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    """Drops the function's result, as accelerate does, so the result need not be serializable."""
    function(*args)
