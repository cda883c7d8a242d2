"""Receives all of one rank's output: printed text, displays, logged numbers and prompts."""

import threading
from collections.abc import Callable
from pathlib import Path

from nb_ddp.model import protocol
from nb_ddp.output.logs import Log
from nb_ddp.output.record import Output, Prompt


class OutputRouter:
    def __init__(self, log: Path) -> None:
        self.log = Log(log)
        self._sink: Output | None = None
        self._is_new_run = False
        self._lock = threading.Lock()

    @property
    def sink(self) -> Output | None:
        """Where the current run wants this rank's output."""
        return self._sink

    @sink.setter
    def sink(self, output: Output | None) -> None:
        with self._lock:
            if self._sink and self._sink.prompt:
                self._sink.prompt.answer(None)
            self._sink, self._is_new_run = output, True
            if output:
                output.log = self.log

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._sink:
                if self._is_new_run:
                    self._is_new_run = False
                    self.log.make_room()
                self._sink.write(data)
            self.log.write(data)

    def take(self, message: object, reply: Callable[[object], None]) -> bool:
        """Handles the message and returns True if it is output. Between runs it is dropped."""
        sink = self._sink
        if isinstance(message, protocol.Logged):
            if sink:
                sink.add_points(message.points, message.item)
        elif isinstance(message, protocol.FeatureRequest):
            if sink and (part := sink.parts.get(message.feature)):
                result = part.answer(sink.rank, message.content)
                if message.ticket is not None:
                    reply(protocol.Answer(message.ticket, None, result))
        elif isinstance(message, protocol.Question):
            ticket, content = message.ticket, message.content

            def answer(text: str | None) -> None:
                reply(protocol.Answer(ticket, text))

            if sink and isinstance(content, str):
                sink.prompt = Prompt(content, message.is_secret, answer)
                return True
            if sink and isinstance(content, protocol.Display):
                sink.show(content)
            elif sink and isinstance(content, protocol.Clear):
                sink.clear(content.wait)
            answer(None)
        else:
            return False
        return True
