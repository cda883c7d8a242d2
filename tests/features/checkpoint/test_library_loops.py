"""Steps in a library's loop give interim checkpoints, and the user's loop around it whole ones."""

import re

import pytest
import twins
from test_loops import WRAP

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

LIBRARY = """
import time
def fit(step, net, opt, X, Y, count):
    for _ in range(count): last = step(net, opt, X[:8], Y[:8]); time.sleep(0.04)
    return last
"""
INSTALL = f"""
os.makedirs("site-packages", exist_ok=True); sys.path.append(os.path.abspath("site-packages"))
with open("site-packages/fitting.py", "w") as file: file.write({LIBRARY!r})
import fitting; del file
"""
FOLDS = f"{WRAP}for fold in range(3): losses.append(fitting.fit(step, net, opt, X, Y, 40))"


def test_the_first_fold_gives_its_models(kernel, ranks):
    folder = twins.killed(kernel, f"--{ranks.kind}s 2", FOLDS.replace("40", "200"), INSTALL)
    twins.begin(kernel, INSTALL, folder)
    assert "no loop of the notebook's" in kernel.fails("%ddp resume", "StateError").traceback
    assert 20 <= kernel.value("int(from_checkpoint['model'][1].num_batches_tracked)") < 200


def test_a_later_fold_goes_on_from_its_start_and_gives_its_models(kernel, ranks):
    two, source = f"--{ranks.kind}s 2", FOLDS.replace("40", "60")
    expected = twins.undisturbed(kernel, two, source, INSTALL)
    twins.begin(kernel, INSTALL, twins.killed(kernel, two, source, INSTALL, step=65), seed=1)
    said = kernel.run("%ddp resume").text
    assert "Going on from step 60" in said
    reached = int(re.search(r"`from_checkpoint` has .* of step (\d+)", said)[1])
    assert reached == kernel.value("int(from_checkpoint['model'][1].num_batches_tracked)") >= 65
    twins.assert_same(kernel, expected)


def test_sigterm_in_a_librarys_loop_saves_the_models(kernel, ranks):
    kernel.run(f"%ddp restart --discard --{ranks.kind}s 2")
    twins.begin(kernel, f"{INSTALL}%config DDP.checkpoint_every = 600")
    source = f"""%%ddp
{WRAP}for fold in range(3): print("under way"); fitting.fit(step, net, opt, X, Y, 10**6)"""
    cell = kernel.wait(kernel.start(source), until="under way")
    twins.time.sleep(2)
    for each in kernel.pool_processes():
        each.terminate()
    assert "brings the models of step" in kernel.wait(cell).traceback


FASTAI = """
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.callback.core import Callback
rows = list(zip(X, Y))
def dying(_): torch.nn.utils.clip_grad_norm_([], 1)
"""
VISION = """
from fastai.vision.all import *
from PIL import Image as Picture
import pandas
for at in range(40):
    if not os.path.exists(name := f"{'ab'[at % 2]}{at}.png"):
        pixels = np.random.RandomState(at).randint(255, size=(12, 12, 3), dtype="B")
        Picture.fromarray(pixels).save(name); del pixels
def loaders(workers):
    return ImageDataLoaders.from_name_func(
        ".", sorted(Path().glob("*.png")), lambda it: it[0], bs=4, num_workers=workers, seed=1,
        item_tfms=RandomResizedCrop(8), batch_tfms=[Flip(), Brightness()],
    )
def small():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))
def records(it):
    return [[*map(float, row)] for row in it.recorder.values], [*map(float, it.recorder.losses)]
random.seed(0); np.random.seed(0); torch.manual_seed(0); model = nn.Identity()
"""  # fmt: skip
NEW = "Learner(loaders(WORKERS), small(), metrics=accuracy, cbs=[Callback(after_batch=dying), CBS])"
LEARNING = {
    "fine-tuning that keeps its best model": ("SaveModelCallback()", 0, """
        learn = NEW; learn.fine_tune(5, 1e-2)
        found = records(learn), learn.model, learn.opt.state_dict()["state"]; del learn
    """),
    "workers, gradients that add up, and a table": ("GradientAccumulation(12), CSVLogger()", 2, """
        learn = NEW; learn.fit_one_cycle(6, 1e-2)
        table = pandas.read_csv("history.csv").drop(columns="time").values
        found = records(learn), learn.model; del learn
    """),
    "folds": ("EarlyStoppingCallback(patience=9)", 0, """
        found = []
        for fold in range(3):
            learn = NEW; learn.fit(2); found.append((records(learn), learn.model))
        del learn
    """),
    "folds that keep their learners": ("", 0, """
        learners = []
        for fold in range(3):
            learn = NEW; learn.fit(1 + fold); learners.append(learn)
        found = [(records(it), it.model, it.get_preds()[0]) for it in learners]; del learn, learners
    """),
    "a rate that an earlier training has found": ("", 0, """
        first = NEW; rate = first.lr_find(num_it=12, show_plot=False, suggest_funcs=()) or 1e-2
        first.fit(1); learn = NEW
        learn.fit_one_cycle(4, rate * first.recorder.values[0][0])
        found = records(first), first.model, records(learn), learn.model; del first, learn
    """),
}  # fmt: skip


