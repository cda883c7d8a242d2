"""Models that do not fit one card, on simulated cards with little memory."""

import json
import re
from pathlib import Path

import pytest
from notebook_driver import Notebook

pytestmark = [pytest.mark.gpu_pool, pytest.mark.own_cards]

CARD = 512 << 20
SET_UP = f"""
import copy, gc, torch.nn.functional as F
from torch.nn import LayerNorm, Linear
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out = nn.Sequential(LayerNorm(512), Linear(512, 1536)), Linear(512, 512)
        self.wide = nn.Sequential(LayerNorm(512), Linear(512, 2048), nn.GELU(), Linear(2048, 512))
    def forward(self, x):
        heads = (it.unflatten(2, (8, -1)).transpose(1, 2) for it in self.mix(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.wide(x)
class Transformer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 512), Linear(512, 64)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks: x = block(x)
        return self.head(x)
def make(depth):
    torch.manual_seed(0)
    return Transformer(depth)
def adam(net):
    trained = [it for it in net.parameters() if it.requires_grad]
    return torch.optim.AdamW(trained, eps=1e-4, fused=True)
def train(net, opt, where, rows=slice(None)):
    for ids in batches:
        ids = ids[rows].to(where); opt.zero_grad()
        F.cross_entropy(net(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward(); opt.step()
def assert_as_on_one_large_card(net, twin):
    train(twin, adam(twin), "cpu")
    states = net.state_dict(), twin.state_dict()
    torch.testing.assert_close(*states, check_device=False, atol=5e-5, rtol=0)
def cards_for(net):
    return sum(it.nbytes * (4 if it.requires_grad else 1) for it in net.parameters()) / {CARD}
batches = torch.randint(64, (2, 8, 5))
"""
BY_HAND = """%%ddp
from torch.distributed.fsdp import fully_shard
torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()
net = make({0})
for each in *net.blocks, net: fully_shard(each)
train(net, adam(net), device, slice(rank, None, world_size))
theirs = torch.cuda.max_memory_allocated(); del net, each; gc.collect()"""


@pytest.fixture(scope="module")
def small_cards(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("cards"), env={"SIMULATED_GPU_MEMORY": str(CARD)})
    yield notebook
    notebook.close()


def begin(nb, count):
    nb.run("%ddp stop --discard"), nb.clear(), nb.run(SET_UP), nb.run(f"%ddp start --gpus {count}")
    return nb


@pytest.mark.parametrize(("cards", "depth", "needed"), [(2, 17, 1.59), (4, 32, 3)], ids=["2", "4"])
@pytest.mark.slow
def test_it_trains_in_as_little_memory_as_fsdp_by_hand(small_cards, ranks, cards, depth, needed):
    nb = begin(small_cards, min(cards, ranks.count))
    nb.run(f"model, twin = make({depth}), make({depth}); opt = adam(model)")
    assert nb.value("cards_for(model)") >= needed
    nb.run(BY_HAND.format(depth))
    nb.run("%%ddp\ntorch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()")
    nb.run("%%ddp --auto --shard\ntrain(model.cuda(), opt, 'cuda')")
    nb.run("assert_as_on_one_large_card(model, twin)")
    ratios = nb.on_ranks("torch.cuda.max_memory_allocated() / theirs")
    assert max(ratios) < 1.15


@pytest.mark.parametrize(
    "placed",
    ["model = adapt(make(48)).to('cuda')", "with torch.device('cuda'): model = adapt(make(48))"],
    ids=["moved", "built there"],
)
@pytest.mark.slow
def test_weights_that_alone_exceed_a_card_are_tuned_and_saved(small_cards, placed):
    nb = begin(small_cards, 2)
    nb.run("def adapt(net): net.requires_grad_(False).blocks[0].out.requires_grad_(); return net")
    flag = "--shard" * ("with" in placed)
    cell = nb.run(f"""%%ddp --auto {flag}
{placed}
torch.save(model.state_dict(), "first.pt"); train(model, adam(model), "cuda")
torch.save(model.state_dict(), "last.pt"); model.load_state_dict(torch.load("last.pt", "cpu"))""")
    assert ("So the model is sharded over 2 GPUs" in cell.text) == (not flag)
    nb.run("twin = adapt(make(48)); twin.load_state_dict(torch.load('first.pt', 'cpu'))")
    assert nb.value("cards_for(twin.requires_grad_(False))") > 1.1
    nb.run("assert_as_on_one_large_card(model, adapt(twin))")


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.slow
def test_plain_auto_shards_what_would_not_train_whole_and_nothing_else(small_cards, home):
    nb = begin(small_cards, 2)
    for depth in 2, 14:
        nb.run(f"model, twin = make({depth}).to({home!r}), make({depth}); opt = adam(model)")
        cell = nb.run("%%ddp --auto\ntrain(model.cuda(), opt, 'cuda')")
        said = re.findall(r"gradients and optimizer state of `Transformer` need \d+", cell.text)
        assert len(said) == ("sharded" in cell.text) == (depth > 2), cell.text
        nb.run("with torch.no_grad(): model(batches[0].to('cuda'))")
        nb.run("assert_as_on_one_large_card(model, twin); del model, opt; gc.collect()")
        nb.run("torch.cuda.empty_cache()")


