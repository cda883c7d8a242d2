"""`--detach`, `%ddp attach` and the `nb-ddp` commands, with kernels that really die."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from long_runs import NET, UNTIL_GO, eventually, run_id, shown, terminal, training, weights
from notebook_driver import survivors

pytestmark = pytest.mark.slow_on_gpus

SAMPLES = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("NB_DDP_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "train.ipynb"))
    yield tmp_path / "runs"
    ours = [it for it in psutil.process_iter() if _place_of(it) == str(tmp_path / "runs")]
    assert not survivors([it for it in ours if "ipykernel_launcher" not in it.cmdline()], 30)


def _place_of(process):
    try:
        return process.pid != os.getpid() and process.environ().get("NB_DDP_RUNS")
    except psutil.Error:
        return None


@pytest.fixture
def new_notebook(runs, new_notebook):
    """Its kernels end before `runs` looks for orphans."""
    return new_notebook


def kill(nb):
    """Returns the processes that it had started."""
    processes = nb.descendants()
    nb.kill()
    return processes


@pytest.mark.any_pool
def test_a_run_outlives_its_kernel_and_a_new_one_takes_it_up(new_notebook, ranks, runs):
    first = new_notebook()
    first.run(NET)
    first.run(training(ranks.flag, steps=30))
    undisturbed = weights(first)
    first.run(NET)
    step = "print('step', step); time.sleep(0 if os.path.exists('go') else 2)"
    name = run_id(first.run(training("--detach", steps=30, each_step=step)))

    second = new_notebook()
    assert "which still lives" in second.fails("%ddp attach", "PreflightError").traceback
    processes = kill(first)
    assert re.search(rf"{name} .* running", terminal("ls"))
    eventually(lambda: "step 0" in terminal("logs", name))
    assert f"`%ddp attach {name}`" in second.run("%reload_ext nb_ddp").text
    second.run(NET + "untrained = model")
    assert "step 0" in shown(second.run("%ddp attach --background"))
    assert second.value("type(nb_ddp.peek('model')) is Net")
    (first.folder / "go").touch()
    assert "step 29" in shown(second.run("%ddp wait"))
    assert weights(second) == undisturbed
    assert second.value("type(model) is Net, len(losses), step") == (True, 30, 29)
    assert second.value("optimizer.param_groups[0]['params'][0] is next(model.parameters())")
    assert second.value("len(nb_ddp.history())") == 30 * ranks.count
    assert not survivors(processes, within=15)
    assert "finished, collected" in terminal("ls")


@pytest.mark.any_pool
def test_a_run_that_ends_alone_is_stored_and_frees_its_ranks(new_notebook, ranks, runs, tmp_path):
    first = new_notebook()
    first.run(NET)
    name = run_id(first.run(training(f"--detach {ranks.flag}", steps=10**7)))
    first.run("nb_ddp.peek('losses')")
    processes = kill(first)
    assert "was stopped" in terminal("stop", name[:4])
    assert not survivors(processes, within=15)
    assert stat.S_IMODE((runs / name).stat().st_mode) == 0o700
    assert re.search(rf"{name} .* [\d.]+ KiB .* was stopped, not collected", terminal("ls"))

    second = new_notebook(prelude="%load_ext nb_ddp")
    assert "stopped" in second.fails("%ddp attach", "KeyboardInterrupt").traceback
    assert second.value("type(model).__name__, len(losses) > 0") == ("Net", True)
    second.run("import torch; model.cpu()(torch.ones(1, 4))")
    assert "Deleted" in terminal("rm", name) and not (runs / name).exists()
    assert "is the ID of no run" in terminal("logs", name, status=1)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [("rank or dist.barrier()", "HangError", "barrier"), ("1 / (1 - rank)", "RankError", "1 / (1")],
)
@pytest.mark.slow
def test_a_fault_with_nobody_attached_is_stored(new_notebook, fault, error, words):
    first = new_notebook(prelude="%load_ext nb_ddp\nimport os, time, torch.distributed as dist")
    name = run_id(first.run(f"%%ddp --detach --cpus 2\nsoon = 7\n{UNTIL_GO}\n{fault}"))
    processes = kill(first)
    (first.folder / "go").touch()
    assert not survivors(processes, within=60)
    assert words in terminal("logs", name)
    second = new_notebook(prelude="%load_ext nb_ddp")
    attached = second.fails(f"%ddp attach {name}", error)
    shown = [it["content"]["data"] for it in attached.messages if "display" in it["msg_type"]]
    assert words in attached.traceback and shown and words not in f"{shown}{attached.text}"
    assert second.value("soon") == 7


def test_without_detach_nothing_outlives_the_kernel(new_notebook, runs):
    nb = new_notebook(prelude="%load_ext nb_ddp\nimport time")
    nb.run("%%ddp --detach --cpus 2\ndone = 1")
    nb.run("%%ddp --background\ntime.sleep(600)")
    assert nb.value("done") == 1
    assert not survivors(kill(nb), within=10)


@pytest.mark.slow
def test_stop_ends_a_run_and_keeps_its_results(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp\nimport time")
    nb.run("%%ddp --detach --cpus 2\nsoon = 1; open('go', 'w').close(); time.sleep(600)")
    eventually((nb.folder / "go").exists)
    processes = nb.descendants()
    assert "was stopped" in nb.run("%ddp stop").text and nb.value("soon") == 1
    assert not survivors(processes, within=10)


def test_a_pool_is_listed_and_stopped_from_a_terminal(new_notebook, tmp_path):
    nb = new_notebook(prelude="%load_ext nb_ddp\nimport time")
    cell = nb.wait(nb.start("%%ddp --cpus 2\nprint('begun'); time.sleep(600)"), until="begun")
    name = re.search(rf"^(\S+) .* pool of kernel {nb.process.pid}$", terminal("ls"), re.M)[1]
    assert "begun" in terminal("logs", name)
    processes = nb.descendants()
    terminal("stop", name)
    assert "nb-ddp stop" in nb.wait(cell).traceback and "is starting" not in cell.traceback
    assert not survivors(processes + nb.descendants(), within=10)


def test_a_full_disk_loses_nothing(new_notebook, runs):
    runs.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", runs]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a full disk takes the right to mount one")
    try:
        first = new_notebook()
        first.run("%%ddp --detach --cpus 2\ntime.sleep(1); big = torch.ones(1 << 20)")
        assert "could not be stored" in shown(first.run("%ddp wait"))
        first.run("del big")
        eventually(lambda: len(first.process.children()) == 1)  # that run's keeper has ended
        name = run_id(first.run(f"%%ddp --detach --cpus 2\n{UNTIL_GO}\nbig = torch.ones(1 << 20)"))
        ranks = [it for it in kill(first) if "keeper" not in str(it.cmdline())]
        (first.folder / "go").touch()
        assert not survivors(ranks, within=60)
        assert "only in memory: No space left on device. Free some space" in terminal("ls")
        assert not (runs / name / "ended").exists()
        second = new_notebook()
        second.run("%ddp attach")
        assert second.value("big.sum().item()") == 1 << 20
    finally:
        subprocess.run(["umount", "--lazy", runs], check=True)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample is Python 3.11's")
def test_the_kept_sample_of_format_1_opens(new_notebook, runs):
    shutil.copytree(SAMPLES / "1", folder := runs / "sample")
    nb = new_notebook(prelude="%load_ext nb_ddp")
    assert "[ranks 0-1] trained" in shown(nb.run("%ddp attach sample"))
    expected = json.loads((SAMPLES / "1.json").read_text())
    assert [weights(nb), nb.value("losses")] == expected
    nb.run("import nb_ddp, torch; model(torch.ones(1, 4)); assert len(nb_ddp.history()) == 6")

    assert all(it in nb.fails("%ddp attach", "UsageError").text for it in ("Name one", "sample"))

    about = json.loads((folder / "run.json").read_text())
    for change, words in [({"format": 3}, "Upgrade nb_ddp"), ({"python": "3.4"}, "Python 3.4")]:
        (folder / "run.json").write_text(json.dumps(about | change))
        assert words in nb.fails("%ddp attach sample", "StateError").traceback
    (folder / "run.json").write_text(json.dumps(about))
    (folder / "ended" / "variables.pickle").write_bytes(b"")
    assert "is damaged" in nb.fails("%ddp attach sample", "StateError").traceback


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the samples are Python 3.11's")
@pytest.mark.parametrize("sample", ["1-records", "2"])
def test_a_kept_sample_with_records_and_methods_opens(new_notebook, runs, sample):
    shutil.copytree(SAMPLES / sample, runs / "sample")
    nb = new_notebook(prelude="%load_ext nb_ddp")
    assert "[ranks 0-1] made" in shown(nb.run("%ddp attach sample"))
    assert nb.value("records") == [{"n": n, "tags": [n]} for n in range(200)]
    assert nb.value("count(), model.bias.tolist(), points[7].x") == (1, [2, 2], 7)
    if sample == "2":
        assert nb.value("nb_ddp.gather('share')") == [[0], [1]]


@pytest.mark.any_pool
def test_a_new_kernel_gets_every_ranks_part_and_a_sharded_local(new_notebook, ranks, runs):
    first = new_notebook()
    source = f"""
        %%ddp --detach --out preds {ranks.flag}
        from torch.distributed.fsdp import fully_shard
        def main():
            net = nn.Linear(3, 4).to(device)
            fully_shard(net, mesh=dist.init_device_mesh(device.type, (world_size,)))
            nn.init.zeros_(net.bias); net(torch.ones(3, device=device)).sum().backward()
            torch.optim.SGD(net.parameters(), 1).step()
        {UNTIL_GO}
        main()
        preds, big = {{n: 2 * n for n in range(8)[rank::world_size]}}, torch.ones(1 << 16)
    """
    name = run_id(first.run(source))
    processes = kill(first)
    (first.folder / "go").touch()
    assert not survivors(processes, within=60)
    second = new_notebook()
    buffer = runs / name / "ended" / "buffer0"
    whole = buffer.read_bytes()
    buffer.write_bytes(whole[:4096] + bytes(4096) + whole[8192:])
    assert "buffer0 is not as it was" in second.fails("%ddp attach", "StateError").traceback
    assert "not collected" in terminal("ls")
    buffer.write_bytes(whole)
    second.run("%ddp attach")
    assert second.value("nb_ddp.merge('preds'), 'big' in dir()") == (
        {n: 2 * n for n in range(8)},
        False,
    )
    second.run("%ddp pull")
    assert second.value("len(big), trained_model.bias.tolist()") == (1 << 16, [-1] * 4)
    second.run(f"%ddp start {ranks.flag}")
    assert second.on_ranks("min(preds)") == list(range(ranks.count))


@pytest.mark.slow
def test_a_run_outlives_its_folders_and_keeps_no_secret(new_notebook, runs, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    first = new_notebook(env={"TMPDIR": str(temporary), "A_TOKEN": "s3cr3t-value"})
    name = run_id(first.run("%%ddp --detach --cpus 2\nn = 7; open('go', 'w'); time.sleep(600)"))
    eventually((first.folder / "go").exists)
    pool = Path(first.value("str(nb_ddp.jupyter.current.opened.pool.folder)"))
    socket = Path(json.loads((runs / name / "run.json").read_text())["socket"])
    files = [it for folder in (pool, runs) for it in folder.rglob("*") if it.is_file()]
    assert len(files) > 5 and not [it for it in files if b"s3cr3t" in it.read_bytes()]
    processes = kill(first)
    for folder in pool, socket.parent, runs:
        shutil.rmtree(folder, ignore_errors=True)
        assert re.search(rf"{name} .* running", terminal("ls"))
    assert "was stopped" in terminal("stop", name)
    assert not survivors(processes, within=15)
    second = new_notebook(prelude="%load_ext nb_ddp")
    second.fails("%ddp attach", "KeyboardInterrupt")
    assert second.value("n") == 7


def test_runs_stay_until_told_and_follow_their_renamed_notebook(new_notebook, runs, tmp_path):
    untitled, named = (
        {"JPY_SESSION_NAME": str(tmp_path / it)} for it in ("Untitled.ipynb", "a.ipynb")
    )
    first = new_notebook(env=untitled)
    for number in range(4):
        first.run(f"%%ddp --detach --cpus 2\nn = {number}")
    name = run_id(first.run(source := f"%%ddp --detach\n{UNTIL_GO}"))
    processes = kill(first)
    (first.folder / "go").touch()
    assert not survivors(processes, within=60) and len(list(runs.iterdir())) == 5
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [{"source": [source]}]}))
    (tmp_path / "Untitled.ipynb").write_text(json.dumps({"cells": []}))
    assert name not in new_notebook(env=untitled, prelude="").run("%load_ext nb_ddp").text
    assert name in new_notebook(env=named, prelude="").run("%load_ext nb_ddp").text
