"""One rank's share never passes for the whole."""

import ast
import random

import numpy as np
import pandas as pd
import pytest
import torch

from nb_ddp.errors import StateError
from nb_ddp.model import scratch
from nb_ddp.model.report import DifferenceRules
from nb_ddp.session import shares

DATA = "data = torch.utils.data.TensorDataset(torch.arange(8.0).view(8, 1))"


@pytest.mark.any_pool
def test_the_footer_names_results_and_no_loop_variable(nb):
    nb.run(DATA)
    source = """
        %%ddp
        began, total, path = time.time(), 0, f"{rank}.txt"
        seen, loader = [], DataLoader(data, sampler=DistributedSampler(data, shuffle=False))
        for i, (x,) in enumerate(loader):
            double = x * 2
            total += x.item(); seen.append(double.item())
        count = len(seen)
        """
    assert (
        "[ddp] `seen`, `total` differ between ranks, and the kernel has rank 0's: "
        '`nb_ddp.gather("seen")` gives all\n'
    ) in nb.run(source).text
    nb.run("%config DDP.skip_checks = ['differs']")
    assert "differ" not in nb.run(source).text


@pytest.mark.any_pool
def test_parts_of_one_array_are_merged(nb):
    nb.run("import numpy as np; oof = np.zeros(6)")
    cell = nb.run("%%ddp\noof[rank::world_size] = np.arange(1, 7)[rank::world_size]")
    assert "each rank filled its own part of oof" in cell.text and "differ" not in cell.text
    nb.run(cell.text.split("`")[1])
    assert nb.value("oof.tolist()") == [1, 2, 3, 4, 5, 6]
    assert nb.on_ranks("oof.sum().item()")[-1] == 21


def test_a_metric_and_a_model_of_each_rank(nb):
    cell = nb.run(
        """
        %%ddp
        import torchmetrics
        metric = torchmetrics.MeanMetric(); metric.update(rank)
        torch.manual_seed(rank); own = nn.Linear(1, 1)
        """
    )
    assert "`metric`, `own` differ between ranks, and the kernel has rank 0's" in cell.text
    assert cell.warnings == []
    assert "different values" in nb.fails("nb_ddp.merge('own')", "StateError").traceback


def test_a_sharded_loader_says_so_in_the_kernel(nb):
    nb.run(f"{DATA}\ndef count(): return len(list(loader))")
    nb.run("%%ddp\nloader = DataLoader(data, sampler=DistributedSampler(data))")
    for source in "for x in loader: pass", "count()":
        assert "`loader` is sharded: here it gives only rank 0's part, 1/2" in nb.run(source).text
    assert nb.run("len(data)").text == ""
    nb.run("loader = DataLoader(data)")
    assert nb.run("count()").text == ""


def test_all_ranks_have_one_hash_seed(nb):
    first, second = nb.on_ranks("list({f'label {i}' for i in range(50)})")
    assert first == second


@pytest.mark.slow
def test_the_hash_seed_is_the_kernels_where_that_has_one(new_notebook):
    nb = new_notebook(env={"PYTHONHASHSEED": "7"})
    assert nb.on_ranks("hash('cat')") == [nb.value("hash('cat')")] * 2


def _frame(values):
    return pd.DataFrame({"id": range(len(values)), "name": "x", "score": values})


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("make", [np.array, torch.tensor, pd.Series, _frame])
def test_any_partition_is_merged_and_any_conflict_is_refused(seed, make):
    rng = random.Random(seed)
    ranks, blank = rng.randint(2, 4), rng.choice([0.0, -1.0, float("nan"), -999.0])
    whole = [float(rng.randint(1, 99)) for _ in range(rng.randint(12, 30))]
    owners = [*range(ranks), *(rng.randrange(ranks) for _ in whole[ranks:])]
    parts = [
        [x if owner == rank else blank for x, owner in zip(whole, owners, strict=True)]
        for rank in range(ranks)
    ]
    merged = shares.merge("x", list(map(make, parts)))
    assert type(merged) is type(make(whole)) and repr(merged) == repr(make(whole))
    parts[1][0] = 100.0
    with pytest.raises(StateError, match="not filled separate parts of `x`"):
        shares.merge("x", list(map(make, parts)))


@pytest.mark.parametrize(
    ("versions", "whole"),
    [
        ([{0: "a", "k": 1}, {1: "b", "k": 1}], {0: "a", "k": 1, 1: "b"}),
        ([{"folds": {0: 0.5}}, {"folds": {1: 0.7}}], {"folds": {0: 0.5, 1: 0.7}}),
        ([["a", None], [None, "b"]], ["a", "b"]),
        ([pd.Series([1], [0]), pd.Series([2], [1])], pd.Series([1.0, 2.0])),
        (
            [pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [2]})],
            pd.DataFrame({"a": [1], "b": [2]}),
        ),
        ([np.array([1, 0, -1, -1]), np.array([-1, -1, 0, 1])], np.array([1, 0, 0, 1])),
    ],
)
def test_containers_are_merged(versions, whole):
    assert repr(shares.merge("x", versions)) == repr(whole)
    assert (
        "own part of x"
        in shares.describe(
            DifferenceRules(is_wanted=True), {"x": versions[0]}, 2, 1, lambda _: versions
        )[0]
    )


@pytest.mark.parametrize(
    "versions",
    [
        [torch.tensor([1, 0, 1, 0, 1]), torch.tensor([0, 1, 1, 0, 1])],
        [torch.zeros(9), torch.ones(9)],
        [np.array([0.5]), np.array([0.7])],
        [{"loss": 0.5}, {"loss": 0.7}],
        [[1, 2], [3]],
    ],
)
def test_each_ranks_own_values_are_no_parts(versions):
    (line,) = shares.describe(
        DifferenceRules(is_wanted=True), {"x": versions[0]}, 2, 1, lambda _: versions
    )
    assert line.startswith("`x` differs between ranks")


def test_what_is_scratch():
    source = """
start = time.perf_counter()
best = 0
for epoch in range(3):
    right = 0
    for x, y in loader:
        loss = f(x); loss += g(x); loss.backward()
        right += 1
        best = max(best, loss)
    accuracy = right / 2
"""
    assert scratch.of(ast.parse(source)) == {"start", "epoch", "x", "y", "loss"}


def test_what_stayed_is_compared_when_it_is_pulled(nb):
    nb.run("%%ddp --no-out\nown, same = [rank], [1]")
    nb.run("%ddp pull own same")
    (warning,) = nb.run("%%ddp --cpus 3\nown + same").warnings
    assert warning.startswith("`own` differed between the ranks of an earlier pool"), warning


def test_a_timestamp_or_a_hooks_number_is_no_difference(nb):
    cell = nb.run(
        """
        %%ddp
        class Callback: pass
        best, net = Callback(), nn.Linear(1, 1)
        best._last_time_checked = time.monotonic()
        for _ in range(rank): net.register_forward_hook(print).remove()
        net.handle = net.register_forward_hook(max, with_kwargs=True)
        """
    )
    assert "back: Callback, best, net" in cell.text and "differ" not in cell.text
