"""`--nodes`, in a kernel that a real Slurm has given two nodes."""

import json
import shlex
import sys
from pathlib import Path

import cluster as machines
import pytest
from long_runs import NET, run_id, training

# As on a busy machine, the second node's torchrun is held up inside its last barrier.
LATE_TO_LEAVE = """
import os, time
if os.environ["SLURM_NODEID"] == "1" and "LOCAL_RANK" not in os.environ:
    from torch.distributed.elastic.utils import store
    def check_in_and_dawdle(*args, check_in=store._barrier_nonblocking, **kwargs):
        key = check_in(*args, **kwargs)
        if "terminal_state" in key:
            print("dawdling", flush=True); time.sleep(3)
        return key
    store._barrier_nonblocking = check_in_and_dawdle
"""


@pytest.fixture(scope="module")
def slurm(cluster):
    if obstacle := machines.obstacle(machines.SLURM_TOOLS):
        pytest.skip(obstacle)
    return cluster.start_slurm()


def test_a_cell_runs_on_the_nodes_of_the_allocation(cluster, slurm):
    granted = cluster.desk.run("salloc --nodes=2 --no-shell 2>&1", **slurm)
    job = granted.split("Granted job allocation ")[1].split()[0]
    env = slurm | {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "a,b"}
    nb = cluster.new_notebook(env=env)
    try:
        too_many = nb.fails("%%ddp --nodes 3\npass", "PreflightError").traceback
        assert f"more than Slurm job {job} has: 2 nodes" in too_many
        nb.run("import socket\nevery_byte = torch.randint(256, (1 << 20,), dtype=torch.uint8)")
        nb.run("expected = every_byte * 2")
        nb.run("%%ddp --nodes 2 --cpus 1\ndist.all_reduce(every_byte)")
        assert nb.value("torch.equal(every_byte, expected)")
        assert nb.on_ranks("(socket.gethostname(), os.environ['SLURM_JOB_ID'])") == [
            ("a", job),
            ("b", job),
        ]
        failed = nb.fails("%%ddp\nif rank: dist.barrier()", "HangError")
        assert "the pool is ready" in failed.traceback

        nb.run("%%ddp --background\ndist.all_reduce(total := torch.ones(1))")
        nb.run("%ddp wait\nassert total == 2")

        nb.wait(nb.start("%%ddp\nprint('asleep'); time.sleep(600)"), until="asleep")
        nb.process.kill()
        cluster.assert_no_process_is_left(within=10)
        machines.wait_for(lambda: not cluster.desk.run("squeue -hs", **slurm), 10, "the steps' end")
    finally:
        nb.close()
        cluster.desk.run(f"scancel {job}", **slurm)


@pytest.mark.slow
def test_a_detached_run_lasts_as_long_as_the_allocation(cluster, slurm):
    granted = cluster.desk.run("salloc --nodes=2 --no-shell 2>&1", **slurm)
    job = granted.split("Granted job allocation ")[1].split()[0]
    env = slurm | {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "a,b"}
    first, second = cluster.new_notebook(env=env), cluster.new_notebook(env=env)
    try:
        first.run(NET)
        name = run_id(first.run(training("--detach --nodes 2 --cpus 1", steps=10**7)))
        first.kill()
        second.run(f"%ddp attach {name} --background\ntime.sleep(3)")
        assert second.value("nb_ddp.peek('step') < nb_ddp.peek('step')")
        cluster.desk.run(f"scancel {job}", **slurm)
        assert "srun" in second.fails("%ddp wait", "RankError").traceback
        cluster.assert_no_process_is_left(within=10)
    finally:
        first.close()
        second.close()
        cluster.desk.run(f"scancel {job} || true", **slurm)


@pytest.mark.parametrize(
    ("asked", "numbers"),
    [
        ("--ntasks-per-node=2 --gpus-per-task=1", "0,1"),
        ("--gpus=4", "0,1"),
        ("--gpus=4 --ntasks-per-gpu=1", "0,1"),
        ("--gres=gpu:2", "0,1"),
        ("--gpus-per-node=1", "0"),
    ],
)
def test_a_node_gets_all_gpus_that_the_job_has_there(cluster, slurm, asked, numbers):
    doctor = f"{sys.executable} -c 'from nb_ddp.cli import main; main()' doctor --nodes 2 --json"
    checkout = str(Path(__file__).parents[3])
    said = cluster.desk.run(
        f"salloc --quiet --nodes=2 {asked} {doctor} </dev/null", PYTHONPATH=checkout, **slurm
    )
    hosts = json.loads(said)["hosts"].values()
    assert [each.get("problem") for each in hosts] == [None, None]
    seen = [each["machine"]["environment"]["CUDA_VISIBLE_DEVICES"] for each in hosts]
    assert seen == [numbers, numbers]


@pytest.mark.slow
def test_an_exported_sbatch_file_runs_as_it_stands(cluster, slurm):
    from nb_ddp.export import command

    folder = cluster.root / "it's shared"
    folder.mkdir()
    cell = """%%ddp --nodes 2 --cpus 1
total = torch.tensor([rank + 1]); torch.distributed.all_reduce(total)
print(f"{socket.gethostname()} has {total.item()}")"""
    cells = [{"cell_type": "code", "source": each} for each in ("import socket, torch", cell)]
    (folder / "job.ipynb").write_text(json.dumps({"cells": cells}))
    command.from_terminal([str(folder / "job.ipynb"), "--slurm"])
    (folder / "sitecustomize.py").write_text(LATE_TO_LEAVE)
    submit = f"cd {shlex.quote(str(folder))}; sbatch job.sbatch"
    cluster.desk.run(submit, PYTHONPATH=str(folder), **slurm)
    machines.wait_for(lambda: not cluster.desk.run("squeue -h", **slurm), 90, "the job's end")
    output = next(folder.glob("slurm-*.out")).read_text()
    assert "a has 3" in output and "b has 3" in output and "error" not in output.lower(), output
    assert "dawdling" in output


def test_outside_an_allocation(monkeypatch):
    from nb_ddp import PreflightError
    from nb_ddp.model.options import Request
    from nb_ddp.pool.remote import planning
    from nb_ddp.settings import DDP

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(PreflightError, match="salloc --nodes=2"):
        planning.hosts_of(Request(nodes=2), DDP())
