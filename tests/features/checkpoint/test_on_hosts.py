"""Checkpoints on other hosts, and Slurm from a login node. Both run in network namespaces."""

import re
import sys
from pathlib import Path

import cluster as machines
import pytest
import twins
from test_loops import WRAP

pytestmark = pytest.mark.slow

LOOP = f"""{WRAP}
def born(): return __import__("psutil").Process().create_time()
first_life = born()
for count in range(10**6):
    if count % 50 == 0 and born() != first_life: break
    losses.append(step(net, opt, X[count % 12 :: 12], Y[count % 12 :: 12])); time.sleep(0.02)
    if count == 20: print("under way")
"""
WHOLE = "len(losses) == count == opt.state[model[0].bias]['step'].item()"
SETTINGS = "%config DDP.checkpoint_every = 600\n%config DDP.link_timeout = 3"


@pytest.fixture(scope="module")
def slurm(cluster):
    if obstacle := machines.obstacle(machines.SLURM_TOOLS):
        pytest.skip(obstacle)
    return cluster.start_slurm()


@pytest.fixture
def on_desk(cluster, request):
    made, runs_folder = [], cluster.folder / f"runs{abs(hash(request.node.name))}"

    def make(env=None, options=None):
        runs = {"NB_DDP_RUNS": str(runs_folder), "JPY_SESSION_NAME": "long.ipynb"}
        made.append(nb := cluster.new_notebook(prelude=twins.PRELUDE, env=runs | (env or {})))
        nb.run(f"{twins.BEFORE}\n{SETTINGS}\n%config DDP.slurm_options = {options!r}")
        return nb

    make.folder = runs_folder
    yield make
    for each in made:
        each.close()
    cluster.assert_no_process_is_left(within=15)


def jobs(cluster, slurm):
    return cluster.desk.run("squeue -ho %i/%T", **slurm).split()


def await_step_100(nb):
    is_there = lambda: int(nb.attempt("nb_ddp.peek('count')").result or 0) > 100  # noqa: E731
    machines.wait_for(is_there, 60, "the 100th step")


def test_hosts_that_lose_their_link_to_the_kernel_save_first(cluster, on_desk):
    nb = on_desk()
    cell = nb.wait(nb.start(f"%%ddp --hosts a,b --cpus 1\n{LOOP}"), until="under way")
    for host in "ab":
        cluster.cut(host, "uplink")
    assert nb.wait(cell).error == "RankError"
    cluster.assert_no_process_is_left(within=20)
    cluster.hosts["b"].run("ip link set uplink up")
    for host in "ab":
        cluster.mend(host)
    assert int(re.search(r"Going on from step (\d+)", nb.run("%ddp resume").text)[1]) > 20
    assert nb.value(WHOLE) and nb.value("twins.checkpoints() == []")


def test_a_login_node_requests_nodes_waits_for_them_and_releases_them(cluster, slurm, on_desk):
    nb = on_desk(slurm)
    assert "DDP.slurm_options" in nb.fails("%%ddp --nodes 2\npass", "PreflightError").traceback
    nb.run("%config DDP.slurm_options = '--partition=nowhere'")
    assert "invalid partition" in nb.fails("%%ddp --nodes 2\npass", "PreflightError").traceback
    nb.run("%config DDP.slurm_options = '--time=5'")
    cluster.desk.run("salloc --nodes=2 --exclusive --no-shell 2>&1", **slurm)
    (other,) = jobs(cluster, slurm)
    source = "%%ddp --nodes 2 --cpus 1\nwhere = __import__('socket').gethostname()"
    cell = nb.wait(nb.start(source), until="waits in the queue")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"
    machines.wait_for(lambda: jobs(cluster, slurm) == [other], 10, "the withdrawal")
    cell = nb.wait(nb.start(source), until="waits in the queue")
    cluster.desk.run(f"scancel {other.partition('/')[0]}", **slurm)
    assert nb.wait(cell).error is None, cell.traceback
    (own,) = jobs(cluster, slurm)
    nb.run(source.replace("--cpus", "--fresh --cpus"))
    assert nb.on_ranks("where") == ["a", "b"] and jobs(cluster, slurm) == [own]
    nb.run("%ddp stop")
    machines.wait_for(lambda: not jobs(cluster, slurm), 15, "the release")
    nb.run(source), nb.kill()
    machines.wait_for(lambda: not jobs(cluster, slurm), 15, "the release after a crash")


def test_slurms_warning_saves_and_a_cancelled_job_stays_cancelled(cluster, slurm, on_desk):
    nb = on_desk(slurm, "--time=5")
    nb.run(f"%%ddp --nodes 2 --cpus 1 --background\n{LOOP}")
    await_step_100(nb)
    job = jobs(cluster, slurm)[0].partition("/")[0]
    cluster.desk.run(f"scancel --signal=USR1 {job}", **slurm)
    machines.wait_for(lambda: "running, with a checkpoint" in nb.run("%ddp ls").text, 15, "a save")
    first = nb.value("twins.checkpoints()[0].latest()['step']")
    cluster.desk.run(f"scancel {job}", **slurm)
    nb.fails("%ddp wait", "RankError")
    machines.wait_for(lambda: not jobs(cluster, slurm), 40, "the job's end")
    assert nb.value("twins.checkpoints()[0].latest()['step']") > first
    nb.run("twins.checkpoints()[0].delete()")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("has_kernel", [True, False], ids=["with its kernel", "alone"])
def test_a_detached_run_goes_on_in_the_next_job(cluster, slurm, on_desk, has_kernel):
    nb = on_desk(slurm, "--time=5")
    nb.run(f"%%ddp --nodes 2 --cpus 1 --detach\n{LOOP}")
    await_step_100(nb)
    (first,) = jobs(cluster, slurm)
    waiting = nb.start("%ddp wait") if has_kernel else nb.kill()
    cluster.desk.run(f"scontrol update job {first.partition('/')[0]} EndTime=now+2", **slurm)
    if has_kernel:
        assert nb.wait(waiting, deadline=150).error is None, waiting.text + waiting.traceback
        assert jobs(cluster, slurm) not in ([], [first])
    else:
        is_over = lambda: "finished" in cluster.desk.run(listing)  # noqa: E731
        listing = f"NB_DDP_RUNS={on_desk.folder} {Path(sys.executable).with_name('nb-ddp')} ls"
        machines.wait_for(is_over, 150, "the run's end")
        machines.wait_for(lambda: not jobs(cluster, slurm), 40, "the release")
        nb = on_desk(slurm)
        nb.run(f"%ddp attach {re.search(r'(?m)^(......) .* finished', nb.run('%ddp ls').text)[1]}")
    assert nb.value(WHOLE) and nb.value("count") > 100
