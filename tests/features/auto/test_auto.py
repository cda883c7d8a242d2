"""What `--auto` promises beyond equal numbers. The oracle is the same cell with no magic."""

import re
import textwrap
import time
from pathlib import Path

import oracle
import pytest

pytestmark = pytest.mark.any_pool

BEFORE = """
import copy, itertools, os, random, time, numpy as np, torch.distributed as dist, nb_ddp
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
X, Y = torch.randn(49, 6), torch.randint(3, (49,))
train = TensorDataset(X, Y)
loader = DataLoader(train, 8, shuffle=True)
def make(*middle):
    return nn.Sequential(nn.Linear(6, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).to(where)
model = make()
def sgd(net): return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
def fit(net, opt, loader, epochs=1):
    for epoch in range(epochs):
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(net(x.to(where)), y.to(where)).backward()
            opt.step()
class Rows(Dataset):
    def __len__(self): return 48
    def __getitem__(self, index): return train[index]
"""
SAME = {
    "batches from anywhere": """
        kept, other = list(loader), DataLoader(Rows(), 12)
        for batches in (
            itertools.islice(itertools.cycle(loader), 9), kept, zip(X.split(9), Y.split(9)),
            (first for first, _ in zip(other, loader)), (it for it, _ in itertools.pairwise(other)),
        ):
            fit(model, sgd(model), batches)
        del batches
        """,
    "a scaler, and a layer that thaws": """
        model[0].requires_grad_(False)
        opt, scaler = sgd(model), torch.amp.GradScaler(torch.device(where).type)
        for step, (x, y) in enumerate(loader):
            model[0].requires_grad_(step > 2)
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x.to(where)), y.to(where))).backward()
            scaler.unscale_(opt); scaler.step(opt); scaler.update()
        """,
    "hooks on gradients, from the start and later": """
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        fit(model, sgd(model), loader)
        model = make(nn.Linear(5, 5))
        fit(model, sgd(model), loader)
        model[1].weight.register_hook(torch.sign)
        fit(model, sgd(model), loader)
        """,
    "hooks on every weight, before and after its gradient is added": """
        seen = []
        for each in model.parameters():
            each.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
            each.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.norm().item()))
        fit(model, sgd(model), loader)
        found = torch.autograd.grad(model(X.to(where)).square().mean(), [*model.parameters()])
        seen.sort()
        """,
    "a sequence-first output that is flattened, from a head of zeros": """
        class Flat(nn.Sequential):
            def forward(self, x): return super().forward(x.cumsum(0)).flatten(0, 1).log_softmax(1)
        model = Flat(*make())
        nn.init.zeros_(model[-1].weight)
        fit(model, sgd(model), [(X[:48].view(4, 12, 6), Y[:48])] * 3)
        """,
    "rows that are mixed only from a late step on": """
        class Late(nn.Sequential):
            def __init__(self, *layers):
                super().__init__(*layers)
                self.calls, self.count = 0, nn.Buffer(torch.zeros(()))
            def forward(self, x, step=0):
                self.calls += 1
                is_due = step > 20 or self.calls > 75 or STEP > 30
                return super().forward(x - x.mean(0) if is_due else x)
        class Counted(Late):
            def forward(self, x):
                return nn.Sequential.forward(self, x.flip(0) if self.count.add_(1) > 3 else x)
        batch, STEP = [train[:8]], 0
        models = [Late(*make()), Late(*make()), Late(*make()), Counted(*make()).to(where)]
        fit(models[0], sgd(models[0]), batch, 80); fit(models[3], sgd(models[3]), batch, 5)
        for step in range(25): fit(lambda x: models[1](x, step), sgd(models[1]), batch)
        for STEP in range(35): fit(models[2], sgd(models[2]), batch)
        """,
    "a lazy layer, and a new head": """
        model = make(nn.LazyLinear(5))
        model(X.to(where))
        fit(model, sgd(model), loader)
        model[-1] = nn.Linear(5, 3).to(where)
        fit(model, sgd(model), loader)
        """,
    "learning to learn": """
        opt = sgd(model)
        for x, y in DataLoader(train, 12):
            x, y, fast = x.to(where), y.to(where), dict(model.named_parameters())
            for inner in range(2):
                out = torch.func.functional_call(model, fast, x)
                loss = F.cross_entropy(out, y)
                found = torch.autograd.grad(loss, [*fast.values()], create_graph=True)
                fast = {name: it - 0.1 * step for (name, it), step in zip(fast.items(), found)}
            opt.zero_grad()
            F.cross_entropy(torch.func.functional_call(model, fast, x + 1), y).backward()
            opt.step()
        """,
    "a reentrant checkpoint around BatchNorm": """
        from torch.utils.checkpoint import checkpoint
        class Saving(nn.Sequential):
            def forward(self, x): return checkpoint(self[1], self[0](x), use_reentrant=True)
        model = Saving(nn.Linear(6, 6).to(where), make(nn.BatchNorm1d(5)))
        fit(model, sgd(model), DataLoader(train, 10))
        fit(model.forward, sgd(model), DataLoader(train, 10))  # now the checkpoint is outside
        """,
    "a trial that ends inside a checkpoint": """
        from torch.utils.checkpoint import checkpoint
        class Reading(nn.Linear):
            def forward(self, x): return super().forward(x) * (x.sum().item() != 0)
        class Saving(nn.Sequential):
            def forward(self, x): return checkpoint(self[0], x, use_reentrant=False)
        model = Saving(make(Reading(5, 5)))
        fit(model, sgd(model), loader)
        """,
    "a gradient for a large output, and for its input": """
        wide, seen = nn.Linear(6, 3000).to(where), []
        x = X[:12].to(where).requires_grad_()
        hooked, out = wide(x), wide(x + 1)
        hooked.register_hook(seen.append)
        loss = F.cross_entropy(hooked + out, Y[:12].to(where))
        found = torch.autograd.grad(loss, [out, x])
        with torch.inference_mode():
            same = nn.Sequential(wide, nn.Dropout().eval())(X.to(where)).sum()
            last = wide(X.to(where))[:, -5:].numpy(force=True)
        """,
    "a data set that fills a cache, and one that prints": """
        class Cached(Rows):
            cache = {}
            def __getitem__(self, index): return self.cache.setdefault(index, train[index])
        class Loud(Rows):
            def __getitem__(self, index): print(index); return train[index]
        fit(model, sgd(model), DataLoader(Cached(), 8))
        fit(model, sgd(model), DataLoader(Loud(), 8))
        cached = sorted(Cached.cache)
        """,
    "a sample that fails": """
        class Broken(Rows):
            def __getitem__(self, index): return train[index] if index != 15 else {}["bad"]
        try:
            fit(model, sgd(model), DataLoader(Broken(), 8))
        except KeyError as error:
            print("skipped", error)
        """,
    "files and commands": """
        import json, logging, pathlib, shutil, subprocess, tarfile, tempfile
        fit(model, sgd(model), loader)
        os.mkdir("out")
        for step in range(5):
            if not os.path.exists("out/log.csv"): open("out/log.csv", "x").close()
            with open("out/log.csv", "a") as file: print(step, file=file)
            print(os.path.getsize("out/log.csv"), open("out/log.csv").read().split())
            torch.save(model.state_dict(), "ck.tmp"); os.replace("ck.tmp", f"{step}.pt")
            if step: os.remove(f"{step - 1}.pt")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file: json.dump([1], file)
        os.rename(file.name, "atomic.json"); shutil.copy("atomic.json", "out")
        with tarfile.open("all.tar", "w") as file: file.add("out")
        print(tarfile.open("all.tar").getnames()); pathlib.Path("all.tar").unlink()
        del file
        os.system("echo once >> shell.txt"); subprocess.run("echo too >> shell.txt", shell=True)
        !echo thrice >> shell.txt
        try: os.rmdir("out")
        except OSError as error: print(error)
        logger = logging.Logger("own"); logger.addHandler(logging.FileHandler("own.log"))
        logger.error("said"); del logger
        """,
    "databases that native code writes": """
        import contextlib, sqlite3, h5py
        fit(model, sgd(model), loader)
        def store():
            for round in range(3):
                own = sqlite3.connect("runs.db"); own.execute("pragma journal_mode=wal")
                other = sqlite3.connect("file:runs.db?mode=rw", uri=True)
                with own: own.execute("create table if not exists runs (n)")
                with own: own.execute("insert into runs values (?)", [round])
                rows = other.execute("select * from runs").fetchall()
                own.close(), other.close()
                with h5py.File("found.h5", "a") as file: file[f"round{round}"] = rows
                with h5py.File("found.h5") as file: yield {it: file[it][:].tolist() for it in file}
                if round == 1: os.remove("runs.db")
            os.remove("found.h5"), os.rename("runs.db", "kept.db")
            with contextlib.closing(sqlite3.connect("kept.db")) as own:
                yield own.execute("select * from runs").fetchall()
            os.remove("kept.db")
        stored = list(store())
        """,
    "a database that a command changes, and that is put back from its bytes": """
        import contextlib, sqlite3, subprocess, sys
        def add_and_count():
            with contextlib.closing(sqlite3.connect("runs.db")) as own, own:
                own.execute("create table if not exists runs (n)")
                own.execute("insert into runs values (1)")
                return own.execute("select count(*) from runs").fetchone()[0]
        counts = [add_and_count()]
        with open("runs.db", "rb") as file: content = file.read()
        more = "it = sqlite3.connect('runs.db'); it.execute('insert into runs values (2)')"
        subprocess.run([sys.executable, "-c", f"import sqlite3; {more}; it.commit()"])
        counts.append(add_and_count())
        with open("runs.db", "wb") as file: file.write(content)
        counts.append(add_and_count()); os.remove("runs.db"); del content, file
        for count in counts: fit(model, torch.optim.SGD(model.parameters(), count / 50), loader)
        """,
    "files that native code writes, and a buffer in their place": """
        import io, pyarrow, pyarrow.csv
        fit(model, sgd(model), loader)
        for step in range(20):
            pyarrow.csv.write_csv(pyarrow.table({"n": range(step, 999)}), "rows.csv")
            print(len(pyarrow.csv.read_csv("rows.csv")))
        np.savetxt(buffer := io.StringIO(), Y, fmt="%d")
        torch.manual_seed(len(buffer.getvalue())); fit(model, sgd(model), loader)
        """,
    "a large layer, used again in a checkpoint": """
        from torch.utils.checkpoint import checkpoint
        class Twice(nn.Linear):
            def forward(self, x):
                once = lambda it: F.linear(it.repeat(1, 80), self.weight, self.bias).tanh()[:, :5]
                return once(checkpoint(once, x, use_reentrant=True) if x.requires_grad else x)
        model = make(Twice(400, 400))
        fit(model, sgd(model), loader)
        """,
    "no group, and one device": """
        from torch.distributed import is_initialized
        def total(value):
            if dist.is_initialized(): dist.all_reduce(value)
            return value
        fit(model, sgd(model), loader)
        print(total(torch.ones(1)), is_initialized(), os.environ.get("WORLD_SIZE"))
        """,
    "offsets and masks that do not fit a part of the batch": """
        class Bags(nn.Sequential):
            def forward(self, x, tags, offsets): return self[0](x) + self[1](tags, offsets)
        class Pasting(nn.Linear):
            def forward(self, x, mask, new): return super().forward(x).masked_scatter(mask, new)
        bags = Bags(model, nn.EmbeddingBag(9, 3)).to(where)
        pasting = Pasting(3, 3).to(where)
        tags, offsets = (torch.arange(8).to(where) for _ in range(2))
        mask = (torch.arange(24) < 8).view(8, 3).to(where)
        def both(x): return pasting(bags(x, tags, offsets), mask, x[:, 0])
        fit(both, sgd(nn.ModuleList([bags, pasting])), [train[:8]] * 3)
        """,
    "a function that prints only outside a notebook": """
        def summary():
            if not getattr(os.sys, "ps1", None): print("as in a script")
        fit(model, sgd(model), loader); summary()
        """,
    "DataParallel": "fit(nn.DataParallel(model, [0]), sgd(model), loader)",
}


