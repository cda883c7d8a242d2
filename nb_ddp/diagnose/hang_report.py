"""Puts a proven hang or a mismatch into words."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from nb_ddp.base import text
from nb_ddp.diagnose import loops
from nb_ddp.diagnose.hangs import Hang, Mismatch
from nb_ddp.model.lines import Lines, user_frame
from nb_ddp.model.protocol import Snapshot
from nb_ddp.model.traffic import ON_CPU, Operation, Wait

_SAME_CALLS = (
    "Every rank of a group must call the same collectives in the same order, "
    "on tensors of the same size and type."
)
_MAKING_GROUPS = {"new_group", "split_group"}


def table(rows: dict[int, str]) -> list[str]:
    """Returns one line for each distinct row, labelled with the ranks that have it."""
    folded: dict[str, list[int]] = defaultdict(list)
    for rank, row in sorted(rows.items()):
        folded[row].append(rank)
    width = max((len(text.ranks(ranks)) for ranks in folded.values()), default=0)
    return [f"  {text.ranks(ranks):<{width}}  {row}" for row, ranks in folded.items()]


def name_of(wait: Wait, world_size: int) -> str:
    operation = wait.operation
    where = " on the CPU" if operation.group.endswith(ON_CPU) else ""
    if operation.name in ("send", "recv"):
        peer = "any rank" if wait.any_peer else text.ranks(wait.peers)
        return f"{operation.name} {'to' if operation.name == 'send' else 'from'} {peer}{where}"
    number = "" if operation.name in _MAKING_GROUPS else f" #{operation.number}"
    group = f" of {text.ranks(wait.peers)}" if len(wait.peers) < world_size else ""
    return f"{operation.name}{number}{group}{where}"


def _call(operation: Operation) -> str:
    details = [] if operation.shape is None else [f"{operation.dtype}{list(operation.shape)}"]
    details += [] if operation.root is None else [f"root {operation.root}"]
    details += ["from an earlier cell's thread"] * operation.is_late
    return operation.name + (f"({', '.join(details)})" if details else "")


def mismatch(clash: Mismatch, lines: Lines, stacks: dict[int, str] | None = None) -> str:
    """`stacks` gives a location for ranks whose operation came from C++ and so has no frame."""
    rows = {}
    for rank, operation in clash.items():
        place = lines.at(operation.frame) if operation.frame else (stacks or {}).get(rank, "")
        rows[rank] = f"{_call(operation)}  {place}".rstrip()
    number = next(iter(clash.values())).number
    return "\n".join([f"the ranks disagree on collective #{number}.", *table(rows), _SAME_CALLS])


def _at_its_wait(snapshot: Snapshot, wait: Wait | None) -> Snapshot:
    """The host runs ahead of its GPU, and may have left the loop in which the GPU still waits."""
    frame = wait.operation.frame if wait and wait.is_on_gpu else None
    return replace(snapshot, stack=[*snapshot.stack, frame]) if frame else snapshot


def hang(proof: Hang, lines: Lines, selected: Collection[int]) -> str:
    snapshots, size = proof.snapshots, len(proof.snapshots)
    seen = {rank: _at_its_wait(snapshots[rank], proof.waits.get(rank)) for rank in proof.witnesses}
    advice = loops.advice(seen, proof.mismatch, lines)
    if proof.mismatch:
        places = {rank: lines.innermost(each.stack) for rank, each in snapshots.items()}
        places |= {r: _place(snapshots[r], w, lines) for r, w in proof.waits.items() if w.is_on_gpu}
        return mismatch(proof.mismatch, lines, places) + (f"\n{advice}" if advice else "")
    first, wait = next(iter(proof.waits.items()))
    waiting = [rank for rank, other in proof.waits.items() if other.counter == wait.counter]
    verb = "waits" if len(waiting) == 1 else "wait"
    headline = (
        f"{text.ranks(waiting)} {verb} in {name_of(wait, size)}, "
        f"which {text.ranks(proof.absent[first])} will never join."
    )
    waits = {rank: kernels[0] for rank, kernels in proof.kernels.items()} | proof.waits
    rows = {
        r: _row(each, waits.get(r), lines, r in selected, size) for r, each in snapshots.items()
    }
    return "\n".join([headline, *table(rows), advice or _fix(proof, selected)])


def _row(snapshot: Snapshot, wait: Wait | None, lines: Lines, is_selected: bool, size: int) -> str:
    passes = snapshot.backward_passes
    if wait:
        step = f", in training step {passes}" if passes else ""
        place, now = _place(snapshot, wait, lines), user_frame(snapshot.stack)
        is_ahead = wait.is_on_gpu and now and not snapshot.is_done and lines.at(now) != place
        ahead = f"; Python has gone on to {lines.innermost(snapshot.stack)}" if is_ahead else ""
        return f"{place}   (waits in {name_of(wait, size)}{step}{ahead})"
    if not is_selected:
        return "is not in --ranks"
    if snapshot.is_done:
        return "finished the cell" + (
            f" after {text.count(passes, 'training step')}" if passes else ""
        )
    return lines.innermost(snapshot.stack)


def _place(snapshot: Snapshot, wait: Wait, lines: Lines) -> str:
    """Returns the line that issued the operation, which the rank may have moved past."""
    journal = {(each.group, each.number): each.frame for each in snapshot.traffic.journal}
    issued_at = journal.get((wait.operation.group, wait.goal)) if snapshot.is_done else None
    issued_at = wait.operation.frame if wait.is_on_gpu else issued_at
    return lines.at(issued_at) if issued_at else lines.innermost(snapshot.stack)


def _fix(proof: Hang, selected: Collection[int]) -> str:
    names = {wait.operation.name for wait in proof.waits.values()}
    absent = {rank for ranks in proof.absent.values() for rank in ranks}
    if not absent <= set(selected):
        return "Collectives, DDP's too, need every rank of their group. Leave out `--ranks`."
    if making := sorted(names & _MAKING_GROUPS):
        return f"Every rank must call `{making[0]}`, in the same order and with the same members."
    groups = {wait.operation.group for wait in proof.waits.values()}
    if any(group + ON_CPU in groups for group in groups):
        return (
            "CPU tensors travel over gloo and GPU tensors over NCCL, so the two never meet. "
            "Give every rank's tensor the same kind of device, and make the calls in one order."
        )
    if names <= {"send", "recv"} and _is_over_nccl(proof):
        return (
            "Each send needs a recv on its peer, and NCCL runs them in order. Let one side send "
            "first, or put both into one `batch_isend_irecv`, on both sides."
        )
    if names <= {"send", "recv"}:
        return (
            "Each send needs a recv on its peer. Let one side send first, "
            "or use `isend` and `irecv` and wait for both afterwards."
        )
    if absent <= {*proof.waits, *proof.kernels}:
        return "The ranks wait for each other. Call collectives in the same order on all of them."
    return (
        "Every rank must make this call: move it out of any `if rank == ...`. "
        "To run a DDP model on one rank alone, call `ddp.module`."
    )


def _is_over_nccl(proof: Hang) -> bool:
    return any(wait.is_on_gpu or wait.counter[0] == "connect" for wait in proof.waits.values())
