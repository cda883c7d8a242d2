"""Stop means stop, and what was computed is kept."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from notebook_driver import survivors

from nb_ddp.base import workspace
from nb_ddp.model.protocol import Hello
from nb_ddp.pool.local import process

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
    assert nb.value("list(nb_ddp.jupyter.current.session().pools.differences._copies)") in (
        [],
        ["pauses"],
    )


def test_an_interrupt_stops_python_and_collectives(nb):
    pids = nb.on_ranks("os.getpid()")
    source = "%%ddp\nkept = rank; print('going')\nif rank: dist.barrier()\nwhile True: pass"
    cell = started(nb, source)
    nb.wait(cell, until="waits for rank 0")
    stopped(nb, cell)
    assert "rank 1  line 3: if rank: dist.barrier()" in cell.traceback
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
@pytest.mark.slow("anywhere")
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


@pytest.mark.parametrize("wait", ["time.sleep(600)", "os.read(os.pipe()[0], 1)", "!sleep 600"])
def test_an_interrupt_that_misses_the_main_thread_still_stops_it(nb, wait):
    """Another thread takes the signal, as it may whenever the process has been paused."""
    pids = nb.on_ranks("os.getpid()")
    source = f"""
        %%ddp
        import signal, threading
        threading.Timer(0.3, print, ["going"]).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        {wait}
        """
    stopped(nb, started(nb, source))
    assert nb.on_ranks("os.getpid()") == pids


def test_timeout(nb):
    cell = nb.fails("%%ddp --timeout 0.5\nbefore = 1\ntime.sleep(600)", "HangError")
    assert "timeout of 0.5 s" in cell.traceback and "ranks 0-1  line 3" in cell.traceback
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


def test_a_step_that_computes_for_longer_than_kill_after_is_waited_for(nb):
    nb.run("%config DDP.kill_after = 1.5\nmodel = nn.Linear(1, 1)")
    pids = nb.on_ranks("os.getpid()")
    cell = nb.start(
        """
        %%ddp
        square = torch.ones(700, 700); began = time.process_time(); square @ square
        many = square.expand(int(4 / (time.process_time() - began)), 700, 700)
        net, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 1)
        nn.init.zeros_(model.bias)
        for step in range(99):
            optimizer.zero_grad()
            if step == 2: print("going"); torch.addbmm(square, many, many)
            net(torch.ones(1)).backward(); optimizer.step()
        """
    )
    nb.wait(cell, until="[rank 1] going")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt" and "is finishing a step" in cell.text
    assert nb.on_ranks("os.getpid(), model.bias.item()") == [
        (it, nb.value("model.bias.item()")) for it in pids
    ]
    assert nb.value("model.bias.item()") in (-2, -3, -4)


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
@pytest.mark.slow("SIGSTOP")
def test_a_rank_that_does_not_react_is_killed(nb, body):
    nb.run("%config DDP.kill_after = 1")
    cell = started(nb, f"%%ddp\nimport signal\n{body}")
    processes = nb.pool_processes()
    stopped(nb, cell, deadline=20)
    assert "had to be killed" in cell.traceback and "A new pool is starting" in cell.traceback
    assert "SIGSTOP" in body or "line " in cell.traceback
    assert survivors(processes, within=10) == []
    assert nb.on_ranks("rank") == [0, 1]


def test_a_timeout_names_the_line_at_which_a_rank_holds_the_gil(nb):
    nb.run("%config DDP.kill_after = 1")
    cell = nb.attempt("%%ddp --timeout 3\ntime.sleep(1.5)\nrank and sum(range(10**15))")
    assert cell.error == "HangError" and "line 3: rank and sum(" in cell.traceback
    assert "time.sleep" not in cell.traceback


def test_a_rank_that_is_slow_to_write_its_stack_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_STACK_MAY_TAKE", 60)  # so that the machine's speed plays no part
    dump = f'Thread 1\n  File "cell", line 7 in f\n  File "{process.__file__}", line 1 in serve\n'
    script = (
        f"import signal, time; wanted = [{workspace.STACK_SIGNAL}]\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print(flush=True)\n"
        "signal.sigwait(wanted); time.sleep(0.2)\n"
        f"open({str(workspace.stack_file(tmp_path, 0))!r}, 'w').write({dump!r}); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        rank = process.RankProcess(Hello(0, child.pid, ""), None, None, tmp_path)
        rank.kill()
    assert child.returncode == -signal.SIGKILL
    assert [frame.line for frame in rank.examine_death(0, False).stack] == [7]


@pytest.mark.slow
def test_a_rank_stopped_while_idle_does_not_hang_the_kernel(nb):
    nb.run("%config DDP.kill_after = 0.5\nlarge = list(range(500_000))")
    os.kill(nb.on_ranks("os.getpid()")[1], signal.SIGSTOP)
    cell = nb.wait(nb.start("%%ddp\nlen(large)"), until="rank 1  no answer yet")
    stopped(nb, cell, deadline=20)
    assert nb.on_ranks("len(large)") == [500_000] * 2


UNTIL_RELEASED = "while not (here / 'go').exists(): sleep(0.01)"


def slow_library(nb, name, pause=UNTIL_RELEASED, where="site-packages"):
    """Like sympy, it cannot be imported again once its `core` has been left behind."""
    package = nb.folder / where / name
    package.mkdir(parents=True)
    (package / "core.py").write_text("answer = 42")
    (package / "slow.py").write_text(
        "import pathlib, sys; from time import sleep; here = pathlib.Path(__file__).parent\n"
        f"if not (here / 'go').exists(): (here / 'begun').touch(); print('going')\n{pause}"
    )
    (package / "__init__.py").write_text(
        f"import {name}.core, {name}.slow\nanswer = {name}.core.answer"
    )
    nb.run(f"import sys; sys.path.append({str(package.parent)!r})")
    return package


def test_an_interrupt_waits_for_the_end_of_a_short_import(nb):
    pids = nb.on_ranks("os.getpid()")
    slow_library(nb, "brief", "while not sys.gettrace(): sleep(0.01)")  # until it has arrived
    cell = stopped(nb, started(nb, "%%ddp\n__import__('brief')\nwent_on = True"))
    assert "the pool is ready" in cell.traceback and nb.value("'went_on' not in globals()")
    assert nb.on_ranks("os.getpid(), __import__('brief').answer, sys.gettrace()") == [
        (pid, 42, None) for pid in pids
    ]


def test_a_peers_error_waits_for_an_import_and_the_view_says_so(nb):
    pids = nb.on_ranks("os.getpid()")
    nb.run("%config DDP.kill_after = 60")
    package = slow_library(nb, "lengthy")
    cell = nb.start(
        f"""
        %%ddp
        while rank == 0 and not os.path.exists({str(package / "begun")!r}): time.sleep(0.01)
        1 / rank; __import__("lengthy"); time.sleep(600)
        """
    )
    nb.wait(cell, until="is finishing its import of lengthy")
    time.sleep(1.6)  # longer than an interrupt would wait
    (package / "go").touch()
    assert nb.wait(cell).error == "RankError" and "ZeroDivisionError" in cell.traceback
    assert nb.on_ranks("os.getpid(), __import__('lengthy').answer") == [(pid, 42) for pid in pids]


@pytest.mark.slow
def test_an_import_that_has_to_be_broken_off_costs_the_pool_and_no_result(nb):
    package = slow_library(nb, "endless")
    cell = stopped(nb, started(nb, "%%ddp\nkept = 7\n__import__('endless')"))
    assert "was stopped while importing endless" in cell.traceback
    assert "A new pool is starting" in cell.traceback and "killed" not in cell.traceback
    (package / "go").touch()
    assert nb.on_ranks("kept, __import__('endless').answer") == [(7, 42)] * 2


def test_the_users_own_module_is_interrupted_like_a_cell(nb):
    slow_library(nb, "training", "while True: exec('sleep(0.01)')", where="own")
    cell = stopped(nb, started(nb, "%%ddp\n__import__('training')"))
    assert "the pool is ready" in cell.traceback and "finishing" not in cell.text


def test_an_interrupt_does_not_break_the_kernels_own_first_imports(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp", front_end=True)
    nb.run(
        """
        import signal, sys
        class Striker:
            targets = ["nb_ddp.session.run", "anywidget.widget"]
            def find_spec(self, name, *_):
                if name in self.targets:
                    self.targets.remove(name); signal.raise_signal(signal.SIGINT)
        sys.meta_path.insert(0, Striker())
        """
    )
    for whole in ("nb_ddp.session.session", "nb_ddp.views.widget"):
        nb.run("before = set(sys.modules)")
        cell = nb.fails("%%ddp --cpus 1\nimport time; time.sleep(600)", "KeyboardInterrupt")
        assert "stopped before the cell began" in cell.traceback
        assert nb.value(f"{whole!r} in sys.modules.keys() - before")
    # The first has brought all else, but what the sidebar's own thread imports.
    later = "{n for n in sys.modules.keys() - before if n.startswith(('nb_ddp', 'psutil'))}"
    assert nb.value(later) - {"nb_ddp.views.snapshot"} == {"nb_ddp.views.widget"}


def test_a_probe_frees_no_local_variable_in_its_own_thread(nb):
    """TorchScript's compiler has objects that crash there."""
    nb.run(
        """
        %%ddp
        import sys, threading
        class Local:
            def __del__(self): freed_in.add(threading.current_thread().name)
        def call():
            local = Local(); sum(range(99))
        freed_in, interval, until = set(), sys.getswitchinterval(), time.monotonic() + 2.5
        sys.setswitchinterval(1e-5)
        while time.monotonic() < until: call()
        sys.setswitchinterval(interval)
        """
    )
    assert nb.on_ranks("freed_in") == [{"MainThread"}] * 2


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