@pytest.fixture
def nb(auto_notebook, ranks):
    auto_notebook.clear()
    oracle.begin_in(auto_notebook, ranks, BEFORE)
    auto_notebook.run(f"%ddp start {ranks.flag}")
    return auto_notebook


def auto(nb, source, flags=""):
    return nb.attempt(f"%%ddp --auto {flags}\n{textwrap.dedent(source)}")


def succeeds(nb, source):
    cell = auto(nb, source)
    assert cell.error is None and cell.warnings == [], cell.text + cell.traceback
    return cell


@pytest.mark.parametrize("case", SAME)
@pytest.mark.slow_on_gpus("a data set", "a sample", "rows that", "learning", "a lazy", "batches")
@pytest.mark.slow_on_gpus("files", "databases", "a database", "a function that prints")
def test_it_gives_what_one_device_gives(auto_notebook, ranks, case):
    found = oracle.run_both(auto_notebook, ranks, BEFORE, SAME[case])
    assert min(found.shares) < 0.95 and "split among" in found.cell.text


@pytest.mark.slow
@pytest.mark.parametrize("options", ["backend='aot_eager', fullgraph=True", "backend='aot_eager'"])
def test_compiled_models_and_steps(auto_notebook, ranks, options):
    source = f"""
        model = make(nn.BatchNorm1d(5))
        fit(torch.compile(model, {options}), sgd(model), DataLoader(train, 10))
        fit(earlier, sgd(earlier), DataLoader(train, 10))
        fit(torch.compile(lambda x: model(x) * 2, {options}), sgd(model), DataLoader(train, 10))
        """
    auto_notebook.run("%ddp restart")  # a pool gives each notice once
    before = f"{BEFORE}\nearlier = torch.compile(make(nn.BatchNorm1d(5)), {options})"
    found = oracle.run_both(auto_notebook, ranks, before, source, counts=False)
    assert "15 model calls split" in found.cell.text
    assert "uncompiled, because a compiled function calls it" in found.cell.text
    assert ("because `fullgraph=True`" in found.cell.text) == ("fullgraph" in options)


