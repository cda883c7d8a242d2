"""Objects of which an adapter lets only some attributes travel."""

import sys
from typing import Any

from nb_ddp.compat import adapters
from nb_ddp.compat.adapters.base import ONE_PROCESS, travellers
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


def _is_rank() -> bool:
    return "nb_ddp.rank.worker" in sys.modules


class Traveller(Instance):
    """A framework's object that is set up for one device. A rank's adapter fits it to each cell.

    One that a rank has made, or has fitted to the process group, stays there.
    """

    def capture(self, obj: Any) -> Capture:
        if not _is_rank():
            travellers[id(obj)] = obj
        elif id(obj) not in travellers:
            raise Bound(ONE_PROCESS)
        return super().capture(obj)

    def create(self, content: Content, receiver: Receiver) -> Any:
        made = super().create(content, receiver)
        travellers[id(made)] = made
        return made


class TrainingArguments(Traveller, Adapted):
    """The kernel's say "rank 0 of 1", which must not travel."""


class StoodFor(Reduced):
    def recipe(self, obj: Any) -> tuple[Any, ...]:
        return adapters.stand_in(type(obj)), ()


def kind_of_bound(why: str, obj: Any) -> Kind:
    if adapters.is_loose(obj):
        return _PLAIN
    if adapters.is_for_one_device(type(obj)) and not vars(obj).get("deepspeed"):
        return _ARGUMENTS if adapters.has_view(type(obj)) else _TRAVELLER
    if adapters.stand_in(type(obj)) and not _is_rank():
        return _STOOD_FOR
    raise Bound(why)


def kind_for(cls: type) -> Kind | None:
    return _ADAPTED if adapters.has_view(cls) else None


_ADAPTED, _TRAVELLER, _ARGUMENTS = Adapted(), Traveller(), TrainingArguments()
_PLAIN, _STOOD_FOR = Instance(), StoodFor()
