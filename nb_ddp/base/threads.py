"""Background threads, whose failures nobody would otherwise see."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nb_ddp.base import text

PREFIX = "nb_ddp "


def in_background(target: Callable[..., object], *arguments: Any) -> threading.Thread:
    name = PREFIX + getattr(target, "__name__", "").strip("_")
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


@contextmanager
def reporting(who: str, report: Callable[[str], object]) -> Iterator[None]:
    """Catches an exception and passes a message for the user to `report`. Also a decorator."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}, line {place.lineno}"
        report(f"nb_ddp's {who} failed with {text.error(error)} ({where})")
