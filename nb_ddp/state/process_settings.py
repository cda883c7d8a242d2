"""A process's settings that no variable holds. Like variables, the last writer wins."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import environment, random_streams
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals.tensors import default_device_type
from nb_ddp.state import loggers

Changes = dict[str, Any]

_ROOT = "\0root"
_ENV = "env "
_IMPORTS, _FILTERS = "imports", "warning filters"
_LOGGERS = ("switches ", "handlers ")
_TORCH_FLAGS = (*runtime.BACKEND_FLAGS, "mkldnn.enabled")
# Newer torch has these beside the older switches, and refuses to read a mix of the two.
_PRECISIONS = ("", *runtime.PRECISION_OWNERS, "mkldnn.matmul.")


@dataclass(frozen=True)
class _Setting:
    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    untouched: Any = None
    """A default that need not be sent at first. The other side may lack such a setting's module."""


def _torch_flag(path: str) -> _Setting:
    *owners, name = f"backends.{path}".split(".")
    return _Setting(
        "torch",
        attrgetter(f"backends.{path}"),
        lambda torch, value: setattr(reduce(getattr, owners, torch), name, value),
    )


def _set_path(_: Any, path: list[str]) -> None:
    sys.path[:] = path


def _set_default_device(torch: Any, kind: str) -> None:
    """Sets a GPU as the default only if CUDA is initialized, as on a rank, whose own is current."""
    if kind == default_device_type():  # in torch 2.6, None breaks `get_default_device`
        return
    if not runtime.names_a_gpu(kind) or runtime.is_started(torch):
        torch.set_default_device(kind or None)


def _plot_style(matplotlib: Any) -> dict[str, Any]:
    defaults = dict(dict.items(matplotlib.rcParamsDefault))
    own = dict.items(matplotlib.rcParams)
    return {k: v for k, v in own if k not in ("backend", "interactive") and v != defaults.get(k)}


def _set_plot_style(matplotlib: Any, style: dict[str, Any]) -> None:
    undone = {key: matplotlib.rcParamsDefault[key] for key in _plot_style(matplotlib)}
    matplotlib.rcParams.update(undone | style)


