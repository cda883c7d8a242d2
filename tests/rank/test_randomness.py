"""Each rank draws its own noise, and what must agree is the same on all."""

import textwrap

import pytest

pytestmark = pytest.mark.any_pool

SET_UP = """
import random, numpy as np, pandas as pd, torch.nn.functional as F
from random import choice
from scipy import stats
from sklearn.model_selection import KFold, train_test_split
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, WeightedRandomSampler, random_split
G, X = nn.Linear(4, 3), torch.randn(500, 4)
np.random.rand(), random.random()  # or a seed in an earlier test's cell would last
class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5)); self.mask = torch.empty(40).bernoulli_(0.5)
class Skipping(nn.Module):
    def forward(self, x):
        chance = torch.rand([])
        return x * chance if chance < 2 else x
class Jittered(Dataset):
    def __init__(self, draw): self.draw = draw
    def __len__(self): return 2
    def __getitem__(self, index): return self.draw()
class Stream(IterableDataset):
    def __init__(self, noise): self.noise = noise
    def __iter__(self):
        for index in torch.randperm(20): yield index + self.noise * torch.rand(())
def seed_worker(_): np.random.seed(torch.initial_seed() % 2**32)
def get_batch(): return X[torch.randint(len(X), (8,))]
def batches():
    while True: yield X[np.random.choice(len(X), 8, replace=False)]
def learn(model, x): model(x.to(next(model.parameters()).device)).sum().backward()
def fit(model):
    for _ in range(2): learn(model, get_batch())
def in_steps(draw):
    found = []
    for _ in range(2):
        found.append(draw()); learn(G, X[:2])
    return found
@torch.no_grad()
def denoise(model):
    x = torch.randn(2, 4, device=device)
    for _ in range(2): x = x - model(x).mean()
    return x
class Langevin(torch.optim.SGD):
    def step(self): self.noise = torch.randn(3)
"""

# Each leaves its draws in `got`.
OWN = """
with torch.no_grad(): got = G(torch.randn(50, 4, device=device))
z = torch.randn(5, 4, device=device); got = G(z)
got = [G(torch.randn(4, device=device)) for _ in range(2)]
got = denoise(G)
got = G(torch.tensor(stats.truncnorm.rvs(-2, 2, size=4), device=device).float())
got = in_steps(lambda: stats.multivariate_normal([0, 0]).rvs().tolist())
got = F.dropout(torch.ones(99, device=device))
got = nn.Dropout2d()(torch.ones(1, 99, 1, 1, device=device)).flatten()
got = torch.multinomial(torch.ones(999, device=device), 9)
got = torch.distributions.Normal(0, 1).sample((3,))
got = in_steps(get_batch)
got = in_steps(lambda: torch.rand(1, device=device))
got = in_steps(lambda: torch.randperm(500)[:8])
got = in_steps(lambda: random.sample(range(500), 8))
got = in_steps(lambda: [choice(range(500)) for _ in range(8)])
got = in_steps(lambda: np.random.randn(3).tolist())
for got, _ in zip(batches(), range(1)): learn(G, got)
got = [*DataLoader(Jittered(lambda: torch.rand(2)))]
got = [*DataLoader(Jittered(random.random))]
got = [*DataLoader(Jittered(np.random.rand), num_workers=1)]
got = [*DataLoader(Jittered(np.random.rand), num_workers=1, worker_init_fn=seed_worker)]
got = [*DataLoader(Jittered(lambda: torch.rand(2)), num_workers=1, generator=torch.Generator())]
got = [*DataLoader(Stream(0.5), num_workers=1)]
"""
SAME = """
got = nn.Linear(3, 3, device=device).weight
got = nn.Parameter(torch.tensor(stats.truncnorm(-2, 2).rvs(4)))
got = nn.Parameter(torch.tensor(stats.ortho_group.rvs(3)))
got = [(table := Table()).table, table.mask]
got = nn.Parameter(torch.randn(3, device=device))
got = nn.LazyLinear(2); got(torch.ones(3)); got = got.weight
got = [p.data.normal_() for p in nn.Linear(2, 2).parameters()]
w = torch.randn(4, 1); x = torch.randn(9, 4); got = x @ w + torch.randn(9, 1)
x = torch.randn(8, 4, device=device); G(x); got = x[rank::world_size][:0], x
got = torch.randperm(99, device=device)
got = random_split(range(99), [90, 9])[1].indices
got = train_test_split(range(99))[1]
got = next(KFold(shuffle=True).split(range(99)))[1].tolist()
got = pd.Series(range(99)).sample(frac=0.1).tolist()
got = (np.random.rand(99) < 0.8).tolist()
got = list(range(99)); random.shuffle(got)
got = [*DataLoader(range(99), 9, shuffle=True)]
got = [*DataLoader(range(99), 9, sampler=WeightedRandomSampler(torch.ones(99), 9))]
got = torch.initial_seed(), random.randrange(10**9)
got = [*DataLoader(Stream(0))], [*DataLoader(Stream(0), num_workers=1)]
got = in_steps(lambda: torch.randperm(99))
got = in_steps(lambda: [random.random() < 0.5, np.random.rand() < 0.5, torch.rand(1) < 0.5])
got = Skipping()(torch.ones(1))
got = in_steps(lambda: [choice('ab') == 'a', random.randrange(4) > 1, random.randint(0, 1) > 0])
got = in_steps(lambda: (opt := Langevin(G.parameters())).step() or opt.noise)
got = in_steps(lambda: torch.randn_like(G.bias.grad))
for fold in range(2): got = np.random.choice(99, 9).tolist(); fit(G); G(X.to(device))
for trial in range(2): got = random.uniform(0, 1); fit(nn.Linear(4, 1))
"""


