"""`%ddp resume`: runs the cell of a checkpoint again, with the wish to go on from there."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nb_ddp.compat import notebooks
from nb_ddp.errors import PreflightError, StateError
from nb_ddp.features.checkpoint import checks, listing
from nb_ddp.features.checkpoint.inputs import Fingerprints
from nb_ddp.features.checkpoint.store import Folder, Json
from nb_ddp.features.checkpoint.wishes import Wish, wishes
from nb_ddp.jupyter.history import History
from nb_ddp.keeper.listing import table
from nb_ddp.model import options
from nb_ddp.model.options import BadOption, Request
from nb_ddp.model.parts import Typed
from nb_ddp.views import jupyter

_LEAVING = "--background", "--detach"


def run(words: list[str]) -> Any:
    name = words.pop(0) if words and not words[0].startswith("-") else ""
    flags = [each for each in words if each != "--force"]
    options.parse_request([each for each in flags if each not in _LEAVING])
    folder = _choose(name)
    if folder.is_live:
        raise PreflightError(f"run {folder.id} is still running.")
    wish = Wish(folder, latest := folder.latest(), "--force" in words)
    notebook = Path(notebooks.renamed(latest["notebook"], latest["cell"]))
    is_saved = notebook.is_file() and notebook.suffix == ".ipynb"
    if is_saved and not notebooks.has_cell(notebook, latest["cell"].strip()):
        wish.notices.append(
            f"{notebook.name} no longer has the run's cell as it was. The run goes on with its "
            "code of that time, and without your edits."
        )
    return resume(wish, flags)


def _choose(name: str) -> Folder:
    known, folders = listing.entries(), {each.id: each for each in Folder.all()}
    if name:
        found = [it for it in known if it.id.startswith(name) or _is_of_run(folders[it.id], name)]
    else:
        own = notebooks.current()
        found = [it for it in known if it.notebook in ("", own)]
        found = [it for it in found if not it.is_running] or found
    if len(found) == 1:
        return folders[found[0].id]
    if not known:
        raise BadOption(
            "there is no checkpoint. A run takes its first after `DDP.checkpoint_every` seconds, "
            "and they go once its results are in a kernel."
        )
    why = "there are several" if found else "no checkpoint is of this notebook"
    why = f"{name!r} is the ID of no checkpoint" if name and not found else why
    example = (found or known)[-1].id
    raise BadOption(f"{why}. Name one, as in `%ddp resume {example}`.\n{table(found or known)}")


def _is_of_run(folder: Folder, name: str) -> bool:
    try:
        return str(folder.latest().get("detached_as", "")).startswith(name)
    except StateError:
        return False


def resume(wish: Wish, flags: list[str]) -> Any:
    shell, latest = jupyter.shell(), wish.latest
    namespace = shell.user_global_ns
    checks.require_whole(wish.folder, latest)
    if why := latest.get("obstacle"):
        found = Fingerprints(namespace, latest["inputs"])
        raise checks.refuse(wish.folder, latest, namespace, why, found)
    if latest["flags"] is None and flags:
        raise BadOption("this run began with a call or `%ddp run`, whose own options hold.")
    wishes[:], history = [wish], History.of(shell)
    flags_before, history.typed = history.flags, Typed(latest["cell"])
    try:
        if latest["flags"] is not None:
            return shell.find_cell_magic("ddp")(_line(latest, flags), latest["cell"])
        source = shell.transform_cell(latest["cell"])
        exec(compile(source, shell.compile.cache(source), "exec"), namespace)
        return None
    finally:
        wishes.clear()
        history.flags = flags_before


def resume_by(repeat: Callable[[], None], wish: Wish) -> None:
    checks.require_whole(wish.folder, wish.latest)
    wishes[:], wish.is_repeat = [wish], True
    try:
        repeat()
    finally:
        wishes.clear()


def _line(latest: Json, given: list[str]) -> str:
    """The cell's own flags, with the pool of `given` if that names one."""
    words, kept = options.split(latest["flags"]), list[str]()
    has_new_pool = any(each not in _LEAVING for each in given)
    dropped = [*_LEAVING] * bool({*_LEAVING} & {*given})
    dropped += ["--gpus", "--cpus", "--devices", "--share-gpu"] * has_new_pool
    dropped += ["--hosts", "--nodes"] * any(it.startswith(("--hosts", "--nodes")) for it in given)
    is_dropped = False
    for word in words:
        is_dropped = word.partition("=")[0] in dropped if word.startswith("--") else is_dropped
        kept += [word] * (not is_dropped)
    line = shlex.join([*kept, *given])
    is_unsized = options.parse_options(line).request == Request()
    return (
        f"{line} {latest['pool_flags']}" if is_unsized and not latest.get("has_one_voice") else line
    )
