"""Whose value wins, and that objects keep their identity."""

import struct

import pytest

from nb_ddp.base import system
from nb_ddp.state.kinds import memory


def test_reads_are_found_through_every_kind_of_code(nb):
    nb.run(
        """
        import functools, threading
        a, b, c, d, e, f, g, counter = 1, 2, 3, 4, 5, 6, 7, 0
        unread, unpicklable = 9, threading.Lock()
        def decorate(function):
            @functools.wraps(function)
            def wrapper(): return function() + a
            return wrapper
        @decorate
        def decorated(): return b
        def outer():
            def inner(default=lambda: c): return default() + sum(d for _ in [0])
            return inner
        closure = outer()
        class Thing:
            @property
            def size(self): return int(f"{e}")
            @functools.cached_property
            def once(self): return g
        @functools.lru_cache
        def cached(): return f
        """
    )
    nb.run("%%ddp\ncounter += decorated() + closure() + Thing().size + cached() + Thing().once")
    assert nb.value("counter") == 28
    assert nb.on_ranks("'unread' in globals()") == [False, False]
    nb.run("%%ddp\nunpicklable = 5\nunpicklable += 1")
    assert nb.value("unpicklable") == 6


def test_changes_in_place_come_back_through_aliases(nb):
    nb.run("net = nn.Linear(1, 1); alias = net; seen = []")
    nb.run("%%ddp --cpus 2\nnet.weight.data.fill_(7); seen.append(rank)")
    assert nb.value("net.weight.item(), alias.weight.item(), seen") == (7, 7, [0])


def test_notebook_code_sees_live_globals(nb):
    nb.run("SCALE = 1\nclass Net(nn.Module):\n    def forward(self): return SCALE")
    assert nb.run("%%ddp --cpus 2\nSCALE = 2; net = Net(); print(net())").lines(1) == ["2"]
    assert nb.run("SCALE = 5; print(net(), isinstance(net, Net))").text == "5 True\n"
    nb.run("class Net(nn.Module):\n    def forward(self): return -SCALE")
    assert nb.on_ranks("net(), Net()(), isinstance(net, Net)") == [(5, -5, False)] * 2
    nb.run("Net.forward = lambda self: 'patched'")
    assert nb.on_ranks("Net()()") == ["patched"] * 2


def test_random_streams_run_through_cells(nb):
    seed = "import random, numpy as np; random.seed(1); np.random.seed(1); torch.manual_seed(1);"
    draw = "random.random(), np.random.rand(), torch.rand(1).item()"
    nb.run(seed)
    expected = [nb.value(draw) for _ in range(3)]
    nb.run(seed)
    assert [nb.value(draw), nb.on_ranks(draw), nb.value(draw)] == [
        expected[0],
        [expected[1]] * 2,
        expected[2],
    ]
    nb.run("%%ddp\ntorch.manual_seed(rank);")
    assert len(set(nb.on_ranks("torch.rand(1).item()"))) == 2


def test_the_last_writer_wins_key_by_key(nb):
    nb.run(
        "import types; cfg = types.SimpleNamespace(lr=1); log = []; step = 0; w = torch.zeros(1)"
    )
    nb.run("%%ddp\ncfg.rank = rank; log.append(rank); step += rank; w += rank")
    state = "vars(cfg), log, step, w.item()"
    assert nb.on_ranks(state)[1] == ({"lr": 1, "rank": 1}, [1], 1, 1)
    nb.run("cfg.lr = 2; log.append(9); step = 0; w.zero_()")
    assert nb.on_ranks(state)[1] == ({"lr": 2, "rank": 1}, [0, 9], 0, 0)


def test_a_change_reaches_each_ranks_own_twin(nb):
    nb.run("%%ddp\noptions = [[rank], [10 + rank]]; chosen = options[rank]; n = rank + 5")
    nb.run("first = options[0]; options.reverse(); five = 5")
    assert nb.on_ranks("first is options[1], first, five") == [(True, [0], 5), (True, [1], 5)]


