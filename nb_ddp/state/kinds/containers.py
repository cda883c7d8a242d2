"""Values, built-in containers, and instances whose whole state is their `__dict__`."""

import contextlib
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.base.raw import identities
from nb_ddp.compat.adapters.sharding import is_sharding_hook
from nb_ddp.state.kinds.base import EVERY_PART, FEW, Capture, Content, Keyed, Kind, Parts
from nb_ddp.state.receiver import Receiver


def text_size(parts: Sequence[Any]) -> int:
    """The length of the strings and bytes among these, and in tuples of them."""
    size = 0
    if len(parts) > FEW:
        for each in {str, bytes, tuple, frozenset} & set(map(type, parts)):
            found = filter(each.__instancecheck__, parts)
            is_text = each in (str, bytes)
            size += sum(map(len, found)) if is_text else text_size([*chain.from_iterable(found)])
        return size
    for part in parts:
        if (cls := type(part)) is str or cls is bytes:
            size += len(part)
        elif cls is tuple or cls is frozenset:
            size += text_size(tuple(part))
    return size


class Value(Kind):
    """An immutable value that a variable names. Inside another object, it gets no node."""

    portable = True

    def capture(self, obj: Any) -> Capture:
        return (), text_size((obj,))

    def size(self, stamp: Any) -> int:
        return int(stamp)

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        return obj

    def create(self, content: Content, receiver: Receiver) -> Any:
        return content.payload


class Frozen(Kind):
    """A tuple or frozenset that holds something mutable."""

    head = EVERY_PART

    def capture(self, obj: Any) -> Capture:
        return tuple(obj), type(obj)

    def create(self, content: Content, receiver: Receiver) -> Any:
        return content.stamp(content.parts)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return f"[{index}]"


class Collection(Kind):
    """A list or a set."""

    def glance(self, obj: Any) -> bytes:
        return identities(list(obj))

    def capture(self, obj: Any) -> Capture:
        return tuple(obj), type(obj)

    def create(self, content: Content, receiver: Receiver) -> Any:
        return content.stamp()

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        (obj.extend if type(obj) is list else obj.update)(content.parts)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        content.parts = receiver.rewrapped(obj, content.parts)
        obj.clear()
        self.fill(obj, content, receiver)
        return obj

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return f"[{index}]"


class Mapping(Keyed):
    """A dict, an OrderedDict with its attributes, or a defaultdict with its factory."""

    head = 2
    needed = 1  # a factory may be the dict's own method

    def glance(self, obj: Any) -> bytes | None:
        if type(obj) is OrderedDict:
            return None
        return identities([getattr(obj, "default_factory", None), *obj, *obj.values()])

    def capture(self, obj: Any) -> Capture:
        cls = type(obj)
        extra = None
        if cls is not dict:
            extra = obj.default_factory if cls is defaultdict else vars(obj) or None
        if cls is OrderedDict and obj and "torch.distributed.tensor" in sys.modules:
            obj = {key: value for key, value in obj.items() if not is_sharding_hook(value)}
        return (cls, extra, *obj, *obj.values()), None

    def table(self, obj: Any) -> dict[Any, Any]:
        return obj  # type: ignore[no-any-return]

    def set_head(self, obj: Any, head: list[Any], receiver: Receiver) -> None:
        if type(obj) is defaultdict:
            obj.default_factory = head[1]
        elif type(obj) is OrderedDict and head[1] is not None:
            obj.__dict__ = head[1]

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        is_rewritten = type(obj) is OrderedDict and content.removed is None
        own = {k: v for k, v in obj.items() if is_sharding_hook(v)} if is_rewritten else {}
        super().update(obj, content, receiver).update(own)
        return obj

    def create(self, content: Content, receiver: Receiver) -> Any:
        return content.parts[0]()

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        self.set_head(obj, content.parts[:2], receiver)
        super().fill(obj, content, receiver)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        slot = self.slot(parts, index)
        return f"[{slot[1]!r}]" if isinstance(slot, tuple) and slot[0] == "key" else "[...]"


class Instance(Keyed):
    head = 1

    def capture(self, obj: Any) -> Capture:
        # The dict has another reference, as after `cfg = vars(args)`, so it needs its own node.
        if sys.getrefcount(vars(obj)) > 2:
            return (type(obj), *vars(obj), "__dict__", *vars(obj).values(), vars(obj)), None
        state = vars(obj)
        return (type(obj), *state, *state.values()), None

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        super().fill(obj, content, receiver)
        _share_dict(obj)

    def update(self, obj: Any, content: Content, receiver: Receiver) -> Any:
        _share_dict(super().update(obj, content, receiver))
        return obj

    def create(self, content: Content, receiver: Receiver) -> Any:
        cls = content.parts[0]
        return cls.__new__(cls) if cls.__module__ == "types" else object.__new__(cls)

    def set_head(self, obj: Any, head: list[Any], receiver: Receiver) -> None:
        if type(obj) is not head[0]:
            object.__setattr__(obj, "__class__", head[0])


def _share_dict(obj: Any) -> None:
    if (shared := vars(obj).pop("__dict__", None)) is not None:
        # A SimpleNamespace's `__dict__` cannot be replaced.
        with contextlib.suppress(AttributeError):
            object.__setattr__(obj, "__dict__", shared)


class ModuleGlobal(Instance):
    """An instance that is also a module's global, such as its settings. The global is updated."""

    def capture(self, obj: Any) -> Capture:
        module = sys.modules[type(obj).__module__]
        name = next((name for name, value in vars(module).items() if value is obj), "")
        return super().capture(obj)[0], name

    def create(self, content: Content, receiver: Receiver) -> Any:
        cls = content.parts[0]
        own = getattr(sys.modules.get(cls.__module__), content.stamp, None)
        return own if type(own) is cls else super().create(content, receiver)
