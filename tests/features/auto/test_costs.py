"""What a split step asks of the GPU: its operators, collectives, bytes, waits and memory."""

import oracle
import pytest

BEFORE = """
import contextlib, torch.distributed as dist, torch.nn.functional as F
from unittest import mock
from torch import nn
ON_THE_HOST = [torch.profiler.ProfilerActivity.CPU]
def step(model, x, y):
    model.zero_grad()
    out = model(x)
    F.cross_entropy(out.view(-1, out.shape[-1]), y.view(-1)).backward()
@contextlib.contextmanager
def forbidding_waits():
    if where != "cpu": torch.cuda.set_sync_debug_mode("error")
    try: yield
    finally:
        if where != "cpu": torch.cuda.set_sync_debug_mode("default")
def steady_step(*parts):
    "The operators and the collectives of a step at which no check is due."
    for _ in range(9): step(*parts)
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_gather", "all_reduce")
        ]
        seen = torch.profiler.profile(activities=ON_THE_HOST, record_shapes=True)
        stack.enter_context(seen)
        stack.enter_context(forbidding_waits())
        step(*parts)
    sent = [[call.args[-1].nbytes for call in spy.call_args_list] for spy in spies]
    return [(it.name, it.input_shapes) for it in seen.events()], *sent
"""


def events_of(nb, ranks, source):
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE, "float32")
    cell = nb.run(f"%%ddp --auto {ranks.flag}\n{source}\nevents = steady_step(model, x, y)")
    assert "10 model calls split" in cell.text and "whole" not in cell.text
    return nb.value("events")


@pytest.mark.gpu_pool
def test_batch_norm_uses_the_fused_kernels_and_nothing_waits(auto_notebook, ranks):
    source = """
layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3)
model = nn.Sequential(*layers).cuda()
x, y = torch.randn(12, 3, 4, 4).cuda(), torch.randint(3, (12,)).cuda()
"""
    events, gathered, reduced = events_of(auto_notebook, ranks, source)
    names = [name for name, _ in events]
    fused = ["stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt"]
    assert [it for it in names if "aten::batch_norm" in it] == [
        f"aten::batch_norm_{it}" for it in fused
    ]
    assert (
        "synchronizing"
        in auto_notebook.attempt("%%ddp\nwith forbidding_waits(): x.cuda().sum().item()").traceback
    )
    # As with DDP and SyncBatchNorm, and one more that joins the output.
    statistics, scores, sums, weights = 2 * 4 + 1, 12 // ranks.count * 3, 2 * 4, 112 + 8 + 51
    assert (gathered, reduced) == ([4 * statistics, 4 * scores], [4 * sums, 4 * weights])


@pytest.mark.gpu_pool
def test_a_language_models_logits_are_never_joined_in_a_step(auto_notebook, ranks):
    source = """
model = nn.Sequential(nn.Embedding(5000, 4), nn.Linear(4, 5000)).to(where)
x = y = torch.randint(5000, (8, 16)).to(where)
"""
    events, gathered, reduced = events_of(auto_notebook, ranks, source)
    assert gathered == [] and reduced[:2] == [8, 8]  # the loss and its count, there and back
    softmax = [shapes[0] for name, shapes in events if name == "aten::_log_softmax"]
    assert softmax == [[8 * 16 // ranks.count, 5000]]


@pytest.mark.gpu_pool
def test_a_batch_trains_that_fits_only_when_divided(auto_notebook, ranks):
    nb = auto_notebook
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE, "float32")
    source = """
model = nn.Sequential(nn.Linear(2, 2000), *(nn.Tanh() for _ in range(6)), nn.Linear(2000, 3)).cuda()
peaks = []
for rows in 400, 800:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(model, torch.randn(rows, 2).cuda(), torch.randint(3, (rows,)).cuda())
    peaks.append(torch.cuda.max_memory_allocated() - before)
"""
    nb.run(source)
    whole = nb.value("peaks")
    nb.run(f"%%ddp --auto {ranks.flag}\n{source}")
    for own, all_of_it in zip(nb.value("peaks"), whole, strict=True):  # the first has the trial
        assert own < 1.2 * all_of_it / ranks.count
