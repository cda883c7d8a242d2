"""The likely fix for errors that are common under DDP. The first hint that matches is shown."""

import inspect
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat.accelerators import error_pattern
from nb_ddp.compat.accelerators.runtime import FIRST_GPU
from nb_ddp.model.names import RANK_NAMES


@dataclass(frozen=True)
class Evidence:
    message: str
    """The error's type and text, after those of its causes."""
    output: str = ""
    """The end of what the rank printed."""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Hint:
    name: str
    pattern: str
    advice: str | Callable[[Evidence], str | None]


def _unused_parameters(evidence: Evidence) -> str:
    indices = re.search(r"did not receive grad for rank \d+: ([\d ]+)", evidence.message)
    known = evidence.facts.get("parameters", [])
    names = [known[i] for i in map(int, indices[1].split()) if i < len(known)] if indices else []
    return (
        f"The last backward pass gave no gradient to {text.listing(names) or 'some parameters'}. "
        "Remove or freeze them (`requires_grad_(False)`) before wrapping, "
        "or pass `find_unused_parameters=True` to DDP."
    )


def _buffers_changed(evidence: Evidence) -> str:
    newer = evidence.facts.get("has_forward_sync_buffers")
    return (
        "If this is a BatchNorm buffer: DDP's buffer broadcast writes it at each forward, which "
        "breaks two forwards before one backward. Convert the model with "
        "`nn.SyncBatchNorm.convert_sync_batchnorm`, or pass "
        f"`{'forward_sync_buffers' if newer else 'broadcast_buffers'}=False` to DDP. "
        "`torch.autograd.set_detect_anomaly(True)` names the layer."
    )


def _nccl_system(evidence: Evidence) -> str:
    warnings = re.findall(r"NCCL WARN .*", evidence.output)
    return "\n".join(
        [
            "NCCL failed in the system beneath it. Common causes are a small /dev/shm, and "
            "peer-to-peer links that do not work (try NCCL_P2P_DISABLE=1 and `%ddp restart`).",
            *(f"  {line.strip()}" for line in list(dict.fromkeys(warnings))[-5:]),
        ]
    )


def _missing_name(evidence: Evidence) -> str | None:
    name = re.findall(r"name '(\w+)' is not defined", evidence.message)[-1]
    if name not in evidence.facts.get("kernel_names", ()):
        return None
    return (
        f"The kernel has `{name}`, but this rank does not: another rank made it, or the cell "
        f"reaches it through `eval` or `globals()`. `%%ddp --in {name}` sends the kernel's."
    )


def _missing_attribute(evidence: Evidence) -> str | None:
    module, cls, name = evidence.facts.get("attribute", ("", "", ""))
    holder = sys.modules.get(module)
    holder = getattr(holder, cls, None) if cls else holder
    found = holder and inspect.getattr_static(holder, name, None)
    if found is None or isinstance(found, property | types.MemberDescriptorType):
        return None
    return (
        f"The kernel's `{cls or module}` has `{name}`, from a call that the ranks have not made, "
        "such as `tqdm.pandas()`. Put that call in a `%%ddp --everywhere` cell."
    )


def _hidden_attribute(evidence: Evidence) -> str | None:
    name = re.findall(r"object has no attribute '(\w+)'", evidence.message)[-1]
    if not evidence.facts.get("is_in_module"):
        return None
    return (
        f"The DDP wrapper hides the model's attributes: use `.module.{name}`. For a training pass, "
        "call the wrapper itself, or the gradients are not averaged."
    )


_TRACKER = (
    "The tracker was started on another rank only. Put this call under the same `if rank == 0:`."
)
_TRACKER_CALLS = "log|add_scalars?|add_images?|add_histogram|log_metrics?|log_artifact|watch|track"

