"""What the views need of the Jupyter kernel, where there is one."""

import sys
from typing import Any


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def kernel() -> Any:
    return getattr(shell(), "kernel", None)


def has_front_end() -> bool:
    """Whether someone is watching. nbclient and papermill say that nobody can answer a prompt."""
    found = kernel()
    return found is not None and bool(found.get_parent().get("content", {}).get("allow_stdin"))


def publish(
    data: dict[str, Any],
    display_id: str,
    update: bool = False,
    metadata: dict[str, Any] | None = None,
    publisher: Any = None,
) -> None:
    (publisher or shell().display_pub).publish(
        data, metadata or {}, transient={"display_id": display_id}, update=update
    )