@pytest.mark.before_torch_2_15
def test_a_model_that_torchscript_has_saved_and_loaded_is_split(auto_notebook, ranks):
    source = """
        import warnings
        def scores():
            warnings.filterwarnings("ignore", "`torch.jit.* is deprecated")
            torch.jit.trace(model, X.to(where)).save("model.ts")
            loaded = torch.jit.load("model.ts"); os.remove("model.ts")
            return loaded(X.to(where)).tolist()
        found = scores()
        """
    found = oracle.run_both(auto_notebook, ranks, BEFORE, source, counts=False)
    assert "model calls split" in found.cell.text and "whole" not in found.cell.text


def test_a_split_call_runs_compiled_and_is_not_compiled_again(nb):
    nb.run("def backend(graph, _): oracle.work[0] += 1; return graph")
    succeeds(nb, "oracle.count_work(False); fast = torch.compile(model, backend=backend)")
    for _ in range(2):
        succeeds(nb, "fit(fast, sgd(model), DataLoader(Rows(), 8))")
        assert set(nb.on_ranks("oracle.work[0]")) == {1}


def test_a_model_of_an_earlier_cell_under_data_parallel_is_split(nb, ranks):
    nb.run("twin, wrapped = copy.deepcopy(model), nn.DataParallel(model)")
    cell = succeeds(
        nb, "fit(wrapped, sgd(model), DataLoader(train, 10)); seen = torch.cuda.device_count()"
    )
    assert "5 model calls split" in cell.text and nb.value("seen") == (ranks.kind == "gpu")
    nb.run("fit(twin, sgd(twin), DataLoader(train, 10))")
    nb.run("torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)")


