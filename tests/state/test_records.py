"""Data sets of many small containers travel in batches, and keep every law."""

import dataclasses
import enum
import os
import random
from types import SimpleNamespace

import pytest
from one_process import OneProcess

from nb_ddp.errors import StateError
from nb_ddp.state import content_digests

START = """
import collections, dataclasses, enum, random, threading
from types import SimpleNamespace
random.seed(0)
Pair = collections.namedtuple("Pair", "ids label")
@dataclasses.dataclass
class Example:
    ids: list
    label: int
class Other(Example): pass
class Slim:
    __slots__ = ("new", "ids", "label")
    def __init__(self, ids): self.ids = ids
class Slimmer(Slim): __slots__ = ()
Frozen = dataclasses.make_dataclass("Frozen", ["ids", "label"], frozen=True, slots=True)
Split = enum.Enum("Split", "TRAIN TEST")
shared = ["tag"]
def rows_of(it): return list(it.values()) if isinstance(it, dict) else list(it)
def edit(row, value):
    if isinstance(row, dict): row[random.choice(["label", "new"])] = value
    elif isinstance(row, list): row.append(value)
    elif isinstance(row, set): row.add(random.randrange(99))
    elif isinstance(row, Example | Frozen): object.__setattr__(row, "label", value)
    elif isinstance(row, Slim | SimpleNamespace):
        setattr(row, random.choice(["label", "new"]), value)
    elif isinstance(row, tuple) and isinstance(row[0], list): row[0][:1] = [value]
def inner(row):
    if isinstance(row, dict): return row.get("ids", row)
    return row[0] if isinstance(row, tuple) else getattr(row, "ids", row)
def linked(rows):
    for n in range(1, len(rows)): edit(rows[n], rows[n // 10])
    return rows
a = b = c = [{"ids": [n], "label": n} for n in range(1100)]
row, kept = a[3], []
"""
VALUES = [
    "[{{'ids': [n, {n}], 'label': n, 'tags': shared}} for n in range({size})]",
    "[[n] * (n % 3) for n in range({size})]",
    "[([n], str(n)) for n in range({size})]",
    "[Pair([n], {n}) for n in range({size})]",
    "[Example([n], {n}) for n in range({size})]",
    "[Slim([n]) for n in range({size})]",
    "[Frozen([n], Split.TEST) for n in range({size})]",
    "[SimpleNamespace(ids=[n], more=SimpleNamespace(n={n})) for n in range({size})]",
    "[{{'ids': {{n, 8 * n, 'a'}}, 'label': Split(1 + n % 2)}} for n in range({size})]",
    "collections.defaultdict(set, {{n: {{n, {n}}} for n in range({size})}})",
    "{{f'k{{n}}': {{'label': n}} for n in range({size})}}",
    "collections.deque({{'label': n}} for n in range({size}))",
    "collections.UserDict((n, [n]) for n in range({size})).data",
    "linked([{{'ids': [n]}} for n in range({size})])",
    "linked([([n], n) for n in range({size})])",
    "linked([[] for n in range({size})])",
    *("rows_of({y})[::2]", "rows_of({y})[:9]", "tuple(rows_of({y}))", "{y}"),
    *("rows_of({x})[:700] + rows_of({y})[-700:]", "[inner(it) for it in rows_of({y})]"),
]
STATEMENTS = [
    *["{x} = {value}"] * 4,
    "row = random.choice(rows_of({x}))",
    *("edit(row, {n})", "edit(inner(row), {n})", "edit(row, float({n}))", "edit(row, {x})"),
    *("edit(row, torch.full([1], {n}))", "edit(random.choice(rows_of({x})), row)"),
    "for row in rows_of({x}): edit(row, {n})",
    "if type({x}) is list: random.shuffle({x})",
    "if type({x}) is list and len({x}) > 9: kept = {x}[-5:]; del {x}[-5:]",
    "if type({x}) is list: {x} += kept",
    "if type({x}) is list: {x}[0] = __import__('copy').copy({x}[0])",
    "if type(row) is dict and row: key = next(iter(row)); row[key] = row.pop(key)",
    "if type(row) is dict and row: row['renamed'] = row.popitem()[1]",
    "if type(row) is Example: row.__class__ = Other",
    "if isinstance(row, Slim): row.__class__ = Slimmer if type(row) is Slim else Slim",
    "if isinstance(row, Slim | SimpleNamespace) and hasattr(row, 'ids'): del row.ids",
    "if type(row) is set and row: row.remove(min(row))",
    "for it in kept: edit(it, {n})",
    "shared.append({n})",
]
PORTRAIT = """
def portrait():
    numbers, words, todo = {}, [], [a, b, c, row, kept, shared]
    while todo:
        it = todo.pop()
        if isinstance(it, int | float | str): words.append(it)
        elif isinstance(it, Split): words.append(it is Split.TRAIN)
        elif id(it) in numbers: words.append([numbers[id(it)]])
        else:
            numbers[id(it)] = len(numbers)
            held = it.tolist() if torch.is_tensor(it) else getattr(it, "__dict__", it)
            if isinstance(it, set): held = sorted(it, key=str)
            if isinstance(it, Slim | Frozen): held = (object.__getstate__(it) or [0, {}])[1]
            words.append((type(it).__name__, len(held)))
            todo += [*held, *held.values()] if isinstance(held, dict) else held
    return __import__("hashlib").md5(repr(words).encode()).hexdigest()
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("NB_DDP_SEEDS", 8))))
def test_a_random_notebook_of_records(seed):
    rng, plain, notebook, story = random.Random(seed), OneProcess(1), OneProcess(2), []

    def fill(template):
        value = fill(rng.choice(VALUES)) if "{value}" in template else None
        x, y, size = *rng.choices("abc", k=2), rng.choice([130, 1030])
        return template.format(x=x, y=y, n=rng.randrange(300), size=size, value=value)

    cells = ["\n".join(fill(it) for it in rng.choices(STATEMENTS, k=3)) for _ in range(12)]
    for source in (START + PORTRAIT, *cells):
        story.append("%%ddp\n" * (rng.random() < 0.55) + source)
        plain.run(source), notebook.run(story[-1])
    expected, told = plain.value("portrait()"), "\n---\n".join(story[1:])
    assert notebook.value("portrait()") == expected, told
    assert notebook.on_ranks("portrait()") == [expected] * 2, told


@pytest.fixture
def records(nb):
    nb.run("data = [{'label': 1, 'ids': [n]} for n in range(2000)]")
    nb.run("%%ddp\nfor row in data: row['seen by'] = rank")
    return nb


def test_they_are_few_nodes(records):
    assert len(records._state.graph.nodes) < 20


def test_each_key_of_each_row_has_its_own_last_writer(records):
    records.run("data[5]['label'] = 1.0; data[1500]['ids'].append(9); data.reverse()")
    assert records.on_ranks("data[-6], data[499]['ids'], {it['seen by'] for it in data}") == [
        ({"label": 1.0, "ids": [5], "seen by": rank}, [1500, 9], {rank}) for rank in (0, 1)
    ]
    assert records.on_ranks("type(data[-6]['label']).__name__") == ["float"] * 2


def test_an_attribute_of_a_record_changes_on_either_side(nb):
    nb.run("class Item:\n    def __init__(self): self.n = 0\nitems = [Item() for _ in range(200)]")
    nb.run("%%ddp\nmade = [Item() for _ in items]")
    nb.run("items[7].n = 1")
    nb.run("%%ddp\nmade[8].n = items[7].n + 1")
    assert nb.value("made[8].n") == 2


SHAPES = """
import dataclasses, datetime, enum, fractions, types, uuid
import pandas as pd
Split = enum.Enum("Split", "TRAIN TEST")
Slim = dataclasses.make_dataclass("Slim", ["label", "seen"], slots=True)
Frozen = dataclasses.make_dataclass("Frozen", ["label", "seen"], slots=True, frozen=True)
"""


@pytest.mark.parametrize(
    "record",
    [
        "Slim(n, None)",
        "Frozen(n, (n, 'a'))",
        "types.SimpleNamespace(label=n, more=types.SimpleNamespace(ids=[n]))",
        "{n, 'a'}",
        "{'split': Split(1 + n % 2), 'words': {str(n)}}",
        "[uuid.UUID(int=n), fractions.Fraction(n, 7), datetime.time(n % 24)]",
        "{'at': pd.Timestamp(n, tz='UTC'), 'for': pd.Timedelta(n), 'end': pd.NaT, 'by': pd.NA}",
    ],
)
def test_records_of_any_usual_shape_are_few_nodes(nb, record):
    nb.run(f"{SHAPES}\ndata = [{record} for n in range(2000)]")
    nb.run(f"%%ddp\nare_equal = data == (made := [{record} for n in range(2000)])")
    assert nb.on_ranks("are_equal") == [True, True] and nb.value("made == data")
    assert len(nb._state.graph.nodes) < 200


@pytest.mark.parametrize("shape", ["Slim", "types.SimpleNamespace"])
def test_each_attribute_of_each_row_has_its_own_last_writer(nb, shape):
    nb.run(f"{SHAPES}\ndata = [{shape}(label=n, seen=None) for n in range(2000)]")
    nb.run("%%ddp\nfor row in data: row.seen = rank")
    nb.run("data[5].label = -1; del data[7].label; row = data[6]")
    nb.run("row.seen = 0")
    found = nb.on_ranks("[(getattr(it, 'label', None), it.seen) for it in data[5:8]]")
    assert found == [[(-1, rank), (6, 0), (None, rank)] for rank in (0, 1)]
    nb.run("data[1200].label = [__import__('threading').Lock()]")
    with pytest.raises(StateError, match=r"data\[1200\]\.label\[0\] \(lock\)"):
        nb.run("%%ddp\nlen(data)")


def test_a_change_to_one_set_leaves_the_ranks_their_other_sets(nb):
    making = "own = [set(range(99)) for _ in range(200)]"
    nb.run(f"%%ddp\n{making}\nfor it in own: it.difference_update(range(90 + rank))")
    nb.run("own[3].add(-1)")
    assert nb.on_ranks("min(own[3]), min(own[4])") == [(-1, 90), (-1, 91)]


def test_slots_that_a_class_pickles_in_its_own_way_are_left_to_it(nb):
    nb.run("""