def test_a_followers_assignment_is_not_overwritten_by_an_older_value(nb):
    nb.run("x = 'kernel'")
    nb.run("%%ddp --ranks 1\nx = 'mine'")
    assert nb.on_ranks("x") == ["kernel", "mine"]


def test_rank_0_assigning_a_kernel_variable_does_not_hide_it_from_the_others(nb):
    nb.run("import json; best = [0]")
    nb.run("%%ddp\nif rank == 0: import json; best = [1]")
    assert nb.on_ranks("json.dumps(best)") == ["[1]", "[1]"]


def test_seeding_alike_after_a_rank_has_drawn_counts_for_the_gpus():
    import torch

    from nb_ddp.state.process_settings import ProcessSettings

    settings, seeded = ProcessSettings(), struct.pack("Qq", 5, 0)
    for _ in range(3):
        torch.manual_seed(5)
        torch.manual_seed(5)
        changes = settings.changes()
        assert changes["gpu random"] == seeded
        settings.agree(changes)
        assert settings.changes() == {}
        settings.apply({"gpu random": struct.pack("Qq", 5, 4)}, load=False)
        assert settings.changes() == {}


def test_a_held_value_beats_the_kernels_older_one_until_the_kernel_writes(nb):
    nb.run("x = 'old'")
    nb.run("%%ddp --no-out\nx = 'ranks'")
    assert nb.on_ranks("x") == ["ranks"] * 2
    nb.run("x = 'new'")
    assert nb.on_ranks("x") == ["new"] * 2


def test_a_change_through_a_holder_that_stays_still_returns(nb):
    nb.run("net = nn.Linear(1, 1)")
    nb.run("%%ddp\nsteps = (layer.weight.data.add_(1) for layer in [net] * 2)")
    nb.run("net.weight.data.fill_(10)")
    nb.run("%%ddp\nnext(steps);")
    assert nb.value("net.weight.item()") == 11


def test_what_the_kernel_changed_and_then_dropped_can_come_back_inside_another(nb):
    nb.run("%%ddp --out inner\ninner = [0]; outer = [inner]")
    nb.run("inner.append(1); kept = [inner]; inner = None")
    nb.run("%%ddp\npass")
    nb.run("%%ddp --out outer\npass")
    assert nb.value("outer") == [[0, 1]]


def test_a_models_empty_tables_have_no_nodes_until_they_matter(nb):
    nb.run("net = nn.Sequential(*[nn.ReLU() for _ in range(50)]); calls = []")
    nb.run("%%ddp\nif rank: own = net[0].register_forward_hook(lambda *_: calls.append('own'))")
    assert len(nb._state.graph.nodes) < 80
    nb.run("torch.utils.hooks.RemovableHandle.next_id += 9")
    nb.run("kernels = net[0].register_forward_hook(lambda *_: calls.append('kernel'))")
    call = "calls.clear() or net(torch.ones(1)) is None or calls"
    assert nb.on_ranks(call) == [["kernel"], ["own", "kernel"]]
    nb.run("%%ddp\nif rank: own.remove()")
    assert nb.on_ranks(call) == [["kernel"]] * 2
    nb.run("import copy; twin = copy.copy(net[1]); table = net[2]._buffers")
    nb.run("%%ddp\ntwin.register_buffer('a', torch.ones(1)); table['b'] = torch.ones(1)")
    assert nb.value("list(net.state_dict())") == ["1.a", "2.b"]
    assert nb.on_ranks("list(net.state_dict())") == [["1.a", "2.b"]] * 2


@pytest.mark.parametrize(
    "write",
    [
        "big[-1] = 2",
        "big.numpy()[20_000_000] = 2",
        "with open('/dev/zero', 'rb', 0) as zeros: zeros.readinto(big.numpy()[9:11])",
    ],
)
def test_a_big_tensor_is_read_again_only_where_a_rank_has_written(nb, write, monkeypatch):
    nb.run("big = torch.ones(40_000_000, dtype=torch.int32)")
    nb.run("%%ddp\nbig.sum()")
    hashed, real = [], memory.xxhash.xxh3_128
    monkeypatch.setattr(memory.xxhash, "xxh3_128", lambda it: hashed.append(1) or real(it))
    nb.run("%%ddp\nbig.sum()")
    pieces_in_kernel = 3
    assert len(hashed) == pieces_in_kernel * (1 if system.LINUX else 2)
    assert "back: big" in nb.run(f"%%ddp\n{write}").text
    assert nb.value("int((big != 1).sum())") in (1, 2)


