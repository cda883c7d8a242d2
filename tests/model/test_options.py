import random

import pytest

from nb_ddp.base import text
from nb_ddp.model.options import BadOption, Options, Request, parse_options


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", Options()),
        ("--gpus=4", Options(Request(gpus=4))),
        ("   --gpus \t 4   # it's four\r", Options(Request(gpus=4))),
        ("--gpus all --fresh", Options(Request(gpus="all"), fresh=True)),
        ("--devices 1, 3", Options(Request(devices=(1, 3)))),
        ("--devices [3, 1] --gpus 2", Options(Request(gpus=2, devices=(3, 1)))),
        ("--in a,b --in c --no-out", Options(send=("a", "b", "c"), bring=())),
        ("--out a --timeout 0.5 --ranks 0,2", Options(ranks=(0, 2), bring=("a",), timeout=0.5)),
    ],
)
def test_spellings(line, expected):
    assert parse_options(line) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gpus 0", "from 1 up"),
        ("--gpus -1", "from 1 up"),
        ("--gpus two", "not 'two'"),
        ("--gpus", "expected one argument"),
        ("--cpus 1.5", "not '1.5'"),
        ("--devices 1,1", "names 1 twice"),
        ("--devices ,", "at least one"),
        ("--devices 0 --gpus 2", "disagrees"),
        ("--cpus 2 --gpus 2", "cannot go with"),
        ("--gpu 2", "Did you mean --gpus"),
        ("4", "not a flag"),
        ("--timeout nan", "above 0"),
        ("--timeout 0", "above 0"),
        ("--out a --no-out", "cannot go with"),
        ("--in a.b", "variable names"),
        ("--in 'a", "quotation"),
    ],
)
def test_mistakes_are_named(line, words):
    with pytest.raises(BadOption, match=words):
        parse_options(line)


def test_any_line_gives_options_or_a_message():
    rng = random.Random(0)
    pieces = ["--gpus", "--cpus", "--devices", "--ranks", "--in", "--out", "--timeout", "--plain"]
    pieces += ["1", "0", "2,3", "all", "=", " ", " ", " ", "#", "'", "x", "-", "\\", "é", "1e999"]
    outcomes = set()
    for _ in range(1500):
        try:
            outcomes.add(type(parse_options(" ".join(rng.choices(pieces, k=rng.randrange(5))))))
        except BadOption as error:
            assert 0 < len(str(error)) < 200
            outcomes.add(BadOption)
    assert outcomes == {Options, BadOption}


def test_rank_lists_read_back():
    rng = random.Random(0)
    for _ in range(200):
        ranks = set(rng.sample(range(20), rng.randint(1, 12)))
        spans = [span.split("-") for span in text.ranks(ranks).split(" ", 1)[1].split(", ")]
        assert {n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)} == ranks
