"""`# nb_ddp:` and `%ddp on`, which say `%%ddp` in cells that editors read as Python."""

import random

import pytest

from nb_ddp.model import spellings

WHERE = "print('rank' if 'RANK' in os.environ else 'kernel')"


@pytest.fixture
def switched(nb):
    nb.run("%ddp on")
    yield nb
    nb.run("%ddp off")


def runs_on_ranks(nb, source):
    cell = nb.run(source)
    assert cell.lines(1) == ["rank"] or cell.text.startswith("kernel\n"), cell.text
    return bool(cell.lines(1))


@pytest.mark.any_pool
def test_the_comment_is_the_magic(nb, ranks):
    nb.run(f"count = {ranks.count}")
    cell = nb.run(
        f"# nb_ddp: --{ranks.kind}s {{count}}\nx = torch.ones(1, device=device)\nx.is_cuda"
    )
    assert cell.result == str(ranks.kind == "gpu") and nb.value("x.item()") == 1
    assert "Did you mean --gpus?" in nb.fails("# nb_ddp: gpus 2\nx = 2", "UsageError").text
    nb.run("# nb_ddp: --plain")
    assert nb.run("# nb_ddp:\nimport asyncio\nawait asyncio.sleep(0, 7)").result == "7"


@pytest.mark.parametrize(
    "top",
    [
        "# nb_ddp:\n",
        "#nb_ddp:--plain  # why not\n",
        "# NB-DDP --plain\r\n",
        "\r\n  \r\n# nb_ddp: --plain \r\n",
        "#@title Training\n# nb_ddp: --plain\n\n",
        "%%time\n# nb_ddp: --plain\n",
        "\r\n%%ddp\r\n\r\n",
    ],
)
def test_as_people_type_it_with_the_editors_line_numbers(nb, top):
    cell = nb.fails(f"{top}{WHERE}\n1 / 0", "RankError")
    assert cell.lines(1) == ["rank"]
    assert f"line {top.count(chr(10)) + 2}: 1 / 0" in cell.traceback


def test_a_remark_stays_a_comment_and_a_late_marker_is_named(nb):
    for remark in ("# nb_ddp: the set-up", "# nb_ddp", "# nb_ddp - a demo", "# nb_ddp: step 1"):
        assert not runs_on_ranks(nb, f"{remark}\n{WHERE}")
    cell = nb.run(f"import os\n# nb_ddp: --cpus 2\n{WHERE}")
    assert "comment on line 2 has no effect" in cell.text and "kernel" in cell.text


def test_any_text_keeps_its_lines():
    pieces = ["# nb_ddp:", " --gpus 2", "#", "\n", "\r\n", " ", "x", "%%ddp", "'", "\u2013g"]
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(8)))
        changed = spellings.with_magic(text, keep_above=True)
        pairs = list(zip(text.split("\n"), changed.split("\n"), strict=True))
        assert [("nb_ddp" in a, "%%ddp" in b) for a, b in pairs if a != b] in ([], [(True, True)])
        assert (spellings.header(text) is None) == (spellings.header(changed) is None)


@pytest.mark.any_pool
def test_the_switch(switched, ranks):
    nb = switched
    assert nb.run("made = rank + 5\nworld_size").result == str(ranks.count)
    assert "line 2: 1 / 0" in nb.fails("pass\n1 / 0", "RankError").traceback
    assert nb.run(f"%%ddp --ranks 1\n{WHERE}").text.count("rank 1] rank") == 1
    assert "%ddp on" in nb.run("%ddp status").text
    assert nb.run("# once\n!echo hello").text.split() == ["hello"]
    nb.run("%%writefile note.txt\ntext")
    nb.run("pwd")
    nb.fails("for", "SyntaxError")
    assert "only magics" in nb.fails("%env A=1\nx = 1", "UsageError").text
    assert "Did you mean" in nb.fails("%ddp on --gpu 2", "UsageError").text
    assert runs_on_ranks(nb, WHERE)
    assert "CPU time" in nb.run("%%time\npass").lines(1)[0]
    # A front end's own requests, such as a variable viewer's, stay in the kernel.
    asked = nb.client.execute("hidden = 'RANK' in os.environ", store_history=False, reply=True)
    assert asked["content"]["status"] == "ok"
    nb.run("%ddp off")
    assert not runs_on_ranks(nb, WHERE) and nb.value("made, hidden") == (5, False)


def test_the_switchs_flags_hold_and_nothing_is_fetched_for_its_cells(switched):
    switched.run("%config DDP.return_limit = 1000")
    switched.run("big = torch.zeros(10_000)")
    assert "fetched from" not in switched.run("big += 1").text
    switched.run("%ddp on --ranks 1")
    cell = switched.run("print(big[0].item())")
    assert cell.lines(1) == ["1.0"] and not cell.lines(0)
