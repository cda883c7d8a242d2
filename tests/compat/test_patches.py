"""The registry of patches: each entry is used, applies, and is named where it does not."""

import json
import re
import subprocess
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import pytest

import nb_ddp
from nb_ddp.compat import patches, patching, private
from nb_ddp.model import features

WITHOUT_A_TARGET = """
import os
if "RANK" in os.environ or "nb_ddp.compat.patches" in open("/proc/self/cmdline").read():
    import torch.serialization
    del torch.serialization._open_zipfile_writer
"""


def test_every_entry_is_used_and_has_a_reason_and_a_loss():
    source = "".join(file.read_text() for file in Path(nb_ddp.__file__).parent.rglob("*.py"))
    entries = {name for name, it in vars(patches).items() if isinstance(it, patching.Patch | list)}
    entries -= {"ALL"} if "profile" in features.REGISTERED else {"ALL", "OTHER_PROFILER"}
    assert set(re.findall(r"\bpatches\.([A-Z0-9_]+)\b", source)) - {"MODULES"} == entries
    assert all(each.reason.endswith(".") and each.loss.endswith(".") for each in patches.ALL)


@pytest.mark.slow
def test_every_target_exists_in_the_installed_libraries():
    for name in "accelerate", "lightning", "pytorch_lightning", "tensorboard":
        if not find_spec(name):
            pytest.skip(f"{name} is not installed")
    command = [sys.executable, "-m", patches.__name__, *patches.MODULES]
    printed = subprocess.check_output(command, text=True, timeout=150)
    assert json.loads(printed.splitlines()[-1]) == {}


def test_alternatives_share_a_wrapper_and_a_miss_is_remembered(monkeypatch):
    library = types.ModuleType("library")
    library.old = library.alias = lambda: "own"
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setattr(private, "missing", {})
    patch = patching.Patch("library", "new|old alias Gone.method|other", "Why.", "Lost.")
    patch.wrap(lambda own: f"around {own()}")
    assert library.old is library.alias and library.old() == "around own"
    assert private.missing == {"library.Gone": "Lost."}


def test_a_missing_target_is_named_by_the_doctor_and_once_by_a_cell(new_notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_A_TARGET)
    nb = new_notebook(prelude=f"%load_ext nb_ddp\nimport sys; sys.path.insert(0, '{tmp_path}')")
    words = "uses torch.serialization._open_zipfile_writer, which this release does not have. Ranks"
    assert words in nb.run("%ddp doctor").text
    assert nb.run("%%ddp --cpus 2\npass").text.count(words) == 1
    assert words not in nb.run("%%ddp\npass").text
    assert words in nb.run("%ddp doctor").text


@pytest.mark.any_pool
def test_patched_functions_pickle_and_those_of_one_cell_are_undone(nb, ranks):
    nb.run(
        """
        import inspect, pickle, sys, torch._dynamo  # which wraps `manual_seed`
        from nb_ddp.compat import patches

        def targets():
            own = [each for each in patches.ALL if each.module in ("torch", "torch.nn.functional")]
            return [getattr(*it) for each in own for it in each.targets()]

        def wrappers():
            found = [f for f in targets() if inspect.isfunction(f) and hasattr(f, "__wrapped__")]
            return [it for it in found if "nb_ddp" in it.__code__.co_filename]

        def depths():
            depth = lambda it: 1 + depth(it.__wrapped__) if hasattr(it, "__wrapped__") else 0
            return [*map(depth, targets())], torch.overrides.has_torch_function((torch.ones(1),))
        """
    )
    before = nb.on_ranks("depths(), os.getpid()")
    nb.run(
        f"""
        %%ddp --auto --gpus {ranks.count}
        assert all(pickle.loads(pickle.dumps(each)) is each for each in wrappers())
        during = depths()
        """
    )
    assert nb.value("sum(during[0])") > sum(before[0][0][0]) and nb.value("during[1]")
    nb.run(f"%ddp start {ranks.flag}")  # the same ranks, and no rehearsal
    assert nb.on_ranks("depths(), os.getpid()") == before


def test_only_the_events_hook_loaders_models_backward_passes_and_optimizers():
    package = Path(patches.__file__).parents[1]
    own = re.findall(r"Call\((patches\.\w+)", (package / "rank/events.py").read_text())
    hooks = re.compile(rf"\b({'|'.join(own)})\b|register_(optimizer_step|module_forward)_")
    assert len(own) == 11
    assert [it.name for it in package.rglob("*.py") if hooks.search(it.read_text())] == [
        "events.py"
    ]
