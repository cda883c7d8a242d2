"""Says, before anything runs, why a run cannot go on from its checkpoint."""

import ast
import contextlib
import importlib
import sys
from collections.abc import Callable, Collection
from typing import Any

from nb_ddp.base import sources, text
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import reach, store
from nb_ddp.features.checkpoint.disk import data_files
from nb_ddp.features.checkpoint.inputs import Fingerprints
from nb_ddp.features.checkpoint.reading import Checkpoint
from nb_ddp.features.checkpoint.restoring import Restoring
from nb_ddp.features.checkpoint.store import Folder, Json
from nb_ddp.features.checkpoint.tensors import Tensors
from nb_ddp.model import names
from nb_ddp.model.parts import Facts
from nb_ddp.model.reach import Reach

BROUGHT = "from_checkpoint"


def fingerprints(facts: Facts, is_needless: Callable[[], bool] = bool) -> Fingerprints:
    """The user's modules count too, as do a call's function and arguments."""
    own = of_the_call(facts.namespace)
    called = Reach(facts.code, facts.namespace).functions
    packages = {str(each.__module__).partition(".")[0] for each in called} - {"__main__"}
    for tree in facts.tree, sources.parse(facts.script):
        packages |= reach.users_imports(tree)
    own |= {f"the module `{each}`": sources.fingerprint(each) for each in packages}
    own |= {"the script": facts.script} if facts.script else {}
    read = {*facts.read, *own} - {names.CALL} - _made_by_loops(facts)
    return Fingerprints(facts.namespace | own, read, is_needless)


def of_the_call(namespace: dict[str, Any]) -> dict[str, Any]:
    if not (call := namespace.get(names.CALL)):
        return {}
    return {"the call's function": call[0], "the call's arguments": len(call) == 2 and call[1]}


def _made_by_loops(facts: Facts) -> set[str]:
    """Such as `loss`. The kernel may have one from an earlier run, but that is no input."""
    nodes = ast.walk(facts.tree) if facts.tree else ()
    loops = [it for it in nodes if isinstance(it, ast.For | ast.While)]
    lines = {line for it in loops for line in range(it.lineno, (it.end_lineno or 0) + 1)}
    return {name for name, line in names.first_assignments(facts.code).items() if line in lines}


def require_whole(folder: Folder, latest: Json) -> None:
    if (python := latest["python"]) != "{}.{}".format(*sys.version_info):
        raise StateError(f"checkpoint {folder.id} needs a kernel of Python {python}.")
    if folder.is_here:
        names = [f"{latest['name']}.{rank}" for rank in latest["ranks"]]
        is_on_hosts = latest.get("is_on_hosts")
        found = [it for it in names if not is_on_hosts or (folder.path / it).exists()]
        folder.verify(map(folder.read, found))
        store.verify_files(folder, latest)


def require_same(
    folder: Folder,
    latest: Json,
    facts: Facts,
    found: Fingerprints,
    own_changes: dict[str, str],
    accepts_changes: bool,
) -> list[str]:
    """Returns notices. `own_changes` has the fingerprints of what the run itself has left here."""

    def refusal(why: str) -> StateError:
        return refuse(folder, latest, facts.namespace, why, found)

    if (count := len(latest["ranks"])) != facts.selected and not (
        latest.get("has_one_voice") or latest.get("is_a_map")
    ):
        raise refusal(
            f"it had {text.count(count, 'rank')}, and this pool has {facts.selected}. Only a run "
            "under `--auto` can change that"
        )
    earlier = latest["inputs"]
    absent = earlier.keys() - found.by_name.keys() - facts.namespace.keys()
    absent -= names.first_assignments(facts.code).keys()  # as in `if mixed: scaler = ...`
    if missing := sorted(filter(str.isidentifier, absent)):
        words = f"the notebook has no {_quoted(missing)}. Run its earlier cells first"
        raise StateError(f"run {folder.id} cannot go on yet: {words}.")
    changed = {
        it
        for it in earlier.keys() & found.by_name.keys()
        if found.by_name[it] not in (earlier[it], own_changes.get(it))
    }
    changed |= absent  # a module or a script
    changed |= {it for key, it in latest.get("left_out", {}).items() if key not in found.large}
    if folder.is_here and not facts.layout.hosts:
        changed |= {*data_files.named(data_files.changed(latest.get("data_files", {})))}
    words = f"{_quoted(sorted(changed))} {'has' if len(changed) == 1 else 'have'} changed"
    if changed and not accepts_changes:
        raise refusal(
            f"{words} since it began. Make that as it was, or add `--force`: the run then takes "
            "the checkpoint's values, and the notebook's code and large data"
        )
    notices = [f"{words} since the run began."] * bool(changed)
    if not earlier and found.by_name:
        notices.append("The run ended too early to note its inputs, so they were not compared.")
    if unsaved := latest.get("unsaved"):
        notices.append(f"Not in the checkpoint, so as the cell makes them: {_quoted(unsaved)}.")
    return notices


def _quoted(words: Collection[str]) -> str:
    return text.listing(it if " " in it else f"`{it}`" for it in words)


def refuse(
    folder: Folder, latest: Json, namespace: dict[str, Any], why: str, found: Fingerprints
) -> StateError:
    """Brings the models and the optimizers, and returns the error that says so."""
    words = f"run {folder.id} cannot go on exactly: {why}.\n"
    if latest.get("is_a_map"):
        return StateError(f"{words}Its checkpoint is kept.")
    return StateError(words + bring_models(folder, latest, namespace, found))


def bring_models(
    folder: Folder, latest: Json, namespace: dict[str, Any], found: Fingerprints
) -> str:
    """Returns the words that say what has come."""
    try:
        words = _bring(folder, folder.interim_after(latest) or latest, namespace, found)
    except StateError as error:
        return f"Its models cannot be read here: {error}"
    return f"{words}The checkpoint is kept."


def bring_interim(
    folder: Folder, latest: Json, namespace: dict[str, Any], found: Fingerprints
) -> list[str]:
    """For a run that has gone further in a library's loop, where it cannot go on."""
    if not (interim := folder.interim_after(latest)):
        return []
    words = "The run had got further, in a library's loop, which has to begin anew. "
    try:
        return [(words + _bring(folder, interim, namespace, found)).strip()]
    except StateError as error:
        return [f"{words}Its models of that time cannot be read here: {error}"]


def _bring(folder: Folder, latest: Json, namespace: dict[str, Any], found: Fingerprints) -> str:
    """Puts the models and the optimizers into the kernel, and returns the words that say so."""
    importlib.import_module("torch")
    checkpoint = Checkpoint(folder, latest["name"], latest["ranks"][0])
    checkpoint.given = found.large
    restoring = Restoring(checkpoint, Tensors(checkpoint, None, is_final=True))
    brought, lacking, words = {}, [], ""
    for label, saved in checkpoint.record(checkpoint.state["roots"]["models"]).parts.items():
        with contextlib.suppress(Exception):  # the notebook's classes may raise anything
            brought[label[1]] = restoring.value(saved)
        lacking += [label[1]] * (label[1] not in brought)
    namespace[BROUGHT] = brought
    if brought:
        words += f"The dict `{BROUGHT}` has {_quoted(brought)} of step {latest['step']:,}. "
    if lacking:
        words += f"{_quoted(lacking)} needs the classes and frozen weights of the earlier cells. "
    return words