SETTLED = """
net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
layer, table, items = net[0], {"a": 1, "b": [2]}, [1, "two", {3}]
square = torch.arange(4.0).view(2, 2).to(torch.complex64)
class Twice(nn.Linear): pass
def hook(*_): pass
def summary():
    weights = [(k, v.tolist(), v.requires_grad, v.grad is None) for k, v in net.named_parameters()]
    layers = [(type(it), it.training, len(it._forward_hooks), sorted(vars(it))) for it in net]
    tensors = [(k, v.tolist(), v.dtype) for k, v in net.named_buffers()], square, square.stride()
    return repr((weights, layers, tensors, table, items, vars(layer.weight)))
"""


@pytest.mark.parametrize("side", ["", "%%ddp\n"])
@pytest.mark.parametrize(
    "change",
    [
        "layer.weight.data[0, 0] = 7",
        "layer.bias.detach().numpy()[1] = 7",
        "layer.weight.data = layer.weight.data.t()",
        "layer.weight.requires_grad = False",
        "layer.weight.grad = torch.ones(3, 3)",
        "layer.weight.tag = 'new'",
        "layer.bias = None",
        "layer.__class__ = Twice",
        "layer.register_forward_hook(hook)",
        "layer.register_buffer('mask', torch.ones(2), persistent=False)",
        "layer.extra = 1",
        "net.eval()",
        "net.double()",
        "net[1].running_mean.data.add_(1)",
        "square.data = square.data.view(4, 1)",
        "square.data.imag.fill_(1); square.data = square.data.conj()",
        "table['a'] = table.pop('a')",
        "table['c'] = table.pop('b')",
        "items.reverse()",
        "items[2].add(4)",
    ],
)
def test_a_change_is_seen_after_cells_with_none(nb, side, change):
    nb.run(SETTLED)
    for _ in range(3):
        (before, _) = nb.on_ranks("summary()")
    nb.run(f"{side}def change(): {change}\nchange()")
    after = nb.value("summary()")
    assert after != before
    assert nb.on_ranks("summary()") == [after, after]


def test_a_lazy_layer_takes_its_shape_on_the_ranks(nb):
    nb.run("net = nn.LazyLinear(2); weight = net.weight")
    nb.run("%%ddp\nnet(torch.ones(1, 3));")
    assert nb.value("net.weight is weight, type(net).__name__, [*weight.shape]") == (
        True,
        "Linear",
        [2, 3],
    )


@pytest.mark.parametrize("change", ["", "kept[0].append(2)"])
def test_a_name_that_stayed_on_the_ranks_is_not_taken_for_its_old_value(nb, change):
    nb.run("history = [1]; kept = [history]")
    nb.run("%%ddp --no-out\nhistory = history + ['new']")
    nb.run(change or "pass")
    assert nb.on_ranks("kept, history") == [([[1, 2] if change else [1]], [1, "new"])] * 2


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize(
    "move", ["recs.reverse()", "recs.insert(0, {'name': -1})", "recs.append(recs.pop(0))"]
)
def test_an_edit_reaches_the_same_record_wherever_a_rank_has_moved_it(nb, count, move):
    nb.run(f"recs = [{{'name': n}} for n in range({count})]")
    nb.run(f"%%ddp\nif rank == 1: {move}")
    nb.run("recs[0]['lr'] = 99")
    assert nb.on_ranks("[it['name'] for it in recs if 'lr' in it]") == [[0], [0]]


