"""A cell that needs no new value starts without a round trip, and is otherwise the same."""

import os
import signal
import time

import pytest

COUNTING = """
import nb_ddp.pool.exchange as _exchange
_asked, _request = [], _exchange.Exchange.request
def _counted(self, ranks, message, *more):
    _asked.append(type(message).__name__)
    _request(self, ranks, message, *more)
__import__("unittest.mock").mock.patch.object(_exchange.Exchange, "request", _counted).start()
"""


def is_sent_alone(nb, source):
    nb.run("_asked.clear()")
    nb.run(source)
    return nb.value("_asked[0]") == "Execute"


@pytest.mark.any_pool
def test_signals_news_and_edits_still_arrive(new_notebook, ranks):
    nb = new_notebook()
    nb.run(COUNTING)
    nb.run(f"%%ddp {ranks.flag}\npass")
    pids = nb.on_ranks("os.getpid()")
    for pid in pids:
        os.kill(pid, signal.SIGINT)  # it is meant for no cell
    time.sleep(0.3)
    assert is_sent_alone(nb, "%%ddp\nkept = rank")

    # The interrupt comes before the ranks have read the cell.
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    nb.run("_asked.clear()")
    cell = nb.start("%%ddp\n__import__('time').sleep(600)")
    nb.wait_until_busy(cell)
    time.sleep(1)
    nb.interrupt()
    time.sleep(0.8)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert "the pool is ready" in nb.wait(cell).traceback
    assert nb.value("_asked[0]") == "Execute"
    assert nb.on_ranks("kept") == list(range(len(pids)))

    for change in "kept = 7", "torch.set_default_dtype(torch.float64)":
        assert is_sent_alone(nb, "%%ddp\nkept;")
        nb.run(change)
        assert not is_sent_alone(nb, "%%ddp\nkept;")

    # A deletion is on its way with a cell that never starts.
    nb.fails(
        """
        signal = __import__("signal")
        del kept
        with __import__("unittest.mock").mock.patch(
            "nb_ddp.session.comparison.unseen_resets",
            lambda *_: [signal.raise_signal(signal.SIGINT)][:0],
        ):
            get_ipython().run_cell_magic("ddp", "", "pass")
        """,
        "KeyboardInterrupt",
    )
    assert nb.on_ranks("'kept' in dir()") == [False] * len(pids)

    (nb.folder / "own.py").write_text("answer = 1")
    assert is_sent_alone(nb, "%%ddp\n__import__('own');")
    (nb.folder / "own.py").write_text("answer = 22")
    cell = nb.run("%%ddp --plain\nprint(__import__('own').answer)")
    assert "reloaded own" in cell.text and cell.lines(1) == ["22"]
