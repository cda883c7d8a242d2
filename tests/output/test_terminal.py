"""The terminal emulator, and the merging of several ranks' lines."""

import json
import random

import pytest

from nb_ddp.jupyter import tools
from nb_ddp.model.protocol import Display
from nb_ddp.output import terminal
from nb_ddp.output.logs import Log
from nb_ddp.output.metrics import Metrics
from nb_ddp.output.record import Output
from nb_ddp.output.terminal import Terminal
from nb_ddp.views import chart, markup, rows

PIECES = [
    *("a", "bc", "hello ", "é", "█", "<b>", "\n", "\n", "\n\n", "x\ny\n", "\r", "\b", "\r\n"),
    *("\x1b[A", "\x1b[2A", "\x1b[B", "\x1b[K", "\x1b[2K", "\x1b[3C", "\x1b[2D", "\x1b[4G"),
    *("\x1b[L", "\r  \r"),
    *("\x1b[31m", "\x1b[32m", "\x1b[0m", "\x1b[?25l", "\x1b]0;title\x07"),
]


def shown(*chunks, **options):
    screen = Terminal(**options)
    for chunk in chunks:
        screen.write(chunk.encode() if isinstance(chunk, str) else chunk)
    return [line.text for line in screen.lines()]


def on_a_grid(pieces):
    """The same rules, one cell at a time."""
    grid, row, column, colour = [[]], 0, 0, ""
    for piece in pieces:
        if piece == "\x1b[L":
            grid[row:row], column = [[]] * any(grid[row:]), 0
        if piece.startswith("\x1b"):
            row = {"[A": row - 1, "[2A": row - 2, "[B": row + 1}.get(piece[1:], row)
            row = min(max(row, 0), len(grid) - 1)
            column = max(0, {"[3C": column + 3, "[2D": column - 2, "[4G": 3}.get(piece[1:], column))
            del grid[row][{"[K": column, "[2K": 0}.get(piece[1:], len(grid[row])) :]
            colour = {"[31m": "31", "[32m": "32", "[0m": ""}.get(piece[1:], colour)
            continue
        for letter in piece:
            if letter == "\n":
                row, column = row + 1, 0
                grid += [[]] if row == len(grid) else []
            elif letter in "\r\b":
                column = max(0, column - 1) if letter == "\b" else 0
            else:
                if not column and all(it == " " for _, it in grid[row]):
                    grid[row] = []
                grid[row] += [("", " ")] * (column + 1 - len(grid[row]))
                grid[row][column] = (colour, letter)
                column += 1
    while len(grid) > row and all(it == ("", " ") for it in grid[-1]):
        grid.pop()
    return grid


def cut_up(data, chance):
    cuts = sorted(chance.sample(range(len(data) + 1), min(len(data), 20)))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        ("10%\r100%\n", ["100%"]),
        ("abcdef\rXY", ["XYcdef"]),
        ("outer 1\ninner\x1b[A\router 2", ["outer 2", "inner"]),
        ("\x1b[1;31mbad\nworse\x1b[m ok", ["\x1b[1;31mbad\x1b[0m", "\x1b[1;31mworse\x1b[0m ok"]),
        ("\x1b[38;5;31;1mx\x1b[22my", ["\x1b[1;38;5;31mx\x1b[0m\x1b[38;5;31my\x1b[0m"]),
        ("a\nb\nc\x1b[2F\x1b[Jd", ["d"]),
        (b"\xff\xfeok\x00\x07", ["��ok"]),
    ],
)
def test_it_acts_as_a_terminal(written, lines):
    assert shown(written) == lines


def test_it_agrees_with_a_grid_however_the_bytes_arrive():
    chance = random.Random(1)
    for _ in range(1500):
        pieces = chance.choices(PIECES, k=chance.randrange(40))
        lines = shown(*cut_up("".join(pieces).encode(), chance))
        cells = [[(c, x) for c, words in terminal.stretches(n) for x in words] for n in lines]
        assert cells == on_a_grid(pieces), pieces


def test_noise_never_breaks_it_or_becomes_markup():
    chance = random.Random(2)
    alphabet = [b"\x1b", b"\x1b[", b"38;5;", b"48;2;", b"9", b"999", b";", b"m", b"A", b"J", b"K"]
    alphabet += [b"\n", b"\r", b"\xff", b"\xe2", b'"<i>', b":", b"]", b"1", b"0", b"C"]
    for _ in range(1000):
        data = b"".join(chance.choices(alphabet, k=60))
        whole = shown(data)
        assert shown(*cut_up(data, chance)) == whole, data
        for line in shown(*cut_up(data, chance), kept=1) + whole:
            assert "\x1b" not in terminal.unstyled(line)
            assert "<i>" not in markup.line(line)


