"""An earlier training is not repeated, though the next one is built on its results."""

import textwrap

import pytest
import twins
from test_frameworks import HUGGING_FACE, LIGHTNING

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

FIT = """
def fit(net, loader, epochs, opt=None):
    opt = opt or torch.optim.Adam([it for it in net.parameters() if it.requires_grad], 0.02)
    for epoch in range(epochs):
        for x, y in loader: losses.append(step(net, opt, x, y))
    return net
@torch.no_grad()
def accuracy(net):
    found = (net.eval()(X.to(device)).argmax(1).cpu() == Y).float().mean()
    return net.train() and found
whole = DataLoader(TensorDataset(X, Y), 16, shuffle=True)
"""
QUIET = "logger=False, enable_progress_bar=False, enable_model_summary=False"
PHASES = {
    "confident predictions become labels": ("", """
        fit(model.to(device), whole, 2)
        with torch.no_grad(): chance, label = model(X.to(device)).softmax(1).cpu().max(1)
        sure = chance > chance.mean()
        loader = DataLoader(TensorDataset(X[sure], label[sure]), 8, True, drop_last=True)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        rates = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, len(loader) * 9)
        for epoch in range(9):
            for x, y in loader: losses.append(step(model, opt, x, y)); rates.step()
    """),
    "pruning by size, in rounds": ("from torch.nn.utils import prune", """
        for round in range(3):
            fit(model.to(device), whole, 2)
            prune.l1_unstructured(model[0], "weight", 0.2)
        prune.remove(model[0], "weight")
    """),
    "a second training only if the first was good": ("", """
        before = accuracy(fit(model.to(device), whole, 2))
        assert len(losses) == 12
        if before > 0.36: fit(model, whole, 5)
        else: fit(model, whole, 6)
    """),
    "the best of three seeds goes on": ("", """
        runs = []
        for seed in range(3):
            torch.manual_seed(seed); net = fit(make().to(device), whole, 1)
            runs.append((accuracy(net).item(), seed, net))
        model = sorted(runs)[-1][2]; others = [runs[0][0], runs[2][0]]
        fit(model, whole, 5)
    """),
    "a teacher's outputs in a table": ("import pandas as pd", """
        teacher = fit(make().to(device), whole, 2).eval()
        with torch.no_grad(): table = pd.DataFrame(teacher(X.to(device)).cpu().numpy())
        soft = torch.tensor(table.values).softmax(1)
        fit(model.to(device), DataLoader(TensorDataset(X, soft), 16), 5)
    """),
    "folds find the number of epochs": ("", """
        def best_epoch(rows):
            net, scores = make().to(device), []
            for epoch in range(3):
                fit(net, [(X[rows], Y[rows])], 1); scores.append(accuracy(net).item())
            return np.argmax(scores) + 1
        found = [best_epoch(torch.arange(96) % 3 != fold) for fold in range(3)]
        fit(model.to(device), whole, sum(found) + 2)
    """),
    "an adapter is merged, and the whole model trains": (HUGGING_FACE + "import peft", """
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"]))
        trainer_of(tuned, 10, learning_rate=0.01).train()
        model = tuned.merge_and_unload().requires_grad_(True); del tuned
        trainer_of(model, 35).train();
    """),
    "Lightning goes on from its best file": (LIGHTNING, f"""
        keeper = L.pytorch.callbacks.ModelCheckpoint("best", save_top_k=1)
        L.Trainer(max_epochs=2, callbacks=[keeper], {QUIET}).fit(model, whole)
        model = Lit.load_from_checkpoint(path := keeper.best_model_path)
        L.Trainer(max_epochs=5, enable_checkpointing=False, {QUIET}).fit(model, whole)
        path = os.path.basename(path), os.path.basename(keeper.best_model_path), os.listdir("best")
        del keeper
    """),
    "Lightning finds its rate": (LIGHTNING + """
Lit.lr, Lit.configure_optimizers = 0.1, lambda self: torch.optim.Adam(self.parameters(), self.lr)
""", f"""
        trainer = L.Trainer(max_epochs=7, enable_checkpointing=False, {QUIET})
        L.pytorch.tuner.Tuner(trainer).lr_find(model, whole, num_training=14)
        trainer.fit(model, whole); rate = model.lr; del trainer
    """),
}  # fmt: skip


@pytest.mark.parametrize("shape", PHASES)
@pytest.mark.feature("auto")
def test_it_ends_as_if_undisturbed(kernel, ranks, shape):
    before, source = PHASES[shape]
    flags = f"--auto --{ranks.kind}s 2"
    twins.assert_resumes_exactly(kernel, flags, textwrap.dedent(source), f"{FIT}{before}")
