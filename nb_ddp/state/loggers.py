"""Logging settings and warning filters, as plain data that another process can apply."""

import contextlib
import fcntl
import logging
import os
import re
import sys
import warnings
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from nb_ddp.base import sources

_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
# torch sets the levels of hundreds of loggers, as each of its modules is imported.
_LEFT_ALONE = sources.KERNEL_ONLY | {"torch"}


class Handler(NamedTuple):
    target: tuple[str, ...]
    """`("stdout",)`, `("file", path, encoding)`, or `("other", class)` for one that cannot go."""
    level: int
    style: tuple[Any, ...] | None


def read() -> dict[str, Any]:
    """Reads each logger's settings and handlers. A library's handlers are left to its import."""
    found: dict[str, Any] = {}
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    for name, package in _followed(tuple(loggers)):
        if isinstance(logger := loggers[name], logging.Logger):
            found[f"switches {name}"] = (logger.level, logger.propagate, logger.disabled)
            if not _is_library(package):
                found[f"handlers {name}"] = _handlers(logger)
    return found


@lru_cache(maxsize=1)
def _followed(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(it, package) for it in names if (package := it.partition(".")[0]) not in _LEFT_ALONE]


def default(key: str) -> Any:
    return () if key.startswith("handlers") else (0, True, False)


def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return package != "__main__" and isinstance(file, str) and not sources.is_users_file(file)


def _described(handler: Any) -> Handler | None:
    cls, formatter = type(handler), handler.formatter
    if cls is logging.NullHandler:
        return None
    target: tuple[str, ...] = ("other", cls.__name__)
    if cls.__module__.startswith("logging") and isinstance(handler, logging.FileHandler):
        target = ("file", handler.baseFilename, handler.encoding or "")
        # Opened with mode "w", it would write over what the other processes have added.
        with contextlib.suppress(TypeError, OSError, ValueError):
            file: Any = handler.stream
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    elif cls is logging.StreamHandler:
        for name in ("stdout", "stderr"):
            if handler.stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
                target = (name,)
    style = formatter and (
        formatter._fmt,
        formatter.datefmt,
        _STYLES.get(type(formatter._style), "%"),
    )
    return Handler(target, handler.level, style)


def write(key: str, value: Any) -> Any:
    """Returns what `read` now has for that key."""
    kind, _, name = key.partition(" ")
    logger = logging.getLogger(name)
    if kind == "switches":
        level, logger.propagate, logger.disabled = value
        logger.setLevel(level)
        return value
    own = [(it, _described(it)) for it in logger.handlers]
    logger.handlers = [it for it, told in own if told is None or told.target[0] == "other"]
    for wanted in value:
        kept = next((it for it, told in own if told == wanted and it not in logger.handlers), None)
        if handler := kept or _made(wanted):
            logger.addHandler(handler)
    return _handlers(logger)


def _handlers(logger: logging.Logger) -> tuple[Handler, ...]:
    return tuple(filter(None, map(_described, logger.handlers)))


def _made(wanted: Handler) -> logging.Handler | None:
    handler: logging.Handler
    match wanted.target:
        case ["file", path, encoding]:
            handler = logging.FileHandler(path, "a", encoding or None, delay=True)
        case [stream]:
            handler = logging.StreamHandler(getattr(sys, stream))
        case _:
            return None
    handler.setLevel(wanted.level)
    if wanted.style:
        handler.setFormatter(logging.Formatter(*wanted.style))
    return handler


def left_behind(changes: dict[str, Any], words: Collection[str]) -> list[str]:
    """Returns notices about handlers that cannot go to the ranks.

    A handler whose class the notebook never names is taken to be a library's, and is skipped.
    """
    return [
        f"The ranks lack the {it.target[1]} of logger `{key.partition(' ')[2] or 'root'}`. "
        "Add it in a `%%ddp --everywhere` cell."
        for key, handlers in changes.items()
        if key.startswith("handlers ")
        for it in handlers
        if it.target[0] == "other" and it.target[1] in words
    ]


def _spelled(entry: Any) -> tuple[Any, ...]:
    action, message, category, module, line = entry
    message, module = (getattr(each, "pattern", each) for each in (message, module))
    return action, message, (category.__module__, category.__qualname__), module, line


def read_filters(_: Any) -> tuple[Any, ...]:
    return tuple(map(_spelled, warnings.filters))


_received: set[Any] = set()


def write_filters(_: Any, filters: tuple[Any, ...]) -> None:
    """Installs the other side's filters. Those it never had came from our imports, and go last."""
    own = [it for it in warnings.filters if _spelled(it) not in _received.union(filters)]
    _received.update(filters)
    entries = []
    for action, message, (home, name), module, line in filters:
        # A category whose module is not loaded cannot be raised.
        if category := getattr(sys.modules.get(home), name, None):
            patterns = message and re.compile(message, re.I), module and re.compile(module)
            entries.append((action, patterns[0], category, patterns[1], line))
    warnings.resetwarnings()
    warnings.filters.extend([*entries, *own])  # type: ignore[attr-defined]
