"""The thread that feeds the sidebar. tests/views/browser has the sidebar itself."""

import contextlib
import queue
import time


def broadcast(nb, test):
    """Whether a message that passes the test comes soon."""
    end = time.monotonic() + 30
    while time.monotonic() < end:
        with contextlib.suppress(queue.Empty):
            if test(nb.client.get_iopub_msg(timeout=0.2)["content"]):
                return True
    return False


def test_the_feed_reports_a_fault_and_goes_on(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp\nfrom unittest import mock", front_end=True)
    nb.run("broken = mock.patch('nb_ddp.views.snapshot.of_pool', side_effect=ValueError('bug'))")
    nb.start("broken.start()\n%ddp start --cpus 1")
    assert broadcast(nb, lambda it: "sidebar failed with ValueError: bug" in it.get("text", ""))
    nb.start("broken.stop()")
    assert broadcast(nb, lambda it: it.get("data", {}).get("nb_ddp", {}).get("pool"))
