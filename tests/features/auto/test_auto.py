"""`--auto`. The oracle is the same cell in the kernel, with no magic."""

import textwrap

import pytest
from notebook_driver import Notebook

pytestmark = pytest.mark.any_pool

BEFORE = """
import copy, random, numpy as np, torch.nn.functional as F
from torch.utils.data import TensorDataset
torch.manual_seed(0); random.seed(0); np.random.seed(0)
X, Y = torch.randn(49, 6).double(), torch.randint(3, (49,))
train, val = TensorDataset(X, Y), TensorDataset(X[:11] + 1, Y[:11])
loader, val_loader = DataLoader(train, 8, shuffle=True), DataLoader(val, 4)
def make(*middle):
    return nn.Sequential(nn.Linear(6, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).double()
model = make()
def sgd(net): return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
def fit(net, opt, loader, loss=F.cross_entropy, epochs=2):
    for epoch in range(epochs):
        for x, y in loader:
            opt.zero_grad()
            loss(net(x.to(where)), y.to(where)).backward()
            opt.step()
extra = None
"""
STATE = "copy.deepcopy([model.state_dict(), opt.state_dict()['state'], extra, torch.rand(1)])"
SAME = {
    "validation, schedulers, clipping, early stopping, BatchNorm and a checkpoint": """
        model = make(nn.BatchNorm1d(5)).to(where)
        opt = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, threshold=0.1)
        extra, best = [], 9
        for epoch in range(20):
            model.train()
            for x, y in loader:
                if len(x) == 1: continue
                opt.zero_grad()
                F.cross_entropy(model(x.to(where)), y.to(where)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                opt.step()
            model.eval()
            total = 0
            for x, y in val_loader:
                with torch.no_grad():
                    out = model(x.to(where))
                total += F.cross_entropy(out, y.to(where), reduction="sum").item()
            extra.append(total / len(val))
            plateau.step(extra[-1])
            if extra[-1] < best:
                best = extra[-1]
                torch.save(model.state_dict(), "best.pt")
            if opt.param_groups[0]["lr"] < 1e-4: break
        model.load_state_dict(torch.load("best.pt"))
        """,
    "a function, and a last batch of one": "opt = sgd(model.to(where)); fit(model, opt, loader)",
    "accumulation, a frozen layer and workers": """
        model.to(where)[0].requires_grad_(False)
        opt = sgd(model)
        own = DataLoader(train, 7, shuffle=True, num_workers=1, persistent_workers=True)
        for epoch in range(3):
            model[0].requires_grad_(epoch == 2)
            for i, (x, y) in enumerate(own):
                (F.cross_entropy(model(x.to(where)), y.to(where)) / 3).backward()
                if i % 3 == 2: opt.step(); opt.zero_grad()
            opt.step(); opt.zero_grad()
        del own
        """,
    "two optimizers": """
        critic = nn.Linear(3, 1).double().to(where)
        opt, other = sgd(model.to(where)), sgd(critic)
        for x, y in loader:
            made = model(x.to(where))
            other.zero_grad()
            (critic(made.detach()).mean() + critic(x[:, :3].to(where)).square().mean()).backward()
            other.step()
            opt.zero_grad(); critic(made).square().mean().backward(); opt.step()
        extra = critic.state_dict()
        """,
    "a summed loss": """
        opt = sgd(model.to(where))
        fit(model, opt, loader, nn.CrossEntropyLoss(reduction="sum"), epochs=1)
        """,
    "class weights": """
        opt = sgd(model.to(where))
        fit(model, opt, loader, nn.CrossEntropyLoss(torch.tensor([1., 5, 2]).double().to(where)))
        """,
    "dict batches of tokens, with the loss in the model": """
        class Tagger(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
            def forward(self, ids, labels):
                return F.cross_entropy(self.head(self.embed(ids)).flatten(0, 1), labels.flatten())
        def collate(rows):
            pad = lambda value: nn.utils.rnn.pad_sequence(rows, True, value)
            return {"ids": pad(0), "labels": pad(-100)}
        rows = [torch.randint(9, (random.randint(1, 9),)) for _ in range(45)]
        model = Tagger().double().to(where)
        opt = sgd(model)
        for batch in DataLoader(rows, 10, shuffle=True, collate_fn=collate):
            opt.zero_grad()
            model(**{k: v.to(where) for k, v in batch.items()}).backward()
            opt.step()
        """,
    "a compiled model": """
        model = make(nn.BatchNorm1d(5)).to(where)
        opt = sgd(model)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        fit(compiled, opt, DataLoader(train, 10))
        """,
    "a scaler": """
        opt = sgd(model.to(where))
        scaler = torch.amp.GradScaler(torch.device(where).type)
        for x, y in DataLoader(train, 10):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x.to(where)), y.to(where))).backward()
            scaler.unscale_(opt); scaler.step(opt); scaler.update()
        """,
    "a model for each rate, and a step that breaks off": """
        extra = []
        for rate in (0.1, 0.3):
            model = make().to(where)
            opt = torch.optim.SGD(model.parameters(), rate)
            for step, (x, y) in enumerate(loader):
                if step == 4: break
                opt.zero_grad(); F.cross_entropy(model(x.to(where)), y.to(where)).backward()
                opt.step()
            extra.append(model.state_dict())
        """,
    "phases in one loop, and an evaluation on the training set": """
        opt, extra = sgd(model.to(where)), []
        for phase, data in [("train", loader), ("val", val_loader), ("val", loader)] * 2:
            model.train(phase == "train")
            right = 0
            for x, y in data:
                with torch.set_grad_enabled(phase == "train"):
                    out = model(x.to(where))
                    if phase == "train":
                        opt.zero_grad(); F.cross_entropy(out, y.to(where)).backward(); opt.step()
                right += (out.argmax(1).cpu() == y).sum().item()
            extra += [right] * (phase == "val")
        """,
    "a head that only some samples use": """
        class Routed(nn.Module):
            def __init__(self):
                super().__init__()
                self.main, self.rare, self.never = make(), make(), make()
            def forward(self, x):
                out, chosen = self.main(x), x[:, 0] > 1.2
                return out + self.rare(x) * chosen[:, None] if chosen.any() else out
        model = Routed().to(where)
        opt = sgd(model); fit(model, opt, loader)
        """,
}
LOOP = "for x, y in loader:\n    x, y = x.to(where), y.to(where); opt.zero_grad()\n"
REFUSED = {
    "contrastive": (
        "z = model(x); F.cross_entropy(z @ z.T, torch.arange(len(x), device=where)).backward()",
        "depends on the other samples",
    ),
    "a mean over a mask": (
        "mask = x[:, :3].exp(); ((model(x).square() * mask).sum() / mask.sum()).backward()",
        "not a mean over the samples",
    ),
    "a sum and a penalty": (
        "(model(x).square().sum() + model[0].weight.square().sum()).backward()",
        "a term of the weights alone",
    ),
    "statistics by hand": ("model(x - x.mean(0)).square().mean().backward()", "rest of its batch"),
    "short batches are skipped": (
        "if len(x) < 8: continue\n    model(x).square().mean().backward()",
        "`drop_last=True`",
    ),
    "a fixed batch size": ("model(x.view(8, 6)).square().mean().backward()", "this batch of 8"),
}


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    """Its own, for the oracle's optimizers start CUDA in the kernel."""
    notebook = Notebook(tmp_path_factory.mktemp("auto"))
    yield notebook
    notebook.close()