def drawn(nb, source, before=""):
    """What each rank gets."""
    plain = "[it.tolist() if torch.is_tensor(it) else it for it in _leaves(got)]"
    start = "from torch.utils._pytree import tree_leaves as _leaves; G.to(device)"
    lines = source.split("; ") if not source.startswith(("for", "with")) else [source]
    body = "\n".join([start, before, *lines, f"print(hash(repr({plain})))"])
    cell = nb.run(f"%%ddp --plain\n{body}")
    return [cell.lines(rank)[-1] for rank in range(4) if cell.lines(rank)]


def test_noise_is_each_ranks_own_and_new_in_each_cell(nb, ranks):
    nb.run(SET_UP)
    for source in OWN.strip().splitlines():
        assert len({*drawn(nb, source), *drawn(nb, source)}) == 2 * ranks.count, source


def test_what_must_agree_does_though_the_ranks_have_drawn_unlike_amounts(nb):
    nb.run(SET_UP)
    uneven = "for _ in range(1 + rank): learn(G, get_batch()); random.random() < 0.5; F.dropout(X)"
    for source in SAME.strip().splitlines():
        assert len(set(drawn(nb, source, before=uneven))) == 1, source


def test_a_seed_in_the_cell_is_as_in_a_script_and_lasts(nb, ranks):
    nb.run(SET_UP)
    work = "in_steps(lambda: (torch.rand(1).item(), np.random.rand(), random.random()))"
    work = f"[{work}, F.dropout(X[0]).tolist(), nn.Linear(1, 1).bias.item(), {work}]"
    seeds = "torch.manual_seed({0}); np.random.seed({0}); random.seed({0})"
    expected = []
    for rank in range(ranks.count):
        nb.run(seeds.format(rank))
        expected.append(nb.value(work))
    nb.run(f"%%ddp\n{seeds.format('rank')}")
    assert nb.on_ranks(work) == expected


def test_a_seeded_notebook_repeats_and_one_rank_is_the_kernel(nb):
    nb.run(SET_UP)
    source = "got = in_steps(get_batch), F.dropout(X.to(device)), in_steps(np.random.rand)"
    runs = []
    for _ in range(2):
        nb.run("torch.manual_seed(1); np.random.seed(1)")
        runs.append([drawn(nb, source), drawn(nb, source)])
    assert runs[0] == runs[1]
    nb.run("torch.manual_seed(1); expected = in_steps(get_batch); torch.manual_seed(1)")
    nb.run("%%ddp --ranks 0\nassert torch.equal(in_steps(get_batch)[1], expected[1])")


def test_saving_and_restoring_the_state_repeats_every_draw(nb, ranks):
    nb.run(SET_UP)
    source = """
        net = nn.Sequential(nn.Linear(4, 9), nn.Dropout()).to(device)
        def noisy(x): return net(x) * torch.randn(9, device=device)
        out = checkpoint(noisy, X[:1].to(device), use_reentrant=False)
        out.sum().backward()
        assert torch.allclose(net[0].bias.grad * net[0](X[:1].to(device)), out, atol=1e-5)
        both = lambda: torch.cat([torch.randn(4), F.dropout(X[0]), torch.randperm(9)])
        state = torch.get_rng_state(); first = both()
        torch.set_rng_state(state.clone())
        assert torch.equal(both(), first)
        with torch.random.fork_rng([device] * (device.type != 'cpu')): torch.manual_seed(0)
        saved = random.getstate(); random.seed(0); random.setstate(saved)
        got = in_steps(lambda: random.randrange(10**9))
    """
    nb.run(f"%%ddp\n{textwrap.dedent(source)}")
    assert len(set(map(tuple, nb.on_ranks("got")))) == ranks.count
    assert len(set(drawn(nb, "got = torch.randperm(99)"))) == 1


