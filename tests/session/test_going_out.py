"""What a cell reads arrives, whole and alive."""

import pytest

# Since Python 3.14, tqdm's own lock would leave a helper process under the shared kernel.
IMPORT_TQDM = "import threading; from tqdm import tqdm; tqdm.set_lock(threading.RLock())"


def test_in_covers_eval(nb):
    nb.run("hidden = 4")
    assert "--in hidden" in nb.fails("%%ddp\neval('hidden')", "RankError").traceback
    assert nb.run("%%ddp --in hidden\nprint(globals()['hidden'])").lines(1) == ["4"]
    nb.run("hidden = 5")
    nb.fails("%%ddp\neval('hidden')", "RankError")  # and never the old value


DEFINITIONS = """
import abc, collections, dataclasses, enum, inspect, typing
@dataclasses.dataclass(frozen=True)
class Config:
    lr: float = 0.1
    tags: list = dataclasses.field(default_factory=list)
@dataclasses.dataclass(slots=True)
class Slim:
    n: int
class Mode(enum.Enum):
    TRAIN = (1, "a"); EVAL = (2, "b")
    def __init__(self, number, letter): self.letter = letter
Point = collections.namedtuple("Point", "x y")
class Pair(typing.NamedTuple):
    left: list
T = typing.TypeVar("T")
class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def name(self): return "base"
    @classmethod
    def make(cls): return cls()
class Child(Base[int]):
    def name(self): return super().name() + "+child"
def double(x):
    return 2 * x
things = [Config(), Slim(1), Mode.EVAL, Point(1, 2), Pair([3]), Child.make()]
"""
CHECK = (
    "dataclasses.asdict(dataclasses.replace(things[0], lr=1)), things[1] == Slim(1), "
    "hasattr(things[1], '__dict__'), things[2] is Mode.EVAL, things[2].letter, "
    "things[3]._replace(x=5).x, things[4].left, things[5].name(), isinstance(things[5], Base), "
    "inspect.getsource(double)"
)


@pytest.mark.parametrize("made_in", ["", "%%ddp\n"], ids=["kernel", "ranks"])
def test_notebook_definitions_work_on_both_sides(nb, made_in):
    assert "stayed" not in nb.run(made_in + DEFINITIONS).text
    source = "def double(x):\n    return 2 * x\n"
    expected = ({"lr": 1, "tags": []}, True, False, True, "b", 5, [3], "base+child", True, source)
    assert [nb.value(CHECK), *nb.on_ranks(CHECK)] == [expected] * 3
    assert "sent" not in nb.run("%%ddp\nthings, Config, Mode;").text


def test_a_whole_model_is_saved_on_a_rank_and_loaded_in_the_kernel(nb):
    nb.run("class Net(nn.Linear): pass\nmodel = Net(1, 1)")
    nb.run("%%ddp\nif rank == 1: torch.save(model, 'model.pt')")
    assert nb.value("type(torch.load('model.pt', weights_only=False)) is Net")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_loader_workers_use_notebook_code(nb, method):
    nb.run(
        """
        import collections
        POWER = 2
        Batch = collections.namedtuple("Batch", "value")
        class Squares(Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): return i ** POWER
        def collate(items): return Batch(items[0])
        """
    )
    nb.run(
        f"""
        %%ddp --ranks 0
        loader = DataLoader(Squares(), num_workers=1, collate_fn=collate,
                            multiprocessing_context="{method}")
        got = list(loader)
        """
    )
    assert nb.value("[b.value for b in got], type(got[0]) is Batch") == ([0, 1, 4, 9], True)


def test_modules_of_every_kind(nb):
    (nb.folder / "loose_file.txt.py").write_text("ANSWER = 42")
    nb.run(
        """
        import importlib.util, types, xml.dom.minidom, os.path as paths
        from sys import stderr
        from random import random as draw
        from os import environ
        cudnn, ops, functional = torch.backends.cudnn, torch.ops, torch._VF
        spec = importlib.util.spec_from_file_location("loose", "loose_file.txt.py")
        loose = importlib.util.module_from_spec(spec); spec.loader.exec_module(loose)
        made = types.ModuleType("made"); made.value = 3
        """
    )
    found = nb.on_ranks(
        "xml.dom.minidom.parseString('<a/>').firstChild.tagName, paths is os.path, loose.ANSWER, "
        "made.value, cudnn is torch.backends.cudnn, ops is torch.ops, functional is torch._VF, "
        "stderr.fileno(), environ is os.environ, draw.__self__ is __import__('random')._inst"
    )
    assert found == [("a", True, 42, 3, True, True, True, 2, True, True)] * 2
    nb.run("%%ddp\nimport wsgiref.util")
    assert nb.value("wsgiref.util.__name__") == "wsgiref.util"