@pytest.mark.parametrize("shape", LEARNING)
@pytest.mark.feature("auto")
def test_fastais_learner_goes_on_inside_its_epoch(kernel, ranks, shape):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    callbacks, workers, source = LEARNING[shape]
    new = NEW.replace("CBS", callbacks).replace("WORKERS", str(workers))
    source, step = source.replace("NEW", new), 34 if "lr_find" in source else 20
    twins.assert_resumes_exactly(kernel, f"--auto --{ranks.kind}s 2", source, FASTAI + VISION, step)


def test_a_learner_from_an_earlier_cell_goes_on_unless_its_data_has_changed(kernel, ranks):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    new = NEW.replace("CBS", "MixedPrecision()" * (ranks.kind == "gpu")).replace("WORKERS", "0")
    before, flags = f"{FASTAI}{VISION}learn = {new}", f"--auto --{ranks.kind}s 2"
    source = "learn.fit_one_cycle(6, 1e-2); found = records(learn), learn.model"
    expected = twins.undisturbed(kernel, flags, source, before)
    folder = twins.killed(kernel, flags, source, before)
    twins.begin(kernel, before.replace("seed=1", "seed=2"), folder)
    assert "`learn` has changed" in kernel.fails("%ddp resume", "StateError").traceback
    twins.begin(kernel, before.replace("torch.manual_seed(0)", "torch.manual_seed(1)"), folder)
    assert "Going on from step" in kernel.run("%ddp resume").text
    twins.assert_same(kernel, expected)


@pytest.mark.gpu_pool
def test_a_learner_that_is_distributed_by_hand_goes_on(kernel, ranks):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    source = f"""
        learn = {NEW.replace("CBS", "").replace("WORKERS", "0")}
        with learn.distrib_ctx(sync_bn=False): learn.fit_one_cycle(10, 1e-2)
        found = records(learn), learn.model; del learn
    """
    before = f"{FASTAI}{VISION}import fastai.distributed"
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, before)


def test_a_loop_over_fastais_loader_trains_and_is_not_resumed_in_silence(kernel, ranks):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    source = f"""{WRAP}
batches = DataLoaders.from_dsets(rows, rows, bs=8, num_workers=0, device=device).train
for epoch in range(4):
    for x, y in batches: losses.append(step(net, opt, x + rank, y))"""
    twins.begin(kernel, FASTAI, twins.killed(kernel, f"--{ranks.kind}s 2", source, FASTAI))
    assert "DataLoaderIter` cannot be saved" in kernel.fails("%ddp resume", "StateError").traceback


@pytest.mark.feature("auto")
def test_weights_in_pyros_store_go_on(kernel, ranks):
    pytest.importorskip("pyro", reason="scripts/test_versions.sh libraries runs them")
    source = """
        import pyro, pyro.distributions as D
        net, x = model.to(device).eval(), X[:8].to(device)
        def generate(x):
            shift, scale = (pyro.param(it, x.new_ones(())) for it in ("shift", "scale"))
            pyro.sample("x", D.Normal(net(x) + shift, scale.exp()).to_event(2), obs=x[:, :3])
        adam, elbo = pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO()
        svi = pyro.infer.SVI(generate, lambda x: None, adam, elbo)
        for at in range(30): losses.append(svi.step(x))
        found = [pyro.param(it).item() for it in ("shift", "scale")]; del svi, adam
    """
    twins.assert_resumes_exactly(kernel, f"--auto --{ranks.kind}s 2", source, step=40)
