"""Objects with rules of their own, and faults in our packing."""

import sys

import pytest

from nb_ddp.errors import StateError
from nb_ddp.state.kinds import arrays

SIDES = pytest.mark.parametrize("made_in", ["", "%%ddp\n"], ids=["kernel", "ranks"])


def everywhere(nb, expression):
    """Its value, which must be the same in the kernel and on each rank."""
    value = nb.value(expression)
    assert nb.on_ranks(expression) == [value] * 2
    return value


@pytest.fixture
def library(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "unseen.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("unseen", None)


def test_a_tensor_key_is_deleted_and_added_again(nb):
    nb.run("""
        torch.manual_seed(0); net = nn.Linear(3, 2); opt = torch.optim.Adam(net.parameters())
        def step(): net(torch.ones(1, 3)).sum().backward(); opt.step()
        step()
        """)
    for _ in range(2):
        before = nb.value("net.weight.tolist()")
        nb.run("%%ddp\ndel opt.state[net.weight]; step()")
        assert everywhere(nb, "net.weight.tolist()") != before


@pytest.mark.parametrize(
    "change",
    ["y[y == 3] = 0", "y.iloc[2] = 0", "y.replace(3, 0, inplace=True)", "y -= [0, 0, 3]"],
)
@pytest.mark.parametrize("dtype", ["int64", "Int64", "object"])
def test_a_series_changes_and_its_frame_does_not(nb, change, dtype):
    nb.run(f"import pandas as pd\ndf = pd.DataFrame({{'label': [1, 2, 3]}}, dtype='{dtype}')")
    nb.run("y = alias = df['label']")
    nb.run(f"%%ddp\n{change}")
    assert everywhere(nb, "df.label.tolist(), alias.tolist()") == ([1, 2, 3], [1, 2, 0])


def test_an_unseen_library_that_copies_on_write(nb, library):
    library("""
class Block:
    def __init__(self, items): self.items, self.users = items, 1
class Text:
    def __init__(self, block): self._block = block
    def copy(self): self._block.users += 1; return Text(self._block)
    def add(self, item):
        if self._block.users > 1: self._block = Block(list(self._block.items))
        self._block.items.append(item)
    def __getstate__(self): return {"items": self._block.items}
    def __setstate__(self, state): self._block = Block(state["items"])
""")
    nb.run("import unseen; first = unseen.Text(unseen.Block([1])); both = [second := first.copy()]")
    nb.run("%%ddp\nsecond.add(2)")
    assert everywhere(nb, "first._block.items, both[0]._block.items") == ([1], [1, 2])


@pytest.mark.parametrize(
    "restore", ["", "def __setstate__(self, state): self.__dict__ = state"], ids=["plain", "own"]
)
@pytest.mark.parametrize(
    "leave_out",
    [
        "{k: v for k, v in vars(self).items() if k == 'n'}",
        "dict.fromkeys(vars(self)) | {'n': self.n}",
    ],
    ids=["missing", "blank"],
)
def test_what_getstate_leaves_out_is_kept_unless_it_is_a_cache(nb, leave_out, restore):
    nb.run(f"""
        import threading
        class Holder:
            def double(self):
                if getattr(self, "_double", None) is None: self._double = [2 * self.n]
                return self._double[0]
            def __getstate__(self): return {leave_out}
            {restore}
        it = Holder(); it.n, it.rows, it._lock = 1, [1, 2], threading.Lock(); it.double()
        """)
    nb.run("%%ddp\nit.n = 5; it._double = None")
    assert nb.value("it.double(), it.rows, it._lock.locked()") == (10, [1, 2], False)


@pytest.mark.parametrize(
    "state", ["{'version': 1, 'own': own}", "(1, own)", "{'own': list(own.items())}"]
)
def test_attributes_that_getstate_wraps_can_be_cleared_and_deleted(nb, state):
    nb.run(f"""
        import threading
        class Holder:
            def __getstate__(self):
                own = {{name: it for name, it in vars(self).items() if name != "lock"}}
                return {state}
            def __setstate__(self, state):
                vars(self).update(state["own" if isinstance(state, dict) else 1])
        it = Holder(); it.best, it.stale, it.lock = [1], [2], threading.Lock()
        """)
    nb.run("%%ddp\nit.best = None; del it.stale")
    assert nb.value("it.best, sorted(vars(it))") == (None, ["best", "lock"])


@SIDES
def test_an_objects_dict_stays_its_dict(nb, made_in):
    nb.run(f"""{made_in}import argparse
class Own(dict):
    def __init__(self): self.__dict__ = self
own, args = Own(), argparse.Namespace(lr=1)""")
    nb.run("%%ddp\nown.a = args.lr")
    nb.run(f"{made_in}cfg = vars(args)")
    nb.run("%%ddp\nown['b'] = 2; cfg['lr'] = 3; args.seen = (own.b, args.lr)")
    nb.run("own.c = 4; args.more = 5; cfg['most'] = 6")
    assert everywhere(nb, "dict(own), own.b, cfg is vars(args), args.most, cfg") == (
        *({"a": 1, "b": 2, "c": 4}, 2, True, 6),
        {"lr": 3, "seen": (2, 3), "more": 5, "most": 6},
    )


@pytest.mark.parametrize("cache", ["cache", "lru_cache(8)"])
def test_clearing_a_cache_clears_it_everywhere(nb, cache):
    nb.run(f"import functools\nscale = 1\n@functools.{cache}\ndef f(x): return x * scale")
    assert nb.on_ranks("f(1)") == [1, 1]
    nb.run("scale = 5; f.cache_clear()")
    assert everywhere(nb, "f(1)") == 5
    nb.run("%%ddp\nscale = 7; f.cache_clear()")
    assert everywhere(nb, "f(1)") == 7


@SIDES
def test_classes_with_machinery(nb, made_in):
    nb.run(f"""{made_in}import enum
class Planet(enum.Enum):
    EARTH = (5.9, 6.3)
    def __init__(self, mass, radius): self.mass, self._radius = mass, radius
KINDS, MADE = [], []
class Meta(type):
    def __init__(cls, name, *rest, **more): MADE.append(name)
class Base(metaclass=Meta):
    def __init_subclass__(cls, key): KINDS.append((key, cls))
class One(Base, key=1): pass""")
    nb.run("%%ddp\nclass Two(One, key=2): pass")
    nb.run("class Three(Base, key=3): pass")
    assert everywhere(nb, "Planet.EARTH.mass, Planet.EARTH._radius") == (5.9, 6.3)
    assert everywhere(nb, "KINDS == [(1, One), (2, Two), (3, Three)], MADE") == (
        True,
        ["Base", "One", "Two", "Three"],
    )


def test_ordinary_things_that_are_hard_to_pickle(nb):
    nb.run("import collections\nv = collections.defaultdict(); v.default_factory = v.__len__")
    nb.run("%%ddp\nv['a'], v['b']\nwith open(os.devnull) as file: pass")
    assert everywhere(nb, "v['c'], file.closed, file.name") == (2, True, "/dev/null")
    nb.run("%%ddp\nscaler = torch.amp.GradScaler('cpu', growth_interval=1)")
    nb.run("""
        w = torch.ones(1, requires_grad=True); opt = torch.optim.SGD([w], 0.1)
        scaler.scale(w.sum()).backward(); scaler.step(opt); scaler.update()
        """)
    assert everywhere(nb, "scaler.get_scale()") == 2.0**17
    nb.run("scaler.scale(w.sum()).backward(); scaler.step(opt)")
    with pytest.raises(StateError, match=r"or at the end after scaler\.update"):
        nb.run("%%ddp\nscaler")


def test_a_module_that_an_extension_made(nb):
    pytest.importorskip("tokenizers")
    nb.run("from tokenizers import trainers, models")
    assert nb.on_ranks("trainers.BpeTrainer(vocab_size=9).vocab_size, bool(models)") == [(9, 1)] * 2


def test_a_lost_graph_is_named_wherever_the_tensor_is(nb):
    nb.run("w = torch.ones(2, requires_grad=True); h = w * 2; parts = {'loss': [w.sum()]}")
    said = nb.run("%%ddp\n(h * w).sum().backward(); parts").text
    assert "`h` arrives without the autograd" in said and "`parts` arrives without the" in said


def test_strings_count_towards_the_return_limit(nb):
    nb.limit = 1 << 20
    source = (
        "%%ddp\nbig = [str(n) * 500_000 for n in range(3)]; deep = {1: (('x' * 2**21,),)}; n = 1"
    )
    nb.run(source)
    assert nb.value("[name in globals() for name in ('big', 'deep', 'n')]") == [False, False, True]


def test_a_fault_in_packing_costs_one_variable_for_one_cell(nb, monkeypatch):
    nb.run("import numpy as np; old = np.zeros(2)")
    nb.run("%%ddp\nold")
    with monkeypatch.context() as patch:
        patch.setattr(arrays.Array, "payload", lambda *_, **__: 1 / 0)
        said = nb.run("%%ddp\nold += 1; new = [np.ones(1)]; fine = 7").text
        assert nb.value("fine") == 7
        assert "new[0] (ndarray): nb_ddp failed to pack it" in said and "ZeroDivisionError" in said
        nb.run("late = np.ones(1)")
        with pytest.raises(StateError, match=r"late \(ndarray\): nb_ddp failed to pack it"):
            nb.run("%%ddp\nlate")
    nb.run("%%ddp\nlate += 1")
    assert everywhere(nb, "old.tolist(), new[0].tolist(), late.tolist()") == ([1, 1], [1], [2])


@pytest.mark.parametrize(
    ("start", "own", "reset"),
    [
        ("{'n': 0}", "it['n'] += rank", "it['n'] = 0"),
        ("{'n': 0}", "it['n'] += rank", "it.update(n=0)"),
        ("{'a': types.SimpleNamespace(n=0)}", "it['a'].n += rank", "it['a'].n = 0"),
        ("[0]", "it[0] += rank", "it[0] = 0"),
        ("[]", "it += [1] * rank", "it.clear()"),
        ("{}", "if rank: it[1] = 1", "it.clear()"),
        ("numpy.zeros(2)", "it += rank", "it[:] = 0"),
    ],
)
def test_a_reset_to_what_the_kernel_holds_reaches_every_rank(nb, start, own, reset):
    nb.run(f"import numpy, types; it = {start}")
    nb.run(f"%%ddp\n{own}")
    nb.run(reset)
    everywhere(nb, "repr(it)")


def test_a_reset_of_the_notebook_takes_the_ranks_own_names_too(nb):
    nb.run("%%ddp --no-out\nstayed = 1\nif rank: only_here = 1")
    nb.run("(lambda all: [all.pop(n) for n in list(all) if n != '__name__'])(globals())")
    assert nb.on_ranks("{'stayed', 'only_here'}.isdisjoint(globals())") == [True, True]
