"""Modules, functions and closures. Notebook code is bound to the receiver's live globals."""

import importlib
import importlib.util
import inspect
import sys
import types
from typing import Any

from nb_ddp.base import sources
from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import training
from nb_ddp.model import stored_names
from nb_ddp.model.names import usage
from nb_ddp.state.kinds.base import CannotTravel, Capture, Content, Keyed, Kind, Parts
from nb_ddp.state.receiver import Receiver

_FUNCTION_FIELDS = (
    *("__defaults__", "__kwdefaults__", "__annotations__"),
    *("__name__", "__qualname__", "__module__", "__doc__"),
)


def find(module: Any, qualname: str) -> Any:
    for name in qualname.split("."):
        module = getattr(module, name)
    return module


def is_importable(obj: Any) -> bool:
    """Whether a class or function is found under its own name in a module of a file."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or module not in sys.modules or _is_generated(obj):
        return False
    try:
        return find(sys.modules[module], obj.__qualname__) is obj
    except AttributeError:
        return False


def _is_generated(obj: Any) -> bool:
    """Whether `exec` has put the function into a library, perhaps long after its import."""
    if not isinstance(obj, types.FunctionType) or "." in obj.__qualname__:
        return False
    function = inspect.unwrap(obj)
    is_a_librarys = getattr(function, "__globals__", {}).get("__file__") is not None
    return is_a_librarys and function.__code__.co_filename == "<string>"


def reads_notebook(obj: Any) -> bool:
    return isinstance(obj, types.FunctionType) and obj.__globals__.get("__name__") == "__main__"


class Named(Kind):
    """Whatever the receiver has under a dotted name in a module."""

    portable = True

    def __init__(self, module: str, qualname: str) -> None:
        self.address = (module, qualname)

    def capture(self, obj: Any) -> Capture:
        return (), self.address

    def create(self, content: Content, receiver: Receiver) -> Any:
        module, qualname = stored_names.current(*self.address)
        if module == "__main__":
            return receiver.namespace[qualname]
        return find(importlib.import_module(module), qualname)


class Own(Kind):
    """An nb_ddp function that rebuilds objects. It is pickled by its `stored_names` number."""

    portable = True

    def __init__(self, function: Any) -> None:
        self.function = function

    def capture(self, obj: Any) -> Capture:
        return (), None

    def create(self, content: Content, receiver: Receiver) -> Any:
        return self.function


class HookedStep(Named):
    """An optimizer class's `step`, as a scheduler holds it. It must be wrapped to run hooks."""

    def create(self, content: Content, receiver: Receiver) -> Any:
        module, qualname = self.address
        owner = find(importlib.import_module(module), qualname.removesuffix(".step"))
        training.enable_step_hooks(owner)
        return super().create(content, receiver)


class Module(Kind):
    portable = True

    def capture(self, obj: Any) -> Capture:
        return (), self.name(obj)

    @staticmethod
    def name(module: Any) -> str | None:
        name = getattr(module, "__name__", "")
        entry = sys.modules.get(name)
        if entry is module or _has_replaced(entry, module):
            return name
        return next((key for key, value in list(sys.modules.items()) if value is module), None)

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        return vars(obj).get("__name__"), vars(obj).get("__file__")

    def create(self, content: Content, receiver: Receiver) -> Any:
        own_name, file = content.payload
        try:
            if content.stamp:
                return importlib.import_module(content.stamp)
        except ModuleNotFoundError as error:
            if not (file and content.stamp.startswith(error.name or "?")):
                raise
        # It was loaded from a path that no import searches.
        spec = importlib.util.spec_from_file_location(own_name, file)
        if spec is None or spec.loader is None:
            raise CannotTravel(f"module {own_name} cannot be imported")
        module = importlib.util.module_from_spec(spec)
        if content.stamp:
            sys.modules[content.stamp] = module
        before = sys.modules.get(own_name)
        spec.loader.exec_module(module)
        after = sys.modules.get(own_name)
        # The module may have replaced itself in `sys.modules`.
        return module if after is before else after


def _has_replaced(entry: Any, module: Any) -> bool:
    """Whether the package has replaced itself in `sys.modules`, as some do on every import."""
    is_its_own_kind = type(entry) is type(module) is not types.ModuleType
    return is_its_own_kind and vars(entry).get("__file__") == vars(module).get("__file__")


class MadeModule(Keyed):
    """A module made at run time, which has no file to import."""

    head = 1

    def capture(self, obj: Any) -> Capture:
        state = {key: value for key, value in vars(obj).items() if key != "__builtins__"}
        return (type(obj), *state, *state.values()), Module.name(obj)

    def create(self, content: Content, receiver: Receiver) -> Any:
        module = types.ModuleType("")
        if content.stamp:
            sys.modules[content.stamp] = module
        return module


class Function(Kind):
    """Parts: code, closure, private globals (names, then values), fields and attributes."""

    head = 2

    def capture(self, obj: Any) -> Capture:
        scope = obj.__globals__
        home = scope.get("__name__")
        private = {}
        is_at_home = getattr(sys.modules.get(home), "__dict__", None) is scope
        is_generated = not hasattr(obj, "__wrapped__") and _is_generated(obj)
        if home != "__main__" and (is_generated or not is_at_home):
            home = None
            private = {name: scope[name] for name in usage(obj.__code__).reads if name in scope}
            private = dict(sorted(private.items()))
        fields = (getattr(obj, field) for field in _FUNCTION_FIELDS)
        parts = (obj.__code__, obj.__closure__, *fields, vars(obj), *private.values())
        return parts, (home, tuple(private))

    def payload(self, obj: Any, out: BufferWriter, is_new: bool) -> Any:
        return sources.cell_lines(obj.__code__.co_filename)  # a file can be read again

    def create(self, content: Content, receiver: Receiver) -> Any:
        code, closure = content.parts[:2]
        home = content.stamp[0]
        if home == "__main__":
            scope = receiver.namespace
        else:
            scope = vars(importlib.import_module(home)) if home else {}
        return types.FunctionType(code, scope, closure=closure)

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        obj.__code__ = content.parts[0]
        fields = (*_FUNCTION_FIELDS, "__dict__")
        for field, value in zip(fields, content.parts[2:], strict=False):
            setattr(obj, field, value)
        obj.__globals__.update(zip(content.stamp[1], content.parts[2 + len(fields) :], strict=True))
        if content.payload:
            sources.remember_cell(obj.__code__.co_filename, content.payload)

    def label(self, obj: Any, parts: Parts, index: int) -> str:
        return {1: ".__closure__", 2: ".__defaults__", 3: ".__kwdefaults__"}.get(index, "")


class Cell(Kind):
    def capture(self, obj: Any) -> Capture:
        try:
            return (obj.cell_contents,), None
        except ValueError:
            return (), None

    def create(self, content: Content, receiver: Receiver) -> Any:
        return types.CellType()

    def fill(self, obj: Any, content: Content, receiver: Receiver) -> None:
        if content.parts:
            obj.cell_contents = content.parts[0]
        else:
            del obj.cell_contents
