"""A warning that names its caller's line would name one of our hooks, or a function mode."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.rank import stacks

_IN_BETWEEN = (OWN_FOLDER, torch.overrides.__file__)


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    show: Callable[..., None] = warnings.showwarning

    def relocate(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
        if file.startswith(_IN_BETWEEN):
            callers = stacks.outward(sys._getframe(1))
            inside = itertools.dropwhile(lambda it: it.f_code.co_filename != file, callers)
            places = ((it.f_code.co_filename, it.f_lineno) for it in inside)
            others = (it for it in places if not it[0].startswith(_IN_BETWEEN))
            file, line = next(others, (file, line))
        show(message, category, file, line, *rest)

    warnings.showwarning = relocate  # type: ignore[assignment]
    try:
        yield
    finally:
        if vars(warnings)["showwarning"] is relocate:
            warnings.showwarning = show
