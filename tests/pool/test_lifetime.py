"""Pools start, stop and die cleanly, and only their user can reach them."""

import os
import re
import signal
import stat
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
from notebook_driver import survivors

import nb_ddp

LOAD = "%load_ext nb_ddp\nimport os, time, nb_ddp"
DEAF_WITH_CHILDREN = """
%%ddp --cpus 2
import multiprocessing, signal, subprocess
for s in (signal.SIGINT, signal.SIGTERM): signal.signal(s, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
held = multiprocessing.get_context("spawn").Lock()
print("semaphore", held._semlock.name)
time.sleep(1)
print("asleep")
time.sleep(600)
"""


def pool_folder(nb):
    return Path(nb.value("str(nb_ddp.jupyter.current.session().pool.folder)"))


def test_start_status_restart_fresh_stop(new_notebook):
    nb = new_notebook(prelude=LOAD)
    assert "No pool" in nb.run("%ddp status").text
    assert "starting in the background" in nb.run("%ddp start --cpus 1").text
    assert "starting" in nb.run("%ddp status").text
    (first,) = nb.on_ranks("os.getpid()")
    assert re.search(rf"ready\n  rank 0 +idle +pid {first} +cpu", nb.run("%ddp status").text)
    nb.run("%%ddp\nunflushed = open('notes.txt', 'w'); unflushed.write('kept')")
    nb.run("%%ddp\ndef log(): (ring := [open('ring.txt', 'w')]).append(ring); return ring")
    nb.run("%%ddp\nimport os; os.ring = log(); os.ring[0].write('too')")
    nb.run("%ddp restart")
    assert (nb.folder / "notes.txt").read_text() == "kept"
    assert (nb.folder / "ring.txt").read_text() == "too"
    (second,) = nb.on_ranks("os.getpid()")
    third = int(nb.run("%%ddp --fresh\nos.getpid()").result)
    assert len({first, second, third}) == 3
    folder = pool_folder(nb)
    nb.run("%ddp stop")
    assert nb.descendants() == [] and not folder.exists()


def test_only_this_user_and_only_loopback(nb):
    nb.run("%%ddp\ngroup = dist.new_group([0, 1]); dist.barrier(group)")
    listening = [
        connection.laddr.ip
        for process in nb.descendants()
        for connection in process.net_connections("inet")
        if connection.status == "LISTEN"
    ]
    assert len(listening) >= 3 and set(listening) <= {"127.0.0.1", "::1"}
    folder = pool_folder(nb).stat()
    assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.getuid())


@pytest.mark.skipif(version("torch").startswith("2.8."), reason="its gloo names no threads")
@pytest.mark.needs_gloo_of_torch_2_8
def test_gloos_loop_has_late_timers_and_the_cells_threads_do_not(nb):
    def slack(thread):
        return int(Path(f"/proc/{thread}/timerslack_ns").read_text())

    try:
        slack(nb.process.pid)
    except OSError:
        pytest.skip("reading another process's timers needs Linux and CAP_SYS_NICE")
    nb.run("%%ddp\nimport threading\n_idle = threading.Timer(60, int); _idle.start()")
    pid, own_thread = nb.on_ranks("os.getpid(), _idle.native_id")[0]
    tasks = Path(f"/proc/{pid}/task").iterdir()
    loops = [each.name for each in tasks if (each / "comm").read_text() == "gloo_tcp_loop\n"]
    assert {slack(each) for each in loops} == {10_000_000}
    assert slack(pid) == slack(own_thread) == slack(os.getpid())
    nb.run("%%ddp\n_idle.cancel()")


@pytest.mark.slow
def test_a_second_notebook_with_stale_launch_variables(nb, new_notebook):
    (port, _) = nb.on_ranks("os.environ['MASTER_PORT']")
    stale = {"MASTER_PORT": port, "MASTER_ADDR": "127.0.0.9", "RANK": "7", "WORLD_SIZE": "9"}
    stale |= {"LOCAL_RANK": "3", "PET_NNODES": "4", "TORCHELASTIC_USE_AGENT_STORE": "False"}
    other = new_notebook(env=stale, prelude=LOAD)
    (other.folder / "socket.py").write_text("raise SystemExit('a file in the notebook folder')")
    source = """
        %%ddp --cpus 2
        import torch
        total = torch.tensor([rank + {}.0]); torch.distributed.all_reduce(total)
        print(total.item(), os.environ["RANK"])
        """
    cells = nb.start(source.format(1)), other.start(source.format(5))
    assert (nb.wait(cells[0]).lines(1), other.wait(cells[1]).lines(1)) == (["3.0 1"], ["11.0 1"])
    assert other.value("os.environ['RANK']") == "7"


@pytest.mark.parametrize("ending", ["shutdown", "restart", "sigkill", "sigkill portably"])
@pytest.mark.slow("restart", "shutdown", "sigkill portably")
def test_nothing_outlives_the_kernel(new_notebook, tmp_path_factory, ending):
    temp = tmp_path_factory.mktemp("t")
    env = {"TMPDIR": str(temp)} | ({"NB_DDP_PORTABLE": "1"} if "portably" in ending else {})
    nb = new_notebook(env=env, prelude=LOAD)
    nb.run("%ddp start --cpus 2")
    folder = pool_folder(nb)
    cell = nb.start(DEAF_WITH_CHILDREN)
    for rank in (0, 1):
        nb.wait(cell, until=f"[rank {rank}] asleep")
    kernel, processes = nb.process, nb.descendants()
    semaphores = [Path("/dev/shm/sem." + n) for n in re.findall(r"semaphore /(\S+)", cell.text)]
    assert len(processes) >= 6 and all(path.exists() for path in semaphores)
    if ending.startswith("sigkill"):
        kernel.kill()
    else:
        nb.manager.shutdown_wait_time = 1
        nb.manager.shutdown_kernel(restart=ending == "restart")
    assert survivors(processes, within=3) == []
    assert [path for path in (folder, *semaphores, *temp.iterdir()) if path.exists()] == []