def on(nb, ranks, source, flags=""):
    where = "cuda:0" if ranks.kind == "gpu" else "cpu"
    nb.run(f"{BEFORE}\nwhere = {where!r}")
    return nb.attempt(f"%%ddp --auto {flags}\n{textwrap.dedent(source)}")


def expect_the_same(nb, ranks, source, flags=""):
    nb.run(f"{BEFORE}\nwhere = 'cpu'\n{textwrap.dedent(source)}\n_expected = {STATE}")
    cell = on(nb, ranks, source, flags)
    assert cell.error is None and cell.warnings == [], cell.text + cell.traceback
    assert "batches split among" in cell.text and "NOT" not in cell.text
    nb.run(f"torch.testing.assert_close({STATE}, _expected, atol=1e-9, rtol=1e-7)")


@pytest.mark.parametrize("case", SAME)
@pytest.mark.slow("a compiled")
def test_it_gives_what_one_device_gives(nb, ranks, case):
    expect_the_same(nb, ranks, SAME[case])


def test_under_autocast_it_agrees_as_far_as_16_bits_do(nb, ranks):
    source = """
        start = copy.deepcopy(model.float().state_dict())
        opt = sgd(model.to(where))
        for x, y in loader:
            with torch.autocast(torch.device(where).type, torch.bfloat16):
                loss = F.cross_entropy(model(x.float().to(where)), y.to(where))
            opt.zero_grad(); loss.backward(); opt.step()
        moved = torch.cat([(it.cpu() - start[k]).flatten() for k, it in model.state_dict().items()])
        """
    nb.run(f"{BEFORE}\nwhere = 'cpu'\n{textwrap.dedent(source)}\n_expected = moved")
    assert "batches split among" in on(nb, ranks, source).text
    assert nb.value("float((moved - _expected).norm() / _expected.norm())") < 0.02


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.slow
def test_on_more_ranks(new_notebook, ranks, count):
    nb = new_notebook()
    for source in SAME.values():
        expect_the_same(nb, ranks, source, f"--{ranks.kind}s {count}")


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_no_mean_is_refused_before_it_harms(nb, ranks, case):
    step, words = REFUSED[case]
    source = f"opt = sgd(model.to(where))\n{LOOP}    {step}\n    opt.step()"
    nb.run(
        f"{BEFORE}\nwhere = 'cpu'\n{source}; break\n_expected = copy.deepcopy(model.state_dict())"
    )
    cell = on(nb, ranks, source)
    assert cell.error == "RankError" and words in cell.traceback, cell.text + cell.traceback
    nb.run("torch.testing.assert_close(model.state_dict(), _expected)")


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ("itertools.islice(itertools.cycle(loader), 20)", "straight from a DataLoader"),
        ("(first for first, _ in itertools.pairwise(loader))", "several batches before"),
        ("(first for first, _ in zip(loader, DataLoader(train, 8)))", "two DataLoaders"),
    ],
)
def test_a_step_whose_batch_is_not_known_is_refused(nb, ranks, batches, words):
    cell = on(nb, ranks, f"import itertools\nfit(model.to(where), sgd(model), {batches}, epochs=1)")
    assert words in cell.traceback and "half applied" not in cell.text


