"""Records what a call's operators do with its rows, in a trial on a few of them.

If the rows are independent, then a batch and its two parts run the same operators, and the size
and the absolute sum of each result add up, however the rows are laid out. And no operator works
along a dimension whose size changes with the rows, which shows even while a layer is all zeros.
"""

import linecache
import math
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.compat.internals import dispatch
from nb_ddp.features.auto.joining import Pending
from nb_ddp.features.auto.refusal import Objection
from nb_ddp.features.auto.trees import Tree
from nb_ddp.rank import stacks

MIXES = "combines the rows of a batch"
READS = "reads a batch's values into Python, or its shapes depend on them"
_DRAWS_FOR_ALL = "draws a random number for the whole batch"
_KEEPS = "keeps something of the batch"
_CUTS = frozenset({"slice", "slice_scatter"})
_ONLY_ARRANGE = frozenset({"permute", "unsqueeze", "unsqueeze_", "squeeze", "squeeze_", "stack"})
_WORK_ACROSS = {
    "attention|triu|tril": slice(-2, None),
    "convolution|pool|upsample|_pad|grid_sampler|im2col|col2im|batch_norm": slice(2, None),
    "group_norm": slice(1, None),
    "layer_norm|rms_norm": slice(-1, None),
    "rnn": slice(1),
}
"""For operators that take no `dim`: the dimensions along which they combine their input."""
_OPERAND = "operand"
_DROPOUT = ("dropout", "dropout_p")
_TRUSTED = ("/transformers/", "/torch/nn/")
"""They test a whole mask only to check it, or to choose a faster kernel with the same result."""
_TORCH = os.path.dirname(torch.__file__) + os.sep
_torch = dispatch.require()
_Mode: Any = _torch.mode


class Step(NamedTuple):
    operator: str
    same: tuple[Any, ...]
    """What must not depend on the number of rows."""
    size: int
    total: float
    objection: str
    line: str