def test_a_worker_is_quiet_when_its_rank_hangs_up_on_it(nb):
    cell = nb.run(
        """
        %%ddp
        import socket
        from multiprocessing import resource_sharer
        def address(_): return resource_sharer.DupFd(1)._id[0]
        def work():
            for path in DataLoader([1], num_workers=1, collate_fn=address):
                for _ in range(2):  # the second greeting comes after the first hang-up's report
                    with socket.socket(socket.AF_UNIX) as line:
                        line.connect(path); print("greeted", bool(line.recv(1)))
        work()
        """
    )
    assert cell.text.count("greeted True") == 4 and "Traceback" not in cell.text


@pytest.mark.any_pool
def test_a_loaders_worker_leaves_the_ranks_garbage_alone(nb):
    cell = nb.run(
        """
        %%ddp
        import gc
        class Old:
            def __del__(self): print("freed by a worker", torch.utils.data.get_worker_info().id)
        def work():
            gc.disable()
            old = Old(); old.cycle, old.model = old, DDP(nn.Linear(1, 1).to(device)); del old
            list(DataLoader([1], num_workers=1, worker_init_fn=lambda _: gc.collect()))
            del Old.__del__; gc.enable()
        work()
        """
    )
    assert "freed" not in cell.text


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


def test_a_stopped_shell_command_leaves_no_zombie(nb):
    pids = nb.on_ranks("os.getpid()")
    stopped(nb, started(nb, "%%ddp\n!sleep 0.2; echo going; exec sleep 600"))
    children = [child for pid in pids for child in psutil.Process(pid).children()]
    assert [child for child in children if child.name() == "sleep"] == []


def test_an_idle_rank_survives_the_death_of_a_loader_worker(nb):
    nb.run("%%ddp\nbatches = iter(DataLoader(range(9), num_workers=1))")
    pids, workers = zip(*nb.on_ranks("os.getpid(), batches._workers[0].pid"), strict=True)
    os.kill(workers[1], signal.SIGKILL)
    time.sleep(0.5)
    assert nb.on_ranks("os.getpid()") == list(pids)