def test_each_rank_loads_its_part_and_noise_is_its_own_but_repeats(nb, ranks):
    nb.run("""
        class Noisy(Dataset):
            def __init__(self): self.own = np.random.default_rng(0)
            def __len__(self): return 48
            def __getitem__(self, index):
                draws = random.random(), np.random.rand(), self.own.random()
                return torch.tensor([os.getpid(), *draws])
        dropping = nn.Sequential(nn.Linear(1, 64), nn.Dropout()).to(where)
    """)
    source = """
        torch.manual_seed(1)
        samples = [torch.cat([*DataLoader(Noisy(), 12, num_workers=n)]) for n in (0, 1)]
        masks = torch.cat([dropping(torch.ones(8, 1, device=where)) == 0 for _ in range(2)])
        """
    assert "the loading of 8 batches" in succeeds(nb, source).text
    for each in nb.value("[it.T.tolist() for it in samples]"):
        assert [len(set(column)) for column in each] == [ranks.count, 48, 48, 48]
    assert nb.value("len(masks.unique(dim=0))") == 16
    drawn = "[it[:, 1:].tolist() for it in samples], masks.tolist()"
    first = nb.value(drawn)
    succeeds(nb, source)
    assert nb.value(drawn) == first


def test_workers_that_an_earlier_cell_has_started_give_whole_batches(nb):
    nb.run("%%ddp\nown = DataLoader(Rows(), 8, num_workers=1, persistent_workers=True); list(own);")
    cell = succeeds(nb, "seen = torch.cat([x for x, _ in own]); del own")
    assert nb.value("torch.equal(seen, X[:48])") and "has started its workers" in cell.text


