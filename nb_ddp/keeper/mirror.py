"""Keeps the kernel's record of a run up to date with the keeper's."""

import functools
import time

from nb_ddp.keeper import messages
from nb_ddp.keeper.connection import Connection
from nb_ddp.output.record import Output, Prompt, RunRecord

_LOOK_EVERY = 0.15
_MOST_BYTES_PER_SECOND = 4 << 20


class Mirror:
    def __init__(self, connection: Connection, record: RunRecord) -> None:
        self._connection, self._record = connection, record
        self._due = 0.0
        self._asked: dict[int, float] = {}
        for output in record.outputs:
            output.prompt = None  # only the keeper can pass an answer on to the rank

    def refresh(self) -> bool:
        """Waits until an update is due, and fetches it. Returns whether the run is over."""
        time.sleep(max(0, self._due - time.monotonic()))
        record = self._record
        versions = {each.rank: each.version for each in record.outputs}
        update = self._connection.ask(messages.Look(versions, record.metrics.counts()))
        if not record.ranks:
            record.ranks = update.ranks
            record.outputs = [Output(each.rank, record.metrics) for each in update.ranks]
        for own, status in zip(record.ranks, update.ranks, strict=True):
            vars(own).update(vars(status))
        record.update(update.report)
        record.activity, record.progress = update.activity, update.progress
        record.metrics.extend(update.points)
        for output in record.outputs:
            if output.rank in update.outputs:
                output.copy_in(update.outputs[output.rank])
            if output.log:
                output.log.size = update.log_sizes[output.rank]
            self._follow_prompt(output, update.prompts.get(output.rank))
        sending = sum(map(len, update.outputs.values())) / _MOST_BYTES_PER_SECOND
        self._due = time.monotonic() + max(_LOOK_EVERY, min(1.5, sending))
        return bool(update.is_over)

    def _follow_prompt(self, output: Output, prompt: tuple[str, bool, float] | None) -> None:
        if prompt is None:
            output.prompt = None
        elif (asked_at := prompt[2]) != self._asked.get(output.rank):
            self._asked[output.rank] = asked_at
            answer = functools.partial(self._answer, output.rank, asked_at)
            output.prompt = Prompt(prompt[0], prompt[1], answer, asked_at)

    def _answer(self, rank: int, asked_at: float, text: str | None) -> None:
        self._connection.send(messages.Answer(rank, asked_at, text))
