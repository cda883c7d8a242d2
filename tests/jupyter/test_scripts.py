"""Scripts on the ranks, and models that stay behind."""

import textwrap

import pytest

TRAIN = """
    import argparse, os, sys, torch, torch.distributed as dist
    from helper import Net

    def main(lr):
        dist.init_process_group()
        device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
        net = torch.nn.parallel.DistributedDataParallel(Net(1, 1).to(device))
        torch.nn.init.zeros_(net.module.weight)
        net(torch.full((1, 1), 1.0 + dist.get_rank(), device=device)).sum().backward()
        torch.optim.SGD(net.parameters(), lr).step()
        dist.destroy_process_group()

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        args = parser.parse_args()
        facts = (sys.argv[0], os.path.basename(__file__), os.path.basename(sys.path[0]))
        main(args.lr)
    """


def write(nb, name, source):
    (nb.folder / name).parent.mkdir(exist_ok=True)
    (nb.folder / name).write_text(textwrap.dedent(source))


@pytest.mark.any_pool
def test_a_script_runs_twice_and_its_globals_and_its_model_come_back(nb, ranks):
    write(nb, "job/helper.py", "import torch\nclass Net(torch.nn.Linear): pass")
    write(nb, "job/train.py", TRAIN)
    for lr, name in ((2, "model"), (4, "trained_model")):
        cell = nb.run(f"%ddp run {ranks.flag} job/train.py --lr {lr}")
        assert "the trained Net is not in any variable that came back" in cell.text
        assert nb.value("args.lr, facts") == (lr, ("job/train.py", "train.py", "job"))
        assert f"the trained model as `{name}`" in nb.run("%ddp pull").text
        assert nb.value(f"{name}.weight.item()") == -lr * (ranks.count + 1) / 2
    assert nb.on_ranks("__import__('sys').argv, '__file__' in dir()")[0] == ([""], False)
    assert "Nothing was newer" in nb.run("%ddp pull").text


def test_edits_modules_and_run_inside_a_cell(nb):
    for folder in ("one", "two"):
        write(nb, f"{folder}/utils.py", f"NAME = {folder!r}")
        write(nb, f"{folder}/__main__.py", "import sys\nprint(__package__, sys.argv[1:])")
        write(nb, f"{folder}/show it.py", "\ufeffimport utils\r\nprint(utils.NAME)\r\n")
        assert nb.run(f"%ddp run '{folder}/show it.py'").lines(1) == [folder]
    write(nb, "two/utils.py", "NAME = 'edited'")
    write(nb, "two/show it.py", "import utils\nprint(utils.NAME * 2)\nraise SystemExit")
    assert nb.run("%ddp run 'two/show it.py'").lines(1) == ["editededited"]
    assert nb.run("%ddp run --ranks 1 -m one a --gpus 9").lines(1) == ["one ['a', '--gpus', '9']"]
    nb.run("size = 3")
    cell = nb.run("%%ddp\n%run -m two {size} $rank\nsys.argv = ['leak']")
    assert cell.lines(1) == ["two ['3', '1']"] and nb.on_ranks("sys.argv") == [[""]] * 2


def test_a_scripts_faults_are_named(nb):
    write(nb, "hangs.py", "import torch.distributed as d\nif d.get_rank():\n  d.barrier()")
    assert "hangs.py, line 3: d.barrier()" in nb.fails("%ddp run hangs.py", "HangError").traceback
    write(nb, "spawns.py", "import torch.multiprocessing as mp\nmp.spawn(print, nprocs=2)")
    assert "use `!python spawns.py`" in nb.fails("%ddp run spawns.py", "RankError").traceback
    write(nb, "typo.py", "\nfor")
    assert 'typo.py", line 2' in nb.fails("%ddp run typo.py", "RankError").traceback
    assert "no file absent.py" in nb.fails("%ddp run absent.py", "UsageError").text
    assert "takes a script" in nb.fails("%ddp run --cpus 2", "UsageError").text
    assert "No module named absent" in nb.fails("%ddp run -m absent", "RankError").traceback


def test_hydra_twice(nb):
    pytest.importorskip("hydra")
    write(nb, "app/config.yaml", "lr: 1")
    source = """
        import hydra
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(config): print("lr", config.lr)
        main()
        """
    write(nb, "app/app.py", source)
    for lr in (2, 3):
        run = f"%ddp run app/app.py lr={lr} hydra/job_logging=none hydra/hydra_logging=none"
        assert nb.run(run).lines(1) == [f"lr {lr}"]