def test_a_backward_pass_that_only_a_part_takes_is_refused(nb, ranks):
    skips = "if next(count) and len(x) == 8: continue"
    step = "F.cross_entropy(model(x), y).backward(); opt.step()"
    start = "opt, count = sgd(model.to(where)), iter(range(99))"
    assert (
        "half a batch but not" in on(nb, ranks, f"{start}\n{LOOP}    {skips}\n    {step}").traceback
    )


def test_gradients_that_are_set_by_hand_are_refused(nb, ranks):
    step = "model[0].bias.grad, = torch.autograd.grad(model(x).mean(), model[0].bias); opt.step()"
    cell = on(nb, ranks, f"opt = sgd(model.to(where))\n{LOOP}    {step}")
    assert "`torch.autograd.grad`" in cell.traceback


def test_a_break_on_the_training_loss_is_explained(nb, ranks):
    step = "F.cross_entropy(model(x), y).backward(); opt.step(); seen += 1"
    leaves = "if seen > 2 and x[0, 0] > 0.5: break"
    cell = on(nb, ranks, f"opt, seen = sgd(model.to(where)), 0\n{LOOP}    {step}\n    {leaves}")
    assert cell.error == "HangError" and "Under --auto" in cell.traceback, cell.traceback


def test_it_runs_in_the_background_and_can_be_peeked_at(nb, ranks):
    on(nb, ranks, "fit(model.to(where), sgd(model), loader, epochs=10**9)", "--background")
    looks = "[nb_ddp.peek('model').cpu().state_dict() for _ in range(2)]"
    nb.run(f"first, second = {looks}")
    assert nb.value("[key for key in first if torch.equal(first[key], second[key])]") == []
    nb.run("%ddp cancel")
    assert len(set(map(str, nb.on_ranks("[it.tolist() for it in model.parameters()]")))) == 1


def test_batches_cut_by_hand_are_refused(nb, ranks):
    source = "opt = sgd(model.to(where)); fit(model, opt, zip(X.split(8), Y.split(8)))"
    assert "did not come straight from a DataLoader" in on(nb, ranks, source).traceback
    nb.run("torch.manual_seed(0); torch.randn(49, 6); torch.randint(3, (49,))")
    nb.run("torch.testing.assert_close(model.state_dict(), make().state_dict())")


