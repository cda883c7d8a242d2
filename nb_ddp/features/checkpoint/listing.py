"""The runs that can be resumed, for `nb-ddp ls`, `%load_ext` and the sidebar."""

import time

from nb_ddp.base import text
from nb_ddp.compat import notebooks
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint.store import Folder
from nb_ddp.keeper import store as runs
from nb_ddp.keeper.listing import Entry


def entries() -> list[Entry]:
    return [entry for folder in Folder.all() if (entry := _entry(folder))]


def _entry(folder: Folder) -> Entry | None:
    try:
        latest = folder.latest()
        run = next((it for it in runs.Folder.all() if it.id == latest.get("detached_as")), None)
        if run and run.has_ended and not run.report().failure:
            return folder.delete() if run.is_collected else None  # type: ignore[func-returns-value]
    except StateError as error:
        return Entry(folder.id, str(error).rstrip("."), stored=folder)
    place = f"{'item' if latest.get('is_a_map') else 'step'} {latest['step']:,}"
    words = f"a checkpoint of {place}, from {_age(time.time() - latest['time'])} ago"
    words = words if latest["name"] else "perhaps a checkpoint on its hosts"
    notebook = notebooks.renamed(latest["notebook"], latest["cell"])
    entry = Entry(
        folder.id, f"has {words}", latest["pool"], notebook, latest["time"], stored=folder
    )
    if folder.is_live:
        entry.state, entry.is_running = f"running, with {words}", True
    else:
        purpose = "brings its models" if latest.get("obstacle") else "goes on from there"
        entry.advice = f"`%ddp resume {folder.id}` {purpose}, after the notebook's earlier cells."
    return entry


def _age(seconds: float) -> str:
    for unit, length in ("day", 86400), ("hour", 3600), ("minute", 60):
        if seconds >= 2 * length:
            return text.count(int(seconds // length), unit)
    return text.count(max(0, int(seconds)), "second")
