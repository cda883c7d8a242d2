"""The everyday behaviour of `%%ddp`, `%ddp` and `nb_ddp.run`."""

import sys

import pytest


def test_a_cell_runs_on_torchrun_ranks_with_the_group_up(nb):
    facts = nb.on_ranks(
        "rank, local_rank, world_size, str(device), dist.get_rank(), dist.get_backend(), "
        "dist.is_torchelastic_launched(), __import__('sys').executable"
    )
    assert facts == [(r, r, 2, "cpu", r, "gloo", True, sys.executable) for r in (0, 1)]
    assert nb.value("[n for n in ('rank', 'world_size', 'device') if n in globals()]") == []


def test_ranks_are_fresh_interpreters_with_threads_that_fit(nb):
    from nb_ddp.base import system

    seen = nb.on_ranks("'ipykernel' in __import__('sys').modules, torch.get_num_threads()")
    assert seen == [(False, max(1, system.usable_cores() // 2))] * 2


def test_ranks_keep_their_variables(nb):
    nb.run("%%ddp\nmine = rank * 10")
    assert nb.on_ranks("mine") == [0, 10]
    assert nb.value("mine, nb_ddp.gather('mine')") == (0, [0, 10])


def test_the_last_expression_is_the_cells_value(nb):
    assert nb.run("%%ddp\nitems = [rank]\nitems").result == "[0]"
    assert nb.value("_ is items")
    assert nb.run("%%ddp\nitems;").result is None
    assert "<unlocked _thread.lock" in nb.run("%%ddp\n__import__('threading').Lock()").result
    assert "grad_fn" in nb.run("%%ddp\ntorch.ones(1, requires_grad=True) * 2").result


def test_every_kind_of_output_is_shown_in_order(nb):
    cell = nb.run(
        """
        %%ddp
        import ctypes, logging, sys
        print("out é")
        print("err", file=sys.stderr)
        logging.getLogger("job").warning("logged")
        ctypes.CDLL(None).printf(b"from C\\n")
        os.system("echo child > /dev/stderr");
        """
    )
    assert cell.lines(0) == cell.lines(1) == ["out é", "err", "logged", "from C", "child"]


def test_output_streams_while_the_cell_runs(nb):
    cell = nb.start("%%ddp\nprint('early')\nwhile not os.path.exists('go'): time.sleep(0.01)")
    nb.wait(cell, until="[rank 1] early")
    (nb.folder / "go").touch()
    assert nb.wait(cell).error is None


def test_ranks_selects_who_runs(nb):
    cell = nb.run("%%ddp --ranks 1\nprint('here'); only = 1\nrank")
    assert (cell.lines(0), cell.lines(1), cell.result) == ([], ["here"], "1")
    assert nb.on_ranks("'only' in globals()") == [False, True]
    assert "ranks 0-1" in nb.fails("%%ddp --ranks 2\npass", "UsageError").text


@pytest.mark.parametrize(
    "source",
    [
        "%%ddp --cpus=2\nprint(rank)",
        "%%ddp    --cpus   2   # two, isn't it\nprint(rank)",
        "%%ddp --cpus 2\r\nif True:\r\n    print(rank)\r\n",
        "%%ddp --cpus {n - 1}\nprint(f'{rank}')",
        "%%ddp --timeout $n$n\nprint('$n{n}'[:0] + str(rank))",
    ],
)
def test_spellings_of_a_cell(nb, source):
    nb.run("n = 3")
    assert nb.run(source).lines(1) == ["1"]


@pytest.mark.parametrize("source", ["%%ddp", "%%ddp --cpus 2\n", "%%ddp\n\n  \n", "%%ddp\n# hm"])
def test_an_empty_body(nb, source):
    assert nb.run(source).result is None


def test_mistakes_start_no_process(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp")
    assert not nb.value("list(__import__('sys').modules.keys() & {'torch', 'nb_ddp.session'})")
    for flags, error, words in [
        ("--gpus 0", "UsageError", "from 1 up"),
        ("--gpus two", "UsageError", "'two'"),
        ("--devices 1,1", "UsageError", "twice"),
        ("--cpus 5000", "PreflightError", "5000 ranks"),
        ("--turbo", "UsageError", "--turbo"),
        ("--cpus 2 --ranks 5", "UsageError", "ranks 0-1"),
        ("--in nothing", "UsageError", "`nothing`"),
        ("\nx = 1\n\nfor y in\n", "SyntaxError", "line 4"),
        ("\nreturn 1", "SyntaxError", "outside function"),
        ("\n%matplotlib inline", "UsageError", "`%matplotlib` (line 2)"),
        ("\n%%bash\nls", "UsageError", "`%%bash`"),
    ]:
        cell = nb.fails(f"%%ddp {flags}\npass", error)
        shown = cell.text + cell.traceback
        assert words in shown and len(shown.splitlines()) <= 3, shown
        assert nb.descendants() == []
    assert "two signs" in nb.fails("%ddp --gpus 2", "UsageError").text
    assert "start, stop" in nb.fails("%ddp begin", "UsageError").text
    assert "no pool" in nb.fails("import nb_ddp; nb_ddp.gather('x')", "PreflightError").traceback


def test_the_help_page_has_every_flag(nb):
    from nb_ddp.model import options

    page = nb.value("get_ipython().find_cell_magic('ddp').__doc__")
    assert [flag for flag in options.COMMANDS["on"] if f"  {flag} " not in page] == []
    keywords = nb.value("list(__import__('inspect').signature(nb_ddp.run).parameters)")
    assert {"function", "gpus", "share_gpu", "timeout", "background"} < set(keywords)


def test_loading_the_extension_binds_its_name_unless_that_is_taken(new_notebook):
    nb = new_notebook(prelude="%load_ext nb_ddp")
    assert nb.value("nb_ddp.gather.__name__") == "gather"
    nb.run("nb_ddp = 'mine'\n%reload_ext nb_ddp")
    assert nb.value("nb_ddp") == "mine"


def test_gpus_without_any_is_a_loud_rehearsal(nb):
    from nb_ddp.compat import machine

    if machine.snapshot().cards:
        pytest.skip("this machine has a GPU")
    assert "REHEARSAL" in nb.run("%%ddp --gpus 2\npass").text
    nb.run("%config DDP.rehearse = False")
    assert "no GPU" in nb.fails("%%ddp --gpus 2\npass", "PreflightError").traceback


def test_run_returns_each_ranks_result_and_changes_in_place(nb):
    nb.run(
        """
        class Score:
            def __init__(self, n): self.n = n
        def work(log, step):
            log.append(dist.get_rank())
            return Score(dist.get_rank() + step)
        log = []
        scores = nb_ddp.run(work, log, 10, cpus=2)
        """
    )
    assert nb.value("[(type(s) is Score, s.n) for s in scores], log") == ([(1, 10), (1, 11)], [0])
    assert nb.value("nb_ddp.run(dist.get_rank, ranks=[1])") == [1]
    cell = nb.fails("nb_ddp.run(lambda: [__import__('threading').Lock()])", "StateError")
    assert "result[0] (lock)" in cell.traceback


def test_the_notebooks_own_rank_and_device(nb):
    nb.run("rank = 8; device = 'cuda:0'")
    cell = nb.run("%%ddp\nprint(rank, repr(device))")
    assert cell.lines(1) == ["8 'cpu'"]
    assert "`rank` here is the notebook's own (8)" in cell.text
    assert "notebook's own" not in nb.run("%%ddp\nprint(local_rank)").text
    nb.run("del rank\ndevice = torch.device('cpu')")
    assert nb.on_ranks("rank, device.type") == [(0, "cpu"), (1, "cpu")]


def test_time_shell_await_and_star(nb):
    nb.run("word = 'hello'; n = 2")
    cell = nb.run(
        """
        %%ddp
        from math import *
        import asyncio
        %time a = floor(n + 0.5)
        b = %time n * 2
        !echo {word} $rank
        heard = !echo $word
        c = await asyncio.sleep(0, n)
        """
    )
    assert "hello 1" in cell.lines(1) and cell.text.count("Wall time") == 4
    assert nb.value("a, b, c, list(heard), ceil(0.5)") == (2, 4, 2, ["hello"], 1)
    cell = nb.run("%%ddp\n%%time\nd = n + 1\nd")
    assert cell.result == "3" and "Wall time" in cell.text
    assert "line 4: 1 / 0" in nb.fails("%%ddp\n%%time\n!true\n1 / 0", "RankError").traceback
    assert nb.run("%%time\n%%ddp\nprint(rank)").lines(1) == ["1"]


def test_a_pasted_script_runs_twice(nb):
    script = """
        %%ddp --cpus 2
        import argparse, sys
        from torch.distributed import destroy_process_group, init_process_group
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--size", default=2)
            os.environ["MASTER_PORT"] = "12355"
            init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
            total = torch.ones(parser.parse_args().size)
            dist.all_reduce(total)
            print(total.tolist())
            destroy_process_group()
        if __name__ == "__main__":
            main()
            sys.exit(0)
        """
    case_s6 = '%%ddp\ndist.init_process_group("gloo"); dist.barrier(); dist.destroy_process_group()'
    for _ in range(2):
        assert nb.run(script).lines(1) == ["[2.0, 2.0]"]
        nb.run(case_s6)
    assert "SystemExit: 3" in nb.fails("%%ddp\nsys.exit(3)", "RankError").traceback
