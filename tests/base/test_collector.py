import gc
import threading

import pytest

from nb_ddp.base import collector
from nb_ddp.base.threads import in_background


@pytest.fixture
def garbage():
    """A list that is held by one unreachable cycle, and so tells whether that has been freed."""
    before, witness = gc.callbacks[:], []
    collector.free_nothing_in_our_threads()
    with collector.paused():
        cycle = [witness]
        cycle.append(cycle)
        del cycle
        yield lambda: sum(type(each) is list for each in gc.get_referrers(witness))
    gc.callbacks[:] = before


def test_our_threads_leave_garbage_to_the_main_thread(garbage):
    in_background(gc.collect).join()
    assert garbage() == 1 and not gc.garbage and not gc.get_debug()
    gc.collect()
    assert garbage() == 0


def test_a_users_thread_frees_garbage(garbage):
    (thread := threading.Thread(target=gc.collect)).start()
    thread.join()
    assert garbage() == 0
