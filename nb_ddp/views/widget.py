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

    status: Any = Dict().tag(sync=True)
    tabs: Any = Dict().tag(sync=True)
    rich_outputs: Any = Dict().tag(sync=True)
    charts = Unicode().tag(sync=True)
    final = Unicode().tag(sync=True)

    def bundle(self) -> dict[str, Any]:
        found = self._repr_mimebundle_()
        return dict(found[0]) if found else {}

    def retire(self, html: str) -> None:
        """A page reloaded during the run missed the saved output, and will ask for this."""
        with self.hold_sync():
            self.final, self.tabs, self.rich_outputs, self.charts = html, {}, {}, ""
        self._retired.append(self)
        if len(self._retired) > _KEPT:
            oldest = self._retired.popleft()
            oldest.layout.close()
            oldest.close()
