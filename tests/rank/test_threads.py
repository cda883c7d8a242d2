"""The user's own threads and timeouts, in the hang proof and between cells."""

import pytest

pytestmark = pytest.mark.any_pool
SET_UP = """
%%ddp
import concurrent.futures, functools, queue, threading
from datetime import timedelta
def total(value):
    x = torch.full((1,), float(value), device=device); dist.all_reduce(x); return x.item()
def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True); thread.start(); return thread
over, sums, executor = threading.Event(), [], concurrent.futures.ThreadPoolExecutor()
"""


@pytest.fixture
def nb(nb, ranks):
    nb.run(SET_UP)
    yield nb
    nb.run("%%ddp\nover.set(); executor.shutdown(wait=False)")
    assert nb.on_ranks("total(1)") == [ranks.count] * ranks.count


UNRELATED = {
    "reduce": "while not over.wait(0.05): functools.reduce(max, [1, 2])",
    "send": "pipe = (x for x in iter(int, 1))\n    while not over.wait(0.05): pipe.send(None)",
    "its rank": "while not over.wait(0.05): dist.get_rank()",
    "a queue": "over.wait()",
}


@pytest.mark.parametrize("name", UNRELATED)
@pytest.mark.slow_on_gpus
def test_an_unrelated_thread_does_not_hide_a_hang(nb, name):
    hang = "if rank == 0: dist.barrier()"
    source = f"%%ddp --timeout 30\ndef work():\n    {UNRELATED[name]}\nstart(work)\n{hang}"
    assert "rank 0 waits in barrier" in nb.fails(source, "HangError").traceback
    assert (
        "rank 0 waits in barrier" in nb.fails(f"%%ddp --timeout 30\n{hang}", "HangError").traceback
    )


LATER = {
    "a timer": "threading.Timer(2, lambda: sums.append(total(1))).start()",
    "an executor": "executor.submit(lambda: (time.sleep(2), total(1)))",
    "an argument": "start(lambda call: (time.sleep(2), call(1)), total)",
    "a static method": (
        "class Sums:\n"
        "        add = staticmethod(lambda: total(1))\n"
        "    start(lambda: (time.sleep(2), Sums.add()))"
    ),
    "a subclass": (
        "class Worker(threading.Thread):\n"
        "        def run(self): time.sleep(2); self.join_in()\n"
        "        def join_in(self): total(1)\n"
        "    Worker().start()"
    ),
}


@pytest.mark.parametrize("name", LATER)
@pytest.mark.slow_on_gpus
def test_a_thread_that_will_join_is_waited_for(nb, ranks, name):
    cell = nb.run(f"%%ddp\nif rank == 1:\n    {LATER[name]}\nelse: print(total(1))")
    assert cell.lines(0) == [f"{ranks.count}.0"] and cell.warnings == []


@pytest.mark.slow_on_gpus
def test_a_thread_that_has_called_before_is_waited_for(nb):
    """Nothing in its code leads to torch."""
    source = """
        %%ddp
        jobs = queue.SimpleQueue()
        def serve():
            while job := jobs.get(): time.sleep(job[0]); job[1]()
        if rank == 1:
            for job in (0, dist.barrier), (2, dist.barrier), None: jobs.put(job)
            start(serve)
        else: dist.barrier(); dist.barrier()
        """
    assert nb.run(source).warnings == []


WAITING = {
    "join": "start(dist.barrier).join()",
    "result": "executor.submit(dist.barrier).result()",
    "a chain": "start(lambda: start(dist.barrier).join()).join()",
    "async_save": "dcp.async_save({'x': torch.ones(1)}, checkpoint_id='saved').result()",
}


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_for_a_thread_that_hangs_is_named(nb, name):
    nb.run("%%ddp\nimport torch.distributed.checkpoint as dcp")
    shown = nb.fails(f"%%ddp --timeout 30\nif rank == 0: {WAITING[name]}", "HangError").traceback
    assert "rank 0 waits in" in shown and "will never join" in shown
    assert "line 2" in shown


def test_a_wait_for_slow_work_beside_a_blocked_thread_is_no_hang(nb):
    source = """
        %%ddp
        other = dist.new_group(backend="gloo")
        if rank == 0: blocked = start(dist.barrier, other); start(time.sleep, 2).join()
        total(1)
        blocked.join() if rank == 0 else dist.barrier(other)
        """
    assert nb.run(source).warnings == []


EXPIRING = {
    "monitored_barrier": "dist.monitored_barrier(cpu, timeout=timedelta(seconds=2))",
    "wait": "dist.barrier(cpu, async_op=True).wait(timedelta(seconds=2))",
    "the group's": "dist.barrier(impatient)",
}


@pytest.mark.parametrize("name", EXPIRING)
@pytest.mark.slow_on_gpus
def test_a_timeout_of_the_users_own_reaches_the_users_except(nb, name):
    cell = nb.run(f"""
        %%ddp
        cpu = dist.new_group(backend="gloo")
        impatient = dist.new_group(backend="gloo", timeout=timedelta(seconds=2))
        try:
            if rank == 0: {EXPIRING[name]}
        except RuntimeError: print("alone")
        """)
    assert "alone" in cell.lines(0)


@pytest.mark.parametrize("delay", [0.5, 2.5], ids=["between cells", "in the next cell"])
@pytest.mark.slow_on_gpus
def test_a_late_call_never_pairs_with_the_next_cell(nb, ranks, delay):
    nb.run(f"%%ddp\nif rank == 1: threading.Timer({delay}, total, [100]).start()")
    nb.run("time.sleep(1.2)")
    cell = nb.run("%%ddp\nif rank == 1: time.sleep(2.5)\nsums.append(total(1))")
    assert "Rank 1 left" in " ".join(cell.warnings)
    assert nb.on_ranks("sums") == [[ranks.count]] * ranks.count


@pytest.mark.parametrize("delays", [(0, 1.5), (1, 2)], ids=["half issued", "all late"])
@pytest.mark.slow_on_gpus
def test_threads_of_all_ranks_go_on_together_in_a_later_cell(nb, ranks, delays):
    first = nb.run(f"""
        %%ddp
        def work(): time.sleep({delays}[rank % 2]); sums.extend([total(10), total(20)])
        thread = start(work)
        """)
    second = nb.run("%%ddp\nthread.join(); sums.append(total(1))")
    assert first.warnings == second.warnings == []
    assert nb.on_ranks("sums") == [[n * ranks.count for n in (10, 20, 1)]] * ranks.count
