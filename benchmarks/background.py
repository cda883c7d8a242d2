"""What the background costs, against the same work in the foreground, and a page's return.

.venv/bin/python benchmarks/background.py
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, TESTS := str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, f"{TESTS}/views/browser")
from jupyter_driver import SETUP, Page, Server, chromium
from long_runs import NET, training
from notebook_driver import Notebook

TURNS = 7
TIMED = "began = began if step else time.perf_counter(); took = time.perf_counter() - began"


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def in_a_kernel(folder):
    rows = {name: [] for name in ("empty cell", "leaving", "speed", "peek")}
    with contextlib.closing(Notebook(folder, front_end=True)) as nb:
        nb.run(NET + "began = 0")
        nb.run(training("--cpus 2"))
        for _ in range(TURNS):
            rows["empty cell"].append(seconds(nb.run, "%%ddp\npass"))
            nb.run(training("", 2000, TIMED))
            foreground = nb.value("took")
            rows["leaving"].append(seconds(nb.run, training("--background", 2000, TIMED)))
            nb.run("%ddp wait")
            rows["speed"].append(foreground / nb.value("took"))
        nb.run(training("--background", 10**7))
        rows["peek"] = [seconds(nb.run, "nb_ddp.peek('model');") for _ in range(TURNS)]
        nb.run("%ddp cancel")
    return rows


def in_a_browser(folder):
    """From the moment when the page has drawn the notebook's first cell."""
    times = []
    with chromium() as browser, contextlib.closing(Server(folder, {})) as server:
        server.write("again.ipynb", SETUP, "%%ddp\nprint('so', 'far'); wait_for('never')")
        page = Page(browser, server, "lab/tree/again.ipynb")
        page.run(0)
        shown = page.start(1).get_by_text("so far").locator("visible=true")
        shown.wait_for()
        for _ in range(TURNS):
            page.close_tab()
            page.reopen()
            page.cell(0).wait_for()
            times.append(seconds(shown.wait_for))
        page.close()
    return times


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NB_DDP_RUNS"] = f"{folder}/runs"
        rows = in_a_kernel(Path(folder)) | {"page": in_a_browser(Path(folder))}
    for name, values in rows.items():
        print(f"{name}: {statistics.median(values):.3f}, {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    main()
