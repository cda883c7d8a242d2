"""Runs a call on a few rows for its trial, and then undoes whatever the call has done."""

import contextlib
import gc
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nb_ddp.compat import random_streams
from nb_ddp.compat.accelerators import runtime
from nb_ddp.features.auto import effects, whole_batch
from nb_ddp.features.auto.operators import Recorder
from nb_ddp.features.auto.refusal import Objection
from nb_ddp.features.auto.sizes import Sizes
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import events, stacks

_PATIENCE = (0, 0.005, 0.05, 0)
_NOT_TORCHS = ("random", "numpy random")


class Run(NamedTuple):
    recorder: Recorder
    form: Any
    tensors: list[Any]
    """Copies of those in the result."""
    of_rows: list[bool]
    """Whether each of them derives from the rows."""
    changes: Any
    changes_arguments: bool
    tested: set[Any]
    gradients: list[tuple[int | None, Any]]
    """Each with the dimension of its rows."""
    modules: set[int]
    may_compile: bool
    has_own_backward: bool


def snapshot_of(modules: list[Any]) -> effects.Snapshot:
    made = effects.Snapshot()
    for each in reversed(modules):  # a parent would reach its children with no depth left
        made.add(each)
    return made


@dataclass
class OnRows:
    function: Callable[..., Any]
    modules: list[Any]
    arguments: Tree
    sample: list[Any]
    """Stands for the arguments' tensors."""
    dims: tuple[int | None, ...]
    conditions: effects.Conditions
    first: Recorder | None = None

    def run(self, start: int, count: int, scale: float = 0) -> Run:
        """With a `scale`, it also takes a backward pass, from gradients of about that size."""
        found = self._run(start, count, scale)
        self.first = self.first or found.recorder
        for patience in _PATIENCE:
            if not found.recorder.from_rows:
                return found
            # The thread that answers the kernel's probes may hold a frame of the call for a moment.
            time.sleep(patience)
            stacks.await_giving_back()
            runtime.synchronize(torch, self.sample[0].device)
            gc.collect()
        raise Objection("keeps something of the batch")

    def _inputs(self, start: int, count: int) -> Iterator[Any]:
        for each, dim, real in zip(self.sample, self.dims, self.arguments.tensors, strict=True):
            if dim is not None:
                each = each.narrow(dim, start, count).clone(memory_format=torch.contiguous_format)
            yield each.detach().requires_grad_(real.requires_grad)

    def _run(self, start: int, count: int, scale: float) -> Run:
        inputs = list(self._inputs(start, count))
        args, kwargs = self.arguments.rebuilt(inputs)
        rows = [each for each, dim in zip(inputs, self.dims, strict=True) if dim is not None]
        recorder, snapshot = Recorder(rows, inputs, self.first), snapshot_of(self.modules)
        given, follower, sizes = (
            effects.Snapshot(),
            effects.Follower(snapshot, recorder),
            Sizes(count),
        )
        given.add((args, kwargs), depth=6)
        streams, saving = random_streams.read(), _saving(torch.detach if scale else lambda _: None)
        with sizes.watching():
            try:
                with whole_batch.patched(recorder), recorder, saving, _ending_generators():
                    with follower.following():
                        returned = whole_batch.current(self.function)(*args, **kwargs)
                    gradients = self._gradients(returned, inputs, recorder, scale) if scale else []
                filled = given.changes()
                result = Tree((returned, args, kwargs) if filled else returned)
                kept, changes = effects.summary(snapshot.changes())
                changes = changes, effects.summary(filled)[1][:2]  # without the tensors' shapes
                if any(map(recorder.has_rows, kept)):
                    raise Objection("keeps something of the batch in an attribute or a global")
                after = random_streams.read()
                has_drawn = any(
                    streams.get(it, after.get(it)) != after.get(it) for it in _NOT_TORCHS
                )
                if has_drawn or snapshot.has_drawn() or given.has_drawn():
                    raise Objection("draws from a generator of Python, NumPy or its own")
            except Exception:
                if recorder.objection:  # TorchScript reports it as an error of its own
                    raise recorder.objection from None
                raise
            finally:
                self.conditions.add(snapshot, follower, set(snapshot.changes()))
                for each in (recorder, given, snapshot):
                    each.restore()
                random_streams.write(streams)
                torch.clear_autocast_cache()
        return Run(
            recorder,
            (result.form, repr(result.numbers)),
            [each.detach().clone() for each in result.tensors],
            [recorder.has_rows(each) and each.numel() > 0 for each in result.tensors],
            changes,
            bool(filled),
            sizes.tested,
            [(dim, each.clone()) for dim, each in gradients],
            follower.modules,
            not follower.makes_a_loss,
            follower.has_own_backward,
        )

    def _gradients(self, returned: Any, inputs: list[Any], recorder: Recorder, scale: float) -> Any:
        outputs = [each for each in Tree(returned).tensors if each.requires_grad]
        leaves = [(None, each()) for each in recorder.leaves.values()]
        pairs = [*zip(self.dims, inputs, strict=True), *leaves]
        pairs = [(dim, each) for dim, each in pairs if each is not None and each.requires_grad]
        if not (outputs and pairs):
            return []
        dims, sources = zip(*pairs, strict=True)
        seeds = [each.detach().cos() * scale for each in outputs]
        # cuBLAS warns if it is the first to use CUDA in the thread of a backward pass.
        outputs = [each * 1 for each in outputs]
        with events.BACKWARD.hidden_from(events.Order.STOPPING):  # it is no pass of the training
            found = torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)
        return list(zip(dims, found, strict=True))


@contextlib.contextmanager
def _ending_generators() -> Iterator[None]:
    """After an error, older torch's checkpoint keeps its hooks on until its frame is freed."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _saving(pack: Any) -> Any:
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Lets cuDNN tune nothing, and lets no operator hide.

    A fused layer would hide its operators, and so would inference mode, in which torch does not
    break the composite ones down.
    """
    mha, cudnn, has_grad = torch.backends.mha, torch.backends.cudnn, torch.is_grad_enabled()
    had_fast_path, had_cudnn = mha.get_fastpath_enabled(), cudnn.enabled
    try:
        torch.clear_autocast_cache()
        mha.set_fastpath_enabled(False)
        cudnn.enabled = False
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            yield
    finally:
        mha.set_fastpath_enabled(had_fast_path)
        cudnn.enabled = had_cudnn