@pytest.mark.parametrize("magic", ["%%ddp", "%%ddp --auto"])
@pytest.mark.slow_on_gpus
def test_workers_that_outlive_their_cell_give_whole_batches(nb, magic):
    succeeds(nb, "batches = iter(DataLoader(Rows(), 8, num_workers=1)); first = next(batches)[0]")
    nb.run(f"{magic}\nseen = torch.cat([first, *(x for x, _ in batches)]); del batches")
    assert nb.value("torch.equal(seen, X[:48])")


def test_the_clock_and_unseeded_generators_follow_rank_0(nb, ranks):
    nb.run("from time import perf_counter; from datetime import datetime")
    cell = succeeds(
        nb,
        """
        began, steps, opt = time.time(), 0, sgd(model)
        while time.time() - began < 0.3:
            chosen = np.random.default_rng().choice(49, 8)
            fit(model, opt, [train[chosen]]); steps += 1
        random.seed(); torch.seed()
        values = steps, perf_counter(), random.Random().random(), random.random()
        values += torch.rand(1).item(), datetime.now().isoformat()
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(np.random.default_rng().random(4))
        values += tuple(*(it.tolist() for it in DataLoader(Stream(), 4, num_workers=1)))
        """,
    )
    assert len(set(nb.on_ranks("values"))) == 1 and "between ranks" not in cell.text
    assert nb.value("perf_counter is time.perf_counter") and "has no indices" in cell.text
    assert len(set(nb.on_ranks("datetime.now().isoformat()"))) > 1


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (
            "fit(model, opt, [(X + os.getpid() % 97, Y)])",
            "RankError",
            "different weights or batches",
        ),
        (
            "fit(model, opt, loader, 1 + dist.get_rank())",
            "HangError",
            "must take the same branches",
        ),
    ],
)
def test_ranks_that_part_stop_with_the_cause_and_equal_weights(nb, source, error, words):
    cell = auto(nb, f"opt = sgd(model)\n{source}")
    assert cell.error == error and words in cell.traceback, cell.text + cell.traceback
    assert len(set(map(str, nb.on_ranks("[it.tolist() for it in model.parameters()]")))) == 1


@pytest.mark.gpu_pool
@pytest.mark.slow
def test_a_branch_on_free_memory_follows_rank_0(nb):
    source = """
        ballast = torch.empty(dist.get_rank() << 22, device=where)
        free = torch.cuda.mem_get_info(device=0)[0]; del ballast
        """
    succeeds(nb, source)
    assert len(set(nb.on_ranks("free"))) == 1


def test_values_that_a_gpu_has_rounded_otherwise_are_not_said_to_differ(nb, ranks):
    source = """
        class Meter: pass
        meter, off = Meter(), 1 + 2e-7 * (os.getpid() % 7)
        meter.total, losses = 3.5 * off, {"train": [it * off for it in X.float().to(where)]}
        array, pid, far = X.numpy() * off, os.getpid(), [X * off**1000]
        """
    said = re.search(r"\[ddp\] (.*) between ranks", succeeds(nb, source).text)
    assert said[1] == "`far`, `pid` differ"
    nb.run("%ddp restart")
    succeeds(nb, "meter, losses, array;")


def test_what_runs_whole_is_said_early_with_its_cost(nb):
    source = """
        class Mixing(nn.Linear):
            def forward(self, x): return super().forward(x - x.mean(0))
        model = make(Mixing(5, 5))
        fit(model, sgd(model), DataLoader(Rows(), 24))
        while not os.path.exists("seen"): pass
        """
    cell = nb.wait(nb.start(f"%%ddp --auto\n{textwrap.dedent(source)}"), until="do not speed up")
    nb.interrupt(), nb.wait(cell)
    said = "`Sequential.1` runs whole on every rank, because it combines the rows of a batch (`def"
    assert said in cell.text and re.search(r"about \d+% of the model's forward", cell.text)


def test_a_checkpoint_that_repeats_what_ran_whole_is_no_new_model(nb):
    source = """
        from torch.utils.checkpoint import checkpoint
        class Mixing(nn.Linear):
            def forward(self, x): return super().forward(x - x.mean(0))
        class Saving(nn.Sequential):
            def forward(self, x): return checkpoint(self[0], x, use_reentrant=False)
        model = Saving(make(Mixing(5, 5)))
        fit(model, sgd(model), [train[:8]] * 6)
        """
    said = succeeds(nb, source).text
    assert said.count("runs whole") == 1
    assert re.search(r": 6 model calls split among . ranks; `Saving.0.1` ran whole", said)


