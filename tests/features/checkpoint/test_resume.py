"""What a user meets around a checkpoint: finding it, refusals, signals, a full disk."""

import contextlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import twins
from notebook_driver import survivors
from test_loops import FSDP, WRAP

from nb_ddp.features.checkpoint.store import Folder

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

LOOP = f"""{WRAP}
for epoch in range(4):
    for x, y in DataLoader(data, 8, shuffle=True):
        losses.append(step(net, opt, x + rank, y))
"""
ENDLESS = f"""{WRAP}
for count in range(10**6):
    for x, y in DataLoader(data, 8, num_workers=1):
        losses.append(step(net, opt, x, y)); time.sleep(0.01)
        if len(losses) == 20: print("under way")
    if os.path.exists("enough"): break
"""


@pytest.fixture
def two(ranks):
    return f"--{ranks.kind}s 2"


def stored(nb):
    return [Folder(it.parent) for it in (nb.folder / "runs/checkpoints").glob("*/latest")]


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


def test_a_new_kernel_finds_it_after_every_process_was_killed(kernel, new_notebook, two, tmp_path):
    expected = twins.undisturbed(kernel, two, LOOP)
    notebook = tmp_path / "long.ipynb"
    env = {"NB_DDP_RUNS": str(tmp_path / "runs"), "JPY_SESSION_NAME": str(notebook)}
    first = new_notebook(env=env, prelude=twins.PRELUDE)
    first.run(f"%%ddp {two}\ntwins.die_after(20, signal=None)")
    twins.begin(first, "")
    first.start(f"%%ddp {two}\n{LOOP}")
    wait_for(lambda: [*(tmp_path / "runs").glob("checkpoints/*/latest")])
    processes = [*first.descendants(), first.process]
    for each in processes:
        each.kill()
    assert not survivors(processes, within=10)

    command = [Path(sys.executable).with_name("nb-ddp"), "ls"]
    listed = subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stdout
    assert re.search(r"long.ipynb +has a checkpoint of step \d+, from \d+ seconds? ago", listed)
    second = new_notebook(env=env, prelude="")
    assert re.search(
        r"step \d+, from .* `%ddp resume c\w+` goes on", second.run(twins.PRELUDE).text
    )
    early = second.fails("%ddp resume", "StateError").traceback
    assert "the notebook has no `" in early and "Run its earlier cells first" in early
    second._prelude = twins.PRELUDE
    twins.begin(second, "", seed=1)
    notebook.write_text(json.dumps({"cells": [{"source": LOOP.replace("range(4)", "range(9)")}]}))
    assert "long.ipynb no longer has the run's cell" in second.run("%ddp resume").text
    twins.assert_same(second, expected)
    assert "there is no checkpoint" in second.fails("%ddp resume", "UsageError").text


@pytest.mark.parametrize("is_run_again", [False, True], ids=["at once", "after a new start"])
def test_it_goes_on_in_the_same_kernel(kernel, two, is_run_again):
    expected = twins.undisturbed(kernel, two, LOOP)
    folder = twins.killed(kernel, two, LOOP)
    if is_run_again:
        kernel.run(f"%%ddp {two}\n{LOOP}")
        twins.begin(kernel, "", folder)
    kernel.run("%ddp resume")
    twins.assert_same(kernel, expected)
    assert not stored(kernel)


LEAVES_VARIABLES = f"""{WRAP}
if len(X) > 8: weight = 2
for epoch in range(4):
    for x, y in DataLoader(data, 8):
        loss = step(net, opt, x * weight, y)
    losses.append((epoch, loss))
last = epoch
"""


@pytest.mark.parametrize("now", ["", "loss = epoch = 7"], ids=["absent", "of yet another run"])
def test_what_an_earlier_run_of_the_cell_has_left_is_no_input(kernel, two, now):
    left = "loss, epoch, weight = 0.5, 3, 2"
    expected = twins.undisturbed(kernel, two, LEAVES_VARIABLES, left)
    folder = twins.killed(kernel, two, LEAVES_VARIABLES, left)
    twins.begin(kernel, "weight = 3", folder)
    assert "`weight` has changed" in kernel.fails("%ddp resume", "StateError").traceback
    twins.begin(kernel, now, folder)
    kernel.run("%ddp resume")
    twins.assert_same(kernel, expected)


