"""Exported scripts: two run under real torchrun, and the rest are read."""

import ast
import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import psutil
import pytest
from notebook_driver import Cell, survivors

from nb_ddp.export import command, ipython, source
from nb_ddp.export.notebook import Entry
from nb_ddp.model.options import BadOption

pytestmark = pytest.mark.timeout(150)
EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp.ipynb"
TRAIN = "%%ddp --cpus 2\ntrain(model)"
LOOP = "%%ddp --cpus 2\nfor x in data:\n    loss = train(model, x)\nprint(loss)"
BOOK = {
    "a": "import torch\nfrom mine import Net, load, train\ndata = load()",
    "b": "torch.manual_seed(0)\nmodel = Net()",
    "c": LOOP,
    "d": "model.eval()\nprint(loss)",
}
SETUP = "import torch\nfrom mine import Net, train\nmodel = Net()"


def torchrun(script):
    """Two ranks on loopback that cannot import nb_ddp."""
    blocked = script.parent / "blocked"
    blocked.mkdir()
    (blocked / "nb_ddp.py").write_text("raise ImportError('nb_ddp is not installed here')")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = {**os.environ, "PYTHONPATH": str(blocked), "CUDA_VISIBLE_DEVICES": ""}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    env.pop("PYTHONHASHSEED", None)
    log = script.with_suffix(".log")
    with log.open("w") as out:
        agent = psutil.Popen(
            [sys.executable, "-m", "torch.distributed.run", *flags, script.name],
            cwd=script.parent,
            env=env,
            stdout=out,
            stderr=out,
        )
    try:
        assert agent.wait(120) == 0, log.read_text()
    finally:
        if agent.poll() is None:
            survivors([*agent.children(recursive=True), agent], within=0)
            agent.wait(10)