def test_a_flood_keeps_its_ends_under_their_true_numbers():
    chance, screen = random.Random(3), Terminal(kept=10)
    for chunk in cut_up("".join(f"{n}\n" for n in range(5000)).encode(), chance):
        screen.write(chunk)
    lines = screen.lines()
    assert len(lines) <= 30
    assert (lines[0].text, lines[-1].text) == ("0", "4999")
    assert all(line.text == str(line.number) for line in lines)
    assert [line.text for line in screen.lines(since=4998)] == ["4998", "4999"]


@pytest.mark.parametrize("seed", range(4))
def test_stored_output_counts_its_hidden_lines_as_the_live_one_does(seed):
    chance, live, restored = random.Random(seed), Output(0, Metrics()), Output(0, Metrics())
    for _ in range(8):
        live.write(b"line\n" * chance.randrange(2000, 6000))
        live.show(Display({"text/plain": "figure"}, {}))
    restored.add_items(json.loads(json.dumps(live.as_items())))
    gaps, restored_gaps = (
        [row.content for row in rows.window(each, 9000, str) if type(row.content) is rows.Omission]
        for each in (live, restored)
    )
    assert int in map(type, live.as_items()) and restored_gaps == gaps


def test_a_long_line_is_cut_wherever_it_stands():
    long, cut = "x" * 200_000, "x" * terminal.LONGEST_LINE + terminal.CUT
    assert shown(f"{long}\n{long}\n{long}", long) == [cut] * 3


def test_merging_keeps_each_ranks_lines_and_folds_the_equal():
    chance = random.Random(4)
    for _ in range(500):
        by_rank = {
            rank: [
                rows.Row(chance.random(), x) for x in chance.choices("abcd", k=chance.randrange(8))
            ]
            for rank in range(3)
        }
        merged = rows.merge(by_rank)
        for rank, own in by_rank.items():
            found = [row.content for ranks, row in merged if rank in ranks]
            assert found == [row.content for row in own]
        same = rows.merge(dict.fromkeys(range(3), by_rank[0]))
        assert [ranks for ranks, _ in same] == [[0, 1, 2]] * len(by_rank[0])


def test_a_log_stops_at_its_cap_and_makes_room_for_the_next_cell(tmp_path):
    log = Log(tmp_path / "log", cap=10)
    log.write(b"12345678")
    log.write(b"abcdef")
    assert (b"".join(log.read()), log.lost, log.path.stat().st_size) == (b"12345678ab", 4, 10)
    log.make_room()
    log.write(b"new")
    assert (b"".join(log.read()), log.has_restarted) == (b"new", True)


def test_the_mean_curve_is_the_mean_of_the_ranks():
    metrics = Metrics()
    for rank in (0, 1):
        metrics.add(rank, [("loss", step, step + 10.0 * rank) for step in range(10_000)])
    (summary,) = metrics.summaries(5)
    assert 100 <= len(summary.mean) <= 240
    assert all(y == pytest.approx(x + 5) for x, y in summary.mean)


def test_any_numbers_can_be_charted():
    chance = random.Random(5)
    values = [0.0, 1.0, -1.0, 1 + 1e-15, 5e-324, 1.7e308, -1.7e308, float("nan"), float("inf")]
    for _ in range(500):
        metrics = Metrics()
        for rank in range(2):
            steps = chance.choices([0, 1, -5, 2**61], k=chance.randrange(1, 4))
            metrics.add(rank, [("<x>", step, chance.choice(values)) for step in steps])
        html = chart.charts(metrics)
        assert "Chart of &lt;x&gt;" in html and "<x>" not in html


def test_a_log_that_has_reached_its_cap_says_where(tmp_path, capsys):
    (log := Log(tmp_path / "rank0.log", cap=12)).write(b"first\nsecond\nthird\n")
    for each in log, Log(log.path, cap=12, is_written=True):
        tools.show_logs({0: each}, [], None, "")
        tools.show_logs({0: each}, [], str(tmp_path / "saved"), "")
        for shown in capsys.readouterr().out, (tmp_path / "saved").read_text():
            assert "second\n... the log is cut here" in shown
