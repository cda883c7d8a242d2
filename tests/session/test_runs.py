"""A run as an object, who may use the pool when, and mishaps of nb_ddp's own."""

import pytest

SUBMIT = """
import threading
from nb_ddp.jupyter import current
from nb_ddp.model import cells, options
def submit(source):
    cell = cells.compile_cell(source, "<submitted>", str)
    return current.session().submit(cell, options.Options(plain=True))
"""


def test_the_namespace_changes_only_at_apply(nb):
    nb.run(SUBMIT)
    nb.run("""
        run = submit("open(f'ran{rank}', 'w').close(); made = rank + 5")
        while not os.path.exists("ran1"): time.sleep(0.01)
        run.wait(); seen = ["made" in globals()]
        run.apply(); seen.append(made)
        """)
    assert nb.value("seen") == [False, 5]


def test_cancel_from_another_thread_stops_the_run_and_apply_raises(nb):
    nb.run(SUBMIT)
    source = """
        run = submit("import time; before = 1; print('asleep'); time.sleep(600)")
        def cancel():
            while not all(b"asleep" in each.tail for each in run.record.outputs): time.sleep(0.01)
            run.cancel()
        threading.Thread(target=cancel).start()
        run.wait(); waited = True
        run.apply()
        """
    assert "the cell was stopped" in nb.fails(source, "KeyboardInterrupt").traceback
    assert nb.value("waited, before") == (True, 1)


@pytest.mark.parametrize(
    "call",
    [
        "nb_ddp.run(print, cpus=3)",
        "nb_ddp.run(print, fresh=True)",
        "nb_ddp.run(print)",
        "nb_ddp.gather('rank')",
        "get_ipython().run_line_magic('ddp', 'stop')",
        "get_ipython().run_cell_magic('ddp', '--cpus 1', 'pass')",
    ],
)
def test_a_second_thread_is_refused_and_the_busy_pool_lives(nb, tmp_path, call):
    pids = nb.on_ranks("os.getpid()")
    nb.run(f"""
        import pathlib, threading
        folder, refusals = pathlib.Path("{tmp_path}"), []
        def intrude():
            while not (folder / "running").exists(): time.sleep(0.01)
            try: {call}
            except nb_ddp.PreflightError as error: refusals.append(str(error))
            finally: (folder / "tried").touch()
        def work():
            (folder / "running").touch()
            while not (folder / "tried").exists(): time.sleep(0.01)
            return os.getpid()
        threading.Thread(target=intrude).start()
        seen = nb_ddp.run(work)
        """)
    assert nb.value("seen") == pids
    assert nb.value("refusals") == [
        "the pool is busy with another call. Try again when that has ended."
    ]


def test_a_reply_to_an_old_request_is_dropped(nb):
    """Each rank answers a request that the kernel no longer waits for."""
    nb.run("%%ddp\nold, new = 'old', 'new'")
    nb.run("""
        from nb_ddp.jupyter import current
        from nb_ddp.model import protocol
        current.session().pool.launcher.tell([0, 1], protocol.Fetch("old", frozenset()), ())
        """)
    assert nb.value("nb_ddp.gather('new')") == ["new", "new"]


ODD_ERRORS = {
    "a wrapper around DDP": (
        "init = DDP.__init__; DDP.__init__ = lambda *args, **kwargs: init(*args, **kwargs)\n"
        "try: raise KeyError('label')\nfinally: undo = lambda: setattr(DDP, '__init__', init)"
    ),
    "a falsy error": "class Odd(KeyError):\n    def __len__(self): return 0\nraise Odd('label')",
    "a truth that raises": "class Odd(KeyError):\n    __bool__ = None\nraise Odd('label')",
    "notes that raise": (
        "class Odd(KeyError):\n    __notes__ = property(lambda self: 1 / 0)\nraise Odd('label')"
    ),
    "pickling that exits": (
        "class Odd(KeyError):\n    def __reduce__(self): raise SystemExit\nraise Odd('label')"
    ),
}


@pytest.mark.parametrize("name", ODD_ERRORS)
def test_an_error_that_is_hard_to_describe_keeps_the_pool(nb, name):
    pids = nb.on_ranks("os.getpid()")
    shown = nb.fails(f"%%ddp\nundo = int\n{ODD_ERRORS[name]}", "RankError").traceback
    nb.run("%%ddp\nundo()")
    assert "'label'" in shown and "the pool is ready" in shown
    assert nb.on_ranks("os.getpid()") == pids


def test_a_fault_in_the_search_for_the_cause_keeps_the_error_and_the_pool(nb):
    pids = nb.on_ranks("os.getpid()")
    source = """
        from unittest import mock
        with mock.patch("nb_ddp.diagnose.cause.hint_for", side_effect=ValueError("bug")):
            get_ipython().run_cell_magic("ddp", "", "{}['label']")
        """
    shown = nb.fails(source, "RankError").traceback
    assert "rank 0: KeyError: 'label'" in shown and "failed with ValueError: bug" in shown
    assert nb.on_ranks("os.getpid()") == pids


def test_a_ranks_listener_reports_a_fault_and_goes_on(nb):
    cell = nb.run("""
        %%ddp
        from unittest import mock
        with mock.patch("nb_ddp.rank.stacks.of_frame", side_effect=ValueError("bug")):
            time.sleep(1.5)
        """)
    assert cell.text.count("listener in a rank failed with ValueError: bug") == 1
    nb.fails("%%ddp\nif rank: dist.barrier()", "HangError")


def test_a_fault_in_reading_output_is_reported_and_the_cell_goes_on(nb):
    cell = nb.run("""
        from unittest import mock
        with mock.patch("nb_ddp.output.terminal.Terminal.write", side_effect=ValueError("bug")):
            get_ipython().run_cell_magic("ddp", "", "print('x' * 200_000); done = 1")
        """)
    assert "reader failed with ValueError: bug" in cell.text and nb.value("done") == 1


def test_a_fault_in_reading_replies_ends_the_cell_with_its_cause(nb):
    source = """
        from unittest import mock
        with mock.patch("nb_ddp.output.router.OutputRouter.take", side_effect=ValueError("bug")):
            get_ipython().run_cell_magic("ddp", "", "pass")
        """
    assert "reader failed with ValueError: bug" in nb.fails(source, "RankError").traceback
    assert nb.on_ranks("rank") == [0, 1]
