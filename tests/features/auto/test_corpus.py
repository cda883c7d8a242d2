"""Notebooks in the shapes that public ones have. The oracle is the same cells with no magic."""

from pathlib import Path

import oracle
import pytest
from simulator import faults

pytestmark = pytest.mark.any_pool

FILES = sorted(Path(__file__).with_name("corpus").glob("*.py"))
CORPUS = {each.stem: each.read_text().split("# %%\n") for each in FILES}
PARTLY_WHOLE = {
    "sparse_recommender": "`Recommender.user`, `Recommender.item`, `Recommender.tags` ran whole",
}
PREDICT_ONE_AT_A_TIME = ("seq2seq_attention", "iterable_stream")
LOSS_IN_SINGLE_PRECISION = ("gpt2_lora",)
QUICK_ON_GPUS = ("cifar_cnn", "dcgan", "wgan_gp", "tiny_gpt", "accumulation", "word_language")
SLOW_ON_GPUS = [name for name in CORPUS if not name.startswith(QUICK_ON_GPUS)]
IN_16_BITS = (
    "cifar_cnn",
    "tiny_gpt",
    "transformer_masks",
    "bert_bi_encoder",
    "domain_adaptation",
    "swa",
)
COMPILE = """
for _each in list(globals().values()):
    if isinstance(_each, torch.nn.Module) and [*_each.parameters()]:
        _each.compile(backend="aot_eager")
"""


def cells_of(name):
    before, source = CORPUS[name]
    if faults.is_simulated():  # it has neither cuDNN's recurrent kernels nor sparse tensors
        has_cudnn = not any(each in before for each in ("LSTM", "GRU"))
        before = f"torch.backends.cudnn.enabled = {has_cudnn}\n{before}"
        before = "where = 'cpu'\n" * ("sparse=True" in before) + before
    return before, source


def check(nb, ranks, name, first="", **options):
    before, source = cells_of(name)
    tolerance = 1e-5 if name in LOSS_IN_SINGLE_PRECISION else 1e-8
    found = oracle.run_both(
        nb, ranks, before, first + source, tolerance, counts=not first, **options
    )
    summary = [it for it in found.cell.text.splitlines() if it.startswith("[ddp] --auto")][-1]
    assert f"split among {ranks.count} ranks" in summary
    assert ("of weights sharded" in summary) == ("flags" in options)
    assert summary.partition("; ")[2] == PARTLY_WHOLE.get(name, "")
    if not first:  # the hook that counts would break the graphs
        # A batch may not divide evenly, and a short one stays whole.
        most = 0.8 if name in PARTLY_WHOLE else 1 / ranks.count + 0.35
        has_short_inference = name in PREDICT_ONE_AT_A_TIME or ranks.count > 2
        assert max(found.shares[-1:] if has_short_inference else found.shares) < most, found.shares


def test_it_has_forty_notebooks_of_which_a_tenth_may_run_partly_whole():
    assert len(CORPUS) >= 40 and len(PARTLY_WHOLE) <= len(CORPUS) / 10


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.slow(*SLOW_ON_GPUS[::2])
@pytest.mark.slow_on_gpus(*SLOW_ON_GPUS, "word_language")
def test_it_is_equal_and_divided(auto_notebook, ranks, name):
    check(auto_notebook, ranks, name)


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.slow
def test_when_every_output_waits_to_be_joined(auto_notebook, ranks, name):
    check(auto_notebook, ranks, name, lazy=True)


@pytest.mark.parametrize("name", IN_16_BITS)
@pytest.mark.slow(*IN_16_BITS[1:])
def test_under_autocast_it_agrees_as_far_as_16_bits_do(auto_notebook, ranks, name):
    gap = oracle.gap_in_16_bits(auto_notebook, ranks, *cells_of(name))
    assert 0 <= gap < 0.1


@pytest.mark.parametrize("name", [it for it in CORPUS if it != "pinn_heat"])  # torch cannot
@pytest.mark.slow
@pytest.mark.timeout(400)
def test_compiled(auto_notebook, ranks, name):
    for magic in "", f"%%ddp {ranks.flag}\n":
        auto_notebook.run(f"{magic}torch.compiler.reset(); __import__('gc').collect();")
    check(auto_notebook, ranks, name, first=COMPILE)


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.slow
def test_on_three_ranks(auto_notebook, ranks, name):
    check(auto_notebook, ranks._replace(count=3), name)


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.slow(*(name for name in CORPUS if name not in ("tiny_gpt", "dcgan")))
@pytest.mark.slow_on_gpus("dcgan")
def test_sharded(auto_notebook, ranks, name):
    check(auto_notebook, ranks, name, flags="--shard")
