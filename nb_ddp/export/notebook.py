"""The cells to export from: those of a file, or those that a kernel has run."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nb_ddp.model.options import BadOption


@dataclass(frozen=True)
class Entry:
    label: str
    source: str
    identity: str | None = None
    """Identifies the notebook cell: it is equal for two runs of the same cell."""
    error: str | None = None
    """The name of the exception that ended the cell."""
    error_line: int | None = None
    flags: str | None = None
    """The `%%ddp` line as the kernel expanded it."""
    saved_error: str | None = None
    """An error among the outputs saved in the .ipynb file. The cell may have been fixed since."""


def from_history(runs: dict[int, dict[str, Any]]) -> list[Entry]:
    """Where the front end gives no id, only equal text shows that a cell ran again."""
    return [
        Entry(f"In [{number}]", **run | {"identity": run.get("identity") or run["source"].strip()})
        for number, run in runs.items()
        if not re.fullmatch(r"\s*%ddp\s+export\b.*\s*", run["source"])
    ]


def from_file(path: Path) -> list[Entry]:
    try:
        cells = json.loads(path.read_bytes())["cells"]
        entries = []
        for number, cell in enumerate((c for c in cells if c["cell_type"] == "code"), 1):
            is_meant_to_fail = "raises-exception" in cell.get("metadata", {}).get("tags", ())
            errors = [each["ename"] for each in cell.get("outputs", ()) if "ename" in each]
            saved = errors[0] if errors else None
            error = (saved or "an error") if is_meant_to_fail else None
            source = "".join(cell["source"])
            entries.append(Entry(f"cell {number}", source, error=error, saved_error=saved))
        return entries
    except OSError as error:
        raise BadOption(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadOption(f"{path} is not a Jupyter notebook (nbformat 4).") from None