CHANGES = {
    "X": "X[3, 2] += 1",
    "model": "model = nn.Sequential(nn.Linear(6, 3))",
    "step": "def step(net, opt, x, y): return 0",
    "data": "Noisy.__len__ = lambda self: 90",
}


def test_a_change_is_named_and_the_models_are_brought(kernel, two):
    expected = twins.undisturbed(kernel, two, LOOP)
    folder = twins.killed(kernel, two, LOOP)
    for name, change in CHANGES.items():
        twins.begin(kernel, change, folder, seed=1)
        words = kernel.fails("%ddp resume", "StateError").traceback
        assert f"exactly: `{name}` has changed" in words and "`from_checkpoint` has `opt`" in words
        assert kernel.value("losses") == []
        kernel.run("opt, net = from_checkpoint['opt'], from_checkpoint['model']")
        assert kernel.value("opt.state[net[0].weight]['step'].item()") >= 20
    twins.begin(kernel, CHANGES["X"], folder, seed=1)
    assert "`X` has changed" in kernel.run("%ddp resume --force").text
    twins.assert_same(kernel, expected)


@pytest.mark.needs_gloo_of_torch_2_8
def test_another_number_of_ranks_is_refused_and_sharded_weights_come_whole(kernel, ranks, two):
    source = FSDP.replace("0.01)", "0.0, weight_decay=0)")
    folder = twins.killed(kernel, two, source)
    twins.begin(kernel, "", folder)
    words = kernel.fails(f"%ddp resume --{ranks.kind}s 1", "StateError").traceback
    assert "it had 2 ranks, and this pool has 1" in words
    pairs = "zip(model.parameters(), from_checkpoint['model'].parameters(), strict=True)"
    assert kernel.value(f"all(itertools.starmap(torch.equal, {pairs}))")
    assert kernel.value("from_checkpoint['model'].eval()(X).shape == (96, 3)")


INEXACT = {
    "no loop of the notebook's": """
        def steps():
            for at in range(60): yield step(net, opt, X[:8], Y[:8])
        losses = list(steps())
    """,
    "several times within one expression": """
        def fit(count):
            for at in range(count): loss = step(net, opt, X[:8], Y[:8])
            return loss
        losses = [fit(count) for count in (10, 50)]
    """,
}


@pytest.mark.parametrize("why", INEXACT)
def test_what_cannot_go_on_exactly_is_said_before_anything_runs(kernel, two, why):
    folder = twins.killed(kernel, two, WRAP + twins.textwrap.dedent(INEXACT[why]))
    twins.begin(kernel, "", folder)
    kernel.run("%ddp stop --discard")
    assert why in kernel.fails("%ddp resume", "StateError").traceback
    assert kernel.value("int(from_checkpoint['model'][1].num_batches_tracked)") >= 20
    assert "No pool" in kernel.run("%ddp stop").text


def test_damage_to_any_file_is_refused(kernel, two):
    folder = twins.killed(kernel, two, LOOP)
    twins.begin(kernel, "", folder)
    (saved,) = stored(kernel)
    manifests = [f"{saved.latest()['name']}.{rank}" for rank in (0, 1)]
    blobs = {f"blobs/{it}" for each in manifests for it in saved.read(each)["blobs"]}
    for name in "latest", *manifests, *blobs:
        whole = (file := saved.path / name).read_bytes()
        for damaged in whole[:-1], whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:]:
            file.write_bytes(damaged)
            words = kernel.fails(f"%ddp resume {saved.id}", "StateError").traceback
            assert "is damaged" in words and name in words
        file.write_bytes(whole)
    assert kernel.value("losses") == []
    assert "Deleted" in kernel.run(f"%ddp rm {saved.id}").text and not stored(kernel)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
def test_a_signal_takes_a_checkpoint_at_once(kernel, two, number):
    kernel.run(f"%ddp restart --discard {two}")
    folder = twins.begin(kernel, "%config DDP.checkpoint_every = 600")
    pids = kernel.on_ranks("os.getpid()")
    kernel.wait(cell := kernel.start(f"%%ddp {two}\n{ENDLESS}"), until="under way")
    targets = [it for it in kernel.descendants() if it.pid in pids or it.ppid() in pids]
    for each in kernel.pool_processes() if number == signal.SIGTERM else targets[:1]:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended with an earlier one
            each.send_signal(number)
    (saved,) = wait_for(lambda: stored(kernel), 10)
    assert saved.latest()["step"] >= 20
    (folder / "enough").touch()
    kernel.wait(cell)
    assert (cell.error is None) == (number == signal.SIGUSR1), cell.traceback
    if cell.error:
        kernel.run("%ddp resume")
    assert kernel.value(
        "len(losses) == 12 * (count + 1) == opt.state[model[0].bias]['step'].item()"
    )