@pytest.mark.parametrize("case", ["one at a time", "no module"])
def test_if_nothing_can_be_split_no_weight_changes(nb, case):
    before, source = Path(__file__).with_name("one_at_a_time.py").read_text().split("# %%\n")
    words = "`RNN` gets fewer rows than there are ranks"
    if case == "no module":
        source = "fit(lambda x: x[:, :1] * rnn.h2o.bias.repeat(2), sgd(rnn), loader)"
        words = "no `nn.Module` with weights"
    nb.run(f"{before}\nstart = copy.deepcopy(rnn.state_dict())")
    cell = auto(nb, source)
    assert "found nothing that it could split" in cell.traceback and words in cell.traceback
    nb.run(
        "torch.testing.assert_close(rnn.state_dict(), start, atol=0, rtol=0, check_device=False)"
    )


@pytest.mark.slow_on_gpus
def test_one_voice_for_displays_bars_and_logged_numbers(nb):
    cell = succeeds(
        nb,
        """
        import matplotlib.pyplot as plt, tqdm
        for step in tqdm.trange(2, desc="bar"): nb_ddp.log(loss=step)
        plt.plot([1, 2]); plt.show()
        """,
    )
    pictures = [it for it in cell.messages if "image/png" in it["content"].get("data", ())]
    assert len(pictures) == 1 and cell.text.count("bar: 100%") == 1
    assert nb.value("len(nb_ddp.history())") == 2
    assert len(nb.on_ranks("1")) > 1  # the next cell has all its voices


@pytest.mark.slow_on_gpus
def test_what_an_import_prints_is_shown_once(nb):
    nb.run("open('greeting.py', 'w').write('print(\"hello\")'); os.sys.path.insert(0, os.getcwd())")
    nb.run("import greeting")
    assert succeeds(nb, "greeting;").text.count("hello") == 1


@pytest.mark.slow_on_gpus
def test_trackers_get_one_run_wherever_they_were_made(nb):
    makes = "writer = SummaryWriter('{0}')\n"
    makes += "run = wandb.init(mode='offline', dir='{0}', config={{'rate': 7}})"
    logs = """
        for step in range(3):
            writer.add_scalar("loss", wandb.config["rate"] + step, step)
            wandb.log({"marker": step})
        run.log({"marker": 3})
        """
    nb.run("import glob, wandb; from torch.utils.tensorboard import SummaryWriter")
    nb.run("from tensorboard.backend.event_processing.event_accumulator import EventAccumulator")
    nb.run(makes.format("before"))
    succeeds(nb, logs)
    nb.run("writer.add_scalar('loss', 10, 3); writer.close(); run.finish()")
    succeeds(nb, f"{makes.format('inside')}{textwrap.dedent(logs)}run.finish()")
    nb.run("writer.add_scalar('loss', 10, 3); writer.close()")
    nb.run(f"{makes.format('alone')}{textwrap.dedent(logs)}run.finish()")
    nb.run("writer.add_scalar('loss', 10, 3); writer.close()")
    marks = set()
    for folder in "alone", "before", "inside":
        events = f"EventAccumulator('{folder}').Reload().Scalars('loss')"
        assert sorted(nb.value(f"[it.value for it in {events}]")) == [7, 8, 9, 10]
        (log,) = Path(nb.value("os.getcwd()"), folder).glob("wandb/offline-run-*/*.wandb")
        marks.add(log.read_bytes().count(b"marker"))
    assert len(marks) == 1 and min(marks) >= 4


@pytest.mark.slow_on_gpus
def test_a_module_that_has_read_its_rank_at_import_follows_each_cell(nb, ranks):
    nb.run("""
        os.mkdir("latching"); os.sys.path.insert(0, os.getcwd())
        open("latching/utils.py", "w").write("import os\\nRANK = int(os.getenv('RANK', -1))")
        open("latching/__init__.py", "w").write("from latching.utils import RANK")
        import latching
    """)
    for _ in range(2):
        assert nb.on_ranks("latching.RANK") == list(range(ranks.count))
        succeeds(nb, "seen = latching.RANK")
        assert set(nb.on_ranks("seen")) == {-1}


@pytest.mark.slow
@pytest.mark.gpu_pool
def test_accelerate_waits_for_nobody_on_a_shared_gpu(nb):
    source = "import accelerate; accelerate.Accelerator().wait_for_everyone()"
    cell = auto(nb, source, "--gpus 2 --devices 0 --share-gpu")
    assert cell.error is None, cell.text + cell.traceback