@pytest.mark.slow
def test_plain_auto_shards_a_model_that_is_loaded_straight_onto_a_card(new_notebook):
    """transformers cannot load onto a card with less than 1.2 GiB."""
    nb = begin(new_notebook(env={"SIMULATED_GPU_MEMORY": str(1300 << 20)}), 2)
    nb.run("import transformers as hf; ids = batches[0]")
    for depth, place in (2, "auto"), (88, {"": 0}):
        nb.run(f"""
            sizes = dict(hidden_size=512, intermediate_size=2048, num_attention_heads=8)
            config = hf.LlamaConfig(vocab_size=64, num_hidden_layers={depth}, **sizes)
            twin = hf.LlamaForCausalLM(config)
            twin.save_pretrained("base"); expected = twin(ids).logits.detach(); del twin
        """)
        cell = nb.run(f"""%%ddp --auto
model = hf.AutoModelForCausalLM.from_pretrained("base", device_map={place!r})
with torch.no_grad(): found = model(ids.to(model.device)).logits
places = {{it.device.type for it in model.parameters()}}; del model; gc.collect()""")
        assert ("So the model is sharded over 2 GPUs" in cell.text) == (depth > 2), cell.text
        nb.run("torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)")
        assert nb.value("places") == {"cuda"}


LONG = "batches = torch.randint(64, (2, {}, 129)); model = make({}); opt = adam(model)"
TRAIN = "train(model.cuda(), opt, 'cuda')"


def advice(nb, flags):
    words = nb.fails(f"%%ddp --auto {flags}\n{TRAIN}", "RankError").traceback
    assert "MiB  weights" in words and "MiB  activations" in words, words
    return "".join(re.findall(r"  Enough: (.*)", words))


@pytest.mark.slow
def test_an_error_advises_shard_if_that_is_enough(small_cards):
    nb = begin(small_cards, 2)
    nb.run(LONG.format(10, 7))
    assert "`--shard`" in advice(nb, "")
    nb.run(f"%%ddp --auto --shard\n{TRAIN}")


@pytest.mark.slow
def test_an_error_advises_as_many_gpus_as_are_enough(small_cards):
    nb = begin(small_cards, 2)
    nb.run(LONG.format(4, 22).replace("129", "9"))
    flags = re.search(r"`(--gpus [34])`", advice(nb, "--shard"))[1]
    nb.run("model = make(22); opt = adam(model)")
    nb.run(f"%%ddp --auto --shard --discard {flags}\n{TRAIN}")


@pytest.mark.slow
@pytest.mark.timeout(480)
def test_the_example_trains_a_model_that_needs_more_than_a_card(new_notebook):
    """SmolLM2-135M takes the place of the larger model, on cards that are smaller in proportion."""
    nb = new_notebook(env={"SIMULATED_GPU_MEMORY": str(1800 << 20)}, prelude="")
    example = json.loads((Path(__file__).parents[3] / "examples/full_fine_tune.ipynb").read_text())
    cells = ["".join(each["source"]) for each in example["cells"] if each["cell_type"] == "code"]
    nb.run(cells[0].replace("if has_gpu", "if False") + "\n%config DDP.return_limit = 300_000_000")
    nb.run("%ddp start --gpus 2")
    for source in cells[1:]:
        cell = nb.run(source, deadline=400)
        assert cell.warnings == [] and "fetched from" not in cell.text, cell.text
    assert "coming right up" in nb.value("answer")
    nb.run("saved = AutoModelForCausalLM.from_pretrained('tuned')")
    assert nb.value("16 * saved.num_parameters()") > 1800 << 20
    again = "tokenizer.decode(saved.generate(**prompt.to('cpu'), max_new_tokens=7)[0])"
    assert nb.value(f"{again} == answer")
