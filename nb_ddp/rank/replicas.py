"""DDP wrappers and optimizers in a rank that lives on after its cells."""

import gc
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nb_ddp.rank import internals
from nb_ddp.rank.patching import around
from nb_ddp.rank.signed import Courier
from nb_ddp.state import placement, wrappers

Key = tuple[str, int]


class Replicas:
    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._wrappers: weakref.WeakKeyDictionary[Any, Key] = weakref.WeakKeyDictionary()
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self._placed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._made: dict[str, int] = {}
        around(DistributedDataParallel, "__init__")(self._wrap_once)
        around(torch, "compile")(_compile_once)
        register_optimizer_step_pre_hook(self._before_step)

    def begin_cell(self) -> None:
        self._used.clear()
        self._placed.clear()

    def note_training(self, wrapper: Any) -> None:
        self._used.add(wrapper)

    def _wrap_once(self, init: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        """Running `model = DDP(model)` again replaces the wrapper."""
        for layer in wrappers.layers(module):
            if isinstance(layer, DistributedDataParallel):
                module = layer.module
        init(wrapper, module, *args, **kwargs)
        # Members of a group build their wrappers together, so the count names one on them all.
        group = wrapper.process_group.group_name
        self._made[group] = self._made.get(group, 0) + 1
        self._wrappers[wrapper] = (group, self._made[group])

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or optimizer in self._placed:
            return
        self._placed.add(optimizer)
        # State that came from the kernel is on the CPU, wherever the model has moved since.
        for tensor, parameter in placement.optimizer_state(optimizer):
            if parameter.is_cuda and tensor.is_cpu:
                tensor.data = tensor.data.to(parameter.device)

    def repair(self) -> bool:
        """After a cell that stopped half-way: make the wrappers work, and their replicas equal.

        One rank may have taken an optimizer step that another has not, and DDP averages only
        gradients, so the two would never meet again. Returns whether any state was copied.
        """
        groups = internals.live_groups()
        mine = {key: w for w, key in self._wrappers.items() if key[0] in groups}
        trained = [key for key, wrapper in mine.items() if wrapper in self._used]
        reports = self._courier.all_gather((list(mine), trained, self._made))
        for _, _, made in reports:
            self._made |= {g: max(count, self._made.get(g, 0)) for g, count in made.items()}
        copied = False
        for key, wrapper in sorted(mine.items()):
            members = internals.members(wrapper.process_group)
            internals.rebuild_reducer(wrapper)
            everywhere = all(key in reports[rank][0] for rank in members)
            if len(members) > 1 and everywhere and any(key in reports[r][1] for r in members):
                self._copy_first_replica(wrapper, members)
                copied = True
        return copied

    def _copy_first_replica(self, wrapper: Any, members: tuple[int, ...]) -> None:
        group, parameters = wrapper.process_group, internals.synced_parameters(wrapper)
        for parameter in parameters:
            values = parameter.data.contiguous()
            dist.broadcast(values, members[0], group)
            parameter.data.copy_(values)
        steppers = self._steppers(parameters)
        everyone = self._courier.all_gather(list(steppers), group)
        # A sharded optimizer owns other parameters on each rank, so its key is not common.
        for key in sorted(set.intersection(*map(set, everyone))):
            is_first = dist.get_rank() == members[0]
            own = _on_cpu(steppers[key].state_dict()) if is_first else None
            state = self._courier.broadcast(own, members[0], group)
            if not is_first:
                steppers[key].load_state_dict(state)

    def _steppers(self, parameters: list[Any]) -> dict[tuple[Any, ...], Any]:
        """The optimizers of these parameters and their schedulers, keyed alike on every rank."""
        position = {id(parameter): index for index, parameter in enumerate(parameters)}
        found: dict[tuple[Any, ...], list[Any]] = {}
        schedules = torch.optim.lr_scheduler.LRScheduler
        everything = [
            obj
            for obj in gc.get_objects()
            if issubclass(type(obj), schedules | torch.optim.Optimizer)
        ]
        for stepper in everything:
            optimizer: Any = (
                getattr(stepper, "optimizer", None) if isinstance(stepper, schedules) else stepper
            )
            if not hasattr(optimizer, "param_groups") or _is_wrapper(optimizer):
                continue
            owned = [
                position.get(id(p)) for group in optimizer.param_groups for p in group["params"]
            ]
            if owned and None not in owned:
                found.setdefault((type(stepper).__name__, *owned), []).append((stepper, optimizer))
        # Where several are alike, only one that has stepped in this cell can be told apart.
        chosen = {
            key: [s for s, optimizer in alike if len(alike) == 1 or optimizer in self._placed]
            for key, alike in found.items()
        }
        return {key: steppers[0] for key, steppers in chosen.items() if len(steppers) == 1}


def _is_wrapper(optimizer: Any) -> bool:
    return any(isinstance(held, torch.optim.Optimizer) for held in vars(optimizer).values())


def _on_cpu(state: Any) -> Any:
    """A pickled GPU tensor would open the sender's GPU in every receiver."""
    if isinstance(state, torch.Tensor):
        return state.cpu()
    if type(state) is dict:
        return {key: _on_cpu(value) for key, value in state.items()}
    return [_on_cpu(item) for item in state] if type(state) is list else state


def _compile_once(compile: Any, model: Any = None, **options: Any) -> Any:
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo and isinstance(model, dynamo.OptimizedModule):
        model = model._orig_mod
    return compile(model, **options)
