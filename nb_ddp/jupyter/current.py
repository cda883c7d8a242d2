"""This process's session, wired to the views and the sidebar. A kernel has one notebook."""

import functools
import sys

from nb_ddp.doctor import report
from nb_ddp.errors import DDPError
from nb_ddp.model.options import Request
from nb_ddp.session.session import Session
from nb_ddp.settings import DDP
from nb_ddp.views import open_view, sidebar


@functools.cache
def session() -> Session:
    made = Session(vars(sys.modules["__main__"]), DDP(), open_view)
    sidebar.start(made.record, functools.partial(_press, made))
    return made


def _press(session: Session, button: str) -> str:
    try:
        if button == "doctor":
            return report.check_up(Request(), session.settings, False, session.record().pool)[0]
        return "\n".join(session.stop() if button == "stop" else session.start(Request(), True))
    except DDPError as error:
        return str(error)
