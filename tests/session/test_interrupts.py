"""An interrupt at any line of any command leaves a working kernel, and loses nothing."""

import os
import random

import pytest
from long_runs import eventually, run_id

import nb_ddp
from nb_ddp.model.options import FEATURE_FLAGS

pytestmark = pytest.mark.slow_on_gpus

# The hooks around a cell count too. A line is counted only in the kernel's main thread.
TRIPWIRE = """
import signal, sys
class _Tripwire:
    lines, at, is_armed = 0, None, False
    def arm(self, at): self.lines, self.at, self.is_armed = 0, at, True
    def begin(self, _):
        if self.is_armed: self.is_armed = False; sys.settrace(self.enter)
    def enter(self, frame, *_):
        return self.count if frame.f_code.co_filename.startswith(nb_ddp.__path__[0]) else None
    def count(self, frame, event, _):
        self.lines += event == "line"
        if event == "line" and self.lines == self.at: signal.raise_signal(signal.SIGINT)
        return self.count
_tripwire = _Tripwire()
_events = get_ipython().events
_events.callbacks["pre_run_cell"].insert(0, _tripwire.begin)
_events.register("post_run_cell", lambda _: sys.settrace(None))
"""
WORK = "done.append(1); time.sleep(0.2); done.append(2)"
ENDLESS = "%%ddp --background\ndone.append(1); open('begun', 'w').close(); time.sleep(600)"
# What comes before each command, the command, and what `done` may be in the end.
ANY = ([], [1], [1, 2])
COMMANDS = {
    "cell": ("", f"%%ddp\n{WORK}", ANY),
    "background": ("", f"%%ddp --background\n{WORK}", ANY),
    "detach": ("", f"%%ddp --detach\n{WORK}", ANY),
    "fresh": ("", f"%%ddp --fresh\n{WORK}", ANY),
    "features": ("", f"%%ddp {' '.join(it.name for it in FEATURE_FLAGS.values())}\n{WORK}", ANY),
    "everywhere": ("", "%%ddp --everywhere\nimport json", [[]]),
    "run": ("", "nb_ddp.run(lambda: done.append(1), background=True).result()", ANY),
    "wait": (f"%%ddp --background\n{WORK}", "%ddp wait", [[1, 2]]),
    "reading": (f"%%ddp --background\n{WORK}", "done", [[1, 2]]),
    "cancel": (ENDLESS, "%ddp cancel", [[1]]),
    "peek": (f"%%ddp --background\n{WORK}", "nb_ddp.peek('done')", [[1, 2]]),
    "pull": (f"%%ddp --no-out\n{WORK}", "%ddp pull", [[1, 2]]),
    "gather": ("", "nb_ddp.gather('share')", [[]]),
    "stop": (f"%%ddp --no-out\n{WORK}", "%ddp stop", [[1, 2]]),
    "restart": (ENDLESS, "%ddp restart", [[1]]),
    "status": ("", "%ddp status", [[]]),
}
if hasattr(nb_ddp, "map"):
    COMMANDS["map"] = "", "nb_ddp.map(abs, range(9))", [[]]
POINTS = int(os.environ.get("INTERRUPT_POINTS", "3"))


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    from notebook_driver import Notebook

    notebook = Notebook(tmp_path_factory.mktemp("interrupted"))
    notebook.run(TRIPWIRE)
    yield notebook
    notebook.close()


def interrupted(nb, source, at):
    """Returns the count of lines."""
    nb.run(f"_tripwire.arm({at})")
    nb._has_interrupted = True
    cell = nb.wait(nb.start(source), deadline=40)
    assert cell.error in (None, "KeyboardInterrupt"), (at, cell.text + cell.traceback)
    return nb.value("_tripwire.lines")


def points(name, lines):
    """One in each equal stretch, and one near the end, where a run changes hands."""
    chance, edges = random.Random(name), [1 + lines * n // POINTS for n in range(POINTS + 1)]
    spread = [chance.randint(*edges[n : n + 2]) for n in range(POINTS)]
    return [*spread, max(1, lines - chance.randrange(min(lines, 2000)))]


@pytest.mark.any_pool
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow("features", "everywhere", "fresh", "gather", "peek", "restart", "run", "status")
def test_an_interrupt_at_any_line(nb, ranks, name):
    before, command, outcomes = COMMANDS[name]

    def attempt(at):
        nb.run("done = []")
        nb.run(f"%%ddp {ranks.flag}\nshare = [rank]; done")
        (nb.folder / "begun").unlink(missing_ok=True)
        if before:
            cell = nb.run(before)
            cell.is_done = False
            if before == ENDLESS:
                nb.wait_for_file(cell, "begun")
        lines = interrupted(nb, command, at)
        nb.attempt("%ddp cancel" if before == ENDLESS else "%ddp wait", deadline=40)
        nb.run(f"%ddp start {ranks.flag}")
        on_ranks = nb.on_ranks("done, share")
        nb.run("%ddp pull")
        assert nb.value("done") == on_ranks[0][0] and on_ranks[0][0] in outcomes, at
        assert [share for _, share in on_ranks] == [[rank] for rank in range(ranks.count)], at
        eventually(lambda: len(nb.descendants()) <= 3 + ranks.count, within=10)  # no keeper is left
        return lines

    attempt(None)  # it imports
    for at in points(name, attempt(None)):
        attempt(at)


def test_an_interrupt_at_every_line_around_an_ordinary_cell(nb):
    cell = "lines_before = _tripwire.lines"
    lines = interrupted(nb, cell, None)
    before = nb.value("lines_before")
    assert 2 < before < lines
    for at in range(2, lines + 1):  # the first line is the `try` that catches it
        nb.run("lines_before = None")
        interrupted(nb, cell, at)
        assert nb.value("lines_before") == (None if at <= before else before), at


@pytest.mark.any_pool
def test_a_cell_does_not_run_if_the_fetch_of_its_value_is_interrupted(nb, ranks, request):
    def attempt(at):
        nb.run("late = seen = 'old'")
        nb.run(f"%%ddp {ranks.flag}\nlate = 'new' * 10_000")
        interrupted(nb, "seen, lines_before = late, _tripwire.lines", at)
        return nb.value("seen[:3], late[:3]")

    limit = nb.value("nb_ddp.jupyter.current.settings.return_limit")
    request.addfinalizer(lambda: nb.run(f"%config DDP.return_limit = {limit}"))
    nb.run("%config DDP.return_limit = 10_000")
    for _ in range(2):  # the first imports
        assert attempt(None) == ("new", "new")
    for at in points("fetch", nb.value("lines_before") // 2):
        assert attempt(at + 1) == ("old", "new"), at


def test_an_interrupt_at_any_line_of_attaching(new_notebook, nb):
    first = new_notebook()
    name = run_id(first.run("%%ddp --detach --cpus 2\nshare = [rank]"))
    first.run("%ddp wait")
    lines = interrupted(nb, f"%ddp attach {name}", None)
    for at in points("attach", lines):
        nb.run("del share")
        interrupted(nb, f"%ddp attach {name}", at)
        nb.run(f"%ddp attach {name}", deadline=40)
        assert nb.value("nb_ddp.gather('share')") == [[0], [1]], at
