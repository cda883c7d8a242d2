"""`--profile`."""

import json
import re
import zlib

import pytest

from nb_ddp.features.profile import traces as profile
from nb_ddp.features.profile.data import MARK, Trace
from nb_ddp.model.host import Host
from nb_ddp.model.layout import Layout

TRAINING = """
%%ddp --profile
model = nn.Linear(8, 1).to(device)
net, opt = DDP(model), torch.optim.SGD(model.parameters(), 1e-3)
data = torch.arange(8000.0).view(-1, 8) / 8000
for step, x in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data))):
    if rank == 1:
        with torch.profiler.record_function("late"): time.sleep(0.02)
    opt.zero_grad(); net(x.to(device)).sum().backward(); opt.step()
    if step == 12: {ending}
"""


def shown(cell):
    displays = [it["content"]["data"] for it in cell.messages if it["msg_type"] == "display_data"]
    assert displays and "profiler_start" not in cell.text, cell.text
    return displays[-1]["text/plain"], displays[-1]["text/html"]


def events_of(nb, words):
    file = nb.folder / re.search(r"`(profile-\S+\.json)`", words)[1]
    events = json.loads(file.read_bytes())["traceEvents"]
    names = {it["pid"]: it["args"]["name"] for it in events if it["name"] == "process_name"}
    return [(names[it["pid"]], it) for it in events if it["ph"] == "X"]


@pytest.mark.any_pool
@pytest.mark.parametrize("ending", ["break", "1 / rank"])
@pytest.mark.slow_on_gpus("1")
def test_five_steps_of_every_rank_are_on_one_clock(nb, ranks, ending):
    cell = nb.attempt(TRAINING.format(ending=ending))
    assert cell.error == (None if ending == "break" else "RankError"), cell.traceback
    words, html = shown(cell)
    assert re.match(r"ms a step, over 5 +rank 0 +rank 1", words) and "<img" in html
    assert all(re.search(rf"^{it} +[\d.]+ +[\d.]+", words, re.M) for it in ("data", "backward"))
    assert float(re.search(r"^Python and waiting +[\d.]+ +([\d.]+)", words, re.M)[1]) >= 20
    events = events_of(nb, words)

    def spans(rank, name):
        own = (it for who, it in events if who == f"rank {rank}" and it["name"].startswith(name))
        return sorted((it["ts"], it["ts"] + it["dur"]) for it in own)

    assert [len(spans(rank, "Optimizer.zero")) for rank in range(ranks.count)] == [5] * ranks.count
    if ranks.kind == "cpu":  # no rank can step before the late one has come
        pairs = zip(spans(1, "late"), spans(0, "Optimizer.step"), strict=False)
        assert all(late[1] < step[0] < late[1] + 1e6 for late, step in pairs)
        assert float(re.search(r"^communication +([\d.]+)", words, re.M)[1]) > 10


def test_a_cell_without_steps_has_its_beginning_or_its_batches(nb):
    long = "torch.ones(9, 9) @ torch.ones(9, 9); time.sleep(2.6); torch.ones(3).cumsum(0);"
    words, _ = shown(nb.run(f"%%ddp --profile\n{long}"))
    assert "from the cell's beginning" in words and "aten::mm" in words
    assert not any("cumsum" in it["name"] for _, it in events_of(nb, words))
    inference = "with torch.no_grad():\n    for x in DataLoader(torch.ones(40, 2), 2): x.exp()"
    words, _ = shown(nb.run(f"%%ddp --profile\n{inference}"))
    assert sum(it["name"] == "aten::exp" for _, it in events_of(nb, words)) == 2 * 5


def test_a_profiler_of_the_cells_own_is_refused(nb):
    own = "with torch.profiler.profile(): torch.ones(3).sum()"
    cell = nb.fails(f"%%ddp --profile\n{own}", "RankError")
    assert "cannot have --profile" in cell.traceback and "the pool is ready" in cell.traceback
    nb.run(f"%%ddp\n{own}")


def trace(began, events):
    content = {"baseTimeNanoseconds": int(began * 1e9), "traceEvents": events}
    return Trace(began, 1, zlib.compress(json.dumps(content).encode()))


def span(name, category, pid, start, length, thread=7):
    facts = {"ph": "X", "name": name, "cat": category, "pid": pid, "tid": thread}
    return facts | {"ts": start, "dur": length}


def test_the_phases_count_each_moment_once_and_not_the_profilers_own_stop(tmp_path):
    events = [
        span(MARK, "user_annotation", 4242, 0, 1),
        span("aten::mm", "cpu_op", 4242, 1000, 2000),
        span("autograd::engine::evaluate_function", "cpu_op", 4242, 2000, 3000, thread=8),
        span("Optimizer.step", "user_annotation", 4242, 9000, 50_000),
        span(MARK, "user_annotation", 4242, 10_000, 1),
    ]
    phases = profile.join({0: trace(100, events)}, Layout(1), str(tmp_path)).phases
    expected = {"Python and waiting": 5, "forward and other": 2, "backward": 2, "optimizer": 1}
    assert {name: it[0] for name, it in phases.items()} == expected


def test_kernels_of_a_gpu_and_hosts_whose_clocks_differ(tmp_path):
    events = [
        span("aten::mm", "cpu_op", 4242, 1000, 100),
        span("nccl:all_reduce", "user_annotation", 4242, 1100, 50),
        span("sgemm", "kernel", 0, 1200, 3000),
        span("ncclDevKernel_AllReduce", "kernel", 0, 4200, 2000),
    ]
    layout = Layout(2, hosts=(Host("a", "ssh"), Host("b", "ssh")))
    joined = profile.join({0: trace(100, events), 1: trace(900, events)}, layout, str(tmp_path))
    assert joined.lanes[0, "GPU"] == joined.lanes[1, "GPU"] == [(0.2, 3.2, "GPU kernels")]
    assert joined.phases["communication"] == {0: 2, 1: 2}
    assert list(joined.operators) == ["sgemm", "ncclDevKernel_AllReduce"]
    written = json.loads((tmp_path / joined.file).read_bytes())["traceEvents"]
    names = [it["args"]["name"] for it in written if it["ph"] == "M"]
    assert names == ["rank 0", "rank 0 GPU", "rank 1", "rank 1 GPU"]
