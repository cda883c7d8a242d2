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
LEARNING = """
for fold in range(2):
    batches = DataLoaders.from_dsets(rows[:80], rows[80:], bs=8, num_workers=0, device=device)
    learn = Learner(batches, make(), CrossEntropyLossFlat(), cbs=[Callback(after_batch=dying)])
    learn.fit(30)
"""


@pytest.mark.feature("auto")
def test_fastais_own_optimizer_ends_no_step_and_is_saved_too(kernel, ranks):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    folder = twins.killed(kernel, f"--auto --{ranks.kind}s 2", LEARNING, FASTAI)
    twins.begin(kernel, FASTAI, folder)
    assert "`learn.opt`" in kernel.fails("%ddp resume", "StateError").traceback
    kernel.run("net, opt = from_checkpoint['learn.model'], from_checkpoint['learn.opt']")
    assert kernel.value("opt.state[net[0].weight]['step']") >= 19


def test_a_loop_over_fastais_loader_trains_and_is_not_resumed_in_silence(kernel, ranks):
    pytest.importorskip("fastai", reason="scripts/test_versions.sh libraries runs them")
    source = f"""{WRAP}
batches = DataLoaders.from_dsets(rows, rows, bs=8, num_workers=0, device=device).train
for epoch in range(4):
    for x, y in batches: losses.append(step(net, opt, x + rank, y))"""
    twins.begin(kernel, FASTAI, twins.killed(kernel, f"--{ranks.kind}s 2", source, FASTAI))
    assert "DataLoaderIter` cannot be saved" in kernel.fails("%ddp resume", "StateError").traceback
