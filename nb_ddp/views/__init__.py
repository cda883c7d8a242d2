"""Shows a run. A view reads the run's record, from the thread that runs the cell."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nb_ddp.pool.record import RunRecord


class View(Protocol):
    def draw(self) -> None:
        """Called about ten times a second while the run lasts."""

    def close(self) -> None:
        """Called once, when the record is final."""


def open_view(record: RunRecord, plain: bool) -> View:
    from nb_ddp.views import jupyter
    from nb_ddp.views.plain import PlainView
    from nb_ddp.views.rich import RichView

    is_rich = not plain and jupyter.has_front_end() and _has_widgets()
    return RichView(record) if is_rich else PlainView(record)


@cache
def _has_widgets() -> bool:
    return find_spec("anywidget") is not None
