"""What held a GPU that ran out of memory, and an estimate of what would be enough."""

import math
from collections.abc import Iterator

from nb_ddp.base import text
from nb_ddp.model.costs import GpuMemory

_MOST_NAMES = 5
_WORTH_A_ROW = 1 << 20
_SMALLEST_BATCH, _MOST_GPUS = 64, 8
# The share of activation memory left under autocast. Norms, softmax and the loss stay in 32 bits.
_UNDER_AUTOCAST = 0.6
# The allocator's blocks never fit exactly, and the backward pass has temporaries.
_MARGIN = 1.1


def holders(memory: GpuMemory) -> list[str]:
    named = sorted(memory.variables.items(), key=lambda pair: -pair[1])
    outside = memory.total - memory.free - memory.reserved - memory.kernel
    context = min(memory.own_context or 0, outside)
    is_apart = memory.own_context is not None
    rows = [
        ("weights", memory.weights),
        ("gradients", memory.gradients),
        (f"{'--auto' if memory.has_one_device else 'DDP'}'s copy of the gradients", memory.buckets),
        ("optimizer state", memory.optimizer),
        ("activations and temporaries", memory.activations),
        *((f"`{name}`", size) for name, size in named[:_MOST_NAMES]),
        ("other variables", sum(size for _, size in named[_MOST_NAMES:])),
        ("reserved by torch but unused", memory.reserved - memory.allocated),
        ("the driver and its libraries", context),
        ("the notebook's kernel", memory.kernel),
        ("other processes" + " and the driver" * (not is_apart), outside - context),
    ]
    return [
        f"It asked for {text.size(memory.asked)}. Of the GPU's {text.size(memory.total)}, "
        f"{text.size(memory.free)} was free, and the rest was held by:",
        *(f"  {text.size(size):>10}  {name}" for name, size in rows if size >= _WORTH_A_ROW),
    ]


def remedies(memory: GpuMemory, ranks: int, offered_gpus: int) -> list[str]:
    """Says which changes would make a training step fit. Empty if the rank was not training."""
    if not memory.all_gradients:
        return []
    trained = memory.all_weights + memory.all_gradients + memory.all_optimizer
    has_buckets = memory.has_one_device and ranks > 1 and not memory.is_sharded
    fixed = (
        trained
        + max(memory.buckets, memory.all_gradients * has_buckets)
        + sum(memory.variables.values())
        + _MARGIN * memory.weight_copies
    )
    varying = _MARGIN * (memory.activations + memory.asked - memory.weight_copies) / memory.progress
    room = memory.reserved + memory.free
    options = dict(_options(memory, ranks, offered_gpus, trained, fixed, varying, room))
    enough = [name for name, need in options.items() if need <= room]
    short = [name for name, need in options.items() if need > room]
    need, has = text.size(max(fixed + varying, memory.allocated + memory.asked)), text.size(room)
    rows = [f"By estimate, a whole step needs {need}, and this rank can have {has}."]
    rows.append(f"  Enough: {'; '.join(enough)}." if enough else "  No single change is enough.")
    return rows + [f"  Not enough by itself: {'; '.join(short)}."] * bool(short)


def _options(
    memory: GpuMemory,
    ranks: int,
    offered: int,
    trained: int,
    fixed: float,
    varying: float,
    room: int,
) -> Iterator[tuple[str, float]]:
    """Yields each possible remedy, with the bytes that a step would then need."""
    parts = 2 ** max(1, math.ceil(math.log2(varying / max(1, room - fixed) or 1)))
    if parts <= _SMALLEST_BATCH and fixed < room:
        yield f"a batch of 1/{parts} the size, with gradient accumulation", fixed + varying / parts
    else:
        yield "a smaller batch", math.inf
    if not memory.is_half:
        cast = memory.all_weights / 2
        yield "mixed precision (`torch.autocast`)", fixed + cast + _UNDER_AUTOCAST * varying
    if not memory.is_checkpointed:
        by_block = 1 / memory.blocks + memory.blocks / memory.layers
        kept = min(1, by_block, 2 / math.sqrt(memory.blocks))
        yield "activation checkpointing", fixed + kept * varying
    yield from _by_sharding(memory, ranks, offered, trained, varying, room)
    others = memory.total - room - memory.kernel - (memory.own_context or 0)
    freed = {f"freeing `{name}`": size for name, size in memory.variables.items()}
    freed["freeing the kernel's GPU memory"] = memory.kernel
    freed["a GPU without the other processes"] = others * (memory.own_context is not None)
    for name, size in freed.items():
        if 0 < fixed + varying - room <= size:
            yield name, fixed + varying - size


def _by_sharding(
    memory: GpuMemory, ranks: int, offered: int, trained: int, varying: float, room: int
) -> Iterator[tuple[str, float]]:
    copies = ranks if memory.is_sharded else 1
    # FSDP holds two unsharded blocks at a time, each with its gradients.
    gathered = 0 if memory.is_sharded else min(2, 4 / memory.blocks) * memory.all_weights

    def need(count: int) -> float:
        # Once sharded, `varying` has the gathered blocks too, which more GPUs do not divide.
        batch = ranks / count if memory.has_one_device else 1
        lasting = trained * copies / count + gathered + sum(memory.variables.values())
        lasting += _MARGIN * memory.weight_copies
        return lasting + varying * (1 if memory.is_sharded else batch)

    if ranks > 1 and not memory.is_sharded:
        by_hand = f"FSDP on {ranks} ranks (`fully_shard` on each block)"
        yield "`--shard`" if memory.has_one_device else by_hand, need(ranks)
    if memory.is_sharded or (memory.has_one_device and need(ranks) > room):
        count = next((it for it in range(ranks + 1, _MOST_GPUS + 1) if need(it) <= room), 0)
        flag = " --shard" * (not memory.is_sharded)
        if not count:
            yield "more GPUs", math.inf
        elif count <= offered:
            yield f"{count} GPUs (`--gpus {count}{flag}`)", need(count)
        else:
            yield f"a machine with {count} such GPUs" + ", and `--shard`" * bool(flag), need(count)
