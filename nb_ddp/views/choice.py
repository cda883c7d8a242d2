"""Which view a run gets."""

from functools import cache
from importlib.util import find_spec

from nb_ddp.output.record import RunRecord, View
from nb_ddp.views.jupyter import has_front_end
from nb_ddp.views.plain import PlainView
from nb_ddp.views.rich import RichView


def open_view(record: RunRecord, plain: bool) -> View:
    is_rich = not plain and has_front_end() and _has_widgets()
    return RichView(record) if is_rich else PlainView(record)


@cache
def _has_widgets() -> bool:
    return find_spec("anywidget") is not None