@pytest.mark.gpu_pool
def test_the_next_cell_finds_its_model_on_the_notebooks_device(new_notebook, ranks):
    nb = new_notebook()
    source = "model = nn.Linear(2, 1).to({0}); model(torch.ones(4, 2).to({0})).sum().backward()"
    nb.run(f"%%ddp --auto {ranks.flag}\n{source.format(0)}")
    assert nb.value("model.weight.is_cpu") and not nb.value("torch.cuda.is_initialized()")
    nb.run("device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')")
    nb.run(f"%%ddp --auto\n{source.format('device')}")
    assert nb.value("model(torch.ones(1, 2).to(device)).is_cuda and model.weight.grad.is_cuda")
    assert "sent: model" not in nb.run("%%ddp --auto\nmodel;").text
    nb.run("model = nn.Linear(2, 1)")
    nb.run("%%ddp --auto\nmodel.to(device)(torch.ones(4, 2).to(device)).sum().backward()")
    assert nb.value("model.weight.is_cuda, model.bias.grad.tolist()") == (True, [4])


@pytest.mark.gpu_pool
def test_results_move_to_the_gpu_for_the_first_cell_that_uses_them_there(new_notebook, ranks):
    nb = new_notebook()
    nb.run("model = nn.Linear(2, 1)")
    nb.run("def evaluate(net): return net(torch.ones(1, 2).cuda()).is_cuda")
    nb.run(f"""
        %%ddp --auto {ranks.flag}
        opt, rows = torch.optim.Adam(model.cuda().parameters()), torch.ones(4, 2).cuda()
        first, plain = rows[0], torch.ones(1)
        model(rows).sum().backward(); opt.step()
    """)
    assert nb.value("model(torch.ones(1, 2)).is_cpu")
    assert not nb.value("torch.cuda.is_initialized()")
    assert nb.value("evaluate(model)")
    assert nb.value("plain.is_cpu, first.data_ptr() == rows.data_ptr()") == (True, True)
    nb.run("model(rows).sum().backward(); opt.step()")
    nb.run("%%ddp --auto\nmodel(rows).sum().backward(); opt.step()")
    assert nb.value("opt.state[model.bias]['step'].item(), evaluate(model)") == (3, True)


def test_distributed_code_is_left_alone(nb, ranks):
    nb.run("""
        def distributed():
            own = torch.utils.data.DistributedSampler(train, world_size, int(os.environ["RANK"]))
            net = nn.parallel.DistributedDataParallel(model.to(device))
            for x, y in DataLoader(train, 4, sampler=own):
                net(x.to(device)).sum().backward()
            print(rank, len(own))
    """)
    cell = succeeds(nb, "distributed()")
    assert "left alone" in cell.text and cell.lines(1) == [f"1 {-(-49 // ranks.count)}"]
    assert "left alone" in succeeds(nb, "dist.all_reduce(torch.ones(1, device=device))").text
    assert "--auto" in nb.fails("%ddp export", "UsageError").text


@pytest.mark.slow
def test_a_trainer_that_asks_for_several_devices_is_left_alone(nb, ranks):
    nb.run("start = model[0].bias.tolist()")
    source = f"""
        import lightning as L
        class Task(L.LightningModule):
            def training_step(self, batch): return F.cross_entropy(self.net(batch[0]), batch[1])
            def configure_optimizers(self): return sgd(self)
        task = Task(); task.net = model
        quiet = dict(logger=False, enable_checkpointing=False)
        L.Trainer(devices={ranks.count}, max_steps=2, **quiet).fit(task, loader)
        """
    cell = auto(nb, source, f"--fresh {ranks.flag}")
    assert cell.error is None and "left alone" in cell.text, cell.text + cell.traceback
    biases = nb.on_ranks("model[0].bias.tolist()")
    assert biases == biases[:1] * ranks.count and biases[0] != nb.value("start")


