"""The index of rows answers as a plain dict of addresses does, whenever it makes its table."""

import random

import pytest

from nb_ddp.base.raw import addresses
from nb_ddp.state.kinds.chunks import ROWS
from nb_ddp.state.rows import RowIndex


@pytest.mark.parametrize("seed", range(8))
def test_against_a_dict(seed):
    chance, index, expected, batches = random.Random(seed), RowIndex(), {}, {}
    records = [{"n": n, "more": [bytes(400)]} if n % 3 else [n] for n in range(60 * ROWS)]
    if seed % 2:
        records += [(None,) * 40 + (n,) for n in range(60 * ROWS)]  # these take many regions
        chance.shuffle(records)
    free = [records[start : start + ROWS] for start in range(0, len(records), ROWS)]
    for uid in range(1, 150):
        start = chance.randrange(len(records))
        asked = records[start : start + chance.choice((1, 50, ROWS))]
        codes = [expected.get(id(each), 0) for each in asked]
        match chance.choice(("add", "add", "add", "remove", "code", "codes", "has_any")):
            case "add" if free:
                rows = batches[uid] = free.pop(chance.randrange(len(free)))
                index.add(uid, rows)
                expected |= {id(row): uid * ROWS + place for place, row in enumerate(rows)}
            case "remove" if batches:
                rows = batches.pop(gone := chance.choice(list(batches)))
                index.remove(gone, rows)
                expected |= dict.fromkeys(map(id, rows), 0)
                free.append(rows)
            case "code":
                assert index.code(asked[0]) == codes[0]
            case "codes":
                assert index.codes(asked) == codes
            case _:
                assert index.has_any(addresses(asked), set(map(id, asked))) == any(codes)
    assert index.codes(records) == [expected.get(id(each), 0) for each in records]


def test_addresses_are_ids():
    for objects in ([], [None], [{}, "text", 3.5] * 100):
        assert list(addresses(objects)) == list(map(id, objects))
