"""Models, losses and loops that are composed at random give what they give with no magic."""

import random
import textwrap

import oracle
import pytest

pytestmark = pytest.mark.any_pool

PARTS = """
import copy, random, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

class Lambda(nn.Module):
    "A layer with weights, whose `forward` is any function of itself and a batch."
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner, self.calls = function, inner or nn.Linear(6, 6), 0
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("level", torch.zeros(6))
    def forward(self, x): return self.function(self, x)

def tracks(self, x):
    self.level.lerp_(x.detach().mean((0, 1)), 0.3)
    return self.inner(x - self.level.clone())
def keeps(self, x):
    self.kept = x.detach().square()
    return self.inner(x)
def counts_rows(self, x):
    self.calls += len(x)
    return self.inner(x)
def mixes_later(self, x):
    self.calls += 1
    return self.inner(x + x.roll(1, 0) if phase else x)
def edits_a_view(self, x):
    out = self.inner(x)
    out[:, 0].mul_(2); out[:, 1:][0] += 1
    return out
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.view_as(x)
    @staticmethod
    def backward(ctx, gradient): return -0.5 * gradient
class Clip(Reverse):
    @staticmethod
    def backward(ctx, gradient): return gradient.clamp(-0.003, 0.003)
def norm(**options):
    layer = nn.BatchNorm1d(6, **options)
    return Lambda(lambda self, x: self.inner(x.transpose(1, 2)).transpose(1, 2), layer)
def slides_over_the_batch(self, x): return self.inner(x.permute(1, 2, 0)).permute(2, 0, 1)
def standardizes(self, x):
    return x @ F.batch_norm(self.inner.weight[None], None, None, training=True)[0] / 3
def adds_an_entry(self, batch): batch["seen"].append(self.inner(batch["x"]))
def fills_a_dict(self, x):
    self.inner(batch := {"x": x, "seen": []}); self.inner(batch)
    return batch["seen"][0] * batch["seen"][1].mean(0)
def attend(self, x): return x + self.inner(x, x, x, need_weights=is_differentiated_twice)[0]
results = []
"""
LAYERS = [
    "nn.Linear(6, 6)",
    "nn.GELU()",
    "nn.LayerNorm(6)",
    "Lambda(lambda self, x: self.inner(x) * (2 if len(x) > 7 else 1))",
    "Lambda(lambda self, x: self.inner(x) + min(x.shape[0], 8) // 7)",
    "Lambda(lambda self, x: Clip.apply(self.inner(x)) * 1)",
    "nn.Sequential(norm(), Lambda(standardizes))",
    "Lambda(fills_a_dict, Lambda(adds_an_entry))",
    *["Lambda(lambda self, x: self.gate * self.inner(x))"] * 3,  # it gives the next layer zeros
    "Lambda(slides_over_the_batch, nn.Conv1d(6, 6, 3, 1, 1))",
    "norm()",
    "norm(momentum=None, affine=False)",
    "nn.utils.spectral_norm(nn.Linear(6, 6))",
    "nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))",
    "Lambda(attend, nn.MultiheadAttention(6, 2, batch_first=True))",
    "Lambda(attend, nn.MultiheadAttention(6, 2))",  # over the batch, by a common mistake
    "Lambda(lambda self, x: self.inner(x - x.mean(0)))",
    "Lambda(lambda self, x: self.inner(x) + self.gate * x.flip(0))",
    "Lambda(lambda self, x: self.inner(x) + self.gate * x.softmax(0))",
    "Lambda(lambda self, x: self.inner(x) / len(x))",
    "Lambda(lambda self, x: self.inner(x) + x[0])",
    "Lambda(lambda self, x: self.inner(x[:7]).repeat(9, 1, 1)[: len(x)])",
    "Lambda(lambda self, x: torch.cat([it - it.mean(0) for it in self.inner(x).split(6)]))",
    "Lambda(lambda self, x: self.inner(x.reshape(-1, 6)).view(x.shape))",
    "Lambda(lambda self, x: self.inner(x.transpose(0, 1)).transpose(0, 1))",
    "Lambda(lambda self, x: self.inner(x) * (2 if x.max() > 1.5 else 1))",
    "Lambda(lambda self, x: self.inner(x) * (random.random() < 0.7))",
    "Lambda(lambda self, x: self.inner(x) + x[torch.randperm(len(x))])",
    "Lambda(lambda self, x: self.inner(x) + torch.randn(6).to(x))",
    "Lambda(lambda self, x: self.inner(x) + torch.arange(len(x)).to(x)[:, None, None] / 9)",
    "Lambda(lambda self, x: Reverse.apply(self.inner(x)) * 1)",
    "Lambda(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), norm())",
    "Lambda(lambda self, x: self.inner(x).relu_() - 0.3)",
    "Lambda(lambda self, x: self.inner(x) * F.mse_loss(x, x.detach().sin()))",
    *(f"Lambda({it})" for it in ("tracks", "keeps", "counts_rows", "mixes_later", "edits_a_view")),
]
LOSSES = [
    "F.cross_entropy(out.reshape(-1, 6), y.view(-1), ignore_index=1, label_smoothing=0.1)",
    "F.cross_entropy(out.transpose(1, 2), y, torch.arange(1.0, 7).to(out), label_smoothing=0.2)",
    "F.cross_entropy(out[:, -1], y[:, 0], reduction='sum') / 9",
    "F.mse_loss(out, x).sqrt()",
    "1 - (out.sigmoid() * x).sum() / (out.sigmoid().sum() + x.abs().sum())",
    "F.cross_entropy(out[:, 0] @ model(x + 1)[:, 0].T / 4, torch.arange(len(x)).to(where))",
    "out.square().sum() / 99 + sum(each.square().sum() for each in model.parameters()) / 99",
    "(out[y >= y.median()] - 1).square().mean() + F.smooth_l1_loss(out.clamp_(-1, 1), x)",
    "torch.autograd.grad(out.tanh().sum(), x, create_graph=True)[0].square().mean()",
]
STEPS = [
    "opt.zero_grad(); loss.backward(); opt.step()",
    "loss.backward()\n"
    "if step % 2: nn.utils.clip_grad_norm_(weights, 0.5); opt.step(); opt.zero_grad()",
    "opt.zero_grad(); loss.backward(retain_graph=True); (loss * loss / 9).backward(); opt.step()",
    "found = torch.autograd.grad(loss, weights, allow_unused=True)\n"
    "for each, gradient in zip(weights, found): each.grad = gradient\nopt.step()",
]
PROGRAM = """
model = nn.Sequential(nn.Linear(6, 6), {layers}).to(where)
weights, is_differentiated_twice = list(model.parameters()), {is_twice}
opt, losses = torch.optim.SGD(weights, 0.03, momentum=0.5), []
for step, rows in enumerate({sizes}):
    phase = step > 1
    x = torch.randn(rows, {length}, 6).to(where).requires_grad_()
    y = torch.randint(6, (rows, {length})).to(where)
    out = model(x)
    loss = {loss}
    losses.append(loss.item())
{step}
with torch.inference_mode():
    results.append([losses, model.eval()(x), x.grad, model, opt])
"""