HINTS = (
    Hint("unused parameters", "Expected to have finished reduction", _unused_parameters),
    Hint(
        "marked ready twice",
        "mark a variable ready only once|marked as ready twice",
        "A parameter got two gradients in one step. With activation checkpointing, pass "
        "`use_reentrant=False`. Use parameters only inside `forward`, and call backward once for "
        "each forward, or pass `static_graph=True` to DDP.",
    ),
    Hint(
        "buffers changed in place",
        r"modified by an inplace operation: \[\S+ \[\d+\]\]",
        _buffers_changed,
    ),
    Hint(
        "non-scalar loss",
        "grad can be implicitly created only for scalar outputs",
        "The loss has more than one element. Reduce it first, as in `loss.mean().backward()`.",
    ),
    Hint(
        "NaN in backward",
        "returned nan values in its",
        "This rank's batch gave a NaN gradient, which DDP would spread to every rank. Look for a "
        "log, root or division at zero in the function named above, and at this rank's data.",
    ),
    Hint("tracker not started", r"You must call wandb\.init\(\)|No active run", _TRACKER),
    Hint("tracker is None", rf"'NoneType' object has no attribute '({_TRACKER_CALLS})'", _TRACKER),
    Hint(
        "GPU out of memory",
        error_pattern("out of memory"),
        "Each rank holds the whole model and its own batch. Make the batch smaller and "
        "accumulate gradients, use bf16, or `del` what earlier cells left. `--auto --shard` "
        "divides the weights among the GPUs. `%ddp doctor` shows who else holds GPU memory, the "
        "kernel included.",
    ),
    Hint(
        "device-side assert",
        error_pattern("assert"),
        "A GPU kernel got a bad index: often a label or token id beyond the layer's size. The "
        "line above may be later than the fault. Run the cell with `--cpus 2` for the exact one.",
    ),
    Hint(
        "no kernel for this GPU",
        error_pattern("no kernel"),
        "This torch, or an extension, was not built for this GPU. `%ddp doctor` compares the two.",
    ),
    Hint(
        "duplicate GPU",
        "Duplicate GPU detected",
        f'Two ranks used one GPU. Use `device` in place of "{FIRST_GPU}", and do not call '
        "`set_device`.",
    ),
    Hint(
        "shared memory",
        r"(insufficient|out of|allocate) shared memory|/dev/shm|</torch_\w+>",
        "/dev/shm is full. Start the container with `--shm-size=8g`, or use `num_workers=0`.",
    ),
    Hint(
        "NCCL system error",
        r"nccl(System|Unhandled\w+|Internal)Error",
        _nccl_system,
    ),
    Hint(
        "module. prefix",
        r'(Missing|Unexpected) key\(s\) in state_dict: "module\.',
        "A DDP wrapper puts `module.` before every key. Save and load through `ddp.module`, or "
        'strip it: `{k.removeprefix("module."): v for k, v in state.items()}`.',
    ),
    Hint(
        "shared tensor resized",
        "resize storage that is not resizable",
        "A big tensor from the kernel lives in memory that the ranks share. `.clone()` it first.",
    ),
    Hint(
        "no GPU",
        "Torch not compiled with CUDA|has no attribute '_cuda_|No CUDA GPUs are available"
        "|Found no NVIDIA driver|dummy base class|Cannot access accelerator|requires CUDA support",
        "These ranks have no GPU. A rehearsal, which is `--gpus N` on a machine with none, maps "
        "`.cuda()`, `.to(n)`, `device=`, `set_device` and `device_ids` to the CPU, and nothing "
        "else. Put this line under `if torch.cuda.is_available():`, or use `device`.",
    ),
    Hint(
        "GPU of another process",
        error_pattern("unavailable"),
        "That GPU admits one process (exclusive-process mode), and another one has it: another "
        f"job, a kernel that has called `.cuda()`, or another rank. `{FIRST_GPU}` is rank 0's.",
    ),
    Hint("hidden attribute", "'DistributedDataParallel' object has no attr", _hidden_attribute),
    Hint("attribute only in the kernel", "AttributeError: ", _missing_attribute),
    Hint("name only in the kernel", r"NameError: name '\w+' is not defined", _missing_name),
)


def hint_for(evidence: Evidence) -> str | None:
    for hint in HINTS:
        if re.search(hint.pattern, evidence.message):
            return hint.advice if isinstance(hint.advice, str) else hint.advice(evidence)
    return None


def hint_in_kernel(error: BaseException) -> str | None:
    """Returns a hint for an ordinary cell's error that results from what a %%ddp cell did."""
    message = text.error(error)
    if isinstance(error, NameError) and error.name in RANK_NAMES:
        return f"Each rank has its own `{error.name}`, which never comes back. Assign it here too."
    if isinstance(error, AttributeError) and "object has no attribute 'module'" in message:
        return "A DDP wrapper stays on the ranks. The kernel has the model itself: drop `.module`."
    if re.search(error_pattern("unavailable"), message):
        return (
            "That GPU admits one process (exclusive-process mode). If a rank has it, put this code "
            "into a %%ddp cell, or free the GPUs with `%ddp stop`."
        )
    return hint_for(Evidence(message)) if 'in state_dict: "module.' in message else None
