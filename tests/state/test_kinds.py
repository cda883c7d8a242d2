"""Tensors, arrays, frames and library objects, in both directions."""

import re

import pytest

TENSORS = """
import numpy as np
base = torch.arange(12.0).reshape(3, 4)
column, turned, as_array = base[:, 1], base.t(), base.numpy()[1]
half = torch.ones(2, dtype=torch.bfloat16)
sparse = torch.eye(3).to_sparse()
leaf = torch.ones(2, requires_grad=True); leaf.grad = torch.full((2,), 3.0); leaf.note = "kept"
odd = [torch.empty(0), torch.tensor(1j).conj(), torch.ones(1).expand(3),
       torch.ones(2, device="meta")]
grid = np.asfortranarray(np.arange(6).reshape(2, 3)); backwards = grid[::-1]
source = np.zeros(3); borrowed = torch.from_numpy(source)
others = [np.array(["a", None, [1]], object), np.zeros(2, "i4,f8"),
          np.ma.array([1, 2], mask=[0, 1]), np.array(3),
          np.zeros((0, 2)), np.array(["2020"], "datetime64[Y]")]
"""


CHANGE = (
    "base += 1; grid[0, 0] = 9; source[0] = 4; sparse.mul_(2); others[2][0] = 7; leaf.grad += 1"
)


LOOK = (
    "column.tolist(), turned.stride(), turned[0].tolist(), as_array.tolist(), str(half.dtype), "
    "sparse.is_sparse, sparse.to_dense().sum().item(), leaf.requires_grad, leaf.grad.tolist(), "
    "leaf.note, repr(odd), odd[2].stride(), grid.flags.f_contiguous, backwards.tolist(), "
    "borrowed.tolist(), repr(others)"
)


@pytest.mark.parametrize("made_in", ["", "%%ddp\n"], ids=["kernel", "ranks"])
def test_views_strides_and_gradients_survive(nb, made_in):
    nb.run(f"{TENSORS}\n{CHANGE}\n{CHANGE}")
    expected = nb.value(LOOK)
    assert "stayed" not in nb.run(made_in + TENSORS).text
    nb.run(CHANGE)
    cell = nb.run(f"%%ddp\n{CHANGE}\nprint(({LOOK}))")
    assert cell.lines(0) == cell.lines(1) == [repr(expected)]
    assert nb.value(LOOK) == expected


def test_writes_that_torch_does_not_count_are_seen(nb):
    nb.run("t = torch.zeros(3)")
    nb.run("%%ddp\nt.numpy()[0] = 1")
    nb.run("t.data[1] = 2")
    assert nb.on_ranks("t.tolist()") == [[1, 2, 0]] * 2


def test_frames_keep_their_own_memory(nb):
    nb.run(
        """
        import pandas as pd
        df = pd.DataFrame({"n": [1, 2], "s": ["a", "b"], "c": pd.Categorical(["x", "y"])})
        alias, shallow = df, df.copy()[:]
        """
    )
    nb.run("%%ddp\ndf.loc[0, 'n'] = 10 + rank; df['new'] = shallow.n * 2")
    look = "alias.n.tolist(), alias.new.tolist(), shallow.n.tolist(), alias is df"
    assert nb.value(look) == ([10, 2], [2, 4], [1, 2], True)
    assert "sent" not in nb.run("%%ddp\nlen(df), len(shallow);").text
    assert nb.on_ranks("df.n.tolist()") == [[10, 2], [11, 2]]
    nb.run("df.loc[1, 's'] = 'z'")
    assert (
        nb.on_ranks("alias.s.tolist(), list(df.c.cat.categories)") == [(["a", "z"], ["x", "y"])] * 2
    )


def test_a_deep_structure_does_not_overflow_the_stack(nb):
    nb.run("chain = None\nfor n in range(5000): chain = [chain]")
    nb.run("%%ddp\ndepth, link = 0, chain\nwhile link: depth, link = depth + 1, link[0]")
    assert nb.value("depth") == 5000


def test_a_tensor_without_its_graph_is_named(nb):
    nb.run("w = torch.ones(1, requires_grad=True); h = w * 2")
    assert "`h` arrives without the autograd graph" in nb.run("%%ddp\nh.item()").text


ODDMENTS = """
import argparse, datetime, fractions, functools, io, itertools, logging, operator, re
import numpy as np
from matplotlib.figure import Figure
from sklearn.tree import DecisionTreeClassifier
inert = [
    functools.partial(max, 1), re.compile("a"), datetime.date(2020, 1, 1), fractions.Fraction(1, 2),
    operator.itemgetter(1), logging.getLogger("a"), argparse.Namespace(a=1), slice(1, 2),
    ValueError(1), np.sin, np.dtype("f4"), list[int], int | None, torch.tanh, torch.Tensor.add,
    torch.distributions.Normal(0, 1), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
]
torch.manual_seed(0)
steps, text, legacy = iter(range(9)), io.StringIO("abcd"), np.random.RandomState(0)
dice, lazy, lstm = torch.Generator().manual_seed(1), nn.LazyLinear(1), nn.LSTM(1, 1)
tree = DecisionTreeClassifier().fit([[0], [1]], [0, 1])
figure = Figure(); axes = figure.subplots()
def advance():
    axes.set_title(axes.get_title() + "x")
    return (
        next(steps), text.read(1), legacy.rand(), torch.rand(1, generator=dice).item(),
        lstm(lazy(torch.ones(1, 3)))[0].item(), tree.predict([[1]]).tolist(), axes.get_title(),
    )
"""


@pytest.mark.slow
def test_library_objects_keep_their_state_and_rest_when_unchanged(nb):
    nb.run(ODDMENTS)
    expected = [nb.value("advance()") for _ in range(3)]
    nb.run(ODDMENTS)
    assert nb.on_ranks("advance()") == [expected[0]] * 2
    assert nb.value("advance()") == expected[1]
    assert nb.on_ranks("advance()") == [expected[2]] * 2
    look = "re.sub(r'0x\\w+', '', repr(inert))"
    assert nb.on_ranks(look) == [nb.value(look)] * 2
    assert not re.search("sent|back", nb.run("%%ddp\nadvance;").text)


def test_a_big_tensor_that_is_copied_in_pieces_arrives_whole(nb):
    nb.run(
        "values = torch.randint(100, ((130 << 20) + 3,), dtype=torch.uint8); old = values.clone()"
    )
    nb.run("%%ddp\nvalues += 1")
    assert nb.value("torch.equal(values, old + 1)")
    nb.run("values += 1")
    assert nb.on_ranks("torch.equal(values, old + 2)") == [True, True]
    nb.run("%%ddp\nmade = values[1:] + 1")
    assert nb.value("torch.equal(made, old[1:] + 3)")


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_change_in_any_piece_of_a_big_block_is_seen(nb, library):
    piece = 64 << 20
    nb.run(f"import numpy, {library} as lib; block = lib.zeros({2 * piece + 3}, dtype=lib.uint8)")
    nb.run("%%ddp\nblock;")
    # A write through NumPy shows only in the hash. The last change swaps two pieces.
    for change in ("[-1] = 1", f"[{piece - 1}] = 1", f"[[{piece - 1}, {2 * piece - 1}]] = 0, 1"):
        nb.run(f"numpy.asarray(block){change}")
        places = f"block[[{piece - 1}, {2 * piece - 1}, -1]].tolist()"
        assert nb.on_ranks(places) == [nb.value(places)] * 2
