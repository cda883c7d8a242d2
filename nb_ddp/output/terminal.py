"""A terminal of no fixed size and with bounded memory.

A line is a string in which each styled stretch is `ESC[<codes>m<text>ESC[0m`. So equal lines
compare equal, and a line can be printed to a real terminal as it is.
"""

import codecs
import re
import time
from collections.abc import Iterator
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

LONGEST_LINE = 50_000
CUT = " ... (line cut)"
_KEPT_CHARACTERS = 1 << 20

_CSI, _OSC = r"\[[0-?]{0,64}", r"\][^\x07\x1b\n]{0,1024}"
_CONTROL = re.compile(
    rf"(\x1b(?:{_CSI}[@-~]|{_OSC}(?:\x07|\x1b\\)|[()][0-~])|[\x00-\x08\x0b-\x1f\x7f])"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_OSC}\x1b?|[()])?\Z")
_STYLED = re.compile(r"\x1b\[([0-9;]+)m([^\x1b]*)\x1b\[0m")
_ATTRIBUTE = re.compile(r"(?<![0-9])(?:[34]8;5;[0-9]+|[34]8;2(?:;[0-9]+){3}|[0-9]+)")
_SLOTS = {
    **dict.fromkeys((*range(30, 39), *range(90, 98)), "ink"),
    **dict.fromkeys((*range(40, 49), *range(100, 108)), "paper"),
    1: "bold",
    2: "dim",
    3: "italic",
    4: "underline",
    9: "struck",
}
_RESETS = {22: "bold dim", 23: "italic", 24: "underline", 29: "struck", 39: "ink", 49: "paper"}


class Line(NamedTuple):
    number: int
    time: float
    text: str
    is_redrawn: bool = False
    """Whether the cursor has moved back within the line, as in a progress bar."""


def stretches(line: str) -> Iterator[tuple[str, str]]:
    """Splits a line by style, and yields each piece's ANSI codes, such as `1;31`, and its text."""
    parts = ["", *_STYLED.split(line)]
    for index in range(0, len(parts), 3):
        if index and parts[index]:
            yield parts[index - 1], parts[index]
        if parts[index + 1]:
            yield "", parts[index + 1]


def attributes(codes: str) -> list[str]:
    """Splits ANSI codes into attributes: `1;38;5;200` becomes `1` and `38;5;200`."""
    return _ATTRIBUTE.findall(codes)


def unstyled(line: str) -> str:
    return _STYLED.sub(r"\2", line) if "\x1b" in line else line


def _styled(codes: str, text: str) -> str:
    return f"\x1b[{codes}m{text}\x1b[0m" if codes and text else text


