"""Our patches change nothing that others compute: one rank gives an ordinary cell's values."""

import inspect

import other_peoples_code
import pytest
from notebook_driver import Notebook

from nb_ddp.compat import machine
from nb_ddp.features.auto.kernel import LEFT_ALONE

pytestmark = pytest.mark.any_pool
# The plain cell is last, since it must find nothing left of the others.
# `--auto` has nothing to do for a lone rank, so there are two. The values are rank 0's.
ON_CPUS = ["--gpus 2", "--auto --gpus 2", "--auto --cpus 2", "--cpus 2"]
ON_GPUS = ["--auto --gpus 2", "--gpus 2"]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, ranks):
    environment = {"OMP_NUM_THREADS": "1"}  # so that sums have one order
    if ranks.kind == "cpu" and machine.snapshot().cards:
        pytest.skip("a rehearsal needs a machine with no GPU")
    made = Notebook(tmp_path_factory.mktemp("values"), env=environment)
    made.run(inspect.getsource(other_peoples_code))
    yield made
    made.close()


def but_for_rounding(value):
    """A split call adds its numbers up in another order."""
    if isinstance(value, dict):
        return {key: but_for_rounding(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(but_for_rounding, value))
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", other_peoples_code.CASES)
@pytest.mark.slow(
    "compiled_by", "pretrained_chat", "pretrained_onto", "pretrained_speech", "pretrained_vision"
)
@pytest.mark.slow_on_gpus
def test_one_rank_gives_the_same(notebook, ranks, name):
    notebook.run(f"expected = outcome({name}, {ranks.device_type!r})", deadline=400)
    expected = notebook.value("expected")
    # Under `--auto`, a compiled function that is no module's `forward` makes no graph.
    under_auto = [expected[0], 0, *expected[2:]] if name == "compiled" else expected
    for flags in ON_GPUS if ranks.kind == "gpu" else ON_CPUS:
        gpu = "cuda" if "--gpus" in flags else "cpu"
        source = f"%%ddp {flags} --out seen\nseen = outcome({name}, {gpu!r})"
        cell = notebook.run(source, deadline=400)
        assert LEFT_ALONE not in cell.text and "back: seen" in cell.text, cell.text
        seen = notebook.value("globals().pop('seen')")
        if "--auto" in flags:
            assert seen == but_for_rounding(under_auto), flags
        else:
            assert seen == expected, flags


def test_looking_at_a_ranks_stack_does_not_disturb_a_trace(nb):
    nb.run("""
        %%ddp --ranks 0
        import threading, time
        from nb_ddp.rank import stacks
        class Counting(nn.Module):
            def forward(self, x):
                for _ in range(20): x = x + torch.arange(3)
                return x
        def export_while_watched():
            is_over = threading.Event()
            def look():
                while not is_over.is_set():
                    stacks.of_main_thread(); time.sleep(0.002); stacks.give_back()
            threading.Thread(target=look).start()
            try:
                x = torch.zeros(3)
                programs = [torch.export.export(Counting(), (x,), strict=False) for _ in range(8)]
            finally:
                is_over.set()
            return [each.module()(x).tolist() for each in programs]
        seen = export_while_watched()
    """)
    assert nb.value("seen") == [[0, 20, 40]] * 8


def test_a_warning_names_no_line_of_ours(nb):
    nb.run("""
        import warnings
        class Rows(Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): warnings.warn("fetched", stacklevel=4); return index
    """)
    said = nb.run("%%ddp\nlist(DataLoader(Rows()));").text
    assert "UserWarning: fetched" in said and "nb_ddp/rank" not in said
