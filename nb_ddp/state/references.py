"""Point everything that holds one object at another, for objects that cannot change in place."""

import gc
import sys
import types
from typing import Any

from nb_ddp.base.raw import attributes
from nb_ddp.state.reachable import reach


def swap(pairs: list[tuple[Any, Any]], namespace: dict[str, Any]) -> None:
    """Replace each old object by its new one in containers, closures, defaults and attributes."""
    if not pairs:
        return
    successors = {id(old): new for old, new in pairs}
    holders = gc.get_referrers(*(old for old, _ in pairs))
    # The garbage collector does not track a dict or tuple that holds only untracked objects.
    _, reachable = reach(namespace, namespace)
    containers = (each for each in reachable.values() if type(each) is dict or type(each) is tuple)
    untracked = [each for each in containers if not gc.is_tracked(each)]
    tuples = []
    for holder in (*holders, *untracked):
        if type(holder) is not tuple:
            _rewrite(holder, successors)
        elif id(holder) in reachable and not successors.keys().isdisjoint(map(id, holder)):
            tuples.append(holder)
    rebuilt = {id(old): tuple(successors.get(id(item), item) for item in old) for old in tuples}
    for holder in gc.get_referrers(*tuples) if tuples else ():
        if holder is not tuples:
            _rewrite(holder, rebuilt)


def swap_everywhere(pairs: list[tuple[Any, Any]], namespace: dict[str, Any]) -> None:
    """Like `swap`, but also covers modules' tables of process groups, and default arguments.

    torch's own `def all_reduce(..., group=group.WORLD)` holds the group from the time of import.
    """
    gc.unfreeze()  # a rank hides torch's own objects from the collector
    swap(pairs, namespace)
    kinds = {type(old) for old, _ in pairs}
    successors = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        for value in list(attributes(module).values()):
            if type(value) is dict and not gc.is_tracked(value):
                _rewrite(value, successors)
    for each in gc.get_objects():
        defaults = each.__defaults__ if type(each) is types.FunctionType else None
        if defaults and not kinds.isdisjoint(map(type, defaults)):
            each.__defaults__ = tuple(successors.get(id(value), value) for value in defaults)


def _rewrite(holder: Any, successors: dict[int, Any]) -> None:
    if issubclass(type(holder), list):
        for index, item in enumerate(holder):
            if id(item) in successors:
                list.__setitem__(holder, index, successors[id(item)])
    elif type(holder) is types.CellType:
        if id(holder.cell_contents) in successors:
            holder.cell_contents = successors[id(holder.cell_contents)]
    else:
        table = holder if issubclass(type(holder), dict) else attributes(holder)
        for key, value in list(dict.items(table)):
            if id(value) in successors:
                dict.__setitem__(table, key, successors[id(value)])
