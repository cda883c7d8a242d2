"""IPython's display functions, for a process that has no IPython shell."""

import base64
import io
import json
import sys
import uuid
from collections.abc import Collection
from functools import cache
from typing import Any

from nb_ddp.model import protocol
from nb_ddp.rank.notebook import link, pictures

Bundle = tuple[dict[str, Any], dict[str, Any]]


@cache
def _formatter() -> Any:
    try:
        from IPython.core.formatters import DisplayFormatter
    except ImportError:
        return None
    formatter: Any = DisplayFormatter()
    formatter.ipython_display_formatter.enabled = False
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _png)
    return formatter


def _png(figure: Any) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    return base64.b64encode(file.getvalue()).decode()


def bundle(
    value: Any, include: Collection[str] | None = None, exclude: Collection[str] | None = None
) -> Bundle:
    # The commonest values need no import of IPython, which takes a large part of a second.
    is_simple = type(value) in (bool, int, float, str) or type(value).__name__ == "Tensor"
    if is_simple or _formatter() is None:
        return {"text/plain": repr(value)}, {}
    data, metadata = _formatter().format(value, include=include, exclude=exclude)
    return data, metadata


def display(
    *values: Any,
    include: Collection[str] | None = None,
    exclude: Collection[str] | None = None,
    metadata: dict[str, Any] | None = None,
    transient: dict[str, Any] | None = None,
    display_id: str | bool | None = None,
    raw: bool = False,
    clear: bool = False,
    update: bool = False,
) -> Any:
    if display_id:
        transient = {"display_id": uuid.uuid4().hex if display_id is True else display_id}
    if clear:
        clear_output(wait=True)
    if display_id and not values:
        values, raw = ({},), True
    for value in values:
        data, own = (value, {}) if raw else bundle(value, include, exclude)
        publish_display_data(data, own | (metadata or {}), transient=transient, update=update)
    if display_id and transient:
        from IPython.display import DisplayHandle

        return DisplayHandle(transient["display_id"])
    return None


def publish_display_data(
    data: dict[str, Any],
    metadata: dict[str, Any] | None = None,
    *,
    transient: dict[str, Any] | None = None,
    update: bool = False,
) -> None:
    # A widget made here has no kernel to talk to, so only its other forms can be shown.
    data = {kind: each for kind, each in data.items() if "jupyter.widget" not in kind}
    name, notebook = (transient or {}).get("display_id"), link.current()
    if notebook and (name or data.keys() - {"text/plain"}):
        notebook.ask(
            protocol.Display(
                pictures.scaled(_as_json(data)), _as_json(metadata or {}), name, update
            )
        )
    elif "text/plain" in data:
        sys.stdout.write(f"{data['text/plain']}\n")


def clear_output(wait: bool = False) -> None:
    if notebook := link.current():
        notebook.ask(protocol.Clear(bool(wait)))


def _as_json(data: dict[str, Any]) -> dict[str, Any]:
    """Converts to plain JSON. No user object, and no invalid UTF-8, may reach the kernel."""

    def spell(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return dict(
        json.loads(json.dumps(data, default=spell, ensure_ascii=False).encode(errors="replace"))
    )
