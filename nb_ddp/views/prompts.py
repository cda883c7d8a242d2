"""Shows the ranks' input prompts to the user, one at a time."""

import contextlib
import getpass
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nb_ddp.output.record import RunRecord

# Long enough for the other ranks' states to settle, and for the same rank to ask again.
_PAUSE = 0.7
_LONGEST = 20_000


class Prompter:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._last: tuple[int | None, float] = (None, 0.0)
        self._is_over = False

    def ask_if_due(self, redraw: Callable[[int], None]) -> None:
        """Blocks until the user answers. `redraw` gets the rank that is about to ask."""
        last_rank, answered_at = self._last
        for output in sorted(self._record.outputs, key=lambda each: each.rank != last_rank):
            if (prompt := output.prompt) is None:
                continue
            is_stopping = any(each.state == "stopping" for each in self._record.ranks)
            has_paused = time.monotonic() - max(answered_at, prompt.time) > _PAUSE
            if is_stopping or self._is_over:
                if has_paused:  # let the interrupt arrive first, since a debugger swallows it
                    output.prompt = None
                    prompt.answer(None)
            elif has_paused or output.rank == last_rank:
                redraw(output.rank)
                try:
                    answer = _ask(output.rank, prompt.text, prompt.is_secret)
                except KeyboardInterrupt:
                    # For a background run, an interrupt ends only the wait.
                    self._is_over = not self._record.is_background
                else:
                    output.prompt = None
                    prompt.answer(answer)
                self._last = (output.rank, time.monotonic())
                return


def _ask(rank: int, text: str, is_secret: bool) -> str | None:
    *said, question = (f"[rank {rank}] {line}" for line in text[-_LONGEST:].split("\n"))
    if said:
        print(*said, sep="\n", flush=True)
    answer = None
    try:
        with _raising_interrupts():
            answer = getpass.getpass(question) if is_secret else input(question)
    except (EOFError, OSError, NotImplementedError):  # IPython raises the last with no front end
        print(question, flush=True)
    return answer


@contextlib.contextmanager
def _raising_interrupts() -> Iterator[None]:
    """Makes an interrupt raise. During a run it is only counted, and the prompt would wait on."""
    counting = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(counting):
        yield
        return

    def count_and_raise(number: int, frame: Any) -> None:
        counting(number, frame)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, count_and_raise)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, counting)
