"""The notebooks of `--auto`'s corpus, killed and resumed. The oracle is an undisturbed run."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.any_pool, pytest.mark.slow, pytest.mark.feature("auto")]

AUTO = Path(__file__).parent.parent / "auto"
CORPUS = {it.stem: it.read_text().split("# %%\n") for it in sorted(AUTO.glob("corpus/*.py"))}
del CORPUS["lbfgs_calibration"]  # it has only three steps


def begin(nb, ranks, name, folder, step=None):
    where = "cuda:0" if ranks.kind == "gpu" and "sparse=True" not in CORPUS[name][0] else "cpu"
    nb.run(f"%%ddp --{ranks.kind}s 2 --fresh --discard\ntwins.die_after({step}, 9)" * bool(step))
    nb.clear()
    nb.run(f"""
        sys.path.append({str(AUTO)!r}); import oracle; os.chdir({str(folder)!r}); where = {where!r}
        torch.manual_seed(0), np.random.seed(0), random.seed(0); del twins
        torch.backends.cudnn.enabled = False; torch.set_default_dtype(torch.float64)
    """)
    nb.run(CORPUS[name][0])


@pytest.mark.parametrize("name", CORPUS)
def test_it_ends_as_if_undisturbed(kernel, ranks, name, tmp_path_factory):
    source = f"%%ddp --auto --{ranks.kind}s 2\n{CORPUS[name][1]}"
    kernel.clear()
    begin(kernel, ranks, name, tmp_path_factory.mktemp("undisturbed"))
    kernel.run("%config DDP.checkpoint_every = 0"), kernel.run(source)
    kernel.run("oracle.note(globals()); import twins")
    begin(kernel, ranks, name, folder := tmp_path_factory.mktemp("killed"), step=3)
    failed = kernel.fails(source, "RankError")
    assert "goes on from the checkpoint" in failed.traceback, failed.traceback
    begin(kernel, ranks, name, folder)
    cell = kernel.run("%ddp resume")
    assert "Not in the checkpoint" not in cell.text and not cell.warnings, cell.text
    assert kernel.value("oracle.compare(globals(), 0)") == []
