"""What a notebook does to its process reaches the ranks. One kernel of its own serves all."""

import textwrap

import pytest
from notebook_driver import PRELUDE, Notebook


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("set_up"), prelude=PRELUDE + "%ddp start --cpus 2")
    yield notebook
    notebook.close()


def write(nb, name, source):
    (nb.folder / name).parent.mkdir(exist_ok=True)
    (nb.folder / name).write_text(textwrap.dedent(source))


def test_imports_are_made_in_order_and_a_failure_matters_only_at_need(nb):
    write(nb, "registry.py", "MODELS = []")
    for name in ("zed", "plug"):
        write(nb, f"{name}.py", f"import registry; registry.MODELS.append({name!r})")
    write(nb, "picky.py", "import os; assert 'RANK' not in os.environ, 'not on a rank'")
    nb.run("import registry, zed, picky, ipywidgets\ntry: import absent\nexcept ImportError: pass")
    nb.run("from plug import *")
    nb.run("import sys")
    assert nb.on_ranks("registry.MODELS, 'ipywidgets' in sys.modules") == [(["zed", "plug"], 0)] * 2
    assert "not on a rank" in nb.fails("%%ddp\npicky", "StateError").traceback
    nb.run("registry.HELPER = picky")
    assert "on the ranks: registry.HELPER (AssertionError: not on" in nb.run("%%ddp\npass").text


def test_assignments_to_modules_and_library_classes_follow(nb):
    write(nb, "lib.py", "DEBUG = False; TABLE = {}\nclass Tool:\n  size = 1")
    nb.run("""
        import lib, threading, matplotlib.pyplot as plt
        from lib import Tool
        factor = 2
        lib.DEBUG = True; lib.TABLE["key"] = 1; Tool.size += 1
        Tool.grown = lambda self: self.size * factor
        Tool.kind = classmethod(lambda cls: cls.__name__)
        plt.rcParams["lines.linewidth"] = 7
        lib.LOCK = threading.Lock()
        """)
    look = "lib.DEBUG, lib.TABLE, Tool().grown(), Tool.kind(), plt.rcParams['lines.linewidth']"
    assert "repeated on the ranks: lib.LOCK (lock)" in nb.run("%%ddp\npass").text
    assert nb.on_ranks(look) == [(True, {"key": 1}, 4, "Tool", 7)] * 2
    nb.run("factor = 3; lib.DEBUG = None; lib.TABLE.update(more=2); plt.rcdefaults()")
    assert nb.on_ranks(look) == [(None, {"key": 1, "more": 2}, 6, "Tool", 1.5)] * 2
    assert "[ddp]" not in nb.run("%%ddp\npass").text
    nb.run("from lib import TABLE as table\ndef tune(): setattr(lib, 'DEBUG', 9); table['key'] = 8")
    nb.run("tune()")
    assert nb.on_ranks("lib.DEBUG, lib.TABLE['key']") == [(9, 8)] * 2


def test_loggers_follow_and_nobody_writes_over_anothers_lines(nb):
    nb.run("""
        import logging
        log = logging.getLogger("train"); log.setLevel(logging.INFO)
        file = logging.FileHandler("train.log", "w"); log.addHandler(file)
        file.setFormatter(logging.Formatter("{levelname} {message}", style="{"))
        log.addHandler(logging.StreamHandler()); log.info("before")
        """)
    for _ in range(2):
        cell = nb.run("%%ddp\nlog.info(f'epoch {rank}'); log.debug('hidden')")
        assert (cell.lines(0), cell.lines(1)) == (["epoch 0"], ["epoch 1"])
        nb.run("log.info('between')")
    lines = sorted((nb.folder / "train.log").read_text().splitlines())
    assert lines == [
        f"INFO {it}" for it in ("before", *sorted(["between", "epoch 0", "epoch 1"] * 2))
    ]
    nb.run("class Mine(logging.Handler):\n  def emit(self, _): pass\nlog.handlers = [Mine()]")
    cell = nb.run("%%ddp\nlog.info('nowhere')")
    assert "lack the Mine of logger `train`" in cell.text and not cell.lines(0)
    assert nb.value("len(log.handlers)") == 1


