"""DDP wrappers and optimizers in a rank that lives on after its cells."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import wrapt
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import patches, taken_apart, training, wrappers
from nb_ddp.compat.internals import groups, modules, tensors
from nb_ddp.model.protocol import Progress
from nb_ddp.rank import events, stacks
from nb_ddp.rank.events import Order
from nb_ddp.rank.training import resync
from nb_ddp.rank.training.object_gather import ObjectGather


class Replica(NamedTuple):
    """A model that DDP has wrapped. It outlives a wrapper that was local to a function."""

    group: str
    number: int
    """The ranks of a group build their wrappers in one order, so the number is the same on all."""
    members: tuple[int, ...]
    ignored: frozenset[str]


class Report(NamedTuple):
    replicas: list[Replica]
    trained: list[Replica]
    made: dict[str, int]


class Replicas:
    def __init__(self, gather: ObjectGather, device: torch.device) -> None:
        self._gather = gather
        self._device = device
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._models: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
        self._at_wrapping: weakref.WeakKeyDictionary[Any, dict[int, bool]]
        self._at_wrapping = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakKeyDictionary[Any, bool | None] = weakref.WeakKeyDictionary()
        """This cell's optimizers, and what `is_replicated` has found."""
        self._made: dict[str, int] = {}
        self._latest: Any = None
        self._latest_wrapper: Callable[[], Any] = lambda: None
        self._sharded: list[weakref.ref[Any]] = []
        self._under_fsdp: weakref.WeakSet[Any] = weakref.WeakSet()
        wrapt.register_post_import_hook(
            lambda _: patches.FULLY_SHARD.wrap(self._note_fsdp), patches.FULLY_SHARD.module
        )
        patches.EMPTY_CACHE.wrap(self._empty_cache)
        register_module_parameter_registration_hook(self._let_go)
        events.DDP_INIT.subscribe(Order.RECOVERY, self._wrap_once)
        events.DDP_FORWARD.subscribe(Order.RECOVERY, self._note_training)
        patches.COMPILE.wrap(_compile_once)
        events.OTHER_OPTIMIZER.subscribe(Order.RECOVERY, self._note_optimizer)

    def begin_cell(self) -> None:
        self._trained.clear()
        self._sharded.clear()
        self._stepped.clear()

    def _note_training(self, call: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        is_noted = self._latest is not None and self._latest_wrapper() is wrapper
        if not is_noted and torch.is_grad_enabled():
            self._latest, self._latest_wrapper = wrapper.module, weakref.ref(wrapper)
            self._trained.add(wrapper.module)
        return call(wrapper, *args, **kwargs)

    def _note_fsdp(self, shard: Any, module: Any, **options: Any) -> Any:
        self._under_fsdp.update(module if isinstance(module, list) else [module])
        return shard(module, **options)

    def _let_go(self, *_: object) -> None:
        """The latest model outlives its function, unless the cell needs the memory for another."""
        self._latest = None

    def _empty_cache(self, empty: Any) -> None:
        self._let_go()
        empty()

    def end_cell(self) -> list[Any]:
        """Returns the models that the cell has trained and that still exist, sharded ones first."""
        sharded = [model for each in self._sharded if (model := each()) is not None]
        trained, self._latest = [*sharded, *self.trained], None
        return trained

    @property
    def trained(self) -> list[Any]:
        """The models that this cell has trained under DDP."""
        return list(self._trained)

    def shared_with(self, rank: int) -> list[Any]:
        """The trained models that have a replica on that rank."""
        return [m for m in self._trained if m in self._models and rank in self._models[m].members]

    def _wrap_once(self, init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        """Running `model = DDP(model)` again replaces the wrapper."""
        for layer in wrappers.layers(module):
            if isinstance(layer, DistributedDataParallel):
                module = layer.module
        taken_apart.put_together(module)
        init(wrapper, module, *args, **kwargs)
        self._wrappers.add(wrapper)
        self._note(wrapper.module, wrapper.process_group, frozenset(wrapper.parameters_to_ignore))

    def adopt(self, model: Any) -> None:
        """Follows a model whose gradients a feature averages without a DDP wrapper."""
        sharded = (name for name, each in model.named_parameters() if tensors.is_divided(each))
        self._note(model, torch.distributed.group.WORLD, frozenset(sharded))
        self._trained.add(model)
        self._latest = model

    def _note(self, model: Any, group: Any, ignored: frozenset[str]) -> None:
        number = self._made[group.group_name] = self._made.get(group.group_name, 0) + 1
        self._models[model] = Replica(group.group_name, number, groups.members(group), ignored)
        self._note_reduced(model)

    def _note_reduced(self, model: Any) -> None:
        self._at_wrapping[model] = {id(each): each.requires_grad for each in model.parameters()}

    def is_wrapped(self, layers: list[Any]) -> bool:
        return not set(map(id, self._models)).isdisjoint(map(id, layers))

    def roles(self) -> dict[int, tuple[str, tuple[int, ...]]]:
        """What DDP does with each parameter, by its id and as in `notes.Parameter`."""
        found = {}
        # A model that this cell trains has the last word on a parameter that two of them share.
        for model in sorted(self._models, key=lambda each: each in self._trained):
            replica, was = self._models[model], self._at_wrapping[model]
            for name, each in model.named_parameters():
                role = {True: "reduced", False: "unfrozen", None: "added"}[was.get(id(each))]
                found[id(each)] = "sharded" if name in replica.ignored else role, replica.members
        return found

    def is_replicated(self, optimizer: Any) -> bool:
        """Whether a recovery could take all of its weights from another rank."""
        if (known := self._stepped.get(optimizer)) is None:
            lone = {id(it) for it in training.parameters_of(optimizer) if it.requires_grad}
            for model, replica in list(self._models.items()):
                if model in self._trained and len(replica.members) > 1:
                    named = model.named_parameters()
                    lone -= {id(it) for name, it in named if name not in replica.ignored}
            known = self._stepped[optimizer] = not lone
        return known

    def _note_optimizer(self, optimizer: Any) -> None:
        if optimizer in self._stepped:
            return
        self._stepped[optimizer] = None
        if not events.DDP_FORWARD.is_available():  # nothing else says which models are trained
            owned = set(map(id, training.parameters_of(optimizer)))
            self._trained.update(m for m in self._models if owned & set(map(id, m.parameters())))
        if any(map(tensors.is_divided, training.parameters_of(optimizer))):
            self._note_sharded(optimizer)
        # State that came from the kernel is on the CPU, wherever the model has moved since.
        for tensor, parameter in training.optimizer_state(optimizer):
            if tensor.is_cpu and not parameter.is_cpu:
                tensor.data = tensor.data.to(parameter.device)

    def _note_sharded(self, optimizer: Any) -> None:
        """A sharded model has no DDP wrapper, so it is looked for in the loop's variables."""
        owned = set(map(id, training.parameters_of(optimizer)))
        frames = (
            it for it in stacks.outward(sys._getframe()) if is_users_file(it.f_code.co_filename)
        )
        parts = (
            it for frame in frames for it in training.parts_of(stacks.locals_of(frame)).values()
        )
        models = [each for each in parts if isinstance(each, torch.nn.Module)]
        models = [each for each in models if not owned.isdisjoint(map(id, each.parameters()))]
        model = max(models, key=lambda each: len([*each.parameters()]), default=None)
        if model is not None and not any(each() is model for each in self._sharded):
            self._sharded.append(weakref.ref(model))
            self._latest = model

    def drop_gradients(self) -> bool:
        """The gradients of an abandoned step would otherwise be added to the next step's."""
        parts = *self._trained, *self._stepped, *self._under_fsdp
        held = [p for part in parts for p in training.parameters_of(part)]
        had_any = any(parameter.grad is not None for parameter in held)
        for parameter in held:
            parameter.grad = None
        return had_any

    def rebuild_wrappers(self) -> None:
        live = groups.live()
        for wrapper in list(self._wrappers):
            if wrapper.process_group.group_name in live:
                _rebuild_when_it_fits(wrapper)
                self._note_reduced(wrapper.module)

    def resync(self, progress: dict[int, Progress]) -> dict[int, set[int]]:
        """Make each trained model's replicas equal the best one, with optimizers and schedulers.

        One rank may have taken a step that another has not, and DDP averages only gradients, so
        the two would never meet again. Returns the ids of the copied parameters, by source.
        """
        live = groups.live()
        mine = {each: model for model, each in self._models.items() if each.group in live}
        trained = [each for each, model in mine.items() if model in self._trained]
        reports: list[Report] = self._gather.all_gather(Report(list(mine), trained, self._made))
        for report in reports:
            self._made |= {g: max(n, self._made.get(g, 0)) for g, n in report.made.items()}
        if not any(len(each.members) > 1 for report in reports for each in report.trained):
            return {}
        shared: dict[str, list[Any]] = defaultdict(list)
        for replica in sorted(mine, key=lambda each: each[:2]):
            peers = [reports[rank] for rank in replica.members]
            is_everywhere = len(peers) > 1 and all(replica in each.replicas for each in peers)
            if is_everywhere and any(replica in each.trained for each in peers):
                named = list(mine[replica].named_parameters())
                if any(progress[rank].is_damaged for rank in replica.members):
                    named += mine[replica].named_buffers()
                shared[replica.group] += [p for name, p in named if name not in replica.ignored]
        found = training.all_steppers() if shared else []
        copiers = {
            name: resync.Copier(live[name], progress, parameters, found, self._stepped)
            for name, parameters in shared.items()
        }
        offers = self._gather.all_gather({name: each.offer() for name, each in copiers.items()})
        copied: dict[int, set[int]] = defaultdict(set)
        for name, copier in copiers.items():
            copier.copy({rank: offers[rank][name] for rank in copier.members}, self._device)
            copied[copier.source] |= set(map(id, shared[name]))
        return copied


def _rebuild_when_it_fits(wrapper: Any) -> None:
    """NCCL may hold on to the old buckets for a while, on a GPU that has no room for two sets."""

    def rebuild(wrapper: Any, _inputs: Any) -> None:
        modules.rebuild_reducer(wrapper)
        hook.remove()

    if wrapper.reducer is None:  # it is retired, or waits for room already
        return
    try:
        modules.rebuild_reducer(wrapper)
    except torch.OutOfMemoryError:
        hook = wrapper.register_forward_pre_hook(rebuild)


def _compile_once(compile: Any, model: Any = None, *args: Any, **options: Any) -> Any:
    """Unwraps a compiled model first: compiling it again would return a bare function."""
    if isinstance(model, torch.nn.Module) and type(model).__name__ == "OptimizedModule":
        model = wrappers.unwrap_once(model, wrappers.wrapper_types())
    return compile(model, *args, **options)
