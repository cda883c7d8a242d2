"""The function that the user calls."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

from nb_ddp import api
from nb_ddp.base import interrupts
from nb_ddp.model import cells, names, options

_Result = TypeVar("_Result")
_SOURCE = f"{names.VALUE} = {names.HELPER}.feature('map').work(*{names.CALL})"


@overload
def map(
    function: Callable[[Any], _Result],
    items: Iterable[Any],
    /,
    *,
    background: Literal[True],
    **flags: Any,
) -> Future[list[_Result]]: ...
@overload
def map(
    function: Callable[[Any], _Result], items: Iterable[Any], /, **flags: Any
) -> list[_Result]: ...
def map(
    function: Callable[[Any], _Result],
    items: Iterable[Any],
    /,
    *,
    resume: bool = False,
    **flags: Any,
) -> list[_Result] | Future[list[_Result]]:
    """`[function(x) for x in items]`, where a free rank takes the next item.

    It takes the options of `run`. If it ends early, the error's `results` has what is done, and
    the same call with `resume=True` runs only the rest.
    """
    namespace = api.session().namespace
    with interrupts.postponed():  # an interrupted import cannot be resumed
        from nb_ddp.features.map.results import Map
        from nb_ddp.features.map.work_queue import WorkQueue

    if not callable(function):
        raise TypeError(f"nb_ddp.map needs a function, not {type(function).__name__}")
    asked, work = options.from_keywords("map", flags), Map(function, items, resume, namespace)
    if not (work.items or asked.background):
        return []

    def make_cell() -> cells.Cell:
        queue = WorkQueue(work.items, dict.fromkeys(work.done, b""), work.notices, work.seeds)
        cell = cells.own_cell(_SOURCE, "<nb_ddp.map>")
        return replace(cell, in_notebook=False, parts={"map": queue}, results=work)

    return api.call(make_cell, (function, work.shared, work.generators), asked)


api.show_keywords(map)
