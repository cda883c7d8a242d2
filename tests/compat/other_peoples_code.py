"""Code that our patches must not change. test_same_values.py runs this file as a cell.

Each case takes the name of a device, and returns what a user would see.
"""

import concurrent.futures
import copy
import inspect
import io
import pickle
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

CASES = []


def case(function):
    CASES.append(function.__name__)
    return function


def outcome(function, gpu):
    torch.manual_seed(0)
    return plain(function(gpu))


def plain(value):
    if isinstance(value, torch.Tensor):
        return (
            value.device.type,
            str(value.dtype),
            list(value.shape),
            value.is_meta or value.tolist(),
        )
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu()) + torch.arange(3, device=x.device)


def small(gpu):
    return Small().to(gpu), torch.randn(5, 4).to(gpu), torch.tensor([0, 1, 2, 1, 0], device=gpu)


def gradients(model):
    return [each.grad for each in model.parameters()]


@case
def device_contexts(gpu):
    with torch.device("meta"):
        seen = [torch.empty(1), torch.arange(3), nn.Linear(2, 2).weight, torch.ones(1, device=gpu)]
        with torch.device(gpu):
            seen += [torch.zeros(2), torch.eye(2, device="cpu"), torch.tensor([1.5])]
    return [
        *seen,
        torch.ones(1),
        nn.utils.skip_init(nn.Linear, 2, 2, device=gpu).bias.data.fill_(1),
    ]


@case
def moves(gpu):
    x = torch.randn(1, 2, 2, 2)
    there = x.to(gpu, torch.float16)
    layer = nn.Linear(2, 2, device="meta").to_empty(device=gpu)
    return [
        *(there, x.to(there), x.to(torch.int8), x.to(device=gpu, non_blocking=True, copy=True)),
        *(there.new_ones(2), torch.full_like(x, 2, device=gpu), torch.as_tensor([1], device=gpu)),
        x.to(gpu, memory_format=torch.channels_last).stride(),
        layer.weight.detach().zero_(),
        there.to(gpu) is there,
    ]


@case
def autocast_and_grad_modes(gpu):
    model, x, _ = small(gpu)
    with torch.autocast(x.device.type, torch.bfloat16):
        seen = [model.first(x)]
    with torch.inference_mode():
        seen += [model(x), model(x).is_inference()]
    with torch.no_grad(), torch.enable_grad():
        return [*seen, model(x).requires_grad]


@case
def modes_of_the_users(gpu):
    calls = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append((func.__name__, func in (torch.zeros, torch.Tensor.to, F.cross_entropy)))
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    model, x, y = small(gpu)
    for mode in Functions(), Operators():
        with mode:
            F.cross_entropy(model(x) + torch.zeros(1).to(gpu), y)
    return calls


@case
def subclasses_fake_tensors_and_flops(gpu):
    from torch._subclasses import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode

    class Tagged(torch.Tensor):
        pass

    model, x, y = small(gpu)
    with FlopCounterMode(display=False) as counter:
        F.cross_entropy(model(x), y).backward()
    with FakeTensorMode():
        fake = torch.ones(2, 3) @ torch.ones(3, 4)
    tagged = torch.ones(2).as_subclass(Tagged).to(gpu) * 2
    return counter.get_total_flops(), type(fake).__name__, list(fake.shape), type(tagged).__name__


@case
def compiled(gpu):
    model, x, y = small(gpu)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def loss_of(x):
        return F.cross_entropy(model(x) + torch.ones(3, device=gpu), y)

    torch.compiler.reset()
    losses = [torch.compile(loss_of, backend=backend, fullgraph=True)(x + it) for it in range(3)]
    torch.compile(model, backend="aot_eager")(x).square().sum().backward()
    return losses, len(graphs), gradients(model), model.state_dict()


@case
def compiled_by_inductor(gpu):
    def function(x):
        return (x.sin() + torch.arange(4)).softmax(0)

    return torch.compile(function, fullgraph=True)(torch.randn(4)).to(gpu)


