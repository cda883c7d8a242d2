"""Objects that hold each other arrive whole, through whichever of them a variable names."""

import os
import random

import pytest

START = """
import collections, functools, types
Pair = collections.namedtuple("Pair", "first second")
class Plain:
    def method(self): pass
class Slim: __slots__ = ("item",)
class Packed(Plain):
    def __getstate__(self): return {"all": [self.item]}
    def __setstate__(self, state): [self.item] = state["all"]
class Row(list): pass
def put(holder, item):
    if isinstance(holder, dict): holder["item"] = item
    elif isinstance(holder, list | collections.deque): holder.append(item)
    else: holder.item = item
    return holder
def inside(it):
    if isinstance(it, dict): return it["item"]
    if isinstance(it, list | tuple | collections.deque): return it[0]
    if isinstance(it, functools.partial): return it.args[0]
    return it.__self__ if isinstance(it, types.MethodType) else it.item
def lap(start):
    met = [start]
    while (it := inside(met[-1])) is not start and len(met) < 20: met.append(it)
    return [type(it).__name__ for it in met]
"""
HOLDERS = ["[]", "dict()", "Plain()", "Slim()", "Packed()", "Row()", "collections.deque()"]
MADE_AROUND = ["({}, 1)", "Pair({}, 1)", "functools.partial(len, {})", "put(Packed(), {}).method"]
SIDES = pytest.mark.parametrize("made_in", ["", "%%ddp\n"], ids=["kernel", "ranks"])


@SIDES
@pytest.mark.parametrize("seed", range(int(os.environ.get("NB_DDP_SEEDS", 4))))
def test_random_rings(nb, made_in, seed):
    rng, lines = random.Random(seed), ["rings = []"]
    for _ in range(25):
        ring = "last"
        for around in rng.choices([*MADE_AROUND, None, None], k=rng.randint(1, 4)):
            ring = around.format(ring) if around else f"put({rng.choice(HOLDERS)}, {ring})"
        lines.append(f"last = {rng.choice(HOLDERS)}; rings.append({ring}); put(last, rings[-1])")
    making = "\n".join([*lines, "del last"])
    nb.run(START + making)
    expected = nb.value("list(map(lap, rings))")
    nb.run("del rings")
    nb.run(made_in + making)
    assert nb.on_ranks("list(map(lap, rings))") == [expected] * 2
    assert nb.value("list(map(lap, rings))") == expected


@SIDES
def test_a_constructor_that_copies_its_argument_gets_all_of_it(nb, made_in):
    nb.run(START)
    nb.run(f"{made_in}counts = collections.Counter(a=2); put(counts, counts)")
    look = "counts['a'], lap(counts)"
    assert [*nb.on_ranks(look), nb.value(look)] == [(2, ["Counter"])] * 3


@SIDES
def test_a_set_in_a_ring_hashes_finished_objects(nb, made_in):
    nb.run("""
        class Word:
            __slots__ = ("text", "homes")
            def __hash__(self): return hash(self.text)
        """)
    nb.run(f"{made_in}it = Word(); it.text = 'a'; homes = ({{it}},); it.homes = [homes]; del it")
    look = "[(it in homes[0], it.homes[0] is homes) for it in homes[0]]"
    assert [*nb.on_ranks(look), nb.value(look)] == [[(True, True)]] * 3