class Recorder(_Mode):  # type: ignore[misc]
    def __init__(self, rows: list[Any], inputs: list[Any], first: "Recorder | None") -> None:
        """`first` has run the whole of the trial's batch, if this one runs a part."""
        super().__init__()
        self.steps: list[Step] = []
        self.draws: set[torch.device] = set()
        self.leaves: dict[int, weakref.ref[Any]] = {}
        self.dtypes: set[torch.dtype] = set()
        self.covers_whole_batch = False
        self.objection: Objection | None = None
        self.from_rows = weakref.WeakSet(each.untyped_storage() for each in rows)
        """The storages whose content derives from the rows."""
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._overwritten: list[tuple[Any, Any]] = []
        self._answers: list[Any] = []
        self._repeated = iter(first._answers if first else ())
        self._began_at: Any = _torch.next_node_number()
        self._is_paused = False

    def has_rows(self, tensor: Any) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.from_rows

    def of_whole_batch(self, compute: Callable[[], Any]) -> Any:
        """A value that the ranks will compute together. The parts of the trial get the whole's."""
        self.covers_whole_batch = self._is_paused = True
        try:
            with torch.no_grad():
                return self._answer(compute)
        finally:
            self._is_paused = False

    def _answer(self, compute: Callable[[], Any]) -> Any:
        found = next(self._repeated, None)
        self._answers.append(compute() if found is None else found)
        return self._answers[-1]

    def object(self, words: str) -> Objection:
        self.objection = self.objection or Objection(words + _line())
        return self.objection

    def restore(self) -> None:
        while self._overwritten:
            tensor, saved = self._overwritten.pop()
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(saved)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if self._is_paused or name in ("detach", "alias") or func.namespace == "profiler":
            return func(*args, **kwargs or {})
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._run(func, name, list(args), dict(kwargs or {}))
        finally:
            sys.setprofile(profile)

    def _run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        declared = _torch.schema_of(func).arguments
        given = {it.name: it.default_value for it in declared}
        given |= dict(zip(given, args, strict=False)) | kwargs
        tensors = Tree((args, kwargs)).tensors
        for each in tensors:
            self._check_input(each)
        only_takes_form = name.startswith("new_") or name.endswith("_like")
        has_rows = not only_takes_form and any(map(self.has_rows, tensors))
        changed = [given[it.name] for it in declared if it.alias_info and it.alias_info.is_write]
        changed = [it for it in Tree(changed).tensors if it.untyped_storage() not in self._made]
        self._prepare_change(changed, has_rows)
        if not has_rows and torch.Tag.data_dependent_output in func.tags and not _is_trusted():
            if tensors[0].untyped_storage() not in self._inputs:
                raise self.object("reads a tensor's value into Python, on which it may branch")
        elif has_rows and torch.Tag.data_dependent_output in func.tags:
            if not ((name == "equal" or args[0].dtype == torch.bool) and _is_trusted()):
                raise self.object(READS)
            return self._answer(lambda: func(*args, **kwargs))
        self._check_operator(func, name, given, tensors, has_rows)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and (rate := "p" if name == "native_dropout" else _dropout_in(given)):
            if given[rate] and given.get("train") is not False:
                self.draws.add(tensors[0].device)
                place = list(given).index(rate)
                (args if place < len(args) else kwargs)[place if place < len(args) else rate] = 0.0  # type: ignore[index]
            is_random = False
        elif is_random and (name == "randperm" or given.get("generator") is not None):
            raise self.object(_DRAWS_FOR_ALL)
        same = _sizes_along_dims(name, given, tensors) if has_rows else ()
        if has_rows and isinstance(given.get("indices"), list):
            # Rows may be indexed only in their own order, as in `x[torch.arange(len(x)), y]`.
            pairs = _indices(name, given, tensors)
            same = tuple(
                size for it, size in pairs if self.has_rows(it) or not _counts_to(it, size)
            )
        if has_rows and torch.Tag.pointwise in func.tags:
            # The rows may be zeros for now, and would then hide a factor such as `len(x)`.
            same = tuple(Tree((args, kwargs)).numbers)
            for each in tensors:
                if each.untyped_storage() in self._made and not self.has_rows(each):
                    self._record(_OPERAND, (), each.numel(), _total(each), MIXES)
        result = func(*args, **kwargs)
        results = Tree(result).tensors
        self._note_results(results, tensors, has_rows)
        if is_random and results:
            self.draws.add(results[0].device)
            is_fraction = results[0].is_floating_point() and not name.startswith("bernoulli")
            results[0].fill_(
                0.5 if is_fraction else name.startswith("bernoulli") or given.get("low", 0)
            )
            self._record(name, (), results[0].numel(), 0, _DRAWS_FOR_ALL)
        elif changed:
            self._record(name, tuple(map(_total, changed)), 0, 0, _KEEPS)
        elif has_rows and results and (results[0].ndim or not _is_trusted()):
            if any(not each.ndim and self.has_rows(each) for each in tensors):
                raise self.object(MIXES)
            total = 0 if func.is_view or name.startswith("empty") else _total(results[0])
            self._record(name, same, results[0].numel(), total, MIXES)
        return result

    def _record(self, name: str, same: Any, size: int, total: float, objection: str) -> None:
        self.steps.append(Step(name, same, size, total, objection, _line()))

    def _check_input(self, tensor: Any) -> None:
        if type(tensor) is Pending:
            raise self.object("uses a tensor of the batch that is not among its arguments")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self.object("uses a sparse or a nested tensor")
        storage = tensor.untyped_storage()
        if storage in self._made or storage in self._inputs:
            return
        if not tensor.is_leaf and _torch.node_number(tensor.grad_fn) < self._began_at:
            raise self.object("uses a computed tensor that is not among its arguments")
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
            self.leaves[id(tensor)] = weakref.ref(tensor)

    def _prepare_change(self, changed: list[Any], has_rows: bool) -> None:
        """For tensors that were there before the call, such as buffers."""
        for each in changed:
            if each.untyped_storage() in self._inputs:
                raise self.object("changes an argument in place")
            if has_rows:
                raise self.object(f"{_KEEPS} in a buffer")
            self._overwritten.append((each, each.clone()))

    def _check_operator(
        self, func: Any, name: str, given: dict[str, Any], tensors: list[Any], has_rows: bool
    ) -> None:
        if "batch_norm" in name and given.get("training") and given["running_mean"] is not None:
            raise self.object(f"{_KEEPS} in a buffer")  # which its schema does not declare
        if name == "embedding" and given["sparse"] and torch.is_grad_enabled():
            raise self.object("has sparse gradients")
        # Bytes are quantized weights, or masks.
        has_indices = any(not it.is_floating_point() and it.itemsize > 1 for it in tensors)
        if func.namespace != "aten" and has_indices and any(map(self.has_rows, tensors)):
            raise self.object(f"uses {func.namespace}.{name}, whose indices cannot be checked")
        if has_rows and torch.Tag.dynamic_output_shape in func.tags:
            masks = [it for it in given.get("indices") or () if it is not None and _is_mask(it)]
            if name != "index" or any(map(self.has_rows, masks)):
                raise self.object(READS)
        if name == "_pack_padded_sequence":
            raise self.object(READS)
        if _would_assert(name, given, tensors):
            raise IndexError("an index is out of range for a part of the batch")

    def _note_results(self, results: list[Any], tensors: list[Any], has_rows: bool) -> None:
        earlier = {id(each.untyped_storage()) for each in tensors}
        for each in results:
            if each.layout != torch.strided or each.is_nested:
                raise self.object("uses a sparse or a nested tensor")
            self.dtypes.add(each.dtype)
            if id(storage := each.untyped_storage()) not in earlier:
                self._made.add(storage)
            if has_rows and storage in self._made:
                self.from_rows.add(storage)


def _line() -> str:
    """The innermost line outside torch. It is the user's, or that of a library of models."""
    for frame in stacks.outward(sys._getframe()):
        file = frame.f_code.co_filename
        if file.endswith("/auto/trial.py"):
            break
        if not file.startswith((OWN_FOLDER, _TORCH, "<frozen")):
            source = linecache.getline(file, frame.f_lineno).strip()
            if source and "/contextlib.py" not in file:
                return f" (`{source[:80]}{'...' * (len(source) > 80)}`)"
    return ""