@pytest.mark.parametrize("count", [4, 300])
def test_an_edit_leaves_another_ranks_share_alone(nb, count):
    nb.run(f"recs = [{{'name': n}} for n in range({count})]")
    nb.run("%%ddp\nrecs = recs[rank::2]")
    nb.run("recs[0]['lr'] = 99")
    assert nb.on_ranks("recs[0], len(recs)") == [
        ({"name": 0, "lr": 99}, count // 2),
        ({"name": 1}, count // 2),
    ]


def test_what_pickling_leaves_out_stays_unless_it_is_derived(nb):
    nb.run("""
        class T:
            def __init__(s): s.n = 0; s.words = ["a"]; s.cache = {}; s.index = {"a": 0}
            def __getstate__(s): return {"n": s.n, "words": s.words}
            def __setstate__(s, d):
                s.__init__(); s.n, s.words = d["n"], d["words"]
                s.index = {word: n for n, word in enumerate(s.words)}
        t = T(); t.cache["k"] = 1
    """)
    nb.run("%%ddp\nt.n += 1; t.words.append('b')")
    assert nb.value("t.n, t.cache, t.index") == (1, {"k": 1}, {"a": 0, "b": 1})
    nb.run("%%ddp\nt.words.clear()")
    assert nb.value("t.cache, t.index") == ({"k": 1}, {})


def test_a_view_of_a_dict_stays_live(nb):
    nb.run("import collections; d, o = {'a': 1}, collections.OrderedDict(a=1)")
    nb.run("views = [d.keys(), d.values(), o.items()]")
    nb.run("%%ddp\nd['b'] = o['b'] = 2; seen = [*map(list, views)]; own = d.items()")
    assert nb.value("seen") == [["a", "b"], [1, 2], [("a", 1), ("b", 2)]]
    nb.run("d['c'] = 3")
    assert nb.value("len(own), len(views[0])") == (3, 3)
    assert nb.on_ranks("len(own), len(views[0])") == [(3, 3)] * 2


RECORDS = """
import dataclasses, types
@dataclasses.dataclass
class Plain:
    name: int
    tags: list
@dataclasses.dataclass(slots=True)
class Slim:
    name: int
    tags: list
"""


@pytest.mark.parametrize("count", [3, 130, 1100])
@pytest.mark.parametrize(
    ("record", "name", "tags"),
    [
        ("{'name': n, 'tags': []}", "['name']", "['tags']"),
        ("[n, []]", "[0]", "[1]"),
        ("Plain(n, [])", ".name", ".tags"),
        ("Slim(n, [])", ".name", ".tags"),
        ("types.SimpleNamespace(name=n, tags=[])", ".name", ".tags"),
    ],
)
def test_an_edit_finds_a_record_that_each_rank_has_made_by_its_content(
    nb, count, record, name, tags
):
    nb.run(RECORDS)
    nb.run(f"%%ddp\nrecs = [{record} for n in range({count})]\nif rank == 1: recs.reverse()")
    nb.run(f"recs[0]{name} = 2; recs[{count - 1}]{tags}.append('last')")
    unedited = list(range(1, count))
    assert nb.on_ranks(f"[it{name} for it in recs]") == [[2, *unedited], [*unedited[::-1], 2]]
    assert nb.on_ranks(f"[n for n, it in enumerate(recs) if it{tags}]") == [[count - 1], [0]]


def test_private_data_and_settings_that_pickling_leaves_out_stay(nb):
    nb.run("""
        class T:
            def __init__(s, verbose=1):
                s.n, s._log, s._calls, s._memo = 0, [], 0, {}
                s.verbose = verbose
            def note(s, text): s._log.append(text); s._calls += 1
            def double(s): return s._memo.setdefault("double", 2 * s.n)
            def grow(s): s.n += 1; s._memo.clear()
            def __getstate__(s): return {"n": s.n}
            def __setstate__(s, d): s.__init__(); s.n = d["n"]
        t = T(verbose=3); t.note("made"); t.double()
    """)
    nb.run("%%ddp\nt.grow()")
    assert nb.value("t.double(), t._log, t._calls, t.verbose") == (2, ["made"], 1, 3)