def test_warning_filters_and_the_default_device_follow(nb):
    nb.run("import warnings; warnings.filterwarnings('ignore', 'old news')")
    nb.run("warnings.filterwarnings('error', 'grave')")
    assert not nb.run("%%ddp\nwarnings.warn('Old news here')").lines(0)
    assert "UserWarning: grave" in nb.fails("%%ddp\nwarnings.warn('grave')", "RankError").traceback
    nb.run("warnings.resetwarnings(); data = torch.ones(1); torch.set_default_device('meta')")
    assert nb.on_ranks("torch.ones(1).is_meta, data.item()") == [(True, 1)] * 2
    nb.run("%%ddp\nddp = DDP(nn.Linear(1, 1, device='cpu'))")
    assert "pool is ready" in nb.fails("%%ddp\n1 / rank; dist.barrier()", "RankError").traceback
    nb.run("torch.set_default_device(None)")
    assert (
        "grave" in nb.run("%%ddp\nassert torch.ones(1).is_cpu; warnings.warn('grave')").lines(0)[0]
    )


def test_a_variable_that_was_read_already_takes_a_restart(nb):
    nb.run("os.environ['NCCL_P2P_DISABLE'] = '1'")
    assert "read NCCL_P2P_DISABLE: a change needs `%ddp restart`" in nb.run("%%ddp\npass").text
    assert "restart" not in nb.run("%%ddp\npass").text
    assert "read OMP_SCHEDULE" in nb.run("%%ddp\nos.environ['OMP_SCHEDULE'] = 'static'").text


def test_a_folder_that_is_made_again(nb):
    nb.run("os.mkdir('again'); os.chdir('again')")
    nb.run("%%ddp\npass")
    nb.run("os.chdir('..'); os.rmdir('again'); os.makedirs('again/new'); os.chdir('again')")
    assert nb.on_ranks("os.listdir()") == [["new"]] * 2
    nb.run("os.chdir('..')")


def test_everywhere_runs_here_there_and_in_later_pools(nb):
    nb.run("import pandas as pd, tqdm, threading; tqdm.tqdm.pandas(disable=True); runs = [0]")
    use = "pd.Series([1]).progress_apply(abs).tolist()"
    assert "`%%ddp --everywhere`" in nb.fails(f"%%ddp\n{use}", "RankError").traceback
    nb.run("""
        %%ddp --everywhere
        tqdm.tqdm.pandas(disable=True)
        lock, config = threading.Lock(), {"lr": 1}
        runs[0] += 1
        """)
    nb.run("config['lr'] = 2")
    look = f"{use}, lock.locked(), config, runs"
    assert nb.on_ranks(look) == [nb.value(look)] * 2 == [([1], False, {"lr": 2}, [1])] * 2
    cell = nb.run(f"%%ddp --fresh\nprint(({look}))")
    assert cell.lines(1) == ["([1], False, {'lr': 2}, [1])"] and "stayed" not in cell.text
    assert "cannot go with" in nb.fails("%%ddp --everywhere --ranks 0\npass", "UsageError").text


RESETS = """
class Meter:
    def __init__(self): self.reset()
    def reset(self, hard=True):
        if hard: self.counts = self.zero(getattr(self, "counts", {"n": 0}))
    def zero(self, counts):
        for key in counts: counts[key] = 0
        return counts
    def wipe(self, hard=True):
        if not hard: return
        self.zero(self.counts)
meters = {"loss": Meter()}
stats, unknown = meters["loss"].counts, [False]
def reset(): stats["n"] = 0
def show(): print(stats)
"""


def after_a_ranks_own_count(nb, source):
    nb.run("%%ddp\nstats['n'] = rank")
    nb.run(source)
    return nb.run("%%ddp\nprint(stats['n'])")


def test_a_reset_to_the_kernels_own_value_reaches_every_rank(nb):
    nb.run(RESETS)
    for how in (
        "stats['n'] = 0",
        "reset()",
        "for key in stats: stats[key] = 0",
        "for name, meter in meters.items():\n    if isinstance(meter, Meter): meter.wipe()",
        "for each in [stats]: each.update(n=0)",
    ):
        cell = after_a_ranks_own_count(nb, how)
        assert cell.lines(1) == ["0"] and "differs from" not in cell.text, how


def test_a_reset_that_has_not_run_leaves_each_ranks_own_value(nb):
    nb.run(RESETS)
    for how in (
        "show()",
        "meters['loss'].wipe(hard=False)",
        "for key in []: stats[key] = 0",
        "for key in stats:\n    if key == 'n': continue\n    stats[key] = 0",
        "flag = False\nif flag: reset()\nflag = True",
    ):
        assert after_a_ranks_own_count(nb, how).lines(1) == ["1"], how
    assert "`stats` on rank 1 differs" in after_a_ranks_own_count(nb, "if unknown[0]: reset()").text


def test_a_reset_takes_the_ranks_own_names(nb):
    nb.run("%%ddp --no-out\nstayed = 1\nif rank: only_here = 1")
    nb.run("%reset -f")
    assert nb.on_ranks("'stayed' in dir(), 'only_here' in dir()") == [(False, False)] * 2