def test_peers_in_tensor_parallelism_share_their_inputs_and_dropout(nb, ranks):
    nb.run(SET_UP)
    nb.run(
        """
        %%ddp
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel
        mesh = dist.init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
        net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 40), nn.Dropout()).to(device)
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, mesh["tp"], plan)
        if world_size > 2: fully_shard(net, mesh=mesh["dp"])
        """
    )
    found = drawn(nb, "got = net(torch.randn(2, 4, device=device)) + 0")
    assert found[::2] == found[1::2] and len(set(found)) == ranks.count // 2
    assert len(set(drawn(nb, "got = G(torch.randn(4, device=device))"))) == ranks.count
    by_hand = """
        class Halved(nn.Module):
            def forward(self, x): dist.all_reduce(x.clone()); return F.dropout(x)
        halved = Halved()
    """
    nb.run(by_hand)
    assert len(set(drawn(nb, "got = halved(torch.randn(40, device=device))"))) == 1


def test_a_stream_that_the_kernel_has_not_loaded_is_shared_too(new_notebook, ranks):
    nb = new_notebook(prelude="%load_ext nb_ddp")
    source = "import numpy, torch\nprint(numpy.random.permutation(20), torch.randperm(9).tolist())"
    cell = nb.run(f"%%ddp {ranks.flag}\n{source}")
    assert cell.lines(0) == cell.lines(1) != []


def test_compiled_code_draws_in_one_graph_and_leaves_the_kernels_compiler_working(nb, ranks):
    nb.run("import random\ndef noisy(x): return x * random.random() + torch.randn_like(x)")
    compiled = "torch.compile(noisy, backend='aot_eager', fullgraph=True)(torch.ones(2)).tolist()"
    nb.run(f"%%ddp\ntorch.compiler.reset(); got = {compiled}")
    assert len(nb.value("nb_ddp.gather('got')")) == ranks.count
    if ranks.kind == "cpu":  # the compiler would start CUDA in the kernel, which tests share
        nb.run("def noisy(x): return x + torch.randn_like(x)")
        assert len(nb.value(compiled)) == 2


HELD = """
import random, numpy as np
def make(seed):
    return np.random.default_rng(seed), np.random.RandomState(seed), random.Random(seed), (
        torch.Generator().manual_seed(seed))
class Augmented(Dataset):
    def __init__(self, generators): self.generators = generators
    def __len__(self): return 2
    def __getitem__(self, index):
        *others, last = self.generators
        return [it.random() for it in others] + [torch.rand(1, generator=last).item()]
def epoch(data, **options):
    return [x for batch in DataLoader(data, collate_fn=list, **options) for x in batch[0]]
data = Augmented(make(0))
class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, source): self.source = source
    def __iter__(self): return (self.source[index] for index in range(2))
class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self): self.rng = np.random.default_rng(0)
    def __iter__(self): yield self.rng.permutation(30).tolist()
stream, shuffled = Streamed(data), Shuffled()
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["data", "stream"])
def test_a_data_sets_own_generators_augment_each_rank_differently(nb, ranks, workers, name):
    runs = []
    for _ in range(2):
        nb.run(HELD)
        nb.run("%%ddp\ndata[0]")  # a draw is no seed
        runs.append(nb.on_ranks(f"data[0] and epoch({name}, num_workers={workers})"))
    assert runs[0] == runs[1] and len({x for each in runs[0] for x in each}) == 8 * ranks.count
    assert len(set(nb.on_ranks("data.generators[0].random()"))) == 1


def test_a_stream_that_shuffles_has_one_order_on_all_ranks(nb, ranks):
    nb.run(HELD)
    assert nb.on_ranks("epoch(shuffled)") == [nb.value("epoch(Shuffled())")] * ranks.count


def test_a_data_sets_generators_that_a_cell_seeds_are_as_in_a_script(nb, ranks):
    nb.run(HELD)
    expected = [nb.value(f"epoch(Augmented(make({1 + rank})))") for rank in range(ranks.count)]
    assert nb.on_ranks("epoch(Augmented(make(1 + rank)))") == expected
    nb.run("%%ddp\ndata.generators[2].seed(1 + rank)")
    assert [each[2] for each in nb.on_ranks("epoch(data)")] == [each[2] for each in expected]