def test_the_ranks_follow_the_kernels_settings(nb):
    (nb.folder / "deep").mkdir(exist_ok=True)
    nb.run("%%ddp\npass")
    settings = (
        "os.getcwd(), sys.path[0], os.environ.get('COLOUR'), str(torch.ones(1).dtype), "
        "torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, "
        "torch.backends.cudnn.allow_tf32, logging.root.level"
    )
    nb.run("import logging, sys")
    before = nb.value(settings)
    nb.run(
        """
        os.chdir("deep"); sys.path.insert(0, "/nowhere"); os.environ["COLOUR"] = "red"
        torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True; torch.backends.cudnn.allow_tf32 = False
        logging.root.setLevel(logging.ERROR)
        """
    )
    assert nb.on_ranks(settings) == [nb.value(settings)] * 2 != [before] * 2
    nb.run(
        """
        %%ddp
        os.chdir(".."); del sys.path[0], os.environ["COLOUR"]
        torch.set_default_dtype(torch.float32); torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False; torch.backends.cudnn.allow_tf32 = True
        logging.root.setLevel(logging.WARNING)
        """
    )
    assert nb.value(settings) == before


@pytest.mark.parametrize("how", ["reload", "autoreload"])
def test_an_edited_module_never_runs_stale(nb, how):
    module = nb.folder / f"lib_{how}.py"
    source = "def f(): return {0}\nclass C:\n    def m(self): return {0}\n"
    module.write_text(source.format(1))
    if how == "autoreload":
        nb.run("%reload_ext autoreload\n%autoreload 2")
    nb.run(f"import importlib, lib_{how} as lib\nfrom lib_{how} import f, C\nc = C()")
    assert nb.on_ranks("lib.f(), f(), c.m()") == [(1, 1, 1)] * 2
    module.write_text(source.format(22))
    nb.run("importlib.reload(lib)" if how == "reload" else "pass")
    assert nb.value("lib.f()") == 22
    assert nb.on_ranks("lib.f(), f(), c.m()") == [(22, 22, 22)] * 2
    if how == "autoreload":
        nb.run("%autoreload 0")


def test_a_modules_settings_object_is_the_modules_own(nb):
    (nb.folder / "conf.py").write_text("class S: lr = 1\nCFG = S()\ndef lr(): return CFG.lr")
    nb.run("import conf; from conf import CFG; CFG.lr = 2")
    assert nb.on_ranks("CFG.lr, conf.lr()") == [(2, 2)] * 2


def test_what_cannot_travel_stops_the_cell_with_its_path(nb):
    nb.run(
        """
        import threading, types
        cfg = types.SimpleNamespace(lr=0.1, log=types.SimpleNamespace(lock=threading.Lock()))
        def lr(): return cfg.lr
        net = nn.Sequential(nn.ReLU()); net[0].feeds = {"train": [(x for x in "ab")]}
        """
    )
    cell = nb.fails("%%ddp --cpus 2\nprint('ran'); print(lr())", "StateError")
    assert "lr -> cfg.log.lock (lock)" in cell.traceback and "inside the cell" in cell.traceback
    assert "ran" not in cell.text
    assert "net.0.feeds['train'][0] (generator)" in nb.fails("%%ddp\nnet", "StateError").traceback
    nb.run("del cfg.log")
    assert nb.on_ranks("lr()") == [0.1, 0.1]
    nb.run("cfg.lock = threading.Lock()")
    assert "older `cfg`" in nb.run("%%ddp\npass").text


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("get_ipython()", "(ZMQInteractiveShell): it is the kernel itself"),
        ("get_ipython().kernel", "(IPythonKernel): it is the kernel itself"),
        ("globals()", "it is the kernel itself"),
        ("bar := tqdm(), bar.close()", "(tqdm): it writes for the process"),
        ("nb_ddp.jupyter.current.session()", "(Session): it is a part of nb_ddp"),
        ("nb_ddp.jupyter.current.session().pools.state", "(Graph): it is a part of nb_ddp"),
        (
            "nb_ddp.jupyter.current.session().pools.state.graph.nodes",
            "(Node): it is a part of nb_ddp",
        ),
    ],
)
def test_a_value_that_leads_into_the_kernel_is_refused(nb, value, words):
    nb.run(f"{IMPORT_TQDM}\nbox = [{value}]")
    cell = nb.attempt("%%ddp\nbox", deadline=30)  # an endless scan would fill the memory
    assert cell.error == "StateError" and words in cell.traceback, cell.traceback
    nb.run("del box")
    assert nb.on_ranks("rank") == [0, 1]


