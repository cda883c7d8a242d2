"""Declares torch's private names where they are used, so that a missing one costs one feature."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

needs: set[str] = set()
"""The dotted private names that nb_ddp uses. An instance's attribute is listed under its class."""
missing: dict[str, str] = {}
"""Each private name that this process has found missing, and what is lost without it."""


def uses(
    names: str, loss: str, otherwise: Callable[..., Any] = lambda *_, **__: None, since: str = "2.6"
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Declares the private names that the decorated function uses.

    If the function finds one of them gone or changed, that is noted in `missing`, and `otherwise`
    is called instead. `names` are separated by spaces, and `a.{b,c}` is short for `a.b a.c`.
    `since` is the first release of torch that has them. In older ones, their absence is not noted.
    """
    paths = [path for each in names.split() for path in _expanded(each)]
    needs.update(paths)

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, TypeError) as error:
                absent = str(getattr(error, "name", "")).rpartition(".")[2]
                lost = [path for path in paths if absent in path.split(".")]
            answer: _Result = otherwise(*args, **kwargs)
            if has_torch(since):
                missing.setdefault(lost[0] if lost else f"the old form of {paths[0]}", loss)
            return answer

        return guarded

    return decorate


def _expanded(name: str) -> list[str]:
    stem, _, choices = name.removesuffix("}").partition("{")
    return [stem + each for each in choices.split(",")]


@functools.cache
def has_torch(release: str) -> bool:
    """Whether torch is that release or a later one."""
    own = re.findall(r"\d+", sys.modules["torch"].__version__)[:2]
    return [*map(int, own)] >= [*map(int, release.split("."))]


def describe(name: str, loss: str) -> str:
    return f"nb_ddp uses {name}, which this release does not have. {loss}"
