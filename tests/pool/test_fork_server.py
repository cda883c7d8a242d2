"""Ranks are forks of a process that has imported torch, and nothing tells them from new ones."""

import os
import signal
import sys

import psutil
import pytest
from notebook_driver import survivors

from nb_ddp.base import system

pytestmark = pytest.mark.skipif(not system.LINUX, reason="ranks are forked on Linux alone")
LOAD = "%load_ext nb_ddp\nimport os, sys, time, nb_ddp"


def server_of(nb):
    (server,) = nb.process.children()
    return server


def is_forked(nb):
    return "fork_server" in str(psutil.Process(nb.on_ranks("os.getpid()")[0]).cmdline())


def test_later_pools_are_torchruns_workers_from_one_import(new_notebook):
    nb = new_notebook(prelude=f"{LOAD}, torch, threadpoolctl")
    nb.run("%%ddp --cpus 2\ntorch.optim.Adam([torch.ones(1)]);")
    server, seen = server_of(nb), set()
    nb.run("sys.path.append(os.path.abspath('lib'))")
    look = """[os.environ[name] for name in ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS")],
        {str(it["num_threads"]) for it in threadpoolctl.threadpool_info()},
        str(torch.get_num_threads()), os.getsid(0) == os.getpid(),
        os.environ["TORCHELASTIC_RUN_ID"]"""
    for replace, size in [("--fresh\npass", 2), ("\nos.abort()", 2), ("--cpus 1\npass", 1)]:
        nb.attempt(f"%%ddp {replace}")
        threads, found = str(max(1, system.usable_cores() // size)), nb.on_ranks(look)
        assert [each[:4] for each in found] == [
            ([str(rank), str(size), threads], {threads}, threads, True) for rank in range(size)
        ]
        assert server_of(nb) == server and is_forked(nb) and found[0][4] not in seen
        seen.add(found[0][4])
    nb.run("%ddp stop")
    assert not server.is_running()


def test_each_pool_starts_from_other_numbers_which_its_ranks_share(new_notebook):
    nb = new_notebook(prelude=LOAD)
    draw = "import numpy, torch; print(torch.initial_seed(), numpy.random.rand())"
    cells = [nb.run(f"%%ddp --cpus 2 --fresh --no-out\n{draw}") for _ in range(2)]
    numbers = [it for cell in cells for rank in (0, 1) for it in cell.lines(rank)[0].split()]
    assert len(set(numbers)) == 4 and all(cell.lines(0) == cell.lines(1) for cell in cells)


def test_a_new_pool_has_what_the_kernel_has_changed(new_notebook):
    nb = new_notebook(prelude=LOAD)
    site = nb.folder / "lib/site-packages"
    site.mkdir(parents=True)
    nb.run(f"sys.path.insert(0, {str(site)!r})")
    nb.run("%%ddp --cpus 1\npass")

    # torch imports this one, so the fork server has it.
    import typing_extensions as installed

    def install(version):
        with open(installed.__file__) as original:
            (site / "typing_extensions.py").write_text(f"{original.read()}\nours = {version}\n")
        nb.run("%ddp restart")
        return nb.on_ranks("sys.modules['typing_extensions'].ours")

    assert install(1) == [1] and install(22) == [22] and is_forked(nb)
    nb.run("os.environ['ATEN_CPU_CAPABILITY'] = 'default'; os.umask(0o27)\n%ddp restart")
    capability = "sys.modules['torch'].backends.cpu.get_cpu_capability(), os.umask(0)"
    assert nb.on_ranks(capability) == [("DEFAULT", 0o27)]


@pytest.mark.slow
def test_an_import_that_starts_a_thread_is_not_forked(new_notebook):
    nb = new_notebook(prelude=LOAD)
    import typing_extensions as installed

    thread = "import threading; threading.Thread(target=threading.Event().wait, daemon=1).start()"
    (nb.folder / "lib").mkdir()
    with open(installed.__file__) as original:
        (nb.folder / "lib/typing_extensions.py").write_text(f"{original.read()}\n{thread}\n")
    nb.run(f"sys.path.insert(0, {str(nb.folder / 'lib')!r})")
    nb.run("%%ddp --cpus 1\npass")
    assert not is_forked(nb)


@pytest.mark.slow
def test_a_killed_server_costs_no_pool(new_notebook):
    nb = new_notebook(prelude=LOAD)
    nb.run("%%ddp --cpus 1 --no-out\nown = 3")
    processes = nb.descendants()
    os.kill(server_of(nb).pid, signal.SIGKILL)
    assert nb.on_ranks("own") == [3]
    assert nb.run("%%ddp --fresh\nsys.executable").result == repr(sys.executable)
    assert survivors(processes, within=5) == []


def test_a_stop_does_not_wait_for_the_import(new_notebook):
    nb = new_notebook(prelude=LOAD)
    (nb.folder / "lib").mkdir()
    (nb.folder / "lib/typing_extensions.py").write_text("import time; time.sleep(600)")
    nb.run(f"sys.path.insert(0, {str(nb.folder / 'lib')!r})\n%ddp start --cpus 1")
    nb.run("%ddp stop", deadline=10)
    assert nb.descendants() == []
    nb.run("%ddp start --cpus 1\ntime.sleep(0.5)")
    folder, processes = (
        nb.value("str(nb_ddp.jupyter.current.session().pool.folder)"),
        nb.descendants(),
    )
    nb.kill()
    assert survivors(processes, within=3) == [] and not os.path.exists(folder)


@pytest.mark.gpu_pool
@pytest.mark.own_cards
def test_forks_of_one_server_have_their_own_gpus(new_notebook):
    nb = new_notebook()
    nb.run("%%ddp --cpus 1\nassert not torch.cuda.is_available()")
    server, look = server_of(nb), "torch.cuda.device_count(), torch.ones(1).cuda().device.index"
    for devices in ("1", "0,1"):
        nb.run(f"%ddp restart --devices {devices}")
        count = devices.count(",") + 1
        assert nb.on_ranks(look) == [(count, rank) for rank in range(count)]
        assert server_of(nb) == server and is_forked(nb)


@pytest.mark.gpu_pool
@pytest.mark.slow_on_gpus
def test_an_import_that_asks_the_driver_is_not_forked(new_notebook):
    # Importing Lightning sets this for the tests' process, and torch then leaves the driver alone.
    nb = new_notebook(prelude=LOAD, env={"PYTORCH_NVML_BASED_CUDA_CHECK": "0"})
    (nb.folder / "lib/backend-1.dist-info").mkdir(parents=True)
    (nb.folder / "lib/backend.py").write_text("import torch\nload = torch.cuda.is_available\n")
    entry = "[torch.backends]\nbackend = backend:load\n"
    (nb.folder / "lib/backend-1.dist-info/entry_points.txt").write_text(entry)
    nb.run(f"sys.path.insert(0, {str(nb.folder / 'lib')!r})")
    nb.run("%%ddp --gpus 1 --no-out\nimport torch; torch.ones(1).cuda();")
    assert not is_forked(nb)