@pytest.mark.parametrize("started", [1, 3], ids=["importing torch", "forking"])
def test_a_kernel_killed_during_start_up_leaves_nothing(new_notebook, started):
    nb = new_notebook(prelude=LOAD)
    nb.run("%ddp start --cpus 2")
    folder = pool_folder(nb)
    while len(processes := nb.descendants()) < started:
        time.sleep(0.005)
    nb.process.kill()
    assert survivors(processes, within=3) == [] and not folder.exists()


@pytest.mark.slow
def test_the_portable_paths_carry_data_and_prove_hangs(new_notebook):
    nb = new_notebook(env={"NB_DDP_PORTABLE": "1"})
    nb.run("big = torch.ones(3_000_000)")
    nb.run("%%ddp --cpus 2\nbig += rank + 1")
    assert nb.value("big.sum().item()") == 6_000_000
    assert nb.on_ranks("big[5].item(), 'memfd' in open('/proc/self/maps').read()") == [
        (2, 0),
        (3, 0),
    ]
    nb.fails("%%ddp\nif rank: dist.barrier()", "HangError")
    nb.run("%%ddp\ndist.barrier()")


def before_rank_starts(nb, body):
    hooks = nb.folder / "hooks"
    hooks.mkdir(exist_ok=True)
    (hooks / "sitecustomize.py").write_text(f"import os, time\nif 'RANK' in os.environ: {body}\n")
    nb.run(f"import sys; sys.path.insert(0, {str(hooks)!r})")


def test_a_start_that_fails_stalls_or_is_interrupted(new_notebook):
    nb = new_notebook(prelude=LOAD)
    before_rank_starts(nb, "print('no such library'); os._exit(4)")
    cell = nb.fails("%%ddp --cpus 1\npass", "PreflightError")
    assert "exited with status 4" in cell.traceback and "no such library" in cell.traceback

    before_rank_starts(nb, "time.sleep(600)")
    cell = nb.wait(nb.start("%%ddp --cpus 1\npass"), until="starting 1 CPU rank")
    nb.interrupt()
    assert nb.wait(cell, deadline=10).error == "KeyboardInterrupt"
    nb.run("%config DDP.startup_timeout = 1")
    cell = nb.fails("%%ddp\npass", "PreflightError")
    assert "did not start in 1 s" in cell.traceback and "not launched rank 0" in cell.traceback
    assert nb.descendants() == []


@pytest.mark.parametrize("victim", ["agent", "reaper"])
@pytest.mark.slow("reaper")
def test_losing_the_agent_or_the_reaper(nb, victim):
    nb.run("%%ddp\npass")
    processes = nb.pool_processes()
    reaper = psutil.Process(nb.on_ranks("os.getppid()")[0]).parent()
    cell = nb.start("%%ddp\nprogress = 5\nprint('going')\ntime.sleep(600)")
    nb.wait(cell, until="[rank 0] going")
    if victim == "reaper":
        reaper.send_signal(signal.SIGKILL)
        assert "reaper" in nb.wait(cell).traceback
    else:
        reaper.children()[0].kill()
        assert "the torchrun agent was killed by SIGKILL" in nb.wait(cell).traceback
    assert "A new pool is starting" in cell.traceback
    assert survivors(processes, within=10) == []
    assert nb.on_ranks("progress") == [5, 5]


def test_native_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    for entry in (lambda: nb_ddp.run(print), lambda: nb_ddp.load_ipython_extension(None)):
        with pytest.raises(nb_ddp.PreflightError, match="WSL"):
            entry()


# gloo plays an NCCL whose peer-to-peer links are broken.
BROKEN_LINKS = """
import os, sys, time
if "RANK" in os.environ:
    import torch.distributed as dist
    sys.argv[sys.argv.index("nccl")] = "gloo"
    if not os.environ.get("NCCL_P2P_DISABLE"):
        dist.all_reduce = lambda *_: time.sleep(600)
"""


@pytest.mark.slow
def test_a_stalled_trial_all_reduce_is_retried_without_p2p(new_notebook):
    nb = new_notebook(prelude=LOAD)
    before_rank_starts(nb, f"exec({BROKEN_LINKS!r})")
    nb.run(
        """
        %config DDP.trial_timeout = 0.5
        from nb_ddp.diagnose import preflight
        preflight.plan = lambda *_: preflight.Layout(1, backend="nccl")
        """
    )
    cell = nb.run("%%ddp\nprint(os.environ['NCCL_P2P_DISABLE'])")
    assert cell.lines(0) == ["1"] and "started again without peer-to-peer" in cell.text


@pytest.mark.slow
def test_a_trial_all_reduce_with_a_wrong_sum_fails_the_start(new_notebook):
    nb = new_notebook(prelude=LOAD)
    before_rank_starts(nb, "import torch; torch.distributed.all_reduce = torch.Tensor.zero_")
    assert "gave 0, not 1" in nb.fails("%%ddp --cpus 1\npass", "PreflightError").traceback


def test_what_a_notebook_sets_for_its_own_process_does_not_reach_ours(new_notebook):
    nb = new_notebook()
    nb.run("""
        import signal, socket, tempfile
        socket.setdefaulttimeout(0.05)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        tempfile.tempdir = "."
        count = 0
    """)
    nb.run("%%ddp --cpus 2 --detach\ntime.sleep(0.5); count += 1")
    nb.run("%ddp wait")
    assert "status 3" in nb.fails("%%ddp\ncount += 1; rank and os._exit(3)", "RankError").traceback
    assert nb.value("count") == 2
