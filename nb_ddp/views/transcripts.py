"""Remembers the output of recent cells that used the ranks, for a page that has missed it.

A closed tab loses every message, and a reloaded page cannot tell which cell a message is for. So
this records the messages as the kernel sends them. `labextension/src/transcripts.ts` shows them.
"""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_KEPT, _MOST_OUTPUTS, _MOST_TEXT, _MOST_BYTES = 20, 200, 500_000, 30 << 20
_OUTPUTS = ("stream", "display_data", "execute_result", "error")
_BYTES_PER_SECOND = 500_000


@dataclass
class Transcript:
    id: str
    client: str
    began: float
    count: int | None = None
    cell_id: str = ""
    source: str = ""
    is_over: bool = False
    prompt: dict[str, Any] | None = None
    outputs: list[dict[str, Any]] = field(default_factory=list)
    """The outputs in the format of a notebook file, plus their `transient` field."""
    changed: float = 0
    is_sent: bool = False
    due: float = 0

    def touch(self) -> None:
        self.changed, self.is_sent = time.time(), False

    def add(self, kind: str, content: dict[str, Any]) -> None:
        last = self.outputs[-1] if self.outputs else {}
        if kind == "stream" and last.get("name") == content["name"]:
            content = content | {
                "text": (self.outputs.pop()["text"] + content["text"])[-_MOST_TEXT:]
            }
        self.outputs.append({"output_type": kind, **content})
        del self.outputs[:-_MOST_OUTPUTS]

    def update(self, content: dict[str, Any]) -> None:
        for index, each in enumerate(self.outputs):
            if each.get("transient") == content["transient"]:
                self.outputs[index] = each | content
                self.touch()

    def size(self) -> int:
        pieces = [it for each in self.outputs for it in each.get("data", each).values()]
        return sum(len(each) for each in pieces if isinstance(each, str | bytes))

    def for_page(self) -> dict[str, Any]:
        names = ("id", "client", "source", "count", "began", "changed", "prompt")
        return {name: getattr(self, name) for name in names} | {
            "cellId": self.cell_id,
            "isOver": self.is_over,
            "outputs": [{k: v for k, v in it.items() if k != "transient"} for it in self.outputs],
        }


class Transcripts:
    def __init__(self) -> None:
        self._kernel: Any = None
        self._lock = threading.RLock()
        self._running: Transcript | None = None
        self._kept: dict[str, Transcript] = {}
        """The transcripts by cell id, oldest first."""
        self._absent: set[str] = set()
        """The clients whose cells a page has asked for."""

    def listen(self, kernel: Any) -> None:
        self._kernel = kernel
        kernel.session.send = functools.partial(self._send, kernel.session.send)

    def _send(self, send: Callable[..., Any], *args: Any, **named: Any) -> Any:
        message = send(*args, **named)
        if message and (kind := message["header"]["msg_type"]) != "comm_msg":
            with self._lock:
                self._note(kind, message)
        return message

    def _note(self, kind: str, message: dict[str, Any]) -> None:
        content, parent = message["content"], message["parent_header"].get("msg_id")
        if kind == "execute_input":
            self._begin(content["execution_count"])
        elif kind == "update_display_data":
            for each in self._kept.values():
                each.update(content)
        elif (cell := self._running) and cell.id == parent:
            if kind in _OUTPUTS:
                cell.add(kind, content)
            elif kind == "clear_output":
                cell.outputs.clear()
            elif kind == "input_request":
                cell.prompt = content | {"header": message["header"]}
            elif kind == "status" and content["execution_state"] == "idle":
                cell.is_over, cell.prompt, self._running = True, None, None
            cell.touch()

    def _begin(self, count: int | None) -> None:
        request = self._kernel.get_parent()
        header, content = request.get("header", {}), request.get("content", {})
        if cell_id := request.get("metadata", {}).get("cellId"):
            # A queued cell runs the text that it had when it was queued, so use that time.
            asked = getattr(header["date"], "timestamp", time.time)()
            facts = header["msg_id"], header["session"], min(time.time(), asked), count
            self._running = Transcript(*facts, cell_id, content["code"])
            self._kept.pop(cell_id, None)

    def keep_running_cell(self) -> None:
        if self._kernel and threading.current_thread() is threading.main_thread():
            with self._lock:
                if cell := self._running:
                    self._kept[cell.cell_id] = cell
                    kept = self._kept
                    while len(kept) > _KEPT or sum(it.size() for it in kept.values()) > _MOST_BYTES:
                        del kept[next(iter(kept))]

    def end_prompt(self, answer: str) -> None:
        with self._lock:
            if (cell := self._running) and cell.prompt:
                cell.add(
                    "stream", {"name": "stdout", "text": f"{cell.prompt['prompt']} {answer}\n"}
                )
                cell.prompt = None
                cell.touch()

    def recall(self, client: str) -> None:
        """From now on, `news` includes the cells that other clients have run or queued."""
        with self._lock:
            cells = [*self._kept.values(), *filter(None, [self._running])]
            self._absent |= {each.client for each in cells} - {client}
            for each in cells:
                each.is_sent, each.due = False, 0

    def news(self) -> list[dict[str, Any]]:
        with self._lock:
            now, found = time.monotonic(), []
            for each in self._kept.values():
                if each.client in self._absent and not each.is_sent and now >= each.due:
                    each.is_sent, each.due = True, now + min(2, each.size() / _BYTES_PER_SECOND)
                    found.append(each.for_page())
            return found


transcripts = Transcripts()
