"""Decides which models are sharded in one cell, and when."""

import functools
import gc
import itertools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from nb_ddp.base import text
from nb_ddp.compat import patches, training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.transformers import names_only_gpus
from nb_ddp.compat.internals import autograd
from nb_ddp.compat.slices import Slice, is_sliced
from nb_ddp.features.auto.calls import can_split_now
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.sharding import saving
from nb_ddp.features.auto.stand_ins import StandIns
from nb_ddp.rank import events
from nb_ddp.rank.events import Order

if TYPE_CHECKING:
    from nb_ddp.features.auto.sharding.units import Units

_WORTH_ASKING = 1 << 20
_MARGIN = 1.1
"""The allocator's blocks never fit exactly."""
_MOST_COPIES = 5
"""Of a trained weight: its gradient, that one's bucket, two moments, and Adam's temporary."""


class Sharding:
    def __init__(self, device: torch.device, notify: Callable[[str], None]) -> None:
        self._device, self._notify = device, notify
        self._is_on = self._is_loading = False
        self._units: Units | None = None
        self._seen: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self.sizes: dict[int, int] = {}
        """The bytes of each sharded weight of the models that the cell has called."""

    def install(self, patched: StandIns, is_asked: bool) -> None:
        self._patched = patched
        if is_asked or self._device.type != "cpu":
            patched.replace(patches.MODULE_MOVES, self._move)
            module, loading = patches.PRETRAINED.module, patches.PRETRAINED.replaced(self._loading)
            patched.when_imported(module, lambda: patched.enter_context(loading))
        patched.enter_context(mock.patch.multiple(Slice, shard=self._shard_now, blank=self._blank))
        if any(ranks.share(bool(Slice.living))):
            self._serve()
        if is_asked:
            self._turn_on()

    def _serve(self) -> None:
        """Makes sharded weights usable. Importing FSDP takes a second, so it waits until now."""
        from nb_ddp.features.auto.sharding import tensor, units

        if self._units:
            return
        self._tensor, patched = tensor, self._patched
        # An interrupt may have left the ranks at different numbers.
        Slice.serials = itertools.count(max(ranks.share(next(Slice.serials))))
        made = self._units = units.Units(self._device)
        patched.callback(made.retire)
        patched.callback(saving.forget)
        patched.enter_context(patches.TENSOR_DATA.replaced(tensor.Data))
        patched.replace(patches.TORCH_LOAD, self._load)
        for event, handler in (
            (events.MODULE_CALL, made.call),
            (events.BACKWARD, made.backward),
            (events.BEFORE_STEP, self._shard_state),
        ):
            patched.enter_context(event.subscribed(Order.SHARDING, handler))

    def _turn_on(self) -> None:
        self._serve()
        self._is_on = True
        self._patched.enter_context(register_module_parameter_registration_hook(self._shard_new))

    def _shard_now(self, weight: Any) -> None:
        if not self._is_on:
            self._turn_on()
        if self._tensor.is_worth_sharding(weight):
            self._tensor.shard(weight)

    def _blank(self, size: int, dtype: Any, device: Any) -> Any:
        """An ordinary storage, if a rank's slice would be empty."""
        self._serve()
        if size < ranks.count**2:
            return torch.empty(size, dtype=dtype, device=device).untyped_storage()
        start = ranks.rank * (length := -(-size // ranks.count))
        return Slice(
            torch.empty(min(length, size - start), dtype=dtype, device=device), start, size
        )

    def make_whole(self) -> None:
        """For code that turns out to be distributed already."""
        if self._units:
            self._units.retire()
            gc.collect()  # the ranks must not differ by their garbage
            for each in list(self._seen.values()):
                for parameter in each.parameters():
                    self._tensor.make_whole(parameter)

    def before_call(self, model: Any) -> bool:
        """Returns whether any of the cell's models is sharded."""
        key = id(model), torch.is_grad_enabled()
        if self._seen.get(key) is not model or self._is_outdated(model):
            self._seen[key] = model
            self._prepare(model)
        return bool(self.sizes)

    def _prepare(self, model: Any) -> None:
        was_sharded = self._units and any(ranks.share(self._tensor.was_sharded(model)))
        if not (self._is_on or was_sharded) and torch.is_grad_enabled():
            self._shard_unless_it_trains_whole(model)
        if self._units:
            if self._is_on or was_sharded:
                self._shard(model)
            self._units.form(model)
            self.sizes |= {id(it): it.nbytes for it in model.parameters() if is_sliced(it)}

    def _is_outdated(self, model: Any) -> bool:
        return self._units is not None and not self._units.are_current(model)

    def _shard(self, model: Any) -> None:
        kept = {
            id(it) for each in model.modules() if _stays_whole(each) for it in each.parameters()
        }
        if weights := [each for each in model.parameters() if id(each) not in kept]:
            self._tensor.shard_weights(weights)

    def _shard_new(self, module: Any, _name: str, parameter: Any) -> None:
        """So a model that the cell builds or loads is never whole, on a GPU or on the host."""
        is_due = self._tensor.is_worth_sharding(parameter) and not _stays_whole(module)
        # The model's first call finds the tensors that share a weight's memory, which takes longer.
        is_due = is_due and (self._is_loading or not self._tensor.shares_memory(parameter))
        if is_due and _is_cells_own_code():
            self._tensor.shard(parameter, frees=False)
            self._seen[id(module), None] = module

    def _shard_state(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        """An optimizer that has stepped before, or has loaded its state, has that whole."""
        for state, parameter in training.optimizer_state(optimizer):
            is_whole = type(state) is torch.Tensor and is_sliced(parameter)
            if (
                is_whole
                and state.shape == parameter.shape
                and self._tensor.is_worth_sharding(state)
            ):
                self._tensor.shard(state, parameter.device)

    def _move(self, move: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_cells_own_code():
            if not self._is_on:
                self._shard_unless_it_fits(module, lambda it: move(it, *args, **kwargs))
            if self._is_on:
                self._shard(module)
                self._seen[id(module), None] = module
        return move(module, *args, **kwargs)

    def _room(self) -> int:
        """The bytes that the fullest GPU has left."""
        free, _, reserved, allocated = runtime.memory(torch, self._device)
        return min(ranks.share(free + reserved - allocated))  # type: ignore[no-any-return]

    def _shard_unless_it_fits(self, model: Any, move: Callable[[Any], Any]) -> None:
        weights = [each for each in model.parameters() if each.is_cpu and not is_sliced(each)]
        if sum(each.nbytes for each in weights) < _WORTH_ASKING:
            return
        probe = torch.nn.Module()
        probe.register_buffer("sample", torch.empty(0, dtype=weights[0].dtype, device="cpu"))
        if (moved := move(probe).sample).device == self._device:
            need = sum(each.numel() for each in weights) * moved.itemsize
            if need > (room := self._room()):
                self._turn_on()
                self._say(f"The weights of `{type(model).__name__}` need {text.size(need)}", room)

    def _shard_unless_it_trains_whole(self, model: Any) -> None:
        on_gpu = [each for each in model.parameters() if not each.is_cpu and each.requires_grad]
        if (size := sum(each.nbytes for each in on_gpu)) < _WORTH_ASKING:
            return
        if _MARGIN * _MOST_COPIES * size <= (room := self._room()):
            return
        need = int(_MARGIN * max(ranks.share(_still_needed(on_gpu))))
        if need > room:
            self._turn_on()
            words = f"The gradients and optimizer state of `{type(model).__name__}` need"
            self._say(f"{words} {text.size(need)}", room)

    def _say(self, what: str, room: int) -> None:
        self._notify(
            f"--auto: {what}, and a GPU has {text.size(room)} left. So the model is "
            f"sharded over {ranks.count} GPUs, as with `--shard`."
        )

    def _load(self, load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_one_place = map_location is None or isinstance(map_location, str | torch.device)
        if not (is_one_place and _is_cells_own_code()):
            return load(f, map_location, *args, **kwargs)
        own = {each.shape for each in list(self._tensor.parameters.values())}
        shapes = own.intersection(*ranks.share(own))  # a rank may still have garbage
        return saving.load(shapes, load, f, map_location, *args, **kwargs)

    def _loading(self, load: Any) -> Any:
        @functools.wraps(load.__func__)
        def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
            asked, read = kwargs.get("device_map"), functools.partial(load.__func__, cls, *args)
            is_for_gpu = asked not in (None, {}) and names_only_gpus(asked)
            is_moved = is_for_gpu and not kwargs.get("quantization_config")
            if not (_is_cells_own_code() and (is_moved or self._is_on)):
                return read(**kwargs)
            if not self._is_on:
                try:
                    with _making_at_most(room := self._room()):
                        return read(**kwargs)
                except _TooLarge:
                    self._turn_on()
                    self._say(f"The weights of `{cls.__name__}` do not fit", room)
            return self._load_in_slices(read, kwargs, is_moved)

        return classmethod(from_pretrained)

    def _load_in_slices(self, read: Any, options: dict[str, Any], is_moved: bool) -> Any:
        """transformers would reserve the whole model's memory, or offload what does not fit."""
        # Its threads would read ahead, so that each rank held a copy on the host.
        with (
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            mock.patch.object(self, "_is_loading", True),
        ):
            made = read(**options | ({"device_map": None} if is_moved else {}))
        if is_moved:
            (made[0] if type(made) is tuple else made).to(self._device)
        return made


class _TooLarge(BaseException):
    """No Exception, since the library must not handle it."""


def _making_at_most(room: int) -> Any:
    """transformers builds a model without data first, so its size is known before it is read."""
    counted, total = set[tuple[int, str]](), 0

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        if parameter is not None and (id(module), name) not in counted:
            counted.add((id(module), name))
            if (total := total + parameter.nbytes) > room:
                raise _TooLarge

    return register_module_parameter_registration_hook(count)


def _is_cells_own_code() -> bool:
    return ranks.are_together() and can_split_now() and not autograd.is_in_backward()


def _stays_whole(module: Any) -> bool:
    """cuDNN and TorchScript hold such weights themselves, and FSDP has no sparse gradients."""
    is_scripted = any(each.__name__ == "ScriptModule" for each in type(module).__mro__)
    has_sparse = getattr(module, "sparse", None) is True
    return is_scripted or has_sparse or isinstance(module, torch.nn.RNNBase)


def _still_needed(weights: list[Any]) -> int:
    """The bytes that training these weights will take, beside what it has taken."""
    ids, moments = set(map(id, weights)), {}
    for optimizer in training.all_optimizers():
        # Another library's optimizer may keep its state in 8 bits, or on the host.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        for group in optimizer.param_groups if is_torchs else ():
            count = training.moments_in(group)
            for each in (it for it in group["params"] if id(it) in ids):
                has_temporary = count > 0 and not group.get("fused")
                moments[id(each)] = count * (each not in optimizer.state) + has_temporary
    return sum(it.nbytes * (1 + (it.grad is None) + moments.get(id(it), 0)) for it in weights)