def test_any_part_can_be_pulled_and_no_variable_is_overwritten(nb):
    nb.run("mine = nn.Linear(1, 1); scores = 'taken'")
    cell = nb.run("""
        %%ddp
        import threading, types
        learner = types.SimpleNamespace(lock=threading.Lock(), mine=mine)
        learner.model, learner.scores = DDP(nn.Linear(2, 3)), {"a b": [rank + 7]}
        """)
    assert "ordinary cells can use it, and `learner.model` too" in cell.text
    said = nb.run(
        "%ddp pull learner.model, learner.scores learner.scores['a b'][0] learner.mine"
    ).text
    assert "learner.scores as `learner_scores`" in said and "learner.mine as `mine`" in said
    found = "model.out_features, scores, learner_scores, learner_scores_a_b_0"
    assert nb.value(found) == (3, "taken", {"a b": [7]}, 7)
    assert "as `model`" in nb.run("%ddp pull learner.model").text
    assert "cannot be pickled" in nb.fails("%ddp pull learner.lock", "StateError").traceback
    assert "no attribute 'typo'" in nb.fails("%ddp pull learner.typo", "RankError").traceback
    assert "takes names" in nb.fails("%ddp pull learner.fit()", "UsageError").text


def test_ordinary_cells_get_hints_for_what_stayed(nb):
    nb.run("%%ddp\ndevice = 'cpu'; model = DDP(nn.Linear(1, 1)); saved = model.state_dict()")
    assert "has its own `device`" in nb.fails("torch.ones(1).to(device)", "NameError").text
    assert "drop `.module`" in nb.fails("model.module", "AttributeError").text
    assert "removeprefix" in nb.fails("model.load_state_dict(saved)", "RuntimeError").text


def test_gpu_code_rehearses_and_only_in_a_rehearsal(nb):
    from nb_ddp.compat import machine

    if machine.snapshot().cards:
        pytest.skip("this machine has a GPU")
    source = """
        torch.cuda.set_device(local_rank)
        net = DDP(nn.Linear(2, 1).cuda().to(local_rank), device_ids=[rank], output_device=rank)
        x = torch.ones(1, 2, device=f"cuda:{rank}").cuda(non_blocking=True).to("cuda", torch.float)
        net(x.to(torch.device("cuda", local_rank)).to(torch.cuda.current_device())).sum().backward()
        torch.cuda.synchronize(); torch.cuda.empty_cache(); dist.barrier(device_ids=[local_rank])
        """
    source = textwrap.dedent(source)
    nb.run(f"%%ddp --gpus 2{source}")
    again = nb.run(f"%%ddp{source}").text
    assert "REHEARSAL" in again and "no GPU" not in again
    assert nb.value("net.weight.grad.tolist()") == [[1, 1]]
    compiled = """
        %%ddp
        from torch import zeros
        def grow(x: torch.Tensor): return x.to(x.device) + torch.ones(2, device=x.device)
        both = torch.jit.script(grow), torch.compile(grow, backend="eager")
        [each(zeros(2)).tolist() for each in both]
        """
    assert nb.run(compiled).result == "[[1.0, 1.0], [1.0, 1.0]]" and nb.value(
        "zeros is torch.zeros"
    )
    hang = nb.fails(f"%%ddp{source}if rank: net(x).sum().backward()", "HangError")
    assert "line 7: if rank" in hang.traceback
    assert "and nothing else" in nb.fails("%%ddp\ntorch.cuda.Stream()", "RankError").traceback
    assert "no GPU" in nb.fails(f"%%ddp --cpus 2{source}", "RankError").traceback


@pytest.mark.any_pool
@pytest.mark.parametrize(
    "muting", ["builtins.print = lambda *_, **__: None", "sys.stdout = io.StringIO()"]
)
def test_a_script_mutes_ranks_until_it_ends_and_a_cell_that_does_is_named(nb, ranks, muting):
    source = f"import builtins, io, os, sys\nif os.environ['RANK'] != '0': {muting}\nprint('said')"
    write(nb, "quiet.py", source)
    assert nb.run("%ddp run --plain quiet.py").lines(1) == []
    later = nb.run("%%ddp --plain\nprint('later')")
    assert later.lines(1) == ["later"] and "has replaced" not in later.text

    try:
        nb.run(f"%%ddp --plain\n{source}")
        assert f"has replaced `{muting.split()[0]}`" in nb.run("%%ddp --plain\nprint(1)").text
    finally:
        nb.run("%ddp restart")


def test_an_edit_reaches_the_modules_that_have_copied_its_values(nb):
    (nb.folder / "derived.py").write_text("from rates import LR\nDOUBLE = 2 * LR")
    script = "from rates import LR\nfrom derived import DOUBLE\nprint(LR, DOUBLE)"
    (nb.folder / "uses_rates.py").write_text(script)
    for rate in 1, 2, 3:
        (nb.folder / "rates.py").write_text(f"LR = {rate}")
        assert nb.run("%ddp run uses_rates.py").lines(1) == [f"{rate} {2 * rate}"]


def test_another_release_on_the_ranks_is_named(new_notebook):
    nb = new_notebook()
    (folder := nb.folder / "site-packages").mkdir()
    (folder / "upgraded.py").write_text("__version__ = '1.0'")
    nb.run(f"import sys; sys.path.append({str(folder)!r}); import upgraded")
    (folder / "upgraded.py").write_text("__version__ = '2.0.1'")
    (warning,) = nb.run("%%ddp --cpus 2\nupgraded;").warnings
    assert "upgraded 1.0, and the ranks 2.0.1" in warning
    assert not nb.run("%%ddp\nupgraded;").warnings
