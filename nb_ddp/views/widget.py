"""The live view's model. `widget.js` only switches tabs and puts the HTML in place."""

import threading
from collections import deque
from pathlib import Path
from typing import Any, ClassVar

import anywidget
from traitlets import Dict, Unicode

from nb_ddp.views.transcripts import transcripts

_KEPT = 4
_sending = threading.Lock()


class RunWidget(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text()
    _css = Path(__file__).with_suffix(".css").read_text()
    _retired: ClassVar[deque["RunWidget"]] = deque()

    name = Unicode().tag(sync=True)
    """The CSS class of the HTML that the widget replaces."""
    status: Any = Dict().tag(sync=True)
    tabs: Any = Dict().tag(sync=True)
    rich_outputs: Any = Dict().tag(sync=True)
    charts = Unicode().tag(sync=True)
    final = Unicode().tag(sync=True)

    def __init__(self, **state: Any) -> None:
        super().__init__(**state)
        transcripts.widgets.add(self)

    def send_again(self) -> None:
        """Sends the whole state, from any thread. `labextension/src/views.ts` draws it."""
        with _sending:
            self.send_state()

    def change(self, **state: Any) -> dict[str, Any]:
        """Sets the values that have changed, and returns them."""
        changed = {name: each for name, each in state.items() if each != getattr(self, name)}
        with _sending, self.hold_sync():
            for name, value in changed.items():
                setattr(self, name, value)
        return changed

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the display data, and the metadata that tells Colab where to get anywidget."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        return {**data, "text/plain": ""}, metadata

    def retire(self, html: str) -> None:
        """Keeps the final HTML, for a page that was reloaded during the run and missed it."""
        transcripts.widgets.discard(self)
        self.change(final=html, tabs={}, rich_outputs={}, charts="")
        self._retired.append(self)
        if len(self._retired) > _KEPT:
            oldest = self._retired.popleft()
            oldest.layout.close()
            oldest.close()
