"""Objects of many kinds that a loop changes end as in an undisturbed run, or are named."""

import textwrap

import pytest
import twins

pytestmark = [pytest.mark.any_pool, pytest.mark.slow, pytest.mark.feature("auto")]

START = "net = model.to(device); opt = torch.optim.AdamW(net.parameters(), 0.01)\n"
STEP = "step(net, opt, X[:8], Y[:8])"
CHANGED = {
    "a table that grows": """
        import pandas
        table = pandas.DataFrame(columns=["at", "loss"])
        for at in range(45): table.loc[len(table)] = at, STEP; table.to_csv("table.txt")
        found = table.values
    """,
    "an array in a file, and a view of it": """
        store = np.lib.format.open_memmap("all.npy", "w+", shape=(2, 45)); row = store[1]
        for at in range(45): row[at] += STEP
        store.flush(); found = np.load("all.npy"); del store, row
    """,
    "text in memory, a heap and a set": """
        import heapq, io
        log, top, seen = io.StringIO(), [], set()
        for at in range(45):
            print(loss := STEP, file=log); heapq.heappush(top, (loss, at)); seen.add((at % 7, "a"))
        found = log.getvalue(), sorted(seen)
    """,
    "objects with slots, as a function's defaults": """
        import dataclasses
        @dataclasses.dataclass(slots=True)
        class Meter: total: float = 0
        class Notes: __slots__ = "all",
        meter, notes = Meter(), Notes(); notes.all = []
        def add(loss, meter=meter, *, notes=notes): meter.total += loss; notes.all.append(loss)
        for at in range(45): add(STEP)
        found = meter.total, notes.all; del meter, notes, add
    """,
    "hooks and a mask that an early step has added": """
        from torch.nn.utils import prune
        for at in range(45):
            if at == 5:
                prune.l1_unstructured(net[0], "weight", 0.3)
                net[3].weight.register_hook(lambda it: it.clamp(-0.01, 0.01))
            losses.append(STEP)
        prune.remove(net[0], "weight");
    """,
    "hooks that an early step adds, and a late one removes": """
        handles = []
        for at in range(45):
            if at == 5:
                handles.append(net[0].register_forward_hook(lambda _, x, y: 2 * y))
                handles.append(net[3].register_forward_pre_hook(lambda *it: None, with_kwargs=True))
                handles.append(net[3].weight.register_hook(lambda it: it.clamp(-0.01, 0.01)))
            if at == 40:
                for each in handles: each.remove()
            losses.append(STEP)
        found = len(net[3]._forward_pre_hooks_with_kwargs)
    """,
    "hooks of the set-up that an early step removes": """
        from torch.nn.utils import prune
        prune.l1_unstructured(net[3], "weight", 0.3)
        handles = [net[0].register_forward_hook(lambda _, x, y: 2 * y)]
        handles.append(net[0].weight.register_hook(lambda it: it.clamp(-0.01, 0.01)))
        for at in range(45):
            if at == 5: prune.remove(net[3], "weight")
            while at == 5 and handles: handles.pop().remove()
            losses.append(STEP)
    """,
    "hooks that each round replaces": """
        def scale(by): return lambda _, x, y: by * y
        for turn in range(5):
            first = net[0].register_forward_hook(scale(1 + turn))
            second = net[0].bias.register_hook(lambda it, by=turn: it + by)
            for at in range(9): losses.append(STEP)
            first.remove(); second.remove()
        losses.append(STEP)
    """,
    "attributes that an early step deletes": """
        import functools, types
        class Plan:
            rate = 1.0
            @functools.cached_property
            def _scale(self): return 2 * self.rate
        plan, options = Plan(), types.SimpleNamespace(is_warming_up=True)
        for at in range(45):
            if at == 5: plan.rate = 0.5; del plan._scale, options.is_warming_up
            scale = plan._scale if at < 5 or at > 35 else 1
            losses.append(STEP * scale + hasattr(options, "is_warming_up"))
    """,
    "variables with computed names, and one that an early step deletes": """
        teacher = copy.deepcopy(net)
        for at in range(45):
            if at == 5: del teacher
            globals()[f"loss{at}"] = STEP + ("teacher" in globals())
            exec(f"last{at % 30} = at")
    """,
    "an average with a warm-up, which takes the weights' place for validation": """
        class Average:
            updates = 0
            def __init__(self): self.own = [it.detach().clone() for it in net.parameters()]
            def update(self):
                self.updates += 1
                for own, it in zip(self.own, net.parameters()): own.lerp_(it.data, self.updates**-1)
            def swap(self):
                for a, b in zip(self.own, net.parameters()): a.data, b.data = b.data, a.data
        average = Average()
        for epoch in range(5):
            for at in range(9): STEP; average.update()
            average.swap(); losses.append(net(X.to(device)).sum().item()); average.swap()
    """,
    "schedules in sequence, and one that counts bad steps": """
        from torch.optim import lr_scheduler as rates
        parts = [rates.LinearLR(opt, 0.1, total_iters=9), rates.ExponentialLR(opt, 0.95)]
        schedule = rates.SequentialLR(opt, parts, [9])
        plateau = rates.ReduceLROnPlateau(opt, patience=12)
        for at in range(45):
            STEP; schedule.step(); plateau.step(at); losses.append(opt.param_groups[0]["lr"])
    """,
    "a function's attribute": """
        def count(): count.calls += 1; return count.calls
        count.calls = 0
        for at in range(45): losses.append(STEP * count())
    """,
    "a library's objects that share a part, and a method that is bound on the way back": """
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        both = make_pipeline(scaler := StandardScaler())
        def epoch():
            for at in range(9): losses.append(STEP)
            return [[sum(losses[-3:])]]
        for turn in range(5): scaler.partial_fit(epoch())
        found = both[0].mean_, scaler.n_samples_seen_; del both, scaler
    """,
    "a closure that counts its calls": """
        image, calls = X[:8].clone().to(device).requires_grad_(), [0]
        opt = torch.optim.LBFGS([image], 0.1, max_iter=2); net.eval()
        while calls[0] < 90:
            def closure():
                opt.zero_grad(); calls[0] += 1
                (loss := F.cross_entropy(net(image), Y[:8].to(device))).backward()
                return loss
            opt.step(closure)
    """,
    "a context manager and a nonlocal": """
        import contextlib
        @contextlib.contextmanager
        def section(name): losses.append(name); yield; losses.append(f"{name} is done")
        def train():
            best = 9
            def note(loss): nonlocal best; best = min(best, loss)
            for epoch in range(4):
                with section(str(epoch)):
                    for at in range(12): note(STEP)
            return best
        best = train()
    """,
}


