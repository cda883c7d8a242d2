"""Which view a run gets."""

from nb_ddp.output.record import RunRecord, View
from nb_ddp.views.jupyter import has_front_end
from nb_ddp.views.plain import PlainView
from nb_ddp.views.rich import RichView


def open_view(record: RunRecord, plain: bool) -> View:
    return RichView(record) if not plain and has_front_end() else PlainView(record)