def scriptable(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(x + torch.zeros(x.shape, device=x.device), y)


def torchscript(gpu):
    model, x, y = small(gpu)
    scripted, traced = torch.jit.script(model.eval()), torch.jit.trace(model, x)
    torch.jit.save(scripted, file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    layer = torch.jit.script(nn.TransformerEncoderLayer(4, 2, 8).eval().to(gpu))
    operators = [node.kind() for node in traced.inlined_graph.nodes()]
    loss = torch.jit.script(scriptable)(model(x), y)
    with torch.jit.optimized_execution(False):  # its fuser compiles real kernels
        return scripted(x), scripted.code, traced(x), operators, loaded(x), loss, layer(x[None])


if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
    case(torchscript)


@case
def exported_and_traced(gpu):
    model, x, _ = small(gpu)
    programs = [torch.export.export(model.eval(), (x,), strict=it) for it in (False, True)]
    graph = torch.fx.symbolic_trace(nn.Sequential(model.first, model.norm))
    operators = [[str(node.target) for node in it.graph.nodes] for it in programs]
    return [it.module()(x) for it in programs], operators, graph.code, graph(x)


@case
def functional(gpu):
    model, x, y = small(gpu)
    weights = dict(model.eval().named_parameters())

    def loss_of(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    def curve(x):
        return (x * torch.arange(4, device=gpu)).sin()

    each = torch.func.vmap(torch.func.grad(loss_of), (None, 0, 0))(weights, x, y)
    return each, torch.func.jacrev(curve)(x[0]), torch.func.jvp(curve, (x[0],), (x[1],))


@case
def autograd(gpu):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.full((), 2.0, device=gpu)

    model, x, _ = small(gpu)
    x.requires_grad_().register_hook(lambda it: it + torch.ones(1).to(gpu))

    def block(x):
        return model.eval()(Doubled.apply(x) + torch.ones(1, device=gpu))

    for is_reentrant in True, False:
        checkpoint(block, x, use_reentrant=is_reentrant).sum().backward()
    with torch.autograd.graph.save_on_cpu():
        (first,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
    return x.grad, gradients(model), torch.autograd.grad(first.square().sum(), x)


@case
def pickled_and_saved(gpu):
    model, x, _ = small(gpu)
    functions = [torch.zeros, torch.save, torch.load, F.cross_entropy, F.batch_norm]
    functions += [torch.autograd.backward, torch.cuda.synchronize, torch.set_default_device]
    functions += [torch.optim.lr_scheduler.LRScheduler.step]
    torch.save(model.state_dict(), file := io.BytesIO())
    loads = [torch.load(io.BytesIO(file.getvalue()), to) for to in (None, "cpu", gpu, "meta")]
    return [
        [pickle.loads(pickle.dumps(each)) is each for each in functions],
        [list(inspect.signature(each).parameters) for each in functions[1:]],
        *(loads, copy.deepcopy(model)(x), pickle.loads(pickle.dumps(model.first))(x)),
    ]


@case
def attention_with_padding(gpu):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        padding = torch.tensor([[False, False, True], [False] * 3])
        return encoder(x, src_key_padding_mask=padding).to(gpu), layer.eval().self_attn(x, x, x)


@case
def layers_that_rewrite_themselves(gpu):
    from torch.nn.utils import parametrizations, prune

    model = nn.Sequential(nn.LazyLinear(4), parametrizations.weight_norm(nn.Linear(4, 4)))
    model(torch.ones(1, 3))
    prune.l1_unstructured(model.to(gpu)[0], "weight", 0.5)
    return model(torch.ones(1, 3, device=gpu)), model.state_dict()


@case
def threads_and_warnings(gpu):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        made = pool.submit(lambda: torch.ones(1, device=gpu) + torch.ones(1).to(gpu)).result()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        F.softmax(made)
    try:
        torch.ones(2, device=gpu).view(3)
    except RuntimeError as error:
        return made, [str(each.message) for each in caught], str(error)


@case
def loaders(gpu):
    data = TensorDataset(torch.arange(10.0))
    return [
        [x.to(gpu) for (x,) in each]
        for each in (
            DataLoader(data, 4, shuffle=True),
            DataLoader(data, 4, shuffle=True, num_workers=1),
            DataLoader(data, 2, sampler=WeightedRandomSampler(range(10), 6)),
        )
    ], torch.rand(1)


@case
def training(gpu):
    model, x, y = small(gpu)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=0.01)  # one bias has no gradient
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    average, losses = torch.optim.swa_utils.AveragedModel(model), []
    for inputs, targets in DataLoader(TensorDataset(x.cpu(), y.cpu()), 3):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(inputs.to(gpu)), targets.to(gpu)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step(losses[-1].item())
        average.update_parameters(model)
    return losses, average.state_dict(), optimizer.state_dict()


def pretrained(kind, name, gpu, **options):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, **options)
    return model.float().to(gpu).eval()


def tokens(name, gpu):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)("The cat sat on the", return_tensors="pt").to(gpu)


@case
@torch.no_grad()
def pretrained_chat_model(gpu):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, text = pretrained("AutoModelForCausalLM", name, gpu), tokens(name, gpu)
    loss = model(**text, labels=text.input_ids).loss
    return loss, dict(model.named_buffers()), model.generate(**text, max_new_tokens=2)


@case
@torch.no_grad()
def pretrained_encoder_with_a_new_head(gpu):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = pretrained("AutoModelForSequenceClassification", name, gpu, num_labels=3)
    return model(**tokens(name, gpu)).logits, model.classifier.weight


@case
@torch.no_grad()
def pretrained_onto_a_device(gpu):
    name = "google-t5/t5-small"
    places = [gpu] if gpu == "cpu" else [gpu, "cuda:0", {"": 0}]
    models = (pretrained("AutoModelForSeq2SeqLM", name, gpu, device_map=it) for it in places)
    texts = [it.generate(**tokens(name, gpu), max_new_tokens=3, num_beams=2) for it in models]
    assert all(torch.equal(each, texts[0]) for each in texts)
    return texts[0]


@case
@torch.no_grad()
def pretrained_vision(gpu):
    image = torch.randn(1, 3, 56, 56).to(gpu)
    names = "microsoft/resnet-50", "facebook/dinov2-small"
    return [pretrained("AutoModel", name, gpu)(image).pooler_output for name in names]


@case
@torch.no_grad()
def pretrained_speech(gpu):
    whisper = pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", gpu)
    letters = pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h", gpu)
    sound, spectrum = torch.randn(1, 4000).to(gpu), torch.randn(1, 80, 3000).to(gpu)
    return letters(sound).logits, whisper.generate(spectrum, max_new_tokens=2, language="en")


# It is last, because torch 2.6 cannot tell its default device after this.
@case
def defaults(gpu):
    torch.set_default_device(gpu)
    torch.set_default_dtype(torch.float64)
    try:
        seen = [torch.ones(2), torch.linspace(0, 1, 3), torch.get_default_device().type]
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    return [*seen, torch.ones(1), torch.ones(1).to(gpu)]