class Terminal:
    """Keeps the first and the last `kept` lines. The numbers of the lines show the gap."""

    def __init__(self, kept: int = 5000) -> None:
        self.has_moved_up = False
        self._kept = kept
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._attributes: dict[str, str] = {}
        self._style = ""
        self._reset(0)

    def _reset(self, number: int) -> None:
        self._lines, self._times = [""], [0.0]
        self._first = self._floor = number
        self._head = self._dropped = self._growth = 0
        self._row = self._column = 0
        self._redrawn: set[int] = set()
        # The cursor's line, as text and styles. `_styles` has an entry per character, or is empty.
        self._text = ""
        self._styles: list[str] = []

    @property
    def cursor(self) -> int:
        """The number of the cursor's line."""
        return self._number(self._row)

    def _number(self, row: int) -> int:
        return self._first + row + (self._dropped if row >= self._head else 0)

    def lines(self, since: int = 0, first: int = 0, last: int | None = None) -> list[Line]:
        """The kept lines from number `since` on, or only the `first` and the `last` of those."""
        self._store()
        end = len(self._lines)
        while end > self._row and not self._lines[end - 1].strip(" "):
            end -= 1
        start = max(0, since - self._first)
        rows = range(start if start < self._head else max(self._head, start - self._dropped), end)
        chosen = rows if last is None else [*rows[:first], *rows[max(first, len(rows) - last) :]]
        return [
            Line(n := self._number(row), self._times[row], self._lines[row], n in self._redrawn)
            for row in chosen
        ]

    def clear(self) -> None:
        self._reset(self._number(len(self._lines) - 1) + bool(self._text or self._lines[-1]))

    def fence(self) -> int:
        """Go to an empty line that the cursor can never rise above. Returns its number."""
        self._go_to(len(self._lines) - 1)
        if self._text:
            self._print("\n")
        self._floor, self._column = self.cursor, 0
        return self._floor

    def skip(self, count: int) -> None:
        """Leaves a gap of lines above the cursor. Lines between an earlier gap and this one go."""
        self._head = self._head if self._dropped else self._row
        del self._lines[self._head : self._row], self._times[self._head : self._row]
        self._dropped += count + self._row - self._head
        self._row = self._head

    def write(self, data: bytes) -> None:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        if "\x1b" in text and (match := _UNFINISHED.search(text, max(0, len(text) - 1100))):
            text, self._unfinished = text[: match.start()], match[0]
        for index, piece in enumerate(_CONTROL.split(text.replace("\r\n", "\n"))):
            if index % 2:
                self._control(piece)
            elif piece:
                self._print(piece)
        self._growth += len(text)
        if self._growth > _KEPT_CHARACTERS or len(self._lines) > 3 * self._kept:
            self._trim()

    def _print(self, text: str) -> None:
        pieces = text.split("\n")
        self._put(pieces[0])
        for index in range(1, len(pieces)):
            self._column = 0
            if self._row == len(self._lines) - 1:
                self._append(pieces[index:-1], len(text) > LONGEST_LINE)
                self._put(pieces[-1])
                return
            self._go_to(self._row + 1)
            self._put(pieces[index])

    def _append(self, whole: list[str], may_be_long: bool) -> None:
        """Appends whole lines at the bottom with no emulation, so that heavy output is cheap."""
        self._store()
        if self._style or (may_be_long and max(map(len, whole), default=0) > LONGEST_LINE):
            whole = [
                _styled(self._style, each[:LONGEST_LINE]) + CUT * (len(each) > LONGEST_LINE)
                for each in whole
            ]
        now = time.monotonic()
        self._times[-1] = self._times[-1] or now
        self._lines += [*whole, ""]
        self._times += [now] * len(whole) + [0.0]
        self._row, self._text, self._styles = len(self._lines) - 1, "", []

    def _put(self, text: str) -> None:
        start, style = self._column, self._style
        self._column += len(text)
        if not text:
            return
        if not start and self._text.isspace():  # a bar has wiped itself, so this is a new line
            self._text, self._styles, self._times[self._row] = "", [], 0.0
            self._redrawn.discard(self.cursor)
        self._times[self._row] = self._times[self._row] or time.monotonic()
        if start < LONGEST_LINE:
            self._overwrite(start, text[: LONGEST_LINE - start], style)
        if self._column > LONGEST_LINE and len(self._text) <= LONGEST_LINE:
            self._overwrite(LONGEST_LINE, CUT, "")

    def _overwrite(self, start: int, text: str, style: str) -> None:
        padded, end = self._text.ljust(start), start + len(text)
        if style or self._styles:
            self._styles += [""] * (len(padded) - len(self._styles))
            self._styles[start:end] = [style] * len(text)
        self._text = padded[:start] + text + padded[end:]

    def _store(self) -> None:
        parts, start = [], 0
        for style, run in groupby(self._styles):
            end = start + len(list(run))
            parts.append(_styled(style, self._text[start:end]))
            start = end
        self._lines[self._row] = "".join(parts) + self._text[start:]

    def _go_to(self, row: int) -> None:
        self._store()
        self._row, line = row, self._lines[row]
        self._text, self._styles = unstyled(line), []
        if "\x1b" in line:
            self._styles = [codes for codes, text in stretches(line) for _ in text]

    def _control(self, sequence: str) -> None:
        if sequence[-1] in "\r\bDG":
            self._redrawn.add(self.cursor)
        if sequence == "\r":
            self._column = 0
        elif sequence == "\b":
            self._column = max(0, self._column - 1)
        elif sequence.startswith("\x1b[") and sequence.endswith("m"):
            self._restyle(sequence[2:-1])
        elif sequence.startswith("\x1b[") and (sequence[2:-1] or "0").isdigit():
            self._command(sequence[-1], min(int(sequence[2:-1] or 0), LONGEST_LINE))

    def _command(self, letter: str, number: int) -> None:
        steps = max(1, number)
        if letter in "AF":
            self.has_moved_up = True
            top = max(self._head, self._floor - self._first - self._dropped)
            self._go_to(max(min(top, self._row), self._row - steps))
        elif letter in "BE":
            self._go_to(min(len(self._lines) - 1, self._row + steps))
        elif letter == "L":
            self._insert_line()
        elif letter in "KJ" and number == 0:
            self._text = self._text[: self._column]
            del self._styles[self._column :]
            if letter == "J":
                del self._lines[self._row + 1 :], self._times[self._row + 1 :]
        elif letter == "K" and number == 1:
            self._overwrite(0, " " * min(self._column + 1, len(self._text)), "")
        elif letter == "K":
            self._text, self._styles = "", []
        columns = {"C": self._column + steps, "D": self._column - steps, "G": steps - 1}
        self._column = 0 if letter in "EFL" else max(0, columns.get(letter, self._column))

    def _insert_line(self) -> None:
        if self._text or any(self._lines[self._row + 1 :]):
            self._store()
            self._lines.insert(self._row, "")
            self._times.insert(self._row, 0.0)
            self._text, self._styles, cursor = "", [], self.cursor
            self._redrawn = {each + (each >= cursor) for each in self._redrawn}

    def _restyle(self, codes: str) -> None:
        for attribute in attributes(re.sub(r"(?<![0-9])(?=;|$)", "0", codes)):
            code, separator, rest = attribute.partition(";")
            if int(code) == 0:
                self._attributes.clear()
            elif int(code) in _SLOTS and (rest or int(code) not in (38, 48)):
                self._attributes[_SLOTS[int(code)]] = f"{int(code)}{separator}{rest}"
            for slot in _RESETS.get(int(code), "").split():
                self._attributes.pop(slot, None)
        self._style = ";".join(codes for _, codes in sorted(self._attributes.items()))

    def _trim(self) -> None:
        self._growth = 0
        head = self._head if self._dropped else _fitting(self._lines[: self._kept])
        end = min(self._row, len(self._lines) - _fitting(self._lines[: -self._kept - 1 : -1]))
        if end > head:
            del self._lines[head:end], self._times[head:end]
            self._head = head
            self._dropped += end - head
            self._row -= end - head
            self._redrawn &= set(map(self._number, range(len(self._lines))))


def _fitting(lines: list[str]) -> int:
    sizes = accumulate(map(len, lines))
    return len(list(takewhile(lambda size: size <= _KEPT_CHARACTERS, sizes)))
