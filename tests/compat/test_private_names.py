"""A private name that torch drops costs a feature. The cells still train, and say so once."""

import ast
import importlib
import os
import re
from pathlib import Path

import hiding
import pytest
from notebook_driver import PRELUDE, Notebook

import nb_ddp
from nb_ddp.compat import patches, private
from nb_ddp.model import features

PACKAGE = Path(nb_ddp.__file__).parent
NOTICE = re.compile(r"nb_ddp uses (\S+), which this release does not have\. \S")
# The fork server imports what is slow. Whatever it forks then loses the names in the file.
START_UP = """
import os, sys

def hide():
    if "hiding" not in sys.modules and os.path.exists({file!r}):
        import hiding
        for path in open({file!r}).read().split():
            hiding.hide(path, {file!r} + ".log")

if "RANK" in os.environ:
    hide()
elif "fork_server" in open("/proc/self/cmdline").read():
    import torch._dynamo, torch.distributed.fsdp, torch.distributed.tensor
    os.register_at_fork(after_in_child=hide)
"""
HELPERS = """
import hiding, whole_steps as steps, torch.nn.functional as F
from nb_ddp.compat import private
from nb_ddp.model import features
from nb_ddp.compat.accelerators import runtime
from torch.utils.data import TensorDataset

def fit(model, optimizer, where):
    for x, y in DataLoader(data, 4):
        optimizer.zero_grad()
        F.mse_loss(model(x.to(where)), y.to(where)).backward()
        optimizer.step()

class Tagged(torch.Tensor): pass
"""
# Each of these does what only some features look at.
SUNDRIES = """
    %%ddp
    assert odd[0].item() == -1 and type(odd[1]) is Tagged
    table = nn.Embedding(3, 2, sparse=device.type == "cpu").to(device)
    net = DDP(table, static_graph=device.type != "cpu")
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    if device.type != "cpu": net.register_comm_hook(None, allreduce_hook)
    own = torch.optim.SGD(net.parameters(), 0.1)
    slowly = lambda it: (time.sleep(0.15), torch.tensor(it))[1]
    for x in DataLoader([0, 1, 2, 0, 1], num_workers=1, collate_fn=slowly):
        net((x + rank).remainder(3).to(device)).sum().backward(); own.step(); own.zero_grad()
    if device.type != "cpu":
        value = torch.ones(1, device=device)
        with torch.cuda.graph(torch.cuda.CUDAGraph()): value += 1
    torch.save(1, f"{rank}.pt")
    runtime.keep_busy(torch, device); assert not runtime.is_spoiled_by_fork(torch)
    """
HAS_PROFILE = "profile" in features.REGISTERED
IN_AN_OPTIMIZERS_HOOK = f"""
    %%ddp {"--profile" * HAS_PROFILE}
    spare = steps.problem()
    spare[1].register_step_pre_hook(lambda *_: None if spare[2].last_epoch < 8 else 1 / 0)
    steps.train(*spare, 9)
    """
OUT_OF_MEMORY = """
    %%ddp
    spare = nn.Identity()
    spare.forward = lambda: torch.empty(10**12, device=device)
    spare()
    """


def private_patch_targets():
    """Those that have no other spelling in this torch."""
    for patch in {*patches.ALL} - {None if HAS_PROFILE else patches.OTHER_PROFILER}:
        for choices in patch.paths.split() if patch.module.startswith("torch") else ():
            found = [path for path in choices.split("|") if patch._find(path)]
            parts = found[0].split(".") if len(found) == 1 else []
            for end, part in enumerate(parts, 1):
                if re.fullmatch(r"_(?!C$)[a-zA-Z]\w*[a-z]", part):
                    yield ".".join([patch.module, *parts[:end]])


for _file in PACKAGE.glob("compat/**/*.py"):
    if "@uses(" in _file.read_text():
        importlib.import_module(".".join(_file.relative_to(PACKAGE.parent).with_suffix("").parts))
