"""Preserves the attributes that `__getstate__` leaves out, when an object is updated in place.

They never arrive, and must not be lost. But one that is derived from the state must not stay stale
either. The class's bytecode tells which case applies.
"""

import contextlib
import dis
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_DATA = (int, float, str, bytes, tuple, list, dict, set, frozenset)
_MAKERS = ("__init__", "__getstate__", "__setstate__")


def set_aside(obj: Any, senders: Collection[str]) -> dict[str, Any]:
    """Returns the attributes to preserve, and drops caches. Call it before writing a new state.

    `senders` are the attribute names of the other side's object.
    """
    left_out = _left_out(obj, senders)
    for name, value in list(left_out.items()):
        is_data = isinstance(value, _DATA) or hasattr(value, "__array__")
        if name.startswith("_") and is_data and _is_a_cache(type(obj), name):
            del left_out[name], vars(obj)[name]
    return left_out


def put_back(obj: Any, left_out: dict[str, Any], state: Any) -> None:
    for name, value in left_out.items():
        if _is_blank(obj, name, state) or _has_its_default(obj, name, state):
            vars(obj)[name] = value


def _left_out(obj: Any, senders: Collection[str]) -> dict[str, Any]:
    """The attributes that `__getstate__` drops, or sets to None."""
    has_own = any("__getstate__" in vars(base) for base in type(obj).__mro__[:-1])
    if not (has_own and hasattr(obj, "__dict__")):
        return {}
    state = None
    with contextlib.suppress(Exception):  # a GradScaler refuses in the middle of a step
        state = obj.__getstate__()
    own = dict(vars(obj))
    for name, value in _named_in(state, own.values()):
        if own.get(name) is value is not None:
            del own[name]
    state = state[0] if isinstance(state, tuple) and state else state
    if not isinstance(state, dict):
        return {name: value for name, value in own.items() if name not in senders}
    kept = set(map(id, state.values()))
    return {
        name: value
        for name, value in own.items()
        if state.get(name) is None and value is not None and id(value) not in kept
    }


def _methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    for owner in cls.__mro__:
        for name, value in vars(owner).items():
            parts = (value.fget, value.fset) if isinstance(value, property) else (value,)
            yield from ((name, it.__code__) for it in parts if type(it) is FunctionType)


def _uses(code: CodeType, name: str) -> Iterator[str]:
    """Yields `constant`, `computed`, `added to`, `cleared` or `read` for each use of `name`."""
    steps = list(dis.get_instructions(code)) if name in code.co_names else []
    for index, step in enumerate(steps):
        if step.argval != name:
            continue
        if step.opname == "STORE_ATTR":
            source = steps[index - 2]
            is_constant = source.opname in ("LOAD_CONST", "LOAD_SMALL_INT") or (
                source.opname.startswith("BUILD_") and not source.arg
            )
            is_added_to = steps[index - 1].opname == "SWAP"
            yield "added to" if is_added_to else "constant" if is_constant else "computed"
        else:
            is_cleared = step.opname == "DELETE_ATTR" or steps[index + 1].argval in ("clear", "pop")
            yield "cleared" if is_cleared else "read"


def _is_a_cache(cls: type, name: str) -> bool:
    """Whether the class replaces or empties the attribute, as it may have on the other side."""
    methods = [code for method, code in _methods(cls) if method not in _MAKERS]
    is_by_text = any(name in code.co_consts for code in methods)  # as in `vars(self).pop("_x")`
    uses = {use for code in methods for use in _uses(code, name)}
    is_lazy = hasattr(getattr(cls, name, None), "__get__")
    return is_by_text or is_lazy or ("added to" not in uses and bool(uses - {"read"}))


def _is_blank(obj: Any, name: str, state: Any) -> bool:
    """Whether `__setstate__` has only emptied the attribute, and not derived it from the state."""
    value = vars(obj).get(name)
    if value is None or not isinstance(value, _DATA) or value:
        return value is None
    parts = state.values() if isinstance(state, dict) else [state]
    code = getattr(getattr(type(obj), "__setstate__", None), "__code__", None)
    has_empty_source = any(isinstance(each, _DATA) and not each for each in parts)
    return not (has_empty_source and code and "computed" in _uses(code, name))


def _has_its_default(obj: Any, name: str, state: Any) -> bool:
    """Whether `__setstate__` sets it to a constant, or calls `__init__()`, and does no more."""
    if not isinstance(state, dict) or state.get(name) is not None:
        return False
    methods, uses = list(_methods(type(obj))), set[str]()
    todo, seen = ["__setstate__"], {"__setstate__"}
    while todo:
        called = todo.pop()
        for code in (code for method, code in methods if method == called):
            is_fresh = _calls_bare_init(code)
            new = set(code.co_names) - seen - ({"__init__"} if is_fresh else set())
            todo, seen = [*todo, *new], seen | new
            uses.update(_uses(code, name), ["constant"] * is_fresh)
    return uses == {"constant"}


def _calls_bare_init(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    calls = (steps[index + 1] for index, it in enumerate(steps) if it.argval == "__init__")
    return any(each.opname.endswith("CALL") and not each.arg for each in calls)


def _named_in(state: Any, own: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the (name, value) pairs in a pickled state, however deeply they are nested."""
    for holder in holders([state], list(own)).values():
        pairs = holder.items() if type(holder) is dict else holder if type(holder) is list else ()
        for pair in pairs:
            if type(pair) is tuple and len(pair) == 2 and type(pair[0]) is str:
                yield pair


def holders(parts: Any, own: list[Any]) -> dict[int, Any]:
    """The containers and arrays in a state, by id, other than `own`."""
    found: dict[int, Any] = {}
    known, todo = set(map(id, own)), list(parts)
    while todo:
        part = todo.pop()
        is_container = type(part) in (list, dict, set, tuple)
        if id(part) not in known and (is_container or hasattr(type(part), "__array__")):
            known.add(id(part))
            found |= {} if type(part) is tuple else {id(part): part}
            todo += (part.values() if type(part) is dict else part) if is_container else ()
    return found