@pytest.mark.slow
def test_an_interrupt_at_any_moment_leaves_a_step_that_one_device_reaches(nb):
    source = """
        model, path = make(nn.BatchNorm1d(5)), []
        opt, wide = sgd(model), nn.Linear(3, 5000).to(where)
        print("on")
        for steps in range({}):
            x, y = next(iter(DataLoader(Rows(), 8)))
            opt.zero_grad()
            F.cross_entropy(wide(model(x.to(where))), y.to(where)).backward()
            opt.step()
            {}
        """
    saves = 'torch.save(time.time(), "last.pt")'
    nb.run(
        "torch.manual_seed(0)"
        + textwrap.dedent(source.format(300, "path.append(model[0].weight.detach().clone())"))
    )
    nb.run("_path = torch.stack(path)")
    for moment in range(12):
        nb.run("torch.manual_seed(0)")
        cell = nb.start("%%ddp --auto" + textwrap.dedent(source.format(10**9, saves)))
        nb.wait(cell, until="on")
        time.sleep(0.02 * moment)
        nb.interrupt()
        assert nb.wait(cell).error == "KeyboardInterrupt", cell.traceback
        assert "the pool is ready" in cell.traceback, cell.traceback
        assert len(set(map(str, nb.on_ranks("model[0].weight.tolist()")))) == 1
        gaps = "(_path.cpu() - model[0].weight.cpu()).abs().amax((1, 2))"
        assert nb.value(f"not opt.state or float({gaps}.min()) < 1e-9")


WIDE = """
model = nn.Sequential(make(), nn.Linear(3, 5000).to(where))
opt = sgd(model)
for step, (x, y) in enumerate(itertools.cycle(DataLoader(Rows(), 8))):
    opt.zero_grad()
    logits = model(x.to(where))
    F.cross_entropy(logits, y.to(where)).backward()
    opt.step()
    if step == 3: {}
"""


def test_after_an_error_a_large_output_is_whole(nb):
    assert auto(nb, WIDE.format("1 / 0")).error == "RankError"
    assert nb.value("type(logits) is torch.Tensor, len(logits.unique(dim=0))") == (True, 8)


FAILING = """
class Picky(nn.Linear):
    def forward(self, x):
        if os.getenv("STEP") == "3" and dist.get_rank() == {rank} and {in_forward}: 1 / 0
        return super().forward(x)
torch.manual_seed(0); wide, outputs = Picky(6, 5000).to(where), []
for step in range(6):
    os.environ["STEP"] = str(step)
    logits = wide((X[:16] + step).to(where))
    outputs.append(logits)
    if step == 2 and dist.get_rank() == {rank} and not {in_forward}: 1 / 0
"""


@pytest.mark.parametrize(
    ("rank", "in_forward"), [(1, True), pytest.param(0, False, marks=pytest.mark.slow)]
)
def test_large_outputs_are_whole_though_one_rank_alone_has_failed(nb, rank, in_forward):
    cell = auto(nb, FAILING.format(rank=rank, in_forward=in_forward))
    assert cell.error == "RankError" and "None stands" not in cell.text, cell.text + cell.traceback
    plain = "F.linear(X[:16] + at, wide.weight.cpu(), wide.bias.cpu())"
    right = f"[torch.allclose(it.cpu(), {plain}) for at, it in enumerate(outputs)]"
    assert nb.value(f"{right}, logits is outputs[-1]") == ([True] * 3, True)
    assert all(it == [True] * 3 for it in nb.on_ranks(right))


def test_an_interrupt_leaves_equal_replicas_that_train_on(nb, ranks):
    cell = nb.wait(nb.start("%%ddp --auto" + WIDE.format("print('on')")), until="on")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"
    weights = "[p.sum().item() for p in copy.deepcopy(model).cpu().parameters()]"
    assert nb.on_ranks(weights) == [nb.value(weights)] * ranks.count
    succeeds(nb, "fit(model, opt, loader)")


@pytest.mark.slow_on_gpus
def test_a_handler_for_an_interrupt_saves(nb):
    loop = textwrap.indent(WIDE.format("print('on')"), "    ")
    source = f"%%ddp --auto\ntry:{loop}except KeyboardInterrupt:\n    torch.save(step, 'last.pt')"
    cell = nb.wait(nb.start(source), until="on")
    nb.interrupt(), nb.wait(cell)
    assert nb.value("torch.load('last.pt') == step") and cell.warnings == []


@pytest.mark.slow_on_gpus
def test_it_runs_in_the_background_and_can_be_peeked_at(nb):
    auto(nb, WIDE.format("pass"), "--background")
    nb.run("""
        while "no variable" in globals().get("_said", "no variable"):
            try: _said = str(nb_ddp.peek("logits"))
            except Exception as error: _said = str(error)
    """)
    assert "each rank holds some rows" in nb.value("_said")
    nb.run("first, second = [nb_ddp.peek('model').cpu().state_dict() for _ in range(2)]")
    assert nb.value("[key for key in first if torch.equal(first[key], second[key])]") == []
    nb.run("%ddp cancel")
    assert len(set(map(str, nb.on_ranks("[it.sum().item() for it in model.parameters()]")))) == 1