def write_notebook(path, *cells):
    cells = [{"source": textwrap.dedent(c).strip("\n")} if isinstance(c, str) else c for c in cells]
    path.write_text(json.dumps({"cells": [{"cell_type": "code", **cell} for cell in cells]}))
    return path


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports a notebook file with these cells. Gives the script and what the command said."""
    monkeypatch.chdir(tmp_path)

    def run(*cells, flags=""):
        write_notebook(tmp_path / "book.ipynb", *cells)
        said = command.from_terminal(["book.ipynb", "--force", *shlex.split(flags)])
        return (tmp_path / "book.py").read_text(), said

    return run


def test_ruff_keeps_the_imports_of_the_other_spellings_and_both_are_exported(export, tmp_path):
    cells = [
        "import math\nimport statistics",
        "# nb_ddp: --cpus 3\n\nimport sys\nimport os\n\nroot = math.sqrt(len([os, sys]))",
        "%ddp on --ranks 1",
        "!echo never",
        "print('on', statistics.mean([root]))",
        "%ddp off",
        "print('off')",
    ]
    typed = tmp_path / "typed.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), typed)
    fix = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F401,I", "--fix", typed]
    subprocess.run(fix, check=True, timeout=60)
    fixed = [each.source for each in nbformat.read(typed, 4).cells]
    assert fixed[0] == cells[0] and fixed[1].startswith("# nb_ddp: --cpus 3\n\nimport os")
    script, said = export(*fixed)
    as_magics = [f"%%ddp --cpus 3{fixed[1][18:]}", "", "", f"%%ddp --ranks 1\n{cells[4]}"]
    twin, _ = export(cells[0], *as_magics)
    assert ast.dump(ast.parse(script).body[-1]) == ast.dump(ast.parse(twin).body[-1])
    assert "math.sqrt" in script and "print('off')" not in script and "os.system" not in script
    assert re.search("nproc.per.node.3", said)


def test_a_cell_is_read_as_ipython_reads_it(export):
    script, _ = export("cd data", "ls", "ls = 1", "ls", {"source": "%%ddp\n\n  x = ls\n  print(x)"})
    assert "os.chdir('data')" in script and "\nx = ls\nprint(x)" in script


@pytest.mark.slow
def test_the_scripts_own_names_give_way_to_the_notebooks(export, tmp_path):
    cells = [
        "RANK = RANK_ = 8\nWORLD_SIZE = 5\ndef write_file(): return 'mine'",
        "%%writefile note.txt\nRANK",
        "%%ddp --cpus 2 --ranks 1\nimport os\n"
        "print('seen', RANK, os.environ['RANK'], write_file())",
    ]
    script, said = export(*cells)
    torchrun(tmp_path / "book.py")
    assert re.findall("seen.*", (tmp_path / "book.log").read_text()) == ["seen 8 1 mine"]
    assert (tmp_path / "note.txt").read_text() == "RANK\n" and (script + said).isascii()


def run_as(nb, cell_id, code):
    """As JupyterLab runs a cell: with its id."""
    content = {"code": code, "silent": False, "store_history": True, "stop_on_error": False}
    message = nb.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
    nb.client.shell_channel.send(message)
    return nb.wait(Cell(message["header"]["msg_id"]))


@pytest.mark.slow
def test_the_ddp_example_reaches_the_same_weights(nb, tmp_path):
    script = tmp_path / "train.py"
    tool = [Path(sys.executable).with_name("nb-ddp"), "export", EXAMPLE, script]
    said = subprocess.run(tool, capture_output=True, text=True, timeout=60, check=True).stdout
    assert "Exported: cell 2, cell 3, cell 4." in said
    assert "cell 5 (model.eval()): it comes after" in said
    cells = json.loads(EXAMPLE.read_text())["cells"]
    cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert set(map(str.strip, cells[2].splitlines())) <= {*map(str.strip, script.open())}
    with script.open("a") as file:
        file.write("torch.save(model.state_dict(), f'{rank}.pt')\n")
    torchrun(script)
    for cell in cells[:-1]:
        nb.run(cell.replace("--gpus 2", "--cpus 2"))
    for rank in range(2):
        nb.run(f"theirs = torch.load('{tmp_path}/{rank}.pt')")
        assert nb.value("[v.equal(theirs[k]) for k, v in model.state_dict().items()]") == [True] * 6


@pytest.mark.slow
def test_an_unseeded_notebook_full_of_notebook_habits_runs(export, tmp_path):
    (tmp_path / "work").mkdir()
    _, said = export(
        """
        from __future__ import annotations
        %load_ext nb_ddp
        import asyncio, json, random, nb_ddp
        import numpy as np, torch, torch.distributed as dist
        from nb_ddp import log, notebook_launcher
        from tqdm.notebook import tqdm
        folder, n = "work", 2
        %cd $folder
        %env FLAVOUR=mint {n}
        """,
        '%%writefile local.py\n"""A \\n module."""\nANSWER = 42',
        """
        %%time
        from local import ANSWER
        %time model = torch.nn.Linear(2, 1)
        drawn = [random.random(), np.random.rand(), np.random.default_rng().random()]
        drawn += [model.bias.item(), list(set("abcdefghijklmnop"))]
        rank = 8
        device = "cuda:0"
        async def later(x: Undefined): return x
        drawn.append(await later(1))
        with open("lines", "a") as file:
            file.write('''x
        ''')
        """,
        """
        %%ddp --cpus {n}
        dist.init_process_group("nccl")
        me = dist.get_rank()
        seen = dict(drawn=drawn, names=[rank, local_rank, world_size, device], answer=ANSWER)
        seen["batches"] = len(list(tqdm(torch.utils.data.DataLoader(range(4), num_workers=1))))
        !echo $FLAVOUR > flavour
        !touch ran{me}
        log(loss=1.0); display(me)
        torch.manual_seed(me); random.seed(me)
        dist.destroy_process_group()
        """,
        "shared = random.random()\nranks = nb_ddp.gather('me')",
        '%%ddp --ranks 1\nseen["only"] = """a\n b"""',
        "got = nb_ddp.run(lambda k: k * dist.get_rank(), 10)\nnotebook_launcher(got.append, (5,))",
        "assert nb_ddp.run(dist.get_rank, background=True).result() == [0, 1]",
        """
        %%ddp
        seen.update(shared=shared, own=torch.rand(1).item(), ranks=ranks, got=got)
        json.dump(seen, open(f"{me}.json", "w"))
        """,
    )
    assert "for 2 CPU ranks" in said and "is computed" not in said
    torchrun(tmp_path / "book.py")
    work = tmp_path / "work"
    first, second = (json.loads((work / f"{rank}.json").read_text()) for rank in range(2))
    assert first["drawn"] == second["drawn"]
    assert (first["names"], second["names"]) == ([8, 0, 2, "cpu"], [8, 1, 2, "cpu"])
    assert first["shared"] == second["shared"] == random.Random(0).random()
    assert first["own"] != second["own"]
    assert (first.get("only"), second["only"]) == (None, "a\n b")
    assert [second[k] for k in ("answer", "batches", "ranks", "got")] == [42, 4, [0, 1], [0, 10, 5]]
    assert (work / "flavour").read_text() == "mint 2\n"
    assert (work / "lines").read_text() == "x\nx\n"
    assert (work / "ran1").exists()


NOISY = """
import json, random, numpy as np, torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
torch.manual_seed(0)
net, own, same = nn.Sequential(nn.Linear(2, 60), nn.Dropout()), {}, {}
class Jittered:
    def __len__(self): return 1
    def __getitem__(self, _): return np.random.rand()