def program(seed):
    choose = random.Random(seed)
    return PROGRAM.format(
        layers=", ".join(choose.choices(LAYERS, k=choose.randint(1, 4))),
        sizes=[choose.randint(4, 13), *(choose.randint(2, 13) for _ in range(3))],
        length=choose.randint(3, 6),
        loss=(loss := choose.choice(LOSSES)),
        is_twice="create_graph" in loss,
        step=textwrap.indent(choose.choice(STEPS), "    "),
    )


@pytest.mark.parametrize("seed", range(24), ids="{:02}".format)
@pytest.mark.slow(*(f"{seed:02}" for seed in range(2, 24)))
@pytest.mark.slow_on_gpus
def test_eight_programs(auto_notebook, ranks, seed):
    source = "".join(program(8 * seed + each) for each in range(8))
    found = oracle.run_both(auto_notebook, ranks, PARTS, source, 1e-7, lazy=bool(seed % 2))
    assert max(found.shares) < 0.9


@pytest.mark.parametrize("seed", range(24, 36))
@pytest.mark.slow(*map(str, range(25, 36)))
@pytest.mark.slow_on_gpus
def test_eight_programs_sharded(auto_notebook, ranks, seed):
    source = "".join(program(8 * seed + each) for each in range(8))
    ranks = ranks._replace(count=2 + seed % 2)
    oracle.run_both(auto_notebook, ranks, PARTS, source, 1e-7, lazy=seed % 4 > 1, flags="--shard")


@pytest.mark.slow_on_gpus
def test_no_layer_hides_behind_zeros(auto_notebook, ranks):
    first, rest = "Lambda(lambda self, x: self.gate * x), ", {"loss": LOSSES[0], "is_twice": False}
    rest |= {"sizes": [9, 9, 9], "length": 4, "step": f"    {STEPS[0]}"}
    source = "".join(PROGRAM.format(layers=first + each, **rest) for each in dict.fromkeys(LAYERS))
    oracle.run_both(auto_notebook, ranks, PARTS, source, 1e-9)
