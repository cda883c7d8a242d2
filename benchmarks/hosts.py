"""Cells on two hosts against ssh itself, and how soon a lost host is named. It needs root."""

import contextlib
import tempfile
import time
from pathlib import Path

from stopwatch import median, once, row, survivors

# isort: split
import cluster

START = "%%ddp --hosts a,b --cpus 1\ndist.all_reduce(torch.ones(1));"
BUSY = "%%ddp\nwhile True: dist.all_reduce(torch.ones(1)); time.sleep(0.01)"


def report():
    if obstacle := cluster.obstacle(cluster.SSH_TOOLS):
        print(f"| Several hosts: {obstacle} | | | | |")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(cluster.Cluster(Path(folder))) as machines,
        contextlib.closing(machines.new_notebook(front_end=True)) as nb,
    ):
        cells(nb)
        faults(nb, machines)


def cells(nb):
    local = START.replace("--hosts a,b --cpus 1", "--cpus 2")
    for work, times, before in ("cold", 3, "%ddp stop"), ("a warm cell", 50, None):
        ours, theirs = (median(nb, cell, times, before) for cell in (START, local))
        row(f"Two hosts, {work}", ours, {"local ranks": theirs}, "local ranks")
    nb.run(START)
    copy = "!for host in a b; do head -c 1G /dev/zero | ssh $host 'cat >/dev/null' & done; wait"
    ours = median(nb, "%%ddp\ndata.sum();", 3, "data = torch.rand(1 << 28)")
    row("Two hosts, a new 1 GiB tensor", ours, {"bare ssh": once(nb, copy)}, "bare ssh")
    nb.run("del data")


def faults(nb, machines):
    b = machines.hosts["b"]
    for work, links in (
        ("A host drops off the network", ("uplink", "fabric")),
        ("The link between hosts is cut", ("fabric",)),
    ):
        nb.run(START)
        cell = nb.start(BUSY)
        time.sleep(2)
        processes, began = b.pool_processes(), time.perf_counter()
        machines.cut("b", *links)
        assert nb.wait(cell).error == "RankError", cell.traceback
        row(f"{work}, to the error", time.perf_counter() - began, {}, goal="10 s and 4 more")
        assert not survivors(processes, within=30)
        row(f"{work}, to no process there", time.perf_counter() - began, {})
        machines.mend("b")
        nb.run("%ddp stop")
    nb.run(START)
    nb.start(BUSY)
    time.sleep(1)
    processes, began = [*machines.pool_processes(), *nb.descendants()], time.perf_counter()
    nb.process.kill()
    assert not survivors(processes, within=30)
    row("SIGKILL of the kernel, to no process on any host", time.perf_counter() - began, {})
