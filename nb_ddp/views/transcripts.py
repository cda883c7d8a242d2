"""Remembers the output of a notebook's recent cells, for a page that has missed it.

A closed tab or a dead connection loses every message, and a reloaded page cannot tell which cell a
message is for. So this records the messages as the kernel sends them.
`labextension/src/transcripts.ts` shows them.
"""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_CELLS, _MOST_OUTPUTS, _MOST_TEXT, _MOST_BYTES = 500, 200, 500_000, 30 << 20
_OUTPUTS = ("stream", "display_data", "execute_result", "error")
_BYTES_PER_SECOND = 500_000
_OMISSION = {
    "output_type": "display_data",
    "data": {"text/plain": "[ddp] The kernel has not kept this cell's earlier output."},
    "metadata": {},
}


class Output(NamedTuple):
    fields: dict[str, Any]
    """In the format of a notebook file."""
    size: int
    display_id: str | None = None


@dataclass
class Transcript:
    id: str
    client: str
    began: float
    cell_id: str
    source: str
    is_followed: bool
    """Whether some page depends on this for the cell's output."""
    is_missed: bool = False
    """Whether the page that ran the cell does."""
    count: int | None = None
    is_over: bool = False
    prompt: dict[str, Any] | None = None
    outputs: list[Output] = field(default_factory=list)
    is_shortened: bool = False
    clears_at_next_output: bool = False
    size: int = 0
    changed: float = 0
    is_news: bool = False
    sent_at: float = 0
    due: float = 0

    def add(self, output: Output) -> None:
        if self.clears_at_next_output:
            self.clear()
        self.outputs.append(output)
        if len(self.outputs) > _MOST_OUTPUTS:
            self.drop_oldest()

    def write(self, stream: str, text: str) -> None:
        if self.clears_at_next_output:
            self.clear()
        if self.outputs and self.outputs[-1].fields.get("name") == stream:
            text = self.outputs.pop().fields["text"] + text
        if len(text) > _MOST_TEXT:
            # Cutting much at once lets a page append to what it shows until the next cut.
            text, self.is_shortened = text[-_MOST_TEXT // 2 :], True
        size = len(text) * (1 if text.isascii() else 4)
        self.add(Output({"output_type": "stream", "name": stream, "text": text}, size))

    def clear(self) -> None:
        self.outputs, self.is_shortened, self.clears_at_next_output = [], False, False

    def drop_oldest(self) -> None:
        del self.outputs[0]
        self.is_shortened = True

    def for_page(self) -> dict[str, Any]:
        names = ("id", "client", "source", "count", "began", "changed", "prompt")
        return {name: getattr(self, name) for name in names} | {
            "cellId": self.cell_id,
            "isOver": self.is_over,
            "isMissed": self.is_missed,
            "outputs": [_OMISSION] * self.is_shortened + [each.fields for each in self.outputs],
        }


class Transcripts:
    def __init__(self) -> None:
        self.changed = 0.0
        """When any of them last changed."""
        self.widgets: set[Any] = set()
        """The live views of the runs that have not ended."""
        self._kernel: Any = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._kept: dict[str, Transcript] = {}
        """The transcripts by the id of their request, oldest first."""
        self._absent: set[str] = set()
        """The clients whose cells another page has asked for."""
        self._captured: dict[str, str] = {}
        """For each `ipywidgets.Output` in use, the request whose output goes into it."""

    def listen(self, kernel: Any) -> None:
        self._kernel, self._pid = kernel, os.getpid()
        self._begin(kernel.get_parent())
        kernel.session.send = functools.partial(self._send, kernel.session.send)
        # The public methods become `input` and `getpass`, which a user's variable may hold.
        if hasattr(kernel, "_input_request"):
            kernel._input_request = functools.partial(self._ask, kernel._input_request)

    def _send(self, send: Callable[..., Any], *args: Any, **named: Any) -> Any:
        message = send(*args, **named)
        # In a forked process, the lock may be held by a thread that no longer exists.
        if message and os.getpid() == self._pid:
            with self._lock:
                self._note(message["header"]["msg_type"], message)
        return message

    def _note(self, kind: str, message: dict[str, Any]) -> None:
        content, parent = message["content"], message["parent_header"]
        if kind == "comm_msg":
            self._note_capture(content)
        elif kind == "update_display_data":
            self._update(self._display("display_data", content))
        elif kind == "status" and content["execution_state"] == "busy":
            if parent.get("msg_type") == "execute_request":  # an aborted cell has this too
                self._begin(self._kernel.get_parent())
        elif cell := self._kept.get(parent.get("msg_id")):
            if kind == "execute_reply":
                cell.count = content.get("execution_count")
            elif kind == "status":
                cell.is_over, cell.prompt, cell.due = True, None, 0
            elif kind == "input_request":
                cell.prompt = content | {"header": message["header"]}
            elif cell.id in self._captured.values():
                return
            elif kind == "stream":
                cell.write(content["name"], content["text"])
            elif kind in _OUTPUTS:
                cell.add(self._display(kind, content))
            elif kind == "clear_output" and content.get("wait"):
                cell.clears_at_next_output = True
            elif kind == "clear_output":
                cell.clear()
            self._touch(cell)

    def _begin(self, request: dict[str, Any]) -> None:
        header, metadata = request.get("header", {}), request.get("metadata", {})
        if "cellId" not in metadata or "deletedCells" not in metadata:
            return  # it is not from a notebook of JupyterLab's
        outdated = {metadata["cellId"], *metadata["deletedCells"]}
        self._kept = {key: it for key, it in self._kept.items() if it.cell_id not in outdated}
        # A queued cell runs the text that it had when it was queued, so use that time.
        began = min(time.time(), getattr(header["date"], "timestamp", time.time)())
        facts = header["msg_id"], header["session"], began, metadata["cellId"]
        cell = Transcript(*facts, request["content"]["code"], header["session"] in self._absent)
        self._kept[cell.id] = cell
        self._captured.clear()
        self._touch(cell)

    def _display(self, kind: str, content: dict[str, Any]) -> Output:
        fields = {"output_type": kind, **content}
        display_id = (fields.pop("transient", None) or {}).get("display_id")
        return Output(fields, len(self._kernel.session.pack(fields)), display_id)

    def _update(self, new: Output) -> None:
        for cell in list(self._kept.values()):
            if new.display_id and any(it.display_id == new.display_id for it in cell.outputs):
                cell.outputs = [
                    new if it.display_id == new.display_id else it for it in cell.outputs
                ]
                self._touch(cell)

    def _note_capture(self, content: dict[str, Any]) -> None:
        match content.get("data"):
            case {"method": "update", "state": {"msg_id": ""}}:
                self._captured.pop(content["comm_id"], None)
            case {"method": "update", "state": {"msg_id": str(request)}}:
                self._captured[content["comm_id"]] = request

    def _touch(self, cell: Transcript) -> None:
        """Notes a change. Beyond the bounds, the largest cell gives way, so short results stay."""
        self.changed = cell.changed = time.time()
        cell.is_news = cell.is_followed
        cell.size = len(cell.source) + sum(each.size for each in cell.outputs)
        kept = self._kept
        while len(kept) > _MOST_CELLS:
            del kept[next(iter(kept))]
        while sum(each.size for each in kept.values()) > _MOST_BYTES:
            largest = max(kept.values(), key=lambda each: each.size)
            if largest.outputs:
                largest.size -= largest.outputs[0].size
                largest.drop_oldest()
            else:
                del kept[largest.id]

    def _ask(self, ask: Callable[..., str], *args: Any, **named: Any) -> str:
        """No message from the kernel says that a prompt has been answered or interrupted."""
        answer = ""
        try:
            answer = ask(*args, **named)
        finally:
            with self._lock:
                for cell in list(self._kept.values()):
                    if prompt := cell.prompt:
                        shown = "" if prompt["password"] else answer
                        cell.write("stdout", f"{prompt['prompt']} {shown}\n")
                        cell.prompt = None
                        self._touch(cell)
        return answer

    def recall(self, client: str, since: float, includes_own: bool) -> None:
        """A page has heard nothing after `since`. It also gets other clients' cells from now on."""
        with self._lock:
            clients = {each.client for each in self._kept.values()}
            self._absent = (self._absent & clients) | (clients - {client})
            for each in self._kept.values():
                is_newer = max(each.changed, each.sent_at) > since
                if each.client != client:
                    each.is_followed = True
                    each.is_news |= is_newer or not each.is_over
                elif includes_own and (is_newer or each.prompt):  # its answer may have been lost
                    each.is_followed = each.is_missed = each.is_news = True
                each.due = 0
        for widget in self.widgets.copy():
            widget.send_again()

    def news(self) -> Iterator[dict[str, Any]]:
        """Send each before taking the next, so that `recall` knows which a page has heard."""
        with self._lock:
            due = [it for it in self._kept.values() if it.is_news and time.monotonic() >= it.due]
        for each in due:
            with self._lock:
                each.is_news, each.sent_at = False, time.time()
                each.due = time.monotonic() + min(2, each.size / _BYTES_PER_SECOND)
                found = each.for_page()
            yield found


transcripts = Transcripts()
