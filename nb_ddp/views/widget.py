"""The live view's model. `widget.js` only switches tabs and puts the HTML in place."""

from collections import deque
from pathlib import Path
from typing import Any, ClassVar

import anywidget
from traitlets import Dict, Unicode

_KEPT = 4


class RunWidget(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text()
    _css = Path(__file__).with_suffix(".css").read_text()
    _retired: ClassVar[deque["RunWidget"]] = deque()

    name = Unicode().tag(sync=True)
    """The class of the HTML that the widget stands in for."""
    status: Any = Dict().tag(sync=True)
    tabs: Any = Dict().tag(sync=True)
    rich_outputs: Any = Dict().tag(sync=True)
    charts = Unicode().tag(sync=True)
    final = Unicode().tag(sync=True)

    def change(self, **state: Any) -> dict[str, Any]:
        """Returns what was sent."""
        changed = {name: each for name, each in state.items() if each != getattr(self, name)}
        with self.hold_sync():
            for name, value in changed.items():
                setattr(self, name, value)
        return changed

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The data and the metadata, which tells Colab where to get anywidget."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        return {**data, "text/plain": ""}, metadata

    def retire(self, html: str) -> None:
        """A page reloaded during the run missed the saved output, and will ask for this."""
        self.change(final=html, tabs={}, rich_outputs={}, charts="")
        self._retired.append(self)
        if len(self._retired) > _KEPT:
            oldest = self._retired.popleft()
            oldest.layout.close()
            oldest.close()
