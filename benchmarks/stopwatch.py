"""Kernels for the benchmarks, and timing from a cell's request to the kernel's idle."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from notebook_driver import PRELUDE, Notebook, survivors

__all__ = ["PATIENCE", "in_turns", "kernel", "median", "once", "row", "spell", "survivors"]

PATIENCE = 900


@contextlib.contextmanager
def kernel(prelude=PRELUDE):
    """With a front end, so that nb_ddp shows its default view."""
    with tempfile.TemporaryDirectory() as folder:
        notebook = Notebook(Path(folder), prelude=prelude, front_end=True)
        with contextlib.closing(notebook):
            yield notebook


def once(nb, source):
    began = time.perf_counter()
    nb.run(source, PATIENCE)
    return time.perf_counter() - began


def median(nb, source, times=5, before=None):
    seconds = []
    for _ in range(times):
        if before:
            nb.attempt(before, PATIENCE)
        seconds.append(once(nb, source))
    return statistics.median(seconds)


def in_turns(*contenders, turns=30, cells=10, before=None):
    """Each (kernel, cell)'s median. A machine's speed drifts by more than these differ."""
    times = [[median(*each, cells, before) for each in contenders] for _ in range(turns)]
    return map(statistics.median, zip(*times, strict=True))


def spell(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def row(work, ours, others, against=None, goal=None, unit=spell):
    peers_text = ", ".join(f"{name} {unit(value)}" for name, value in others.items())
    ratio = f"{ours / others[against]:.3g} x {against}" if against else ""
    print(f"| {work} | {unit(ours)} | {peers_text} | {ratio} | {goal or ''} |", flush=True)
