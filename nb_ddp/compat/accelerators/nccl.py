"""The environment of torch's `nccl` backend. On AMD that is RCCL, which reads the same names."""

import os

_RECORDER = "TORCH_FR_BUFFER_SIZE"
_RECORDS = 1024
# A host can be about a thousand launches ahead on each stream, and the oldest is the one to know.
RECORDS_ON_GPUS = 4096
_FIXED = {
    "NCCL_RAS_ENABLE": "0",  # it would listen on a port of its own
    # torch's watchdogs end a process that waits. We prove hangs, and never time them out.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # it times a wait out, and nothing retires the records
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # it turns the error handling on again
    # A GPU's error is for the user's thread to raise. In the watchdog's, it aborts the rank.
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
    # Or the first collective of each algorithm would connect too, where no abort can reach it.
    "NCCL_RUNTIME_CONNECT": "0",
}


def environment(backend: str, interface: str, without_p2p: bool) -> dict[str, str]:
    asked = os.environ.get(_RECORDER, "")
    records = RECORDS_ON_GPUS if backend == "nccl" else _RECORDS
    return {
        **_FIXED,
        _RECORDER: str(max(records, int(asked) if asked.isdecimal() else 0)),
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign, it is a prefix
        **({"NCCL_P2P_DISABLE": "1"} if without_p2p else {}),
    }