@pytest.mark.parametrize("flag", ["--background", "--detach"])
def test_a_run_in_the_background_starts_again_by_itself(kernel, two, flag):
    expected = twins.undisturbed(kernel, two, LOOP)
    twins.prepare_to_kill(kernel, two, "", 20)
    kernel.run(f"%%ddp {two} {flag}\n{LOOP}")
    assert "was killed, and has started again" in kernel.run("%ddp wait").text
    twins.assert_same(kernel, expected)
    assert not stored(kernel)


FUNCTIONS = """
def train(model):
    net = DDP(model.to(device)); opt = torch.optim.AdamW(net.parameters(), 0.01)
    found = []
    for at in range(45): found.append(step(net, opt, X[:8] + rank, Y[:8]))
    return found
def work(item):
    time.sleep(0.05)
    if item == 40 and os.path.exists("fatal"): os.remove("fatal"), os.kill(os.getpid(), 9)
    return item, random.random()
"""
WAITS = {
    "result": "",
    "polling": "while not future.done(): time.sleep(0.05)",
    "a queued cell": "%ddp wait",
    "among other futures": "import concurrent.futures; concurrent.futures.wait([future])",
    "await": "import asyncio; await asyncio.wrap_future(future)",
    "another thread": "import concurrent.futures\n"
    "concurrent.futures.ThreadPoolExecutor().submit(future.result).result()",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_call_in_the_background_starts_again_by_itself(kernel, two, ranks, wait):
    def result(step):
        twins.prepare_to_kill(kernel, two, FUNCTIONS, step)
        kernel.run(f"future = nb_ddp.run(train, model, {ranks.kind}s=2, background=True)")
        return kernel.run(f"{WAITS[wait]}\nfound = future.result(); del future").text

    result(None)
    expected = kernel.value("twins.summary(globals())")
    assert "was killed, and has started again" in result(20)
    twins.assert_same(kernel, expected)
    assert not stored(kernel)


def test_a_future_fails_if_the_cell_spins_until_it_is_done(kernel, two, ranks):
    twins.prepare_to_kill(kernel, two, FUNCTIONS, 20)
    kernel.run(f"""
        from unittest import mock
        with mock.patch("nb_ddp.session.future._KERNEL_MAY_TAKE", 2):
            future, ended = nb_ddp.run(train, model, {ranks.kind}s=2, background=True), []
            future.add_done_callback(ended.append)
            while not ended: pass
    """)
    assert "`%ddp resume c" in kernel.fails("future.result()", "RankError").traceback


def test_a_script_in_the_background_starts_again_by_itself(kernel, two):
    folder = twins.prepare_to_kill(kernel, two, "", 20)
    (folder / "job.py").write_text(
        "import torch\nnet = torch.nn.Linear(1, 1); opt = torch.optim.Adam(net.parameters())\n"
        "for at in range(45):\n    net(torch.ones(1)).backward(); opt.step()\n"
        "    torch.distributed.barrier()"
    )
    kernel.run("%ddp run --background job.py")
    assert "was killed, and has started again" in kernel.run("%ddp wait").text
    assert kernel.value("opt.state[net.bias]['step'].item()") == 45 and not stored(kernel)


@pytest.mark.feature("map")
def test_a_map_in_the_background_starts_again_by_itself(kernel, ranks):
    call = f"nb_ddp.map(work, range(60), {ranks.kind}s=2, background=True).result()"
    twins.begin(kernel, FUNCTIONS)
    expected = kernel.value(call)
    (twins.begin(kernel, FUNCTIONS) / "fatal").touch()
    assert "has started again" in kernel.run(f"found = {call}").text
    assert kernel.value("found") == expected and not stored(kernel)


SET_UP = """
import threading, math
torch.set_default_dtype(torch.double); model.double(); X = X.double(); math.scale = 3
large = torch.rand(1 << 20)
"""


@pytest.mark.parametrize("deaths", [1, 4])
def test_a_detached_run_starts_again_with_no_kernel(kernel, new_notebook, two, tmp_path, deaths):
    """With the notebook's settings, its assignments to modules, and its set-up cells."""
    source = f"""{LOOP}        twins.hasten(); time.sleep(0.05)
        losses[-1] *= math.scale * large[5].item()
        with lock: scale = torch.zeros(1).dtype, math.offset, len(counts)
        if len(losses) == 25 and rank and os.path.getsize("deaths") < DEATHS:
            with open("deaths", "a") as file: file.write("x")
            os.kill(os.getpid(), 9)"""

    def begin(nb):
        (twins.begin(nb, SET_UP) / "deaths").touch()
        nb.run("counts = []")
        nb.run(f"%%ddp {two} --everywhere\nlock = threading.Lock(); math.offset = 1; counts += [1]")

    env = {"NB_DDP_RUNS": str(tmp_path / "runs")}
    twin, first, last = (new_notebook(env=env, prelude=twins.PRELUDE) for _ in range(3))
    begin(twin)
    twin.run(f"%%ddp {two}\n{source.replace('DEATHS', '0')}")
    begin(first)
    first.run(f"%%ddp {two} --detach\n{source.replace('DEATHS', str(deaths))}")
    first.kill()
    kept = lambda: [*(tmp_path / "runs").glob("*/ended")]  # noqa: E731
    left = lambda: [*(tmp_path / "runs").glob("*/notebook")]  # noqa: E731
    wait_for(lambda: len(kept()) == min(deaths + 1, 4) and not left(), 120)
    latest = max(kept(), key=os.path.getmtime).parent.name
    if deaths == 4:
        assert "SIGKILL" in last.fails(f"%ddp attach {latest}", "RankError").traceback
    else:
        shown = str(last.run(f"%ddp attach {latest}").messages)
        assert "started again by itself (1 of" in shown and "has changed" not in shown
        found = "twins.spelled([model, losses]), str(scale)"
        assert last.value(found) == twin.value(found)


def test_it_starts_again_three_times_at_most(kernel, two):
    dying = f"""{LOOP}        twins.hasten(); time.sleep(0.05)
        if len(losses) == 25 and rank:
            with open("deaths", "a") as file: file.write("x")
            os.kill(os.getpid(), 9)"""
    folder = twins.begin(kernel, "")
    kernel.run(f"%%ddp {two} --background\n{dying}")
    assert "SIGKILL" in kernel.fails("%ddp wait", "RankError").traceback
    assert (folder / "deaths").read_text() == "xxxx" and stored(kernel)


def test_with_no_room_it_says_so_and_trains_on(kernel, two):
    twins.begin(kernel, "")
    kernel.run(f"%%ddp {two}\ntwins.leave_free(1 << 60)")
    cell = kernel.run(f"%%ddp\n{LOOP}        time.sleep(0.02)")
    kernel.run("%ddp stop")
    assert cell.text.count("No checkpoint can be written") == 1 and "can be spared" in cell.text
    assert kernel.value("len(losses)") == 48
    assert not [it for it in (kernel.folder / "runs").rglob("*") if it.is_file()]


def test_what_has_not_changed_is_not_written_again(kernel, two):
    before = "table = nn.Embedding(1 << 20, 6).requires_grad_(False); X = X.repeat(1 << 12, 1)"
    source = f"""{WRAP}made = torch.rand(1 << 20); table.to(device); seen = set()
for at in range(60):
    step(net, opt, X[:8] + made[0] + table.weight[:8].cpu(), Y[:8])
    if rank == 0: twins.note_large_blobs(".large")
    """
    folder = twins.killed(kernel, two, source, before, step=30)
    assert len(set((folder / ".large").read_text().split())) <= 2  # each rank's `made`
    assert stored(kernel)[0].size() < 9 << 20
    twins.begin(kernel, f"{before}; table.weight[5, 0] = 0", folder)
    assert "`table" in kernel.fails("%ddp resume", "StateError").traceback
    twins.begin(kernel, before, folder, seed=1)
    kernel.run("%ddp resume")
    assert kernel.value("opt.state[model[0].bias]['step'].item()") == 60


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_epoch_does_not_load_what_it_has_passed(kernel, two, workers):
    before = """
        class Noted(Noisy):
            def __len__(self): return 200
            def __getitem__(self, at):
                with open(".loaded", "a") as file: print(at, file=file)
                return super().__getitem__(at % 96)
    """
    source = (
        f"{WRAP}for x, y in DataLoader(Noted(), 4, num_workers={workers}): step(net, opt, x, y)"
    )
    folder = twins.killed(kernel, two, source, before, step=30)
    (folder / ".loaded").unlink()
    twins.begin(kernel, before, folder)
    kernel.run("%ddp resume")
    loaded = set(map(int, (folder / ".loaded").read_text().split()))
    assert loaded >= set(range(180, 200)) and not loaded & set(range(24, 112))


def test_a_time_limit_does_not_count_the_time_in_which_the_run_lay_still(kernel, two):
    source = f"start = time.time()\n{LOOP}took = time.time() - start"
    folder = twins.killed(kernel, two, source)
    time.sleep(8)
    twins.begin(kernel, "", folder)
    kernel.run("%ddp resume")
    assert 0.2 < kernel.value("took") < 8


def test_functions_come_back_as_they_were_written(kernel, two):
    twins.begin(kernel, "def early(net, opt):\n    for _ in range(3): step(net, opt, X, Y)")
    code = kernel.value("early.__code__.co_code")
    kernel.run(f"""%%ddp {two}
{WRAP}def late(net, opt):
    for _ in range(3): step(net, opt, X, Y)
early(net, opt); late(net, opt)""")
    assert kernel.value("early.__code__.co_code, late.__code__.co_code") == (code, code)


CALLS = {
    "run": f"""
def main(model, device):
    device = torch.device(device, int(os.environ["LOCAL_RANK"])) if device != "cpu" else device
    {WRAP}
    for epoch in range(4):
        for x, y in DataLoader(data, 8, shuffle=True): last = step(net, opt, x, y)
    return last
results = nb_ddp.run(main, model, "KIND".replace("gpu", "cuda"), KINDs=2)""",
    "script": "%ddp run --KINDs 2 train.py\ndel engine",
    "import": "%%ddp --KINDs 2\nimport engine\nresult = engine.main(device); del engine",
}
ENGINE = """
import torch
def main(device):
    torch.manual_seed(0)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    opt = torch.optim.Adam(net.parameters())
    for at in range(45):
        opt.zero_grad(); net(torch.randn(8, 4).to(device)).square().mean().backward(); opt.step()
    return net.module
"""
SCRIPT = """
import engine, torch
result = engine.main("cuda" if torch.cuda.is_available() else "cpu")
"""


@pytest.mark.parametrize("name", CALLS)
def test_a_call_a_script_and_a_module_go_on_too(kernel, ranks, two, name):
    before = f"open('engine.py', 'w').write({ENGINE!r}); open('train.py', 'w').write({SCRIPT!r})"
    source = CALLS[name].replace("KIND", ranks.kind)
    twins.prepare_to_kill(kernel, two, before, None)
    kernel.run(source)
    expected = kernel.value("twins.summary(globals())")
    assert {"result", "results"} & {*expected} and (name == "run" or expected.pop("model"))
    folder = twins.prepare_to_kill(kernel, two, before, 20)
    kernel.fails(source, "RankError")
    if name != "run":
        (folder / "engine.py").write_text(ENGINE.replace("45", "50"))
        assert "`engine` has changed" in kernel.fails("%ddp resume", "StateError").traceback
    twins.begin(kernel, before, folder, seed=1)
    assert "Going on from step" in kernel.run("%ddp resume").text
    twins.assert_same(kernel, expected)


@pytest.mark.feature("map")
def test_a_map_runs_only_its_unfinished_items(kernel, ranks):
    before = """
        def work(item):
            with open("begun.log", "a") as file: print(item, file=file)
            time.sleep(0.05)
            if item == 40 and not os.path.exists("mended"): os.kill(os.getpid(), 9)
            return item, random.random()
    """
    source = f"found = nb_ddp.map(work, range(60), {ranks.kind}s=2)"
    (twins.begin(kernel, before) / "mended").touch()
    kernel.run(source)
    expected = kernel.value("found")
    assert not stored(kernel)
    folder = twins.begin(kernel, before)
    assert "`%ddp resume c" in kernel.fails(source, "RankError").traceback
    (folder / "mended").touch(), (folder / "begun.log").unlink()
    twins.begin(kernel, before, folder, seed=1)
    kernel.run("%ddp resume")
    assert kernel.value("found") == expected and not stored(kernel)
    assert min(map(int, (folder / "begun.log").read_text().split())) > 25


@pytest.mark.feature("map")
@pytest.mark.parametrize("victims", ["ranks", "all"])
def test_a_map_that_is_terminated_keeps_its_results(new_notebook, ranks, tmp_path, victims):
    before = """
        %config DDP.checkpoint_every = 600
        def work(item):
            with open("begun.log", "a") as file: print(item, file=file)
            time.sleep(0.1); return item
    """
    env = {"NB_DDP_RUNS": str(tmp_path / "runs"), "JPY_SESSION_NAME": str(tmp_path / "map.ipynb")}
    first, second = (new_notebook(env=env, prelude=twins.PRELUDE) for _ in range(2))
    log = (folder := twins.begin(first, before)) / "begun.log"
    first.fails(
        f"nb_ddp.map(lambda it: work(it) / (it - 39), range(40), {ranks.kind}s=2)", "RankError"
    )
    assert first.value("twins.checkpoints()") == []  # an early error of its own leaves none
    log.write_text("")
    cell = first.start(f"found = nb_ddp.map(work, range(100), {ranks.kind}s=2)")
    wait_for(lambda: len(log.read_text().split()) > 70)
    for each in *first.pool_processes(), *[first.process] * (victims == "all"):
        each.terminate()
    assert victims == "all" or "`%ddp resume c" in first.wait(cell).traceback
    first.kill()
    log.write_text("")
    twins.begin(second, before, folder)
    second.run("%ddp resume")
    assert second.value("found") == [*range(100)]
    assert len(log.read_text().split()) < (65 if victims == "all" else 40)


@pytest.mark.timeout(400)
def test_a_short_soak(ranks):
    path = Path(__file__).parents[3] / "benchmarks/soak_checkpoints.py"
    result = runpy.run_path(str(path))["soak"](8, 0, ranks.kind)
    assert result.faults == [] and result.counts["resumed to the end"]


def test_a_host_with_no_room_for_a_copy_waits_for_the_disk(kernel, two):
    tight = "from nb_ddp.features.checkpoint import memory; memory._SHARE_OF_FREE_MEMORY = 0\n"
    twins.assert_resumes_exactly(kernel, two, tight + LOOP)


def test_it_saves_before_slurms_limit(kernel, two):
    kernel.run(f"%ddp restart --discard {two}")
    folder = twins.begin(kernel, "%config DDP.checkpoint_every = 600")
    kernel.run("%%ddp --no-out\nos.environ['SLURM_JOB_END_TIME'] = str(time.time() + 123)")
    cell = kernel.start(f"%%ddp\n{ENDLESS}")
    wait_for(lambda: stored(kernel), 15)
    (folder / "enough").touch()
    assert kernel.wait(cell).error is None
    kernel.run("os.environ.pop('SLURM_JOB_END_TIME', None)\n%ddp stop")


@pytest.mark.gpu_pool
def test_a_save_takes_no_memory_on_the_gpu(kernel, two):
    peaks, wide = [], "model = nn.Sequential(nn.Linear(6, 1 << 16), nn.Linear(1 << 16, 3))"
    for every in 0, 0.01:
        twins.prepare_to_kill(kernel, two, wide, None)
        kernel.run(f"%config DDP.checkpoint_every = {every}")
        kernel.run(f"%%ddp\n{LOOP}        time.sleep(0.03)\nsaves = len(twins.checkpoints())")
        peaks.append(kernel.on_ranks("torch.cuda.max_memory_allocated()"))
        assert kernel.value("saves") == bool(every)
    assert peaks[0] == peaks[1]


def test_a_rank_does_not_wait_for_one_that_has_finished(kernel, two):
    twins.begin(kernel, "")
    kernel.run(
        f"""%%ddp {two}
twins.hasten(); opt = torch.optim.SGD(model.to(device).parameters(), 0.1)
for count in range(2 if rank else 100): step(model, opt, X, Y); time.sleep(0.02)""",
        deadline=30,
    )
    assert kernel.value("count") == 99