class Cached:
    __slots__ = ("n", "cache")
    def __init__(self, n): self.n, self.cache = n, "full"
    def __getstate__(self): return [self.n]
    def __setstate__(self, state): self.n, self.cache = state[0], "empty"
data = [Cached(n) for n in range(200)]""")
    assert nb.on_ranks("data[9].n, data[9].cache") == [(9, "empty")] * 2


def test_writing_what_rank_0_has_reaches_the_others(records):
    records.run("first = data[0]")
    records.run("first['seen by'] = 0")
    assert records.on_ranks("data[0]['seen by'], data[1]['seen by']") == [(0, 0), (0, 1)]


def test_a_row_that_left_its_list_keeps_a_ranks_own_changes(records):
    records.run("last = data.pop(); stash = data[-3:]; del data[-3:]")
    records.run("%%ddp\npass")
    records.run("data += stash; data[-9]['label'] = 2")
    found = records.on_ranks("last['seen by'], data[-9], data[-1]['ids']")
    assert found == [(r, {"label": 2, "ids": [1990], "seen by": r}, [1998]) for r in (0, 1)]


@pytest.mark.parametrize("record", ["[n]", "([n], n)"])
@pytest.mark.parametrize("holder", ["data", "data[:]"])
def test_rows_that_a_rank_has_lost_come_back_in_a_cycle(nb, record, holder):
    nb.run(f"%%ddp\ndata = [{record} for n in range(200)]")
    nb.run(
        "lost = data[-5:]; del data[-5:]\ndef inner(row): return row[0] if len(row) > 1 else row"
    )
    nb.run("%%ddp\npass")
    nb.run(f"data += lost; inner(data[-1])[0] = {holder}")
    assert nb.on_ranks("inner(data[-1])[0][-1] is data[-1], inner(data[-2])") == [(True, [198])] * 2


@pytest.mark.parametrize(
    "record", ["{'ids': [n]}", "[n]", "([n], n)", "Example([n], n)", "Slim([n])"]
)
@pytest.mark.parametrize("made", ["", "%%ddp\n", "%%ddp --no-out\n"])
def test_records_that_hold_each_other(nb, record, made):
    nb.run(START + PORTRAIT)
    nb.run(f"{made}a = [{record} for n in range(1200)]")
    nb.run(f"{made}row = linked(a)[0]")
    nb.run("%%ddp --out a,row\nlen(a)")
    assert nb.on_ranks("portrait()") == [nb.value("portrait()")] * 2


def test_an_object_with_slots_changes_its_class(nb):
    nb.run(START + "one = Slim([])")
    nb.run("%%ddp\none.__class__ = Slimmer")
    assert nb.value("type(one) is Slimmer")


def test_ranks_with_lists_of_their_own_keep_them(nb):
    nb.run("%%ddp\nown = [{'n': n, 'rank': rank} for n in range(300 - rank)]")
    nb.run("own[7]['n'] = -1")
    assert nb.on_ranks("len(own), own[7]") == [(300 - r, {"n": -1, "rank": r}) for r in (0, 1)]


def test_what_cannot_travel_is_named_by_its_row(records):
    records.run("data[1200]['ids'].append(__import__('threading').Lock())")
    with pytest.raises(StateError, match=r"data\[1200\]\['ids'\]\[1\] \(lock\)"):
        records.run("%%ddp\nlen(data)")


def test_a_row_brings_no_other_rows_tensors(nb):
    nb.run("%%ddp --no-out\nruns = [{'outputs': [torch.ones(1 << 14)]} for _ in range(200)]")
    assert "MiB" not in nb.run("%%ddp --out best\nbest = runs[3]").text
    assert nb.value("best['outputs'][0].sum().item()") == 1 << 14


def test_equal_records_have_one_digest_whatever_shares_them():
    def digests(rank, change=lambda data: None):
        data = [{"n": n, "ids": [n, (n, "a")]} for n in range(1500)]
        change(data)
        by_name = {str(it["n"]): it for it in data[:: 1 - 2 * rank]}
        return content_digests({"part": data[rank::2], "data": data, "by_name": by_name})

    first, second = digests(0), digests(1)
    assert [first[name] == second[name] for name in first] == [False, True, True]
    for change in (
        lambda data: data[1400].update(n=1400.0),
        lambda data: data[1400]["ids"].append(data[1401]["ids"].pop(0)),
        lambda data: data[9].update(ids=tuple(data[9]["ids"])),
        lambda data: data[9].update(other=data[9].pop("ids")),
    ):
        assert digests(0, change)["data"] != first["data"]


def test_a_digest_tells_members_and_attributes_apart_but_not_the_order_of_sets():
    Split = enum.Enum("Split", "TRAIN TEST")
    Slim = dataclasses.make_dataclass("Slim", ["label"], slots=True)

    def digest(record, odd):
        return content_digests({"data": [record(n == 99 and odd) for n in range(200)]})

    for record in (
        lambda odd: {"split": Split(1 + odd)},
        lambda odd: Slim(odd),
        lambda odd: SimpleNamespace(label=odd),
        lambda odd: {odd},
    ):
        assert digest(record, False) == digest(record, False) != digest(record, True)
    assert digest(lambda odd: {0, 8} if odd else {8, 0}, True) == digest(lambda odd: {8, 0}, True)