def learn(x):
\tout = checkpoint(net, x, use_reentrant=False)
\tnet.zero_grad(); out.sum().backward()
\tassert torch.equal(net[0].bias.grad != 0, out != 0)
\treturn out.tolist()
def fit():
\tfor _ in range(2): found = learn(torch.ones(2))
\treturn found
@torch.no_grad()
def sample(): return torch.randn(2).tolist()
same["in the kernel"] = sample(), fit()
"""
NOISY_STEPS = """
%%ddp --cpus 2
for step in range(1 + rank):
    own["batch"] = torch.randint(10**9, ()).item(); own["python"] = random.random()
    if step == 0: same["order"] = torch.randperm(20).tolist()
    own["dropout"] = learn(torch.ones(2))
own.update(function=fit(), sample=sample(), wrapped=DDP(net)(torch.ones(2)).tolist())
with torch.no_grad(): own["inference"] = torch.randn(2).tolist()
for workers in 0, 1:
    own[workers] = next(iter(DataLoader(Jittered(), num_workers=workers))).item()
same.update(weights=nn.Linear(2, 2).weight.tolist(), split=np.random.permutation(20).tolist())
json.dump([own, same], open(f"{rank}.json", "w"))
"""


def test_each_rank_of_a_script_has_its_own_noise_and_the_same_splits(export, tmp_path):
    export(NOISY, NOISY_STEPS)
    torchrun(tmp_path / "book.py")
    (own, same), (other, alike) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1))
    assert [key for key in own if own[key] == other[key]] == [] and len(own) == 9
    assert same == alike and len(same) == 4


@pytest.mark.parametrize("line", ["torch.manual_seed(rank)", "parallelize_module(net, 0, {})"])
def test_a_cell_that_seeds_or_splits_a_model_draws_as_under_torchrun(export, line):
    assert "own_noise" not in export(NOISY, NOISY_STEPS + line)[0]


def test_the_magic_exports_what_the_kernel_ran(nb, tmp_path):
    nb.run("get_ipython()._nb_ddp_history.runs.clear()")  # other tests' cells
    assert "no working %%ddp cell" in nb.fails("%ddp export", "UsageError").text
    run_as(nb, "a", "lr = 'first try'")
    run_as(nb, "a", "lr = 'second try'")
    nb.fails("size = len('ab')\noops\nlate = 2", "NameError")
    nb.run("%%ddp --cpus {size}\nprint(lr, size)")
    nb.fails("%%ddp\nraise ValueError('on a rank')", "RankError")
    nb.run("%%ddp --background\nraise ValueError('in the background')")
    nb.fails("%ddp wait", "RankError")

    line = f"%ddp export '{tmp_path}/my job.py' --slurm"
    said = nb.run(line).text
    script = (tmp_path / "my job.py").read_text()
    assert "torchrun --nproc-per-node=2 '" in script
    code = ast.unparse(ast.parse(script))
    assert (
        "lr = 'second try'\nsize = len('ab')\nend_ordinary_cells()\nprint(lr, size)\ntorch.dist"
        in code
    )
    assert "(lr = 'first try'): it was run again as In [" in said
    assert "], line 2: This ended with NameError" in said
    assert "(%%ddp): it ended with RankError" in said
    assert "(%%ddp --background): it ended with RankError" in said
    assert "in the background" not in code
    assert "is computed" not in said
    assert (tmp_path / "my job.sbatch").exists()
    assert "exists" in nb.fails(line, "UsageError").text


def test_cells_before_the_extension_count_and_loading_it_stays_cheap(new_notebook):
    nb = new_notebook(prelude="early = 'before the extension'")
    nb.fails("1 / 0; early = 'never'", "ZeroDivisionError")
    nb.run("%load_ext nb_ddp\nimport nb_ddp, sys")
    nb.run("if not early: nb_ddp.run(print, early, cpus=2)")  # starts no pool
    nb.run("%reload_ext nb_ddp")
    assert nb.value("[name for name in sys.modules if 'nb_ddp.export' in name]") == []
    said = nb.run("%ddp export").text
    assert "early = 'before the extension'" in (nb.folder / "train.py").read_text()
    if nb.value("hasattr(get_ipython().history_manager, 'exceptions')"):
        assert "In [2] (1 / 0; early = 'never'): it ended with ZeroDivisionError" in said


@pytest.mark.parametrize(
    ("runs", "exported", "remark"),
    [
        # The whole notebook twice.
        ([*BOOK.items()] * 2, [5, 6, 7], "run again as 5"),
        ([(key, BOOK[key]) for key in "abcd" * 2 + "abc"], [9, 10, 11], "run again as 9"),
        # A new model, and the training again, as it was or edited.
        ([(key, BOOK[key]) for key in "abcdbc"], [1, 5, 6], "run again as 6"),
        ([*BOOK.items(), ("b", BOOK["b"]), ("c", LOOP + ";")], [1, 5, 6], "run again as 6"),
        # A cell between the two changed the data by the first training's loss.
        (
            [*[*BOOK.items()][:3], ("e", "data.append(loss)"), *[*BOOK.items()][1:3]],
            [*range(1, 7)],
            "Exported",
        ),
        # The first cell again, for one more import: the model was made from its first run.
        ([(key, BOOK[key]) for key in "abac"], [1, 2, 3, 4], "Exported"),
        # Training that carries on.
        ([("a", SETUP), ("b", TRAIN), ("b", TRAIN)], [1, 2, 3], "Exported"),
        ([("a", SETUP), ("b", TRAIN), ("b", TRAIN + ";")], [1, 3], "An earlier run, 2,"),
        ([("a", SETUP), ("b", TRAIN, "KeyboardInterrupt")], [1, 2], "runs it to its end"),
        ([("a", SETUP), ("b", TRAIN, "KeyboardInterrupt"), ("b", TRAIN)], [1, 3], "may differ"),
        ([("a", SETUP), ("b", TRAIN), ("b", TRAIN + ";", "RankError")], [1, 2], "with RankError"),
        # The training saw the first version.
        ([("a", "f(0)"), ("b", "%%ddp\ng()"), ("a", "f(1)")], [1, 2], "comes after"),
        # The new version no longer defines `x`.
        ([("a", "x = 1"), ("a", "y = 1"), ("b", "%%ddp\nx + y")], [1, 2, 3], "Exported"),
    ],
)
def test_cells_that_ran_again_or_failed(tmp_path, runs, exported, remark):
    entries = [Entry(str(n), code, key, *error) for n, (key, code, *error) in enumerate(runs, 1)]
    said = command.from_kernel(["--cpus", "2"], entries, tmp_path)
    assert f"Exported: {', '.join(map(str, exported))}." in said
    assert remark in said


@pytest.mark.parametrize(
    "cell",
    [
        "model.fc = None",
        "alias = model; alias.weights[0] = 1",
        "data.append(3)",
        "data += [3]",
        "scale = 2",
        "model.float()",
        "torch.manual_seed(0)",
        "noise = torch.randn(3)",
        "print(model[0])",
        "for batch in model: print(batch)",
        "torch.backends.cudnn.benchmark = True",
        "import os; os.environ['A'] = 'b'",
        "import my_patches",
        "only_by_flag = 1",
        "%cd data",
        "%env A=b",
        "%%writefile a.txt\nhello",
    ],
)
def test_a_cell_that_the_training_may_depend_on_is_kept(export, cell):
    first = f"{SETUP}\ndata = [1]\ndef step(): return scale"
    _, said = export(first, cell, "%%ddp --cpus 2 --in only_by_flag\ntrain(model, data, step)")
    assert "Exported: cell 1, cell 2, cell 3." in said


@pytest.mark.parametrize(
    "cell",
    [
        "unused = [n * 2 for n in range(3)]",
        "print(model, len(data), data[0])",
        "def unused(): return torch.rand(1)",
        "import matplotlib.pyplot as plt\nfig, ax = plt.subplots()\nax.plot(data)\nplt.show()",
        "%matplotlib inline",
        "lr = 1",
    ],
)
def test_a_cell_that_only_looks_is_left_out_and_named(export, cell):
    script, said = export(f"{SETUP}\ndata = [1]", cell, "lr = 2", f"{TRAIN}, data, lr")
    assert "Exported: cell 1, cell 3, cell 4." in said
    assert f"cell 2 ({cell[:6]}" in said
    assert cell not in script


@pytest.mark.parametrize(
    ("cell", "line", "words"),
    [
        ("x = 1\n!wget \\\n  data.zip\n%run other.py", 4, "`%run` is not exported"),
        ("if model:\n    !pip install x", 2, "`!pip install x` is not exported"),
        ("%%bash\nmake data", 1, "`%%bash` is not exported"),
        ("import time\nmodel.tag = time.time()", 2, "`time.time()` differs between ranks"),
        ("\nasync with model: pass", 2, "This is not exported"),
        ("model.to('cuda:0')", 1, "Every rank would use cuda:0"),
        ("torch.save(model, 'a.pt')", 1, "This writes files"),
        ("%env NCCL_DEBUG=INFO", 1, "NCCL_DEBUG is read before"),
        ("import ipywidgets", 1, "`ipywidgets` is made for a notebook"),
        ("%%ddp\nimport nb_ddp as n\nn.log(\n  loss=1)", 3, "`nb_ddp.log` records nothing"),
        ("%%ddp\nprint(Out[3])", 2, "No exported cell defines `Out`"),
        ("%%ddp\nimport sys\nsys.exit(0)", 3, "`sys.exit` ends the whole script"),
        ("%%ddp\ntrain(multiprocessing_context='spawn')", 2, "A 'spawn' worker"),
        ("%%ddp --gpus 4\npass", 1, "This ran on 4 GPU ranks"),
        ("%%ddp --cpus 2 --ranks {pick()}\npass", 1, "`--ranks` is not exported"),
        ("%%ddp --cpus 2 --timeout 5\npass", 1, "`--timeout` is not exported"),
    ],
)
def test_what_cannot_be_exported_is_named_in_both_places(export, cell, line, words):
    script, said = export(SETUP, {"source": cell}, TRAIN)
    assert f"cell 2, line {line}: {words}" in said
    assert f"# NOTE (cell 2, line {line}): {words}" in script


def test_an_ordinary_cell_that_reads_a_ranks_result_is_named(export):
    _, said = export(SETUP, "%%ddp --cpus 2\nloss = train(model)", "model.lr = loss / 2", TRAIN)
    assert "cell 3, line 1: In the notebook, this cell read rank 0's `loss`" in said


def test_lightning_is_told_the_size_of_the_job(export):
    cell = "%%ddp --cpus 2\nimport lightning as L\nL.Trainer(strategy='ddp_notebook', devices=4)"
    script, _ = export(cell)
    assert "L.Trainer(num_nodes=NODES, strategy='ddp', devices=RANKS_PER_NODE)" in script


@pytest.mark.parametrize(
    ("flags", "own", "launch", "directives"),
    [
        ("--gpus 4 --nodes 3", "", "=4 --nnodes=3 ", ["--nodes=3", "--gpus-per-node=4"]),
        ("--cpus 2 --hosts me@a,b", "", "--master-addr=a ", ["--nodes=2", "--cpus-per-task=2"]),
        ("--devices 1,3", "", "CUDA_VISIBLE_DEVICES=1,3 torchrun", ["--gpus-per-node=2"]),
        ("--gpus 4", "--nodes 2 --cpus 1", "=1 --nnodes=2 ", ["--nodes=2", "--cpus-per-task=1"]),
    ],
)
def test_the_pools_size_reaches_both_commands(export, tmp_path, flags, own, launch, directives):
    script, _ = export(f"%%ddp {flags}\npass", "%%ddp\npass", flags=f"--slurm {own}")
    assert launch in ast.get_docstring(ast.parse(script))
    sbatch = (tmp_path / "book.sbatch").read_text()
    assert all(f"#SBATCH {each}\n" in sbatch for each in directives)
    assert ("--gpus-per-node" in sbatch) == ("--cpus" not in flags + own)


def test_the_sbatch_file_keeps_names_as_text(tmp_path):
    folder, out = tmp_path / "a $(touch x) 'b'", tmp_path / "out"
    folder.mkdir()
    out.mkdir()
    name = 'job `touch y`; "$HOME"\n#'
    book = write_notebook(folder / "book.ipynb", "%%ddp --cpus 2 --nodes 2\npass")
    command.from_terminal([str(book), "-o", str(out / f"{name}.py"), "--slurm"])
    for tool, body in (
        ("srun", 'while [[ $1 == -* ]]; do shift; done; SLURM_NODEID=1 "$@"'),
        ("python", 'printf "%s\\0" "$PWD" "$@"'),
    ):
        (tmp_path / tool).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / tool).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "PYTHON": str(tmp_path / "python")}
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "2"}
    env["SLURMD_NODENAME"] = "first"
    shown = subprocess.check_output(["bash", f"{name}.sbatch"], cwd=out, env=env, timeout=20)
    words = shown.decode().split("\0")[:-1]
    assert "\nrun.main()\n" in words.pop(2)
    assert words == [
        *(str(folder), "-c", "--nproc-per-node=2", "--nnodes=2"),
        *("--node-rank=1", "--master-addr=first", "--master-port=20007", f"../out/{name}.py"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("book.ipynb old.py", "old.py exists"),
        ("book.ipynb taken.py --slurm", "taken.sbatch exists"),
        ("book.ipynb book.ipynb --force", "must end in .py"),
        ("book.ipynb link.py --force", "is the notebook itself"),
        ("book.ipynb torch.py", "would hide the module `torch`"),
        ("book.ipynb nowhere/a.py", "cannot write"),
        ("book.ipynb --gpus 0", "--gpus takes a whole number"),
        ("book.ipynb --slrum", "--slrum"),
        ("missing.ipynb", "cannot read"),
        ("old.py", "not a Jupyter notebook"),
        ("broken.ipynb", r"no working %%ddp cell to export.\n  cell 1: it is not valid Python"),
    ],
)
def test_bad_input_is_named_and_changes_no_file(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    write_notebook(tmp_path / "book.ipynb", TRAIN)
    write_notebook(tmp_path / "broken.ipynb", "%%ddp\nfor")
    Path("old.py").write_text("mine")
    Path("taken.sbatch").write_text("mine")
    Path("link.py").symlink_to("book.ipynb")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(BadOption, match=message):
        command.from_terminal(words.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


PYTHON = [
    "x = 'é' + 'ü'; y = 2  # a comment",
    's = """\n%not a magic\n  !nor this\n"""',
    "t = f'''{1}\n\tb'''; z = 3",
    "v = (7\n% 2)",
    "w = 1 + \\\n    2",
    "if 1: \\\n  u = 1",
    "@staticmethod\ndef f():\n\treturn '''a\nb'''",
    "if 0:\n    pass\nelif 1:\n    q = [\n1]",
    "# only a comment",
    "",
]
MAGICS = ["!ls \\\n  -l", "%time k = 1", "for _ in 'a':\n    %unknown x", "o = !echo {x}", "len?"]


def test_editing_keeps_the_meaning_and_the_line_numbers():
    dice = random.Random(0)
    for _ in range(200):
        pieces = dice.choices(PYTHON + MAGICS, k=dice.randint(1, 6))
        text = "\n".join(pieces)
        python = ipython.translate(text, {"x"}).python
        assert python.count("\n") == text.count("\n"), text
        assert all(piece in python for piece in pieces if piece in PYTHON), text

        edited = source.Source(python)
        body = edited.tree.body
        if body:
            edited.nest(dice.choice(body), "with marker:")
        for line in range(1, len(edited.lines) + 1):
            edited.remark(line, "a remark")
        outer = ast.parse(f"if 1:\n{source.indent(edited.render())}\n    pass").body[0].body[:-1]
        flat = [s for each in outer for s in (each.body if isinstance(each, ast.With) else [each])]
        assert list(map(ast.dump, flat)) == list(map(ast.dump, body)), text