def test_a_loop_with_a_bar_runs_in_the_kernel_and_then_on_the_ranks(nb):
    loop = "bar = tqdm(range(3 + rank))\nfor _ in bar: bar.set_description('step')"
    nb.run(f"{IMPORT_TQDM}\nrank = 0\n{loop}\ndel rank")
    assert "stayed" not in nb.run(f"%%ddp\n{loop}", deadline=30).text
    assert nb.on_ranks("bar.n") == [3, 4]


def test_a_disabled_bar_travels_with_its_holder(nb):
    nb.run(f"{IMPORT_TQDM}\nholder = dict(bar=tqdm(range(3), disable=True))")
    assert "stayed" not in nb.run("%%ddp\nholder['sum'] = sum(holder['bar'])").text
    assert nb.value("holder['sum']") == 3


def test_an_old_value_that_the_cell_replaces_need_not_travel(nb):
    source = "with open(os.devnull) as file: file.read()\nassert file.closed"
    nb.run(source)
    nb.run(f"%%ddp\n{source}")
    nb.run("stream = (n for n in 'ab')")
    source = "%%ddp\nfor _ in range(world_size): stream = iter('c')\nletter = next(stream)"
    assert "run `del stream`" in nb.fails(source, "StateError").traceback
    nb.run("del stream")
    nb.run(source)
    assert nb.value("letter") == "c"


def test_what_a_rank_cannot_rebuild_stops_the_cell(nb):
    nb.run(
        """
        class Fussy:
            def __init__(self): self.n = 1
            def __setstate__(self, state):
                if not os.path.exists("allowed"): raise OSError("not here")
                vars(self).update(state)
        fussy, fine = [Fussy()], [1]
        """
    )
    cell = nb.fails("%%ddp\nfine, fussy", "StateError")
    assert "`fussy`: OSError: not here" in cell.traceback
    (nb.folder / "allowed").touch()
    assert nb.on_ranks("fine, fussy[0].n") == [([1], 1)] * 2


def test_ranks_that_lack_an_object_get_the_kernels_change(nb):
    nb.run("%%ddp\nbook = {'who': rank}\nif rank == 0: best = [[1]]; book['page'] = [2]")
    assert "--in best" in nb.fails("%%ddp\nbest", "RankError").traceback
    nb.run("best[0].append(3); book['page'].append(4)")
    assert nb.on_ranks("best, book['page']") == [([[1, 3]], [2, 4])] * 2


def test_deleting_in_the_kernel_frees_at_once(nb):
    nb.run("import weakref; data = torch.ones(9); ref = weakref.ref(data)")
    nb.run("%%ddp\ndata.sum();")
    nb.run("del data")
    assert nb.value("ref() is None")
    assert nb.on_ranks("'data' in globals()") == [False, False]


@pytest.mark.any_pool
@pytest.mark.parametrize("base", ["types.ModuleType", "object"])
def test_a_package_that_replaces_itself_arrives_as_the_kernel_has_it(nb, base):
    name = f"lazy_{base.replace('.', '_')}"
    (nb.folder / f"{name}.py").write_text(
        f"import sys, types\nclass Lazy({base}):\n    def __getattr__(self, name):\n"
        "        if name != 'answer': raise AttributeError(name)\n        return 42\n"
        f"lazy = Lazy({'__name__' * (base != 'object')})\n"
        "vars(lazy).update(__file__=__file__, __name__=__name__)\nsys.modules[__name__] = lazy"
    )
    # transformers runs itself again like this, and the name in the notebook keeps the first object.
    nb.run(f"import sys, {name} as first; del sys.modules['{name}']; import {name} as second")
    assert set(nb.on_ranks("first.answer, second.answer")) == {(42, 42)}


@pytest.mark.any_pool
def test_a_replaced_model_is_gone_from_the_ranks_when_the_next_cell_starts(nb, ranks):
    make = "model = nn.Linear(3, 3); opt = torch.optim.Adam(model.parameters())"
    nb.run(make)
    nb.run("%%ddp\nimport sys, weakref; opt; sys._earlier = weakref.ref(model.weight)")
    nb.run(make)
    nb.run("%%ddp\nmodel, opt; assert vars(sys).pop('_earlier')() is None")
