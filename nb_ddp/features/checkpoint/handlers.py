"""Loggers' handlers. A failed run leaves its own in the kernel, and its cell adds them again."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

_Kind = tuple[str, str, str]


def _all() -> Iterator[tuple[logging.Logger, logging.Handler]]:
    for logger in logging.root, *list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            yield from ((logger, each) for each in list(logger.handlers))


def _kind(logger: logging.Logger, handler: logging.Handler) -> _Kind:
    return logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")


def files() -> list[Any]:
    return [it.stream for _, it in _all() if isinstance(it, logging.FileHandler)]


def count() -> dict[_Kind, int]:
    return dict(Counter(_kind(*each) for each in _all()))


def remove_surplus(saved: dict[_Kind, int]) -> None:
    """The oldest go. Other handlers than these plain ones cannot have come from the kernel."""
    now = count()
    for logger, handler in _all():
        kind = _kind(logger, handler)
        is_plain = type(handler) in (logging.FileHandler, logging.StreamHandler)
        if is_plain and now[kind] > saved.get(kind, 0):
            now[kind] -= 1
            logger.removeHandler(handler)
