"""Applies the entries of `patches.py`, and remembers those whose target is missing."""

import contextlib
import functools
import importlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import wrapt

from nb_ddp.compat import private

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])
_on_import: dict[str, list[Callable[[], object]]] = {}


@dataclass(frozen=True)
class Patch:
    module: str
    """The module's name, or `a|b` for a library that has two names."""
    paths: str
    """The module's attributes to patch, separated by spaces.

    `a|b` patches whichever of the two exist, and at least one must.
    """
    reason: str
    loss: str
    parameters: str = ""
    """The parameters that the target must have. A target that lacks any counts as missing."""

    def within(self, module: Any) -> "Patch":
        return replace(self, module=module.__name__)

    def _found(self) -> Iterator[list[tuple[Any, str]]]:
        for choices in self.paths.split():
            found = [it for path in choices.split("|") if (it := self._find(path))]
            if not found:
                private.missing.setdefault(self._absent_part(choices.partition("|")[0]), self.loss)
            yield found

    def targets(self) -> list[tuple[Any, str]]:
        """Each target that exists, as the object that holds it and the attribute's name."""
        return [each for found in self._found() for each in found]

    def _find(self, path: str) -> tuple[Any, str] | None:
        *steps, name = path.split(".")
        try:
            holder = functools.reduce(getattr, steps, importlib.import_module(self.module))
            target = getattr(holder, name)
        except (ImportError, AttributeError):
            return None
        known = inspect.signature(target).parameters.keys() if self.parameters else set()
        return (holder, name) if known >= set(self.parameters.split()) else None

    def _absent_part(self, path: str) -> str:
        """The name to report as missing. A missing class is named once, not for each method."""
        holder = path.rpartition(".")[0]
        is_holder_absent = holder and not replace(self, parameters="")._find(holder)
        return self._absent_part(holder) if is_holder_absent else f"{self.module}.{path}"

    def is_whole(self) -> bool:
        """Whether every target is there."""
        return all(list(self._found()))

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Replaces each target by `make(original)`.

        Two names for one function stay one function.
        """
        made: dict[int, tuple[Any, Any]] = {}
        targets = self.targets()
        for holder, name in targets:
            original = getattr(holder, name)
            if id(original) not in made:
                made[id(original)] = original, make(original)
            setattr(holder, name, made[id(original)][1])
        for holder, name in targets:
            _make_findable(holder, name)

    def wrap(self, wrapper: _Wrapper) -> _Wrapper:
        """Makes each target call `wrapper(original, *args, **kwargs)`.

        Also works as a decorator.
        """
        self.replace(functools.partial(_around, wrapper))
        return wrapper

    @contextlib.contextmanager
    def wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """Like `wrap`, but only inside the `with` block.

        A reference to the patched function that outlives the block calls just the original.
        """
        is_on = True

        def while_on(original: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_on else original(*args, **kwargs)

        with self.replaced(functools.partial(_around, while_on)):
            try:
                yield
            finally:
                is_on = False

    @contextlib.contextmanager
    def replaced(self, make: Callable[[Any], Any]) -> Iterator[None]:
        """Like `replace`, but only inside the `with` block."""
        before = [(holder, name, vars(holder).get(name)) for holder, name in self.targets()]
        self.replace(make)
        ours = [vars(holder)[name] for holder, name, _ in before]
        try:
            yield
        finally:
            for (holder, name, original), patched in zip(before, ours, strict=True):
                if vars(holder).get(name) is not patched:
                    continue  # somebody has put a patch of their own on top
                if original is None:  # the original was inherited from a base class
                    delattr(holder, name)
                else:
                    setattr(holder, name, original)


class StandIn:
    """Like the built-in function that it replaces, it does not become a method in a class."""

    def __init__(self, wrapper: Callable[..., Any], path: str, original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self.wrapper: Callable[..., Any] | None = wrapper
        self.path, self.original = path, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.original(*args, **kwargs)
        return self.wrapper(self.original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.path,)


@contextlib.contextmanager
def when_imported(module: str, apply: Callable[[], object]) -> Iterator[None]:
    """Calls `apply` now if the module is imported, or else if that happens inside the block."""
    if module in sys.modules:
        apply()
        yield
        return
    if module not in _on_import:  # wrapt cannot remove a hook, so each module gets only one
        wrapt.register_post_import_hook(functools.partial(_announce, module), module)
    _on_import.setdefault(module, []).append(apply)
    try:
        yield
    finally:
        _on_import[module].remove(apply)


def _announce(name: str, _module: Any) -> None:
    for apply in _on_import[name]:
        apply()


def _around(wrapper: Callable[..., Any], original: Any) -> Any:
    # This is a plain function, so that pickle and torch.compile treat it as they do the original.
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched


def _make_findable(holder: Any, name: str) -> None:
    """Makes a patch picklable. Pickle looks a function up by name, and may find the original."""
    made = getattr(holder, name)
    if not (inspect.isfunction(made) and hasattr(made, "__wrapped__")):
        return
    made.__module__ = made.__module__ or holder.__name__  # or pickle would search every module
    try:
        pickle.dumps(made)
    except (pickle.PicklingError, AttributeError):
        is_class = inspect.isclass(holder)
        made.__module__ = holder.__module__ if is_class else holder.__name__
        made.__qualname__ = f"{holder.__qualname__}.{name}" if is_class else name