def test_each_rank_loads_its_part_and_draws_its_own_noise(nb, ranks):
    cell = on(
        nb,
        ranks,
        """
        class Counted(Dataset):
            def __len__(self): return 48
            def __getitem__(self, index): loaded.append(index); return train[index]
        loaded, noise, running = [], [], 0
        model = make(nn.Dropout(0.5)).to(where)
        opt, own = sgd(model), DataLoader(Counted(), 12, shuffle=True)
        for epoch in range(2):
            loaded.clear()
            for x, y in own:
                with torch.autocast(torch.device(where).type, torch.bfloat16):
                    loss = F.cross_entropy(model.float()(x.float().to(where)), y.to(where))
                opt.zero_grad(); loss.backward(); opt.step()
                running += loss.item()
                noise.append(F.dropout(torch.ones(64, device=where)).tolist())
        """,
    )
    assert cell.error is None and cell.warnings == [], cell.text + cell.traceback
    assert "checked to be a mean" in cell.text
    assert "running" in cell.text.partition("only rank 0's part of the training batches")[2]
    parts = nb.on_ranks("loaded")
    assert sorted(index for part in parts for index in part) == list(range(48))
    assert len(parts[0]) == 48 // ranks.count
    assert len({str(each) for each in nb.on_ranks("noise[-1]")}) == ranks.count


def test_a_check_that_cannot_be_made_is_told(nb, ranks):
    # In twelve numbers of pure noise, a mean looks like a sum for some seeds, and is refused.
    step = "F.mse_loss(model(x), 5 + torch.randn(3, len(x), device=where).T.double()).backward()"
    cell = on(nb, ranks, f"opt = sgd(model.to(where))\n{LOOP}    {step}\n    opt.step()")
    assert "could not check" in "".join(cell.warnings), cell.text + cell.traceback
    assert "NOT checked" in cell.text


def test_distributed_code_is_left_alone(nb, ranks):
    nb.run("""
        def distributed():
            net = DDP(model.to(device))
            own = DataLoader(train, 4, sampler=DistributedSampler(train))
            for x, y in own:
                sizes.append(len(x)); net(x.to(device)).sum().backward()
        sizes = []
    """)
    cell = on(nb, ranks, "distributed()")
    assert "left alone" in cell.text and nb.value("sizes[:3]") == [4] * 3, cell.traceback
    assert "left alone" in on(nb, ranks, "net = DDP(model.to(device))").text
    assert "--auto" in nb.fails("%ddp export", "UsageError").text


def test_an_interrupt_leaves_equal_replicas_that_train_on(nb, ranks):
    where = "cuda" if ranks.kind == "gpu" else "cpu"
    nb.run(f"{BEFORE}\nwhere = {where!r}")
    source = "%%ddp --auto\nopt = sgd(model.to(where)); fit(model, opt, loader); print('on')\n"
    cell = nb.wait(nb.start(source + "fit(model, opt, loader, epochs=10**9)"), until="on")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"
    weights = "[p.tolist() for p in model.parameters()]"
    assert nb.on_ranks(weights) == [nb.value(weights)] * ranks.count
    assert nb.run(source).warnings == []


def test_a_break_is_seen_at_once_though_the_stack_is_being_looked_at(nb, ranks):
    source = """
        from nb_ddp.rank import stacks
        import os, threading, time
        class Watched(TensorDataset):
            def __getitem__(self, index):
                if os.environ.get("RANK") == "1" and step == 3:
                    taken = threading.Event()
                    def look():
                        stacks.of_main_thread(); taken.set(); time.sleep(0.05); stacks.give_back()
                    threading.Thread(target=look).start(); taken.wait()
                return super().__getitem__(index)
        for _ in range(2):
            model, step = make().to(where), 0
            opt = sgd(model)
            for step, (x, y) in enumerate(DataLoader(Watched(X, Y), 8, shuffle=True)):
                if step == 4: break
                opt.zero_grad(); F.cross_entropy(model(x.to(where)), y.to(where)).backward()
                opt.step()
    """
    expect_the_same(nb, ranks, source)


def test_a_model_that_an_earlier_cell_compiled_as_a_whole_graph_trains(nb, ranks):
    made = "model = make(nn.BatchNorm1d(5)); opt = sgd(model)"
    training = "fit(compiled.to(where), opt, DataLoader(train, 10))"
    nb.run(f"{BEFORE}\n{made}\nwhere, compiled = 'cpu', model\n{training}\n_expected = model")
    nb.run(f"{BEFORE}\n{made}\ncompiled = torch.compile(model, backend='eager', fullgraph=True)")
    cell = nb.run(f"%%ddp --auto\nwhere = {ranks.device_type!r}\n{training}")
    assert "batches split among" in cell.text
    nb.run("torch.testing.assert_close(model.state_dict(), _expected.state_dict())")
