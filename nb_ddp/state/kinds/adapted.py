"""Objects of which an adapter lets only some attributes travel."""

import sys
import weakref
from typing import Any

from nb_ddp.compat import adapters
from nb_ddp.compat.adapters.base import ONE_PROCESS
from nb_ddp.compat.adapters.sharding import plain_class
from nb_ddp.state.kinds.base import Bound, Capture, Content, Kind
from nb_ddp.state.kinds.containers import Instance
from nb_ddp.state.kinds.reduced import Reduced
from nb_ddp.state.receiver import Receiver

_ABSENT = object()


class Adapted(Instance):
    def state(self, obj: Any) -> dict[str, Any]:
        return adapters.travelling_state(obj)

    def capture(self, obj: Any) -> Capture:
        state = self.state(obj)
        return (plain_class(type(obj)), *state, *state.values()), None

    def set_head(self, obj: Any, head: list[Any], receiver: Receiver) -> None:
        if plain_class(type(obj)) is not head[0]:
            super().set_head(obj, head, receiver)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        shown = self.state(obj)
        own = {key: v for key, v in vars(obj).items() if shown.get(key, _ABSENT) is not v}
        super().update(obj, content, receiver)
        vars(obj).update(own)
        return obj


_rebuilt: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_rank() -> bool:
    return "nb_ddp.rank.worker" in sys.modules


class TrainingArguments(Adapted):
    """The kernel's `TrainingArguments` say "rank 0 of 1", so each rank finds its devices again."""

    def capture(self, obj: Any) -> Capture:
        # Arguments that were created on a rank would initialize a GPU in the kernel, and
        # DeepSpeed's are filled in for one world size.
        if (_is_rank() and id(obj) not in _rebuilt) or getattr(obj, "deepspeed", None):
            raise Bound(ONE_PROCESS)
        return super().capture(obj)

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        super().fill(obj, content, receiver)
        _rebuilt[id(obj)] = obj
        _ = obj.device


class StoodFor(Reduced):
    def recipe(self, obj: Any) -> tuple[Any, ...]:
        return adapters.stand_in(type(obj)), ()


def kind_of_bound(why: str, obj: Any) -> Kind:
    if adapters.is_loose(obj):
        return _PLAIN
    if adapters.stand_in(type(obj)) and not _is_rank():
        return _STOOD_FOR
    raise Bound(why)


def kind_for(cls: type) -> Kind | None:
    if not adapters.has_view(cls):
        return None
    is_arguments = any(base.__name__ == "TrainingArguments" for base in cls.__mro__)
    return _TRAINING_ARGUMENTS if is_arguments else _ADAPTED


_ADAPTED, _TRAINING_ARGUMENTS = Adapted(), TrainingArguments()
_PLAIN, _STOOD_FOR = Instance(), StoodFor()
