"""A failed cell raises one error, about the first rank to fail."""

import os
import time
from pathlib import Path

import pytest

LAST = "__import__('sys').last_value"


@pytest.mark.any_pool
def test_one_rank_fails_while_the_other_waits(nb, ranks):
    source = '%%ddp\nif rank == 1: {}["label"]\ndist.all_reduce(torch.ones(1, device=device))'
    assert nb.fails(source, "RankError").traceback.splitlines()[:3] == [
        "RankError: rank 1 raised KeyError.",
        '  line 2: if rank == 1: {}["label"]',
        "KeyError: 'label'",
    ]
    assert nb.value(f"{LAST}.rank, repr({LAST}.cause)") == (1, "KeyError('label')")
    if ranks.kind == "cpu":  # on NCCL the call returns at once, and so raises nothing
        assert "dist.all_reduce" in nb.value(f"{LAST}.others[0]")
    nb.run("%%ddp\ndist.barrier()")


def test_the_traceback_is_the_users_own(nb):
    nb.run(
        """
        class Oops(Exception): pass
        def forward(x):
            try: return nn.Sequential(nn.Linear(2, 2))(x)
            except RuntimeError as error: raise Oops("bad batch") from error
        """
    )
    shown = nb.fails("%%ddp\n\nx = torch.ones(3)\nforward(x)", "RankError").traceback
    assert "ranks 0-1 raised Oops" in shown and shown.count("Oops: bad batch") == 1
    assert "  line 4: forward(x)\n  Cell In[" in shown and "line 4, in forward: except" in shown
    assert "shapes cannot be multiplied" in shown
    assert not any(word in shown for word in ("nb_ddp", "elastic", "runpy", "ChildFailed"))
    assert nb.value(f"isinstance({LAST}.cause, Oops), isinstance({LAST}, nb_ddp.DDPError)") == (
        1,
        1,
    )


def test_an_error_that_cannot_be_pickled_or_printed(nb):
    source = """
        %%ddp
        class Awkward(Exception):
            def __str__(self): raise ValueError
        raise Awkward(__import__("threading").Lock())
        """
    assert "raised Awkward" in nb.fails(source, "RankError").traceback
    assert nb.value(f"type({LAST}.cause).__name__") == "Awkward"


def test_the_first_of_two_errors_is_shown(nb):
    cell = nb.fails("%%ddp\ndist.barrier()\nif rank: [][0]\ntime.sleep(0.2); 1 / 0", "RankError")
    assert "rank 1 raised IndexError" in cell.traceback and "division" not in cell.traceback
    assert "1 / 0" in nb.value(f"{LAST}.others[0]")


def test_endless_recursion_is_short(nb):
    shown = nb.fails("%%ddp\ndef f(): f()\nf()", "RankError").traceback
    assert "RecursionError" in shown and len(shown.splitlines()) < 30


@pytest.mark.parametrize(
    ("death", "words"),
    [
        pytest.param(
            "os.kill(os.getpid(), 9)", "rank 1 was killed by SIGKILL", marks=pytest.mark.any_pool
        ),
        ("__import__('ctypes').string_at(0)", "rank 1 crashed with SIGSEGV"),
        ("os._exit(3)", "rank 1 exited with status 3"),
    ],
)
@pytest.mark.slow_on_gpus
@pytest.mark.slow("__import__", "os._exit")
def test_a_dead_rank_is_blamed_and_rank_0_is_rescued(nb, ranks, death, words):
    nb.run("%config DDP.return_limit = 10_000")
    source = f"""
        %%ddp
        small, big, stream = 1, torch.ones(9000), (n for n in "ab")
        if rank == 1: {death}
        dist.barrier()
        """
    shown = nb.fails(source, "RankError").traceback
    assert words in shown and f"line 3: if rank == 1: {death}" in shown
    assert "Connection" not in shown and "Also lost: the newest stream" in shown
    assert nb.value(f"small, len(big), {LAST}.rank") == (1, 9000, 1)
    assert f"{ranks.count} {ranks.kind.upper()} ranks" in nb.run("%ddp status").text
    cell = nb.run("%%ddp\nprint(small)")
    open_files = [os.path.realpath(fd) for fd in Path(f"/proc/{nb.process.pid}/fd").iterdir()]
    assert [file for file in open_files if file.endswith(".log (deleted)")] == []
    assert cell.lines(1) == ["1"] and cell.warnings[0].startswith("`small` may have differed")


def test_when_rank_0_dies_the_kernel_keeps_what_it_had(nb):
    nb.run("log = [1]")
    pids = nb.on_ranks("os.getpid()")
    cell = nb.start("%%ddp\nlog.append(2)\nif rank: dist.barrier()\ntime.sleep(600)")
    nb.wait(cell, until="waits for rank 0")
    os.kill(pids[0], 9)
    assert "results are lost" in nb.wait(cell).traceback and "line 4: time" in cell.traceback
    assert nb.on_ranks("log") == [[1], [1]]


def test_a_death_between_cells_is_told(nb):
    os.kill(nb.on_ranks("os.getpid()")[1], 9)
    while "dead" not in nb.run("%ddp status").text:
        time.sleep(0.05)
    assert "rank 1 was killed by SIGKILL while idle" in nb.run("%%ddp\ndist.barrier()").text


@pytest.fixture
def small_cgroup():
    """A memory cgroup inside our own, with room for a kernel, one rank and little more."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_1 = [f"memory{path}" for _, controllers, path in rows if controllers == "memory"]
    own = Path("/sys/fs/cgroup", *(version_1 or [rows[-1][2].lstrip("/")]))
    group = own / f"nb_ddp-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(
            str(1200 << 20)
        )
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"this user cannot limit a cgroup's memory: {error}")
    yield group
    group.rmdir()


@pytest.mark.slow
def test_the_oom_killer_is_told_from_other_kills(small_cgroup, new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp")
    (small_cgroup / "cgroup.procs").write_text(str(nb.process.pid))
    assert (
        "cgroup's limit of 1.2 GiB" in nb.fails("%%ddp --cpus 8\npass", "PreflightError").traceback
    )
    cell = nb.fails("%%ddp --cpus 1\nhoard = b'x' * (2 << 30)", "RankError")
    assert "rank 0 was killed by the out-of-memory killer" in cell.traceback
    cell = nb.fails("%%ddp\nimport os; os.kill(os.getpid(), 9)", "RankError")
    assert "rank 0 was killed by SIGKILL" in cell.traceback
    nb.run("%ddp stop")