NAMES = sorted({*private.needs, *private_patch_targets()})
# The other kind of pool gets to these. `_dump_fr_trace` is for the NCCL backend of torch 2.15.
UNUSED = {
    "cpu": """
        _dump_nccl_trace_json _dump_nccl_trace _dump_fr_trace _reset_fr_recording_nccl _comm_ptr
        _enable_collectives_timing _pop_mode _push_mode _len_torch_function_stack _buffers _sleep
        _register_comm_hook _set_static_graph _apply _call_impl _parse_to
        """,
    "gpu": "_values _dump_fr_trace_json _dump_fr_trace",
}
NOT_TORCHS = """
_asdict _replace _fields _exit _run_exitfuncs _getframe _current_frames _current_exceptions _config
_worker _WorkItem _DummyThread _fmt _style _name_ _value_ _nb_ddp_history _input_request
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (site := folder / "site-packages").mkdir()
    (site / "sitecustomize.py").write_text(START_UP.format(file=str(folder / "hidden")))
    paths = [str(each) for each in (site, Path(__file__).parent, Path(__file__).parents[1])]
    made = Notebook(folder, prelude=f"import sys; sys.path[:0] = {paths}{PRELUDE}{HELPERS}")
    yield made
    made.close()


def run_cells(nb, flag):
    """Trains, fails, hangs, trains on and stops. Returns all that the cells have said."""
    nb.run(
        """
        parts, alone, twin = steps.problem(), steps.problem()[:2], steps.problem()[:2]
        data = TensorDataset(torch.randn(20, 8).double(), torch.randn(20, 1).double())
        odd = torch._neg_view(torch.ones(1)), torch.ones(1).as_subclass(Tagged)
        """
    )
    cells = [nb.run(f"%%ddp {flag}\nsteps.train(*parts, 4)"), nb.run(SUNDRIES)]
    pids = nb.on_ranks("os.getpid()")
    cells.append(nb.fails(IN_AN_OPTIMIZERS_HOOK, "RankError"))
    assert "raised ZeroDivisionError" in cells[-1].traceback
    if "--gpus" in flag:
        cells.append(nb.fails(OUT_OF_MEMORY, "RankError"))
        assert "out of memory" in cells[-1].traceback
    failing = "steps.fault('backward', 3, [1], steps.fail)"
    cells.append(nb.fails(f"%%ddp\nsteps.train(*parts, 9, {failing})", "RankError"))
    assert nb.value("steps.assert_whole(steps.state_of(*parts))") == 7
    cells.append(nb.fails("%%ddp --timeout 3\nsteps.train(*parts, 3 + 2 * rank)", "HangError"))
    cells.append(nb.run("%%ddp\nsteps.train(*parts, 2)"))
    assert nb.value("steps.assert_whole(steps.state_of(*parts))") == 12

    cells.append(nb.run("%%ddp --auto\nfit(alone[0].to(device), alone[1], device)"))
    nb.run(
        "fit(*twin, 'cpu'); torch.testing.assert_close(alone[0].state_dict(), twin[0].state_dict())"
    )

    nb.run("sharded = steps.problem()[0]")
    cells.append(nb.fails(f"%%ddp\nsteps.train_sharded(sharded, 9, {failing})", "RankError"))
    assert "raised KeyError" in cells[-1].traceback, cells[-1].traceback
    cells.append(nb.run("%%ddp\nassert steps.assert_whole(steps.kept_state()) == 3"))
    cells.append(nb.run(f"%%ddp\nassert os.getpid() == {pids}[rank]"))
    cells.append(stop := nb.attempt("%ddp stop"))
    assert not stop.error or "does not say where its shards lie" in stop.traceback, stop.traceback
    said = "\n".join(each.text for each in cells)
    assert "Traceback" not in said, said
    return said


def without(nb, paths, flag):
    """The names that were said to be missing, and those that nb_ddp has asked for."""
    (nb.folder / "hidden").write_text(" ".join(paths))
    (log := nb.folder / "hidden.log").write_text("")
    nb.run(f"private.missing.clear(); _undo = [hiding.hide(it, {str(log)!r}) for it in {paths}]")
    try:
        said = run_cells(nb, flag)
    finally:
        nb.run("for _each in _undo[::-1]: _each()\n%ddp stop --discard")
    return NOTICE.findall(said), set(log.read_text().split())


def can_be_hidden(path):
    try:
        hiding.hide(path, os.devnull)()
    except (AttributeError, ImportError):  # a class of the CUDA build's
        return False
    return True


@pytest.mark.any_pool
@pytest.mark.parametrize("path", NAMES, ids=lambda path: ".".join(path.split(".")[-2:]))
@pytest.mark.from_torch_2_8
@pytest.mark.slow
def test_without_one(notebook, ranks, path):
    paths = [path] * can_be_hidden(path)
    said, asked = without(notebook, paths, f"--{ranks.kind}s 2")
    assert said == [*asked]
    assert asked or not paths or path.rpartition(".")[2] in UNUSED[ranks.kind].split()


@pytest.mark.any_pool
@pytest.mark.from_torch_2_8
@pytest.mark.slow_on_gpus
def test_without_any(notebook, ranks):
    said, asked = without(notebook, [*filter(can_be_hidden, NAMES)], f"--{ranks.kind}s 2")
    assert len(said) == len(set(said)) > 15 and set(said) <= asked


def private_reads(file):
    """Of other objects than those of the file's own classes."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    attributes = [it for it in nodes if isinstance(it, ast.Attribute)]
    own = {it.attr for it in attributes if ast.unparse(it.value) in ("self", "cls")}
    found = {it.attr for it in attributes if isinstance(it.ctx, ast.Load)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and "torch" in ast.unparse(node):
            found.update(re.findall(r"\w+", ast.unparse(node)))
    return {name for name in found - own if re.match(r"_[A-Za-z]", name)}


def test_torchs_private_names_are_read_only_in_compat_and_are_declared():
    declared = {part for path in private.needs for part in path.split(".")}
    for file in PACKAGE.rglob("*.py"):
        if file.parent.name in ("internals", "accelerators"):
            # `sibling_backend` runs only on releases that are known to have its name.
            assert private_reads(file) <= declared | {"_register_backend"}, file
        elif "compat" not in file.parts:
            assert private_reads(file) <= {*NOT_TORCHS.split()}, file


@pytest.mark.parametrize("use", [lambda: len(1, 2), lambda: setattr(range(1), "start", 0)])
def test_a_name_that_has_changed_its_form_costs_as_much_as_one_that_is_gone(monkeypatch, use):
    monkeypatch.setattr(private, "needs", set())
    monkeypatch.setattr(private, "missing", {})
    assert private.uses("torch._changed", "Lost.", lambda: "instead")(use)() == "instead"
    assert private.missing == {"the old form of torch._changed": "Lost."}
