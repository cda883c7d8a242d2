"""Puts what a rank prints above its progress bars, since both share one stream here."""

import re
import sys
from types import FrameType, ModuleType
from typing import Any

_INSERT_LINE = "\x1b[L"
_LINE_START = re.compile(r"(?<=\n)(?=.)", re.DOTALL)


class _AboveBars:
    def __init__(self, bars: Any) -> None:
        self._bars, self._is_mid_line = bars, False

    def install(self, stream: Any) -> None:
        plain = stream.write

        def write(words: str) -> int:
            if not (self._bars and words and type(words) is str):
                self._is_mid_line &= not words
                return int(plain(words))
            is_bars = _is_tqdms(sys._getframe(1))
            plain(self._for_bar(words) if is_bars else self._for_text(words))
            return len(words)

        stream.write = write

    def _for_bar(self, words: str) -> str:
        start, self._is_mid_line = "\n" * self._is_mid_line, False
        return start + words

    def _for_text(self, words: str) -> str:
        start, self._is_mid_line = _INSERT_LINE * (not self._is_mid_line), words[-1] != "\n"
        return start + _LINE_START.sub(_INSERT_LINE, words)


def _is_tqdms(frame: FrameType) -> bool:
    """A library such as wandb puts a `write` of its own in between."""
    if frame.f_globals.get("__name__", "").startswith("tqdm."):
        return True
    return bool("write" in frame.f_code.co_name and frame.f_back and _is_tqdms(frame.f_back))


def keep_apart(module: ModuleType) -> None:
    """Called once tqdm is imported."""
    if (bars := getattr(module.tqdm, "_instances", None)) is not None:
        above = _AboveBars(bars)
        above.install(sys.__stdout__)
        above.install(sys.__stderr__)
