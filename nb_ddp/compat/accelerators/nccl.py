"""The environment of torch's `nccl` backend. On AMD that is RCCL, which reads the same names."""

import os

_RECORDER = "TORCH_FR_BUFFER_SIZE"
_RECORDS = 1024
# The host can be about a thousand launches ahead of the GPU on each stream, and the flight recorder
# must still have the oldest unfinished one.
RECORDS_ON_GPUS = 4096
_FIXED = {
    "NCCL_RAS_ENABLE": "0",  # NCCL's RAS subsystem would listen on a port of its own
    # torch's watchdogs kill a process that waits too long. We prove hangs, and never time them out.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # With this on, a wait times out, and nothing retires the flight recorder's entries.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # this would turn the error handling on again
    # A GPU error must be raised in the user's thread. In the watchdog's thread, it aborts the rank.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error, the watchdog sleeps four times this long, under a lock that recovery needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
# torch warns on every rank if one of these older spellings is set.
_DEPRECATED = {"NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG"}
_DEPRECATED |= {"TORCH_NCCL_TRACE_BUFFER_SIZE"}

PREFIXES = ("NCCL_", "RCCL_")
VARIABLES = frozenset({*_FIXED, *_DEPRECATED, _RECORDER, "NCCL_SOCKET_IFNAME", "NCCL_COMM_ID"})
"""The kernel's values of these never reach a rank."""
DEFAULTS = {
    "NCCL_DEBUG": "WARN",
    # Otherwise each algorithm's first collective would also connect, where no abort can reach it.
    "NCCL_RUNTIME_CONNECT": "0",
}


def environment(backend: str, interface: str, without_p2p: bool) -> dict[str, str]:
    asked = os.environ.get(_RECORDER, "")
    records = RECORDS_ON_GPUS if backend == "nccl" else _RECORDS
    return {
        **_FIXED,
        _RECORDER: str(max(records, int(asked) if asked.isdecimal() else 0)),
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without "=", NCCL takes the name as a prefix
        **({"NCCL_P2P_DISABLE": "1"} if without_p2p else {}),
    }