def _is_trusted() -> bool:
    files = (each.f_code.co_filename for each in stacks.outward(sys._getframe()))
    callers = (it for it in files if not it.startswith(OWN_FOLDER) and "/torch/_" not in it)
    caller = next((it for it in callers if not it.endswith("/torch/overrides.py")), "")
    return any(each in caller for each in _TRUSTED) and "/nn/modules/module.py" not in caller


def _is_mask(tensor: Any) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8)


def _counts_to(index: Any, size: int) -> bool:
    return bool(index.flatten().tolist() == list(range(size)))


def _dropout_in(given: dict[str, Any]) -> str | None:
    return next((each for each in _DROPOUT if each in given), None)


def _total(tensor: Any) -> float:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return float(tensor.sum())
    exact = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.dtype == exact and tensor.ndim and tensor.numel():  # this makes no copy
        total = float(torch.linalg.vector_norm(tensor, 1, -1).sum())
        if math.isfinite(total):
            return total
    return float(tensor.abs().nan_to_num_(0, 0).sum(dtype=exact))


def _sizes_along_dims(name: str, given: dict[str, Any], tensors: list[Any]) -> tuple[int, ...]:
    """The sizes of the dimensions along which the operator works. None may be the rows'."""
    for words, across in _WORK_ACROSS.items():
        if re.search(words, name) and name != "constant_pad_nd":
            is_over_first = "batch_norm" in name and given.get("training")
            return *tensors[0].shape[across], *tensors[0].shape[: bool(is_over_first)]
    dims = given.get("dim", given.get("dims"))
    takes_all = (
        name in _CUTS and not given["start"] and (given["end"] or sys.maxsize) >= sys.maxsize
    )
    if dims is None or name in _ONLY_ARRANGE or (takes_all and given["step"] == 1):
        return ()
    shape = max(tensors, key=lambda each: each.ndim).shape if name == "cat" else tensors[0].shape
    return tuple(shape[it] for it in (dims if isinstance(dims, list) else [dims]) if shape)


def _would_assert(name: str, given: dict[str, Any], tensors: list[Any]) -> bool:
    """A GPU's kernel checks these itself, and a failure ends the process's use of CUDA."""
    if "embedding_bag" in name:
        bounds = [*given["offsets"].tolist(), len(given["indices"])]
        if bounds[0] or bounds != sorted(bounds):
            return True
    if name.startswith("masked_scatter"):
        places = torch.broadcast_tensors(given["mask"], given["self"])[0]
        return bool(places.sum() > given["source"].numel())
    if name == "_assert_async":
        return not given["self"]
    return any(
        index.numel() and not _is_mask(index) and (index.max() >= size or index.min() < -size)
        for index, size in _indices(name, given, tensors)
    )


def _indices(name: str, given: dict[str, Any], tensors: list[Any]) -> list[tuple[Any, int]]:
    """Each tensor of indices that the operator takes, with the size of what it indexes."""
    if name.lstrip("_").startswith("embedding"):
        return [(given["indices"], len(given["weight"]))] if "weight" in given else []
    if name.startswith("nll_loss"):
        target = given["target"]
        classes = given["self"].shape[min(1, given["self"].ndim - 1)]
        return [(target * (target != given["ignore_index"]), classes)]
    if isinstance(given.get("indices"), list) and name.startswith(("index", "_index")):
        pairs, shape = [], list(tensors[0].shape)
        for each in given["indices"]:
            pairs += [] if each is None else [(each, shape[0])]
            del shape[: each.ndim if each is not None and _is_mask(each) else 1]
        return pairs
    if torch.is_tensor(index := given.get("index")) and tensors[0].ndim:
        return [(index, tensors[0].shape[given["dim"]] if "dim" in given else tensors[0].numel())]
    return []


def tolerance(recorder: Recorder, device: torch.device) -> float:
    """How far rounding may move a result, as a share of its size."""
    kinds = {each.itemsize for each in recorder.dtypes if each.is_floating_point}
    of_single = 1e-3 if device.type == "cpu" else 5e-3  # a GPU may multiply in TF32
    return {8: 1e-7, 4: of_single}.get(min(kinds, default=8), 5e-2)


def compare(whole: Recorder, parts: tuple[Recorder, Recorder], sizes: Any, slack: float) -> None:
    """Raises an objection unless the parts, which have these numbers of rows, add up."""
    for step, first, second in zip(whole.steps, *(each.steps for each in parts), strict=False):
        if step.operator == _OPERAND and step[:4] == first[:4] == second[:4]:
            continue
        is_alike = step.operator == first.operator == second.operator
        is_alike &= str(step.same) == str(first.same) == str(second.same)
        is_alike &= step.size == first.size + second.size
        is_alike &= first.size * sizes[1] == second.size * sizes[0]
        added = first.total + second.total
        if not is_alike or (
            math.isfinite(added) and not math.isclose(step.total, added, rel_tol=slack)
        ):
            raise Objection(step.objection + step.line)
    if any(len(each.steps) != len(whole.steps) for each in parts):
        raise Objection("takes steps that depend on the size of the batch")
