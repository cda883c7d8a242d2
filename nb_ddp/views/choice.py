"""Chooses the view that shows a run."""

from nb_ddp.output.record import RunRecord, View
from nb_ddp.views.jupyter import has_front_end, kernel
from nb_ddp.views.plain import PlainView
from nb_ddp.views.rich import RichView


def open_view(record: RunRecord, plain: bool) -> View:
    has_widget = not plain and has_front_end()
    # A run that outlasts its cell cannot print lines, since they would land in other cells.
    outlasts_cell = (record.is_leaving or record.is_background) and kernel() is not None
    return RichView(record, has_widget) if has_widget or outlasts_cell else PlainView(record)
