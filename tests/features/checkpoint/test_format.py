"""What is stored: any graph of objects comes back, and every release opens the sample."""

import collections
import copy
import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import twins

from nb_ddp.base import workspace
from nb_ddp.errors import StateError
from nb_ddp.features.checkpoint import store
from nb_ddp.features.checkpoint.capture import Capture
from nb_ddp.features.checkpoint.memory import HostCopy
from nb_ddp.features.checkpoint.reading import Checkpoint
from nb_ddp.features.checkpoint.restoring import Restoring
from nb_ddp.features.checkpoint.snapshot import Snapshot
from nb_ddp.features.checkpoint.store import Folder
from nb_ddp.features.checkpoint.tensors import Tensors

SAMPLE = Path(__file__).with_name("stored") / "format1"
SAMPLES_CELL = """
torch.manual_seed(rank); random.seed(rank); np.random.seed(rank)
net = DDP(model); opt = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
for epoch in range(4):
    for x, y in DataLoader(data, 8, shuffle=True): losses.append(step(net, opt, x, y))
"""


def graph(rng, size=14):
    """Later objects hold earlier ones, so that many are shared."""
    made = [None, 1.5, "text"]

    def some():
        return rng.choices(made, k=rng.randrange(4))

    def view():
        base = rng.choice([it for it in made if type(it) is torch.Tensor] or [torch.rand(3, 2)])
        return base[1:].t()

    def looped():
        (own := some()).append(own)
        return own

    makers = [
        lambda: torch.rand(rng.choice([0, 3, 2000, 300_000]), 2).to(
            rng.choice([torch.half, torch.int8])
        ),
        lambda: np.random.rand(rng.choice([2, 700]), 3)[:, :: rng.choice([1, 2])],
        lambda: rng.choice([np.array(2.5), np.arange(6)[::-1], np.arange(3).astype("M8[D]")]),
        lambda: torch.nn.Linear(2, rng.choice([1, 3])),
        lambda: dict(zip("abc", some(), strict=False)),
        lambda: collections.OrderedDict(zip([(1, 2), "b"], some(), strict=False)),
        lambda: collections.deque(some(), maxlen=5),
        lambda: types.SimpleNamespace(parts=some()),
        lambda: [rng.random() for _ in range(100)],
        lambda: random.Random(rng.random()),
        lambda: {rng.randrange(9), "a"},
        lambda: tuple(some()),
        *(some, view, looped),
    ]
    made += (rng.choice(makers)() for _ in range(size))
    return {f"v{at}": each for at, each in enumerate(made)}


def spelled(value, seen):
    """With the place at which each object was first met."""
    if isinstance(value, float | int | str | None):
        return value
    if type(value) is not tuple and id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        storage = seen.setdefault(id(own := value.untyped_storage()), (len(seen), own))[0]
        return (
            value.detach().numpy().tobytes(),
            value.dtype,
            value.stride(),
            value.requires_grad,
            storage,
        )
    if isinstance(value, np.ndarray | random.Random | set):
        return (
            value.tolist()
            if hasattr(value, "tolist")
            else getattr(value, "getstate", lambda: value)()
        )
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        value = dict(value.named_parameters()) if hasattr(value, "forward") else vars(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return type(value), getattr(value, "maxlen", 0), [(k, spelled(v, seen)) for k, v in items]


def save(folder, variables):
    capture = Capture()
    for name, value in variables.items():
        capture.add(name, value)
    folder.make()
    Snapshot(folder, {"name": "save-1", "ranks": [0]}, {}, capture, (), (), HostCopy()).write(bool)


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_comes_back_over_any_other(tmp_path, seed):
    rng, folder = random.Random(seed), Folder(tmp_path / "run")
    save(folder, variables := graph(rng))
    for existing in {}, graph(rng), copy.deepcopy(variables):
        checkpoint = Checkpoint(folder, "save-1", 0)
        restoring = Restoring(checkpoint, Tensors(checkpoint, None, is_final=True))
        roots = checkpoint.state["roots"]
        for name, value in existing.items():
            restoring.claim(roots[name], value)
        found = {name: restoring.value(roots[name]) for name in variables}
        assert spelled(found, {}) == spelled(variables, {})


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    (folder := Folder(tmp_path / "run")).make()
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", store.FORMAT + 1)
        folder.write("latest", {})
    with pytest.raises(StateError, match="Upgrade nb_ddp"):
        folder.latest()


def test_on_kaggle_they_go_where_a_version_keeps_them_and_are_found_among_inputs(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(workspace, "_KAGGLE", tmp_path)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch"), monkeypatch.delenv("NB_DDP_RUNS")
    earlier = shutil.copytree(SAMPLE, tmp_path / "input/my-notebook/nb_ddp_checkpoints/c123456")
    assert Folder.at_home("c123456").path.is_relative_to(tmp_path / "working")
    assert [it.path for it in (*Folder.all(), Folder.to_read("c123456"))] == [earlier] * 2


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample is of Python 3.11")
def test_the_sample_of_format_1_goes_on(kernel):
    twins.undisturbed(kernel, "--cpus 2", SAMPLES_CELL)
    kernel.run("_expected = copy.deepcopy(model.state_dict()), list(losses)")
    twins.begin(kernel, "", seed=1)
    shutil.copytree(SAMPLE, kernel.folder / "runs/checkpoints/c123456")
    # Another release of torch gives a model other attributes, which counts as a change.
    force = "" if torch.__version__.startswith("2.13.") else "--force"
    assert "Going on from step 2" in kernel.run(f"%ddp resume c123456 {force}").text
    kernel.run(
        "torch.testing.assert_close((model.state_dict(), losses), _expected, atol=1e-4, rtol=0)"
    )
