"""Stop means stop, and what was computed is kept."""

import os
import signal
import time

import psutil
import pytest
from notebook_driver import survivors

TRAINING = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), 0.01)
sched = torch.optim.lr_scheduler.StepLR(opt, 3, 0.99)
start = model[0].weight.clone()
def step():
    opt.zero_grad(); ddp(torch.randn(4, 4) + rank).square().mean().backward()
    opt.step(); sched.step()
"""
WEIGHTS = "[p.tolist() for p in model.parameters()], opt.param_groups[0]['lr']"


def started(nb, source):
    """Runs a cell until both ranks have printed `going`."""
    cell = nb.start(source)
    for rank in (0, 1):
        nb.wait(cell, until=f"[rank {rank}] going")
    return cell


def stopped(nb, cell, deadline=8):
    """The deadline is under the 10 s after which a rank would be killed."""
    nb.interrupt()
    assert nb.wait(cell, deadline=deadline).error == "KeyboardInterrupt", cell.traceback
    return cell


def assert_trains_on_in_step(nb, pids):
    assert nb.value("not torch.equal(start, model[0].weight)")
    assert nb.run("%%ddp\nfor _ in range(7): step()").warnings == []
    assert nb.on_ranks(WEIGHTS) == [nb.value(WEIGHTS)] * 2
    assert nb.on_ranks("os.getpid()") == pids
    assert nb.value("list(nb_ddp.engine.current().uneven._copies)") in ([], ["pauses"])


def test_an_interrupt_stops_python_and_collectives(nb):
    pids = nb.on_ranks("os.getpid()")
    source = "%%ddp\nkept = rank; print('going')\nif rank: dist.barrier()\nwhile True: pass"
    cell = started(nb, source)
    nb.wait(cell, until="waits for rank 0")
    stopped(nb, cell)
    assert "rank 1  line 2: if rank: dist.barrier()" in cell.traceback
    assert "nb_ddp" not in cell.traceback
    assert nb.on_ranks("os.getpid(), kept") == [(pids[0], 0), (pids[1], 1)]


@pytest.mark.parametrize(
    "stall",
    [
        "print('going')",
        "model[0].weight.register_hook(pause); rank or print('going')",
        "opt.register_step_pre_hook(pause); rank or print('going')",
    ],
    ids=["anywhere", "mid-backward", "one step apart"],
)
def test_training_goes_on_after_an_interrupt(nb, stall):
    pids = nb.on_ranks("os.getpid()")
    nb.run(TRAINING)
    source = f"""
        %%ddp
        ddp, pauses = DDP(model), [rank == 1]
        def pause(*_):
            if pauses and pauses.pop(): time.sleep(0.3); print("going"); time.sleep(600)
        step()
        {stall}
        while True: step()
        """
    stopped(nb, started(nb, source))
    assert_trains_on_in_step(nb, pids)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("1 / rank", "RankError"),
        ("rank and step()", "HangError"),
        ("ddp(start); 1 / 0", "RankError"),
    ],
)
def test_training_goes_on_after_an_error_or_a_hang(nb, fault, error):
    pids = nb.on_ranks("os.getpid()")
    nb.run(TRAINING)
    nb.fails(f"%%ddp\nddp = DDP(model)\nstep()\n{fault}\nstep()", error)
    assert_trains_on_in_step(nb, pids)


def test_timeout(nb):
    cell = nb.fails("%%ddp --timeout 0.5\nbefore = 1\ntime.sleep(600)", "HangError")
    assert "timeout of 0.5 s" in cell.traceback and "ranks 0-1  line 2" in cell.traceback
    assert nb.on_ranks("before") == [1, 1]


@pytest.mark.parametrize(
    "body",
    [
        "try: print('going'); time.sleep(600)\nexcept KeyboardInterrupt: save()",
        "signal.signal(signal.SIGINT, save); print('going'); time.sleep(600)",
    ],
    ids=["except", "signal"],
)
def test_a_rank_may_finish_its_own_handler(nb, body):
    nb.run("%config DDP.kill_after = 1.5")
    save = "def save(*_):\n    global saved\n    time.sleep(3); dist.barrier(); saved = 1; exit()"
    cell = stopped(nb, started(nb, f"%%ddp\nimport signal\n{save}\n{body}"), deadline=30)
    assert "running its own handler" in cell.text and "killed" not in cell.traceback
    assert nb.on_ranks("saved") == [1, 1]


def test_a_second_interrupt_kills_at_once(nb):
    nb.run("%config DDP.kill_after = 600")
    body = "try: print('going'); time.sleep(600 * rank)\nfinally: time.sleep(600 * rank)"
    cell = started(nb, f"%%ddp\nresult = 7\n{body}")
    nb.interrupt()
    nb.wait(cell, until="its own handler")
    assert "Rank 1 did not stop" in stopped(nb, cell, deadline=20).traceback
    assert nb.on_ranks("result") == [7, 7]


@pytest.mark.parametrize(
    "body",
    [
        "for s in (signal.SIGINT, signal.SIGTERM): signal.signal(s, signal.SIG_IGN)\n"
        "batches = iter(DataLoader(range(99), num_workers=2)); print('going'); time.sleep(600)",
        "print('going'); rank and sum(__import__('itertools').repeat(1))",
        "print('going'); rank and os.kill(os.getpid(), signal.SIGSTOP)",
    ],
    ids=["deaf, with loader workers", "holds the GIL", "SIGSTOP"],
)
def test_a_rank_that_does_not_react_is_killed(nb, body):
    nb.run("%config DDP.kill_after = 1")
    cell = started(nb, f"%%ddp\nimport signal\n{body}")
    processes = nb.descendants()
    stopped(nb, cell, deadline=20)
    assert "had to be killed" in cell.traceback and "A new pool is starting" in cell.traceback
    assert "SIGSTOP" in body or "line " in cell.traceback
    assert survivors(processes, within=10) == []
    assert nb.on_ranks("rank") == [0, 1]


def test_a_rank_stopped_while_idle_does_not_hang_the_kernel(nb):
    nb.run("%config DDP.kill_after = 0.5\nlarge = list(range(500_000))")
    os.kill(nb.on_ranks("os.getpid()")[1], signal.SIGSTOP)
    cell = nb.wait(nb.start("%%ddp\nlen(large)"), until="rank 1  no answer yet")
    stopped(nb, cell, deadline=20)
    assert nb.on_ranks("len(large)") == [500_000] * 2


def test_a_probe_keeps_no_local_variable_alive(nb):
    """Left to the collector, a loader takes 5 s a worker to end, and a tensor holds memory."""
    nb.run(
        """
        %%ddp
        import gc, weakref
        def watched():
            activations = torch.ones(1)
            time.sleep(0.7)
            return weakref.ref(activations)
        gc.disable()
        try: _left = watched(); time.sleep(0.1); is_freed = _left() is None
        finally: gc.enable()
        """
    )
    assert nb.on_ranks("is_freed") == [True, True]


@pytest.mark.parametrize("raising", ["raise KeyError", "kept = KeyError(); raise kept"])
def test_a_failed_cells_local_variables_are_freed_before_the_next(nb, raising):
    nb.fails(
        f"""
        %%ddp
        import sys, weakref
        def step():
            activations = torch.ones(1)
            sys.left = weakref.ref(activations)
            {raising}
        step()
        """,
        "RankError",
    )
    assert nb.on_ranks("sys.left() is None") == [True, True]


def test_loader_workers_stop_with_their_rank(nb):
    pids = nb.on_ranks("os.getpid()")
    nb.run(
        """
        class Slow(Dataset):
            def __len__(self): return 10_000
            def __getitem__(self, i): time.sleep(0.02); return i
        """
    )
    source = "%%ddp\nfor i in DataLoader(Slow(), num_workers=2):\n    if i == 1: print('going')"
    stopped(nb, started(nb, source))
    assert nb.on_ranks("os.getpid()") == pids
    workers = [child for pid in pids for child in psutil.Process(pid).children()]
    assert (
        survivors([w for w in workers if "multiprocessing" not in str(w.cmdline())], within=8) == []
    )


def test_signal_handlers_do_not_outlive_their_cell(nb):
    nb.run("%%ddp\nimport signal; signal.signal(signal.SIGINT, signal.SIG_IGN);")
    assert (
        "killed" not in stopped(nb, started(nb, "%%ddp\nprint('going'); time.sleep(600)")).traceback
    )


def test_a_shell_command_is_stopped(nb):
    for command in ("os.system('echo going; sleep 600')", "!echo going; sleep 600"):
        assert (
            "killed" not in stopped(nb, started(nb, f"%%ddp\n{command}\ntime.sleep(600)")).traceback
        )


def test_an_idle_rank_survives_the_death_of_a_loader_worker(nb):
    nb.run("%%ddp\nbatches = iter(DataLoader(range(9), num_workers=1))")
    pids, workers = zip(*nb.on_ranks("os.getpid(), batches._workers[0].pid"), strict=True)
    os.kill(workers[1], signal.SIGKILL)
    time.sleep(0.5)
    assert nb.on_ranks("os.getpid()") == list(pids)