def cell(source):
    return START + textwrap.dedent(source).replace("STEP", STEP)


@pytest.mark.parametrize("shape", CHANGED)
def test_it_ends_as_if_undisturbed(kernel, ranks, shape):
    twins.assert_resumes_exactly(kernel, f"--auto --{ranks.kind}s 2", cell(CHANGED[shape]))


HELPERS = """
calls, recent = 0, []
def factor(loss):
    global calls
    calls += 1; recent.append(loss)
    return min(1, calls / 30) * sum(recent[-20:])
"""


def test_the_globals_of_the_users_modules_go_on(kernel, ranks):
    before = f"""
        open("helpers.py", "w").write({HELPERS!r}); open("settings.py", "w").write("best = 9")
    """
    source = """
        import settings; from helpers import factor
        for at in range(45):
            losses.append(factor(STEP)); settings.best = min(settings.best, losses[-1] + at)
        best = settings.best; del settings, factor
    """
    twins.assert_resumes_exactly(kernel, f"--auto --{ranks.kind}s 2", cell(source), before)


def test_a_compressed_log_is_named_before_anything_runs(kernel, ranks):
    source = """
        import gzip
        with gzip.open("log.gz", "wt") as log:
            for at in range(45): print(STEP, file=log)
    """
    twins.begin(kernel, "", twins.killed(kernel, f"--auto --{ranks.kind}s 2", cell(source)))
    said = kernel.fails("%ddp resume", "StateError").traceback
    assert "`log` has a compressed file open" in said and "`from_checkpoint` has" in said


def test_a_figure_and_a_queue_that_the_loop_fills_are_named(kernel, ranks):
    source = """
        import queue, matplotlib.pyplot as plt
        (figure, axes), done = plt.subplots(), queue.Queue()
        for at in range(45): axes.plot(at, STEP); done.put(at)
        plt.close(); del figure, axes, done
    """
    twins.begin(kernel, "", twins.killed(kernel, f"--auto --{ranks.kind}s 2", cell(source)))
    assert "as the cell makes them: `Figure`, `Queue`" in kernel.run("%ddp resume").text


def test_a_large_array_in_a_file_is_compared_and_not_saved(kernel, ranks):
    before = """
        if not os.path.exists("words.bin"): np.ones(2 << 20, "f").tofile("words.bin")
        words = np.memmap("words.bin", "f", "r")
    """
    source = cell("for at in range(45): losses.append(STEP * float(words[at]))")
    folder = twins.killed(kernel, f"--auto --{ranks.kind}s 2", source, before)
    assert kernel.value("twins.checkpoints()[-1].size()") < 4 << 20
    (folder / "words.bin").write_bytes(bytes(8 << 20))
    twins.begin(kernel, before, folder)
    assert "words" in kernel.fails("%ddp resume", "StateError").traceback


def test_the_backward_passes_of_a_trial_are_no_steps(kernel, ranks):
    """Its steps are by hand, so a checkpoint's step is the number of backward passes."""
    source = """
        for at in range(45):
            F.cross_entropy(net(X[:8].to(device)), Y[:8].to(device)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1); net.zero_grad()
    """
    twins.begin(kernel, "", twins.killed(kernel, f"--auto --{ranks.kind}s 2", cell(source)))
    step = kernel.value("twins.checkpoints()[-1].latest()['step']")
    assert f"--auto: {45 - step} model calls" in kernel.run("%ddp resume").text
