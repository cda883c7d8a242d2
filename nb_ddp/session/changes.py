"""What a run in the background may change, and whether an ordinary cell would read any of it."""

import ast
import builtins
import os
import sys
from collections import deque
from collections.abc import Collection, Iterator
from functools import cached_property
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nb_ddp.base import sources
from nb_ddp.compat import training
from nb_ddp.model import mutations, names
from nb_ddp.state import reach

_CONTAINERS = (list, dict, set, deque, bytearray)
_READS_A_FILE = ("load", "read", "from_pretrained", "from_file", "imread", "safe_open")


class Changes:
    def __init__(
        self,
        source: str,
        namespace: dict[str, Any],
        only: Collection[str] | None = None,
    ) -> None:
        """If not all variables come back from the run, `only` names those that do."""
        self._tree = sources.parse(source)
        try:
            code = compile(self._tree, "<run>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
            self._used = names.usage(code)
        except SyntaxError:  # the run itself will report the error
            self._used = names.NOTHING
        self._namespace, self._only = namespace, only

    def read_by(self, reads: Collection[str], tree: ast.AST, replaced: set[str]) -> list[str]:
        """Returns the variables and files that a cell reads and the run may change.

        `replaced` names the variables that the kernel has assigned since the run began.
        """
        reached, objects = reach(reads, self._namespace, without=_read_only())
        found = reached & self._assigned - replaced
        found |= {name for name, held in self._objects.items() if not held.isdisjoint(objects)}
        trees = [tree, *_notebook_code(objects.values())]
        if any(word.startswith(_READS_A_FILE) for each in trees for word in mutations.words(each)):
            values = (self._namespace.get(name) for name in reached)
            paths = {*_texts(values), *(it for each in trees for it in mutations.texts(each))}
            found |= {it for it in self._files if any(_is_within(path, it) for path in paths)}
        return sorted(map(_spelled, found))

    @cached_property
    def _reached(self) -> tuple[set[str], list[FunctionType]]:
        reached, objects = reach(self._used.reads, self._namespace, without=_read_only())
        return reached, [it for it in objects.values() if _is_notebooks(it)]

    @cached_property
    def _trees(self) -> list[ast.AST]:
        return [self._tree, *_notebook_code(self._reached[1])]

    @cached_property
    def _assigned(self) -> set[str]:
        found = set(self._used.writes).union(
            *(names.usage(function.__code__).writes for function in self._reached[1])
        )
        found -= mutations.imported(self._tree) & {*self._namespace, *vars(builtins)}
        found -= {*names.RANK_NAMES, names.VALUE, "_"}
        return found if self._only is None else found & {*self._only}

    @cached_property
    def _objects(self) -> dict[str, set[int]]:
        """The ids of the objects that the run may change, for each variable that it reads.

        Only ids are kept, because holding an object's `__dict__` would count as a change to it.
        """
        namespace, found = self._namespace, {}
        written = mutations.written(self._trees, namespace)
        for name in self._reached[0] & namespace.keys():
            if self._only is not None and name not in self._only:
                continue
            value = namespace[name]
            skipped = (FunctionType, ModuleType, type, *(() if name in written else _read_only()))
            start = [vars(value)] if name in written and isinstance(value, type) else [value]
            inside = reach((), namespace, also=start, without=skipped)[1]
            is_data = all(map(_is_data, inside.values()))
            if name in written or name == names.CALL or not is_data:
                found[name] = {key for key, it in inside.items() if _is_mutable(it)}
                found[name] |= {id(value)} if isinstance(value, type) and inside else set()
        return {name: held for name, held in found.items() if held}

    @cached_property
    def _files(self) -> set[str]:
        targets = [it for tree in self._trees for it in mutations.saved(tree)]
        nodes = [it for target in targets for it in ast.walk(target)]
        values = (self._namespace.get(it.id) for it in nodes if isinstance(it, ast.Name))
        return {*_texts(values), *(it for target in targets for it in mutations.texts(target))}


def _spelled(name: str) -> str:
    return "args" if name == names.CALL else name


def _read_only() -> tuple[type, ...]:
    data = sys.modules.get("torch.utils.data")
    return (data.Dataset, data.DataLoader, data.Sampler) if data else ()


def _is_notebooks(value: Any) -> bool:
    return type(value) is FunctionType and value.__module__ == "__main__"


def _notebook_code(objects: Any) -> Iterator[ast.AST]:
    for each in filter(_is_notebooks, objects):
        yield from sources.statements_of(each.__code__)


def _is_data(value: Any) -> bool:
    """Whether the value changes only where code visibly writes to it, and not in its methods."""
    cls = type(value)
    if "torch" in sys.modules and training.is_trained(value):
        return False
    is_array = cls.__module__.partition(".")[0] in ("torch", "numpy", "pandas", "pathlib")
    is_record = cls is SimpleNamespace or hasattr(cls, "__dataclass_fields__")
    return is_array or is_record or not _is_mutable(value) or issubclass(cls, _CONTAINERS)


def _is_mutable(value: Any) -> bool:
    cls = type(value)
    has_attributes = bool(cls.__dictoffset__) and not issubclass(cls, os.PathLike)
    return has_attributes or issubclass(cls, _CONTAINERS) or cls.__name__ == "ndarray"


def _texts(values: Any) -> Iterator[str]:
    paths = (os.fspath(it) for it in values if isinstance(it, str | os.PathLike))
    return (str(it) for it in paths if len(it) < 4096)


def _is_within(read: str, written: str) -> bool:
    """Whether the paths overlap. Either may be a folder, and `written` the start of a file name."""
    read, written = os.path.normpath(read), os.path.normpath(written)
    return len(written) > 2 and (read.startswith(written) or written.startswith(read + os.sep))
