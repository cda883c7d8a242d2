"""A cut link or a lost host ends the cell with that host named, and leaves no process."""

import os
import re
import time

import pytest
from notebook_driver import survivors

LINK_TIMEOUT = 3
# The kernel needs torch to take in the results. That import must not count against a deadline.
PRELUDE = f"%load_ext nb_ddp\n%config DDP.link_timeout = {LINK_TIMEOUT}\nimport os, time, torch"
BUSY = """
    %%ddp --hosts a,b --cpus 1
    import subprocess, torch, torch.distributed as dist
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    steps = 0
    while True:
        dist.all_reduce(torch.ones(1000))
        steps += 1
        if steps == 10 and rank == 0: print("under way")
        time.sleep(0.01)
    """


@pytest.fixture
def nb(cluster):
    notebook = cluster.new_notebook(prelude=PRELUDE)
    yield notebook
    cluster.mend("b")
    notebook.close()
    cluster.assert_no_process_is_left(within=15)


def under_way(nb):
    return nb.wait(nb.start(BUSY), until="under way")


def test_a_host_that_drops_off_the_network(nb, cluster):
    cell = under_way(nb)
    on_b = cluster.hosts["b"].pool_processes()
    assert (
        len(on_b) == 6
    )  # the relay, the fork server, the reaper, the agent, the rank and its child
    cluster.cut("b", "uplink", "fabric")
    assert nb.wait(cell, deadline=LINK_TIMEOUT + 10).error == "RankError"
    assert re.search(r"host b was silent for 3 s \(.*\)\. It had rank 1\.", cell.traceback)
    assert nb.value("steps") >= 10
    assert not survivors(on_b, within=10)

    cluster.mend("b")
    assert nb.on_ranks("rank") == [0, 1]


@pytest.mark.slow
def test_a_cut_between_the_hosts_alone(nb, cluster):
    cell = under_way(nb)
    cluster.cut("b", "fabric")
    assert nb.wait(cell, deadline=LINK_TIMEOUT + 10).error == "RankError"
    assert "the network between hosts a and b is cut" in cell.traceback
    assert nb.value("steps") >= 10
    refusal = nb.fails(BUSY, "PreflightError").traceback
    assert "the hosts share no network: b cannot reach a" in refusal
    assert re.search(r"b: .*uplink 10.2.0.2(,|$)", refusal, re.MULTILINE)
    assert "fabric 10.9.0.2 (down)" in refusal


@pytest.mark.slow
def test_a_second_interrupt_does_not_wait_for_a_silent_host(nb, cluster):
    nb.run("%config DDP.link_timeout = 8")
    cell = under_way(nb)
    on_b = cluster.hosts["b"].pool_processes()
    cluster.cut("b", "uplink")
    nb.wait(cell, until="host b has been silent for")
    for _ in range(2):
        nb.interrupt()
        time.sleep(0.3)
    assert nb.wait(cell).error == "KeyboardInterrupt"
    assert "host b did not answer when it was told to stop" in cell.traceback
    assert not survivors(on_b, within=20)


@pytest.mark.slow
def test_a_relay_that_is_killed_and_then_the_kernel(nb, cluster):
    cell = under_way(nb)
    on_b = cluster.hosts["b"].pool_processes()
    min(on_b, key=lambda process: (process.create_time(), process.pid)).kill()
    assert nb.wait(cell).error == "RankError"
    assert "host b closed the connection" in cell.traceback
    assert not survivors(on_b, within=10)

    under_way(nb)
    on_desk = nb.descendants()
    folders = [
        os.path.dirname(each.cmdline()[3])
        for each in on_desk
        if "nb_ddp.pool.remote.bridge" in each.cmdline()
    ]
    nb.process.kill()
    cluster.assert_no_process_is_left(within=10)
    assert not survivors(on_desk, within=10)
    assert folders and not any(map(os.path.exists, folders))
