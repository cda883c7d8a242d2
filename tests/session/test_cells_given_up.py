"""A search for state says what holds it up, and a cell that fails keeps no data alive."""

import pytest

ENDLESS = """
class Endless:
    def __getstate__(self):
        time.sleep(0.001)
        return {"next": Endless()}
"""
REFUSALS = {
    "cannot travel": "import threading; held.append(threading.Lock())",
    "does not fit": "held.append(torch.empty(64 << 20))",
}


def interrupted_when_it_says(nb, words, body):
    cell = nb.wait(nb.start(f"%%ddp\n{body}"), until=words, deadline=20)
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"


def test_a_long_search_names_its_variable_and_is_not_taken_up_by_the_next_cell(nb):
    nb.run(ENDLESS + "endless, kept = Endless(), [1]")
    nb.run("%%ddp\nkept.append(rank)")
    nb.run("kept.append(2)")
    interrupted_when_it_says(nb, "preparing `endless`", "kept, endless")
    nb.run("%%ddp\nassert kept == [1, 0, 2]", deadline=20)


def test_a_long_search_through_what_the_ranks_have_is_shown_too(nb):
    nb.run(ENDLESS + "kept = [1]")
    nb.run("%%ddp\nkept")
    nb.run("kept.append(Endless())")
    interrupted_when_it_says(nb, "looking for changes", "pass")
    nb.run("kept[1] = 2")
    nb.run("%%ddp\nassert kept == [1, 2]", deadline=20)


def test_deleting_what_a_failed_cell_read_frees_it(nb):
    nb.run("import weakref; held = [torch.zeros(3)]; watch = weakref.ref(held[0])")
    nb.fails("%%ddp\nheld[1]", "RankError")
    nb.run("del held")
    assert nb.value("watch() is None")


@pytest.mark.parametrize("why", REFUSALS)
def test_deleting_what_was_refused_frees_it(nb, why):
    nb.run("import weakref; held = [torch.zeros(3)]; watch = weakref.ref(held[0])")
    nb.run(REFUSALS[why])
    nb.fails(
        """
        from unittest import mock
        with mock.patch("nb_ddp.base.system.free_memory", lambda: 100 << 20):
            get_ipython().run_cell_magic("ddp", "", "len(held)")
        """,
        "StateError",
    )
    nb.run("del held")
    assert nb.value("watch() is None")