_SETTINGS = {
    # The inode reveals a folder that was deleted and created again.
    "directory": _Setting(
        "os", lambda _: (os.getcwd(), os.stat(".").st_ino), lambda _, it: os.chdir(it[0])
    ),
    "path": _Setting("sys", lambda _: list(sys.path), _set_path),
    "plot style": _Setting("matplotlib", _plot_style, _set_plot_style, untouched={}),
    "default device": _Setting("torch", lambda _: default_device_type(), _set_default_device),
    **{name: _Setting(*stream) for name, stream in random_streams.STREAMS.items()},
    # Hooks are keyed by this counter, so hooks added on the two sides must not get the same id.
    "hook count": _Setting(
        "torch.utils.hooks",
        lambda hooks: hooks.RemovableHandle.next_id,
        lambda h, n: setattr(h.RemovableHandle, "next_id", max(n, h.RemovableHandle.next_id)),
    ),
    "dtype": _Setting(
        "torch",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "grad mode": _Setting(
        "torch", lambda t: t.is_grad_enabled(), lambda t, v: t.set_grad_enabled(v)
    ),
    "anomaly mode": _Setting(
        "torch", lambda t: t.is_anomaly_enabled(), lambda t, v: t.set_anomaly_enabled(v)
    ),
    "matmul precision": _Setting(
        "torch",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, value: torch.set_float32_matmul_precision(value),
    ),
    "determinism": _Setting(
        "torch",
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.set_deterministic_debug_mode(mode),
    ),
    **{path: _torch_flag(path) for path in _TORCH_FLAGS},
    **{f"{owner}precision": _torch_flag(f"{owner}fp32_precision") for owner in _PRECISIONS},
    _FILTERS: _Setting("warnings", loggers.read_filters, loggers.write_filters),
}


def _read(setting: _Setting) -> Any:
    """None where the module is not loaded, or this version lacks the setting."""
    try:
        return setting.read(sys.modules[setting.module])
    except (KeyError, AttributeError, RuntimeError, OSError, ValueError):
        return None


def _remote_settings(root: str) -> dict[str, _Setting]:
    """The settings to use between machines.

    `root` stands for the other side's working directory, and each side keeps its own libraries.
    """

    def outward(path: str) -> str:
        is_inside = os.path.isabs(path) and os.path.commonpath([root, path]) == root
        return _ROOT + path[len(root.rstrip(os.sep)) :] if is_inside else path

    def inward(path: str) -> str:
        return os.path.normpath(root + path[len(_ROOT) :]) if path.startswith(_ROOT) else path

    def read_path(_: Any) -> list[tuple[str, bool]]:
        """The user's entries, and whether each comes before the libraries."""
        own = [is_users_file(f"{entry}/") for entry in sys.path]
        return [(outward(str(it)), all(own[:i])) for i, it in enumerate(sys.path) if own[i]]

    def extend_path(_: Any, entries: list[tuple[str, bool]]) -> None:
        new = [(inward(it), is_first) for it, is_first in entries if inward(it) not in sys.path]
        sys.path[:0] = [entry for entry, is_first in new if is_first]
        sys.path += [entry for entry, is_first in new if not is_first]

    return {
        "directory": _Setting(
            "os", lambda _: outward(os.getcwd()), lambda _, p: os.chdir(inward(p))
        ),
        "path": _Setting("sys", read_path, extend_path),
    }


def _exists(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _import(names: Iterable[str]) -> None:
    """Imports modules for their side effects. If one fails, a cell that needs it tries again."""
    for name in names:
        with suppress(Exception, SystemExit):
            importlib.import_module(name)


class ProcessSettings:
    def __init__(self, remote_root: str | None = None) -> None:
        """`remote_root`: this side's working directory, if the other side is another machine."""
        self._is_remote = remote_root is not None
        self._settings = _SETTINGS | (_remote_settings(remote_root) if remote_root else {})
        self._variables: tuple[object, Changes] = None, {}
        self._agreed: Changes = dict(self._environment())
        self.imports: tuple[str, ...] = ()
        """In the kernel, the modules that the notebook's cells have imported, in order."""

    def _environment(self) -> Changes:
        if (now := environment.current()) is not self._variables[0]:
            names = (name for name in now if environment.travels(name, self._is_remote))
            self._variables = now, {_ENV + name: now[name] for name in names}
        return self._variables[1]

    def changes(self) -> Changes:
        """What differs from the last `agree`. None removes an environment variable."""
        # The order matters: imports depend on the environment and paths, and may change the rest.
        now = self._environment() | dict.fromkeys(("directory", "path"))
        now |= {_IMPORTS: self.imports or None}
        for name, setting in self._settings.items():
            value = _read(setting)
            now[name] = value if name in self._agreed or value != setting.untouched else None
        for key, value in loggers.read().items():
            if key in self._agreed or value != loggers.default(key):
                now[key] = value
        now = {name: value for name, value in now.items() if value is not None}
        if now == self._agreed:
            return {}
        gone = [name for name in self._agreed if name.startswith(_ENV) and name not in now]
        return {k: v for k, v in now.items() if self._agreed.get(k) != v} | dict.fromkeys(gone)

    @staticmethod
    def has_imports(changes: Changes) -> bool:
        return _IMPORTS in changes

    @staticmethod
    def notices(changes: Changes, words: Collection[str]) -> list[str]:
        return loggers.left_behind(changes, words)

    def search_changes(self) -> Changes:
        """Returns the changes to the directory and `sys.path`, which decide what imports find."""
        now = {name: _read(self._settings[name]) for name in ("directory", "path")}
        return {k: v for k, v in now.items() if v is not None and self._agreed.get(k) != v}

    def follow_search(self, changes: Changes) -> None:
        """Applies path changes before the results, whose classes may be on a newly added path."""
        self.apply({k: changes[k] for k in changes.keys() & {"directory", "path"}}, load=False)

    def agree(self, changes: Changes) -> None:
        self._agreed |= changes
        self._agreed = {name: value for name, value in self._agreed.items() if value is not None}

    def apply(self, changes: Changes, load: bool) -> list[str]:
        """Applies the other side's changes.

        With `load`, as on a rank, a setting's module is imported if needed, and failures raise.
        Otherwise a setting whose module is not loaded is skipped, and failures are returned.
        """
        failures = []
        for name, value in changes.items():
            try:
                self._apply(name, value, load)
            except OSError as error:
                if load:
                    raise OSError(f"it cannot switch to the kernel's {name} ({error})") from None
                failures.append(f"The kernel cannot switch to rank 0's {name} ({error}).")
                self.agree({name: _read(self._settings[name])})
        return failures

    def _apply(self, name: str, value: Any, load: bool) -> None:
        if name.startswith(_ENV) and value is None:
            os.environ.pop(name.removeprefix(_ENV), None)
        elif name.startswith(_ENV):
            os.environ[name.removeprefix(_ENV)] = value
        elif name == _IMPORTS:
            _import(module for module in value if module not in self._agreed.get(name, ()))
        elif name.startswith(_LOGGERS):
            value = loggers.write(name, value)
        else:
            setting = self._settings[name]
            is_loaded = setting.module.partition(".")[0] in sys.modules
            if not (is_loaded or (load and (setting.untouched is None or _exists(setting.module)))):
                return
            module = importlib.import_module(setting.module)
            if _read(setting) != value:
                # torch warns when some of its older flags are set.
                with (
                    warnings.catch_warnings(action="ignore") if name != _FILTERS else nullcontext()
                ):
                    setting.write(module, value)
            value = _read(setting)
        self.agree({name: value})
