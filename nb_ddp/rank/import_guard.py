"""Holds an interrupt back until a library has been imported.

Python keeps the finished submodules of a package whose import failed, so a second try fails or
misbehaves. torch imports hundreds of modules the first time that DDP or an optimizer is made.
"""

import signal
import sys
import threading
from types import FrameType
from typing import Any

from nb_ddp.base.sources import is_users_file
from nb_ddp.rank import stacks


class ImportGuard:
    def __init__(self) -> None:
        self.awaited: str | None = None
        """The module for which an interrupt is being held back."""
        self.broken: str | None = None
        """A module whose import was interrupted after all."""
        self._is_patient = True
        self._is_signal_ours = False
        self._earlier_trace: Any = None

    def expect_cell(self) -> None:
        self._is_patient, self._is_signal_ours = True, False

    def absorbs(self, top: FrameType | None) -> bool:
        """Tells the signal handler whether to hold this interrupt back instead of raising it."""
        is_ours, self._is_signal_ours = self._is_signal_ours, False
        if is_ours and not self.awaited:
            return True  # the import has ended meanwhile, and the interrupt was raised then
        loading = _outermost_library_import(top)
        if loading is None or not self._is_patient:
            self.release()
            self.broken = self.broken or (loading and loading.f_locals["name"])
            return False
        if not self.awaited:
            self.awaited, self._earlier_trace = loading.f_locals["name"], sys.gettrace()
            loading.f_trace, loading.f_trace_lines = self._raise_on_return, False
            sys.settrace(lambda *_: None)  # without it, no frame's own `f_trace` is called
        return True

    def _raise_on_return(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return" and self.awaited:
            self.release()
            raise KeyboardInterrupt
        return self._raise_on_return

    def lose_patience(self) -> None:
        """Stops holding interrupts back, and delivers a held one. Call this from another thread."""
        self._is_patient = False
        if self.awaited:
            self._is_signal_ours = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def release(self) -> None:
        if self.awaited:
            self.awaited = None
            sys.settrace(self._earlier_trace)


def _outermost_library_import(top: FrameType | None) -> FrameType | None:
    """importlib's frame that returns when the outermost library import is complete.

    Imports of the user's own modules do not count, since they may run for ever.
    """
    found, is_in_library = None, False
    for frame in stacks.outward(top):
        code, caller = frame.f_code, frame.f_back
        if code.co_name == "<module>" and caller and _is_importlibs(caller):
            is_in_library = not is_users_file(code.co_filename)
        elif is_in_library and code.co_name == "_find_and_load" and _is_importlibs(frame):
            found, is_in_library = frame, False
    return found


def _is_importlibs(frame: FrameType) -> bool:
    return frame.f_code.co_filename == "<frozen importlib._bootstrap>"
