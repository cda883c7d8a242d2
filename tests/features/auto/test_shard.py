"""`--auto --shard`. The oracle is the same cell with no magic."""

import time

import oracle
import pytest
import test_auto
import test_trainers
from long_runs import run_id
from test_auto import BEFORE

from nb_ddp.settings import DDP

pytestmark = pytest.mark.any_pool

LANGUAGE = """
import transformers as hf, peft
config = hf.LlamaConfig(
    vocab_size=23, hidden_size=16, intermediate_size=24, num_hidden_layers=3, pad_token_id=0,
    num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.2,
)
hf.LlamaForCausalLM(config).save_pretrained("base")
ids = torch.randint(1, 23, (8, 6))
def tune(net):
    opt = torch.optim.AdamW([it for it in net.train().parameters() if it.requires_grad], eps=1e-3)
    for step in range(3):
        opt.zero_grad(); (loss := net(ids.to(where), labels=ids.to(where)).loss).backward()
        print(f"{loss:.3f} {nn.utils.clip_grad_norm_(net.parameters(), 0.5):.3f}"); opt.step()
"""
CASES = {
    "an optimizer that has stepped before, with groups and a scheduler": (
        """
groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
opt = torch.optim.AdamW(groups, 0.01); fit(model, opt, loader)
schedule, kept = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), [*model.parameters()]
""",
        "for epoch in range(2): fit(model, opt, loader); schedule.step()",
    ),
    "every kind of optimizer": """
        for make_one, options in (
            (torch.optim.Adam, dict(foreach=True, amsgrad=True)),
            (torch.optim.AdamW, dict(fused=True)),
            (torch.optim.SGD, dict(foreach=True, momentum=0.9, nesterov=True)),
            (torch.optim.Adafactor, {}), (torch.optim.RMSprop, {}), (torch.optim.Adagrad, {}),
            (torch.optim.NAdam, dict(foreach=True)), (torch.optim.Rprop, {}),
        ):
            fit(model, opt := make_one(model.parameters(), 0.01, **options), loader)
        """,
    "clipping, accumulation and norms": """
        opt = sgd(model)
        for step, (x, y) in enumerate(loader):
            F.cross_entropy(model(x.to(where)), y.to(where)).backward()
            if step % 3 == 2:
                print(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=step > 3).item())
                print(nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf").item())
                nn.utils.clip_grad_value_(model.parameters(), 0.005)
                print([(it.grad.norm().item(), it.abs().max().item()) for it in model.parameters()])
                opt.step(); opt.zero_grad(set_to_none=step > 3)
        """,
    "a scaler that skips a step for an overflow in one rank's slice": """
        opt, scaler = sgd(model), torch.amp.GradScaler(torch.device(where).type)
        for step, (x, y) in enumerate(loader):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x.to(where)), y.to(where))).backward()
            if step == 2: model[0].weight.grad[-1, -1] = float("inf")
            scaler.step(opt); scaler.update(); print(scaler.get_scale())
        """,
    "averages of the weights, and a swap for them": """
        twin, opt = copy.deepcopy(model).requires_grad_(False), sgd(model)
        shadow = {name: it.data.clone() for name, it in model.named_parameters()}
        for epoch in range(3):
            fit(model, opt, loader)
            for own, new in zip(twin.parameters(), model.parameters()):
                own.data = 0.9 * own.data + 0.1 * new.data
            backup = {}
            for name, it in model.named_parameters():
                shadow[name].lerp_(it.detach(), 0.3)
                backup[name], it.data = it.data, shadow[name]
            with torch.inference_mode(): print(model(X.to(where))[0], twin(X.to(where))[0])
            for name, it in model.named_parameters(): it.data = backup[name]
        """,
    "a state dict shares the weights' memory": (
        "early = model.state_dict()",
        """
        live, row = model.state_dict(), model[0].weight.detach()[1]
        kept = {name: it.cpu().clone() for name, it in live.items()}
        fit(model, sgd(model), loader); row.mul_(2)
        print(live["0.weight"], early["2.weight"].tolist()[0], kept["0.weight"].numpy().sum())
        other = make(); other.load_state_dict(live); print(model.load_state_dict(kept), model)
        """,
    ),
    "so does the tensor from which a weight was made": """
        start = torch.randn(5, 6).to(where); model[0].weight = nn.Parameter(start)
        fit(model, sgd(model), loader); print(start[0])
        """,
    "files": """
        import io, pickle, safetensors.torch
        fit(model, opt := sgd(model), loader)
        torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "both.pt")
        torch.save(model, "whole.pt")
        safetensors.torch.save_file(model.state_dict(), "a.safetensors")
        with open("opened.pt", "wb") as file: torch.save(model.state_dict(), file)
        np.save("row.npy", model[0].weight.detach().cpu()); fit(model, opt, loader)
        saved, again = torch.load("both.pt"), torch.load("whole.pt", weights_only=False)
        model.load_state_dict(saved["model"]); opt.load_state_dict(saved["opt"])
        fit(model, opt, loader); fit(again, sgd(again), loader)
        """,
    "a forward pass that changes its weights": """
        class Bounded(nn.Linear):
            def forward(self, x):
                self.weight.data.clamp_(-0.2, 0.2)
                with torch.no_grad(): self.weight[0] = self.weight[1] * 0.5
                return super().forward(x)
        model = make(Bounded(5, 5), nn.ReLU(inplace=True), nn.utils.spectral_norm(nn.Linear(5, 5)),
            nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)))
        fit(model, sgd(model), loader)
        """,
    "a penalty on the weights, and a layer that is called alone": """
        opt = sgd(model)
        for x, y in loader:
            x, y = x.to(where), y.to(where)
            loss = F.cross_entropy(model[2](model[0](x)), y) + F.linear(x, model[0].weight).mean()
            loss = loss + model(x).mean() + sum(it.pow(2).sum() for it in model.parameters())
            opt.zero_grad(); loss.backward(); opt.step()
        """,
    "a change of dtype and of device between trainings": """
        opt = torch.optim.SGD(model.parameters(), 0.1); fit(model, opt, loader)
        model.float().double(); model.cpu(); on_cpu = model(X).detach(); model.to(where)
        fit(model, opt, loader)
        """,
    "an error in a backward pass that the cell catches": """
        opt, out = sgd(model), model[:2](X.to(where))
        out.register_hook(lambda _: 1 / 0)
        try: model[2](out).sum().backward()
        except ZeroDivisionError: del out
        fit(model, opt, loader)
        """,
    "a language model with tied weights is loaded, tuned, saved and asked": (
        LANGUAGE,
        """
        model = hf.AutoModelForCausalLM.from_pretrained("base", device_map=where)
        model.gradient_checkpointing_enable(); tune(model); model.save_pretrained("tuned")
        print(model.eval().generate(ids[:1].to(where), max_new_tokens=4, do_sample=False))
        """,
    ),
    "a thread generates and streams, while the cell reads the clock": (
        LANGUAGE + "import queue, threading, time",
        """
        model = hf.AutoModelForCausalLM.from_pretrained("base").to(where); tune(model)
        class Streamer(queue.Queue):
            def end(self): self.put(None)
        options = dict(inputs=ids[:1].to(where), max_new_tokens=5, streamer=(pieces := Streamer()))
        threading.Thread(target=model.eval().generate, kwargs=options).start()
        while (piece := pieces.get(timeout=60)) is not None: print(piece.tolist(), time.time() > 0)
        del pieces, options, Streamer
        """,
    ),
    "a pool of threads calls several models, and saves one": (
        "from concurrent.futures import ThreadPoolExecutor",
        """
        nets = [nn.Sequential(*(nn.Linear(5, 5) for _ in range(n))).to(where) for n in (2, 3, 4)]
        fit(model, sgd(model), loader); rows = torch.randn(4, 5).to(where)
        with ThreadPoolExecutor(3) as threads:
            saved = threads.submit(torch.save, model.state_dict(), "from_thread.pt")
            found = list(threads.map(lambda net: net(rows).detach(), nets * 4))
        saved.result(); del threads, saved
        """,
    ),
    "a language model gets LoRA, with reentrant checkpoints, and is merged": (
        LANGUAGE,
        """
        model = hf.AutoModelForCausalLM.from_pretrained("base").to(where)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
        tune(model); merged = model.merge_and_unload().state_dict(); del model
        """,
    ),
}


def run_both(nb, ranks, case, tolerance=1e-8):
    before, source = case if type(case) is tuple else ("", case)
    found = oracle.run_both(nb, ranks, BEFORE + before, source, tolerance, flags="--shard")
    assert "of weights sharded" in found.cell.text
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow("a language model gets", "every", "a change", "an error")
@pytest.mark.slow_on_gpus
def test_it_is_as_on_one_device(auto_notebook, ranks, name):
    # transformers' loss and norms are in single precision.
    run_both(auto_notebook, ranks, CASES[name], 1e-5 if "language" in name else 1e-8)


@pytest.mark.parametrize("name", test_auto.SAME)
@pytest.mark.slow
def test_so_are_the_hard_cases_of_auto(auto_notebook, ranks, name):
    run_both(auto_notebook, ranks, test_auto.SAME[name])


@pytest.mark.parametrize("name", [*test_trainers.NOTEBOOKS])
@pytest.mark.slow
def test_so_is_a_frameworks_trainer(auto_notebook, ranks, name):
    cell = test_trainers.assert_same(auto_notebook, ranks, name, flags="--shard")
    assert "of weights sharded" in cell.text


OWN_SIZES = """
def own_sizes(opt):
    from nb_ddp.compat.internals.tensors import local
    weight = opt.param_groups[0]["params"][0]
    return [local(it).numel() for it in (weight, weight.grad, opt.state[weight]["momentum_buffer"])]
"""


def begin_with_a_twin(nb, ranks):
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE + OWN_SIZES)
    nb.run(
        "twin, batches = copy.deepcopy(model), list(loader); opt, twin_opt = sgd(model), sgd(twin)"
    )


def assert_as_twin(nb, steps="batches"):
    nb.run(f"""
        fit(twin, twin_opt, {steps})
        for own, other in (model, twin), (opt, twin_opt):
            torch.testing.assert_close(own.state_dict(), other.state_dict())
    """)


@pytest.mark.slow_on_gpus
def test_the_next_cells_train_on_the_same_slices_with_the_kernels_changes(auto_notebook, ranks):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    nb.run("first = model[0].weight")
    train = "fit(model, opt, batches); seen = own_sizes(opt)"
    nb.run(f"%%ddp --auto --shard {ranks.flag}\n{train}")
    assert_as_twin(nb)
    assert nb.value("first is model[0].weight, type(first).__name__") == (True, "Parameter")
    for change in (
        "pass",
        "net.load_state_dict({name: it + 1 for name, it in net.state_dict().items()})",
        "net[0].weight.data = net[0].weight.data * 0.5; its_opt.param_groups[0]['lr'] = 0.2",
        "its_opt.load_state_dict(copy.deepcopy(its_opt.state_dict())); fit(net, its_opt, batches)",
    ):
        nb.run(f"for net, its_opt in (twin, twin_opt), (model, opt): {change}")
        cell = nb.run(f"%%ddp --auto\n{train}")
        assert cell.warnings == [] and "of weights sharded" in cell.text, cell.text
        assert nb.value("seen") == [-(-30 // ranks.count)] * 3
        assert_as_twin(nb)
    nb.run("row = model[0].weight.detach()[1]")
    nb.run("%%ddp --auto\nrow.zero_();")
    assert nb.value("model[0].weight.abs().sum(1).bool().tolist()") == [1, 0, 1, 1, 1]
    refusal = nb.fails("%%ddp\nmodel(X.to(device))", "RankError").traceback
    assert "This tensor is sharded" in refusal and "add `--fresh`" in refusal


def test_ranks_that_an_earlier_cell_left_apart_shard_rank_0s_weights(auto_notebook, ranks):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    nb.run(f"%%ddp {ranks.flag}\nmodel[0].weight.data.add_(rank);")
    nb.run("%%ddp --auto --shard\nfit(model, opt, batches)")
    assert_as_twin(nb)


def test_a_frozen_weight_does_not_come_back_and_a_large_model_stays(auto_notebook, ranks):
    nb = auto_notebook
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE)
    nb.run("model = make(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 5)).cpu()")
    nb.run("model[2].requires_grad_(False); twin = copy.deepcopy(model).to(where)")
    nb.run("%config DDP.return_limit = 500_000")
    train = "fit({0}.to(where), sgd({0}), [train[:8]] * 2)"
    try:
        cell = nb.run(f"%%ddp --auto --shard {ranks.flag}\n{train.format('model')}")
        assert "stayed" not in cell.text, cell.text
        nb.run("model[2].requires_grad_(True)")
        assert "stayed on the ranks: model" in nb.run(f"%%ddp --auto\n{train.format('model')}").text
        nb.run(f"{train.format('twin')}; twin.requires_grad_(True); {train.format('twin')}")
        assert "fetched" not in nb.run("out = model(X.to(where))").text
        nb.run("torch.testing.assert_close(out, twin(X.to(where)), check_device=False)")
        nb.run(
            "torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)"
        )
    finally:
        nb.run(f"%config DDP.return_limit = {DDP().return_limit}")


@pytest.mark.parametrize(
    "how", ["interrupt", "error in a forward pass", "error in a backward pass"]
)
@pytest.mark.slow("error in a f")
def test_a_stop_leaves_a_whole_step(auto_notebook, ranks, how):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    nb.run("""
        class Tripwire(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 0)
            backward = staticmethod(lambda ctx, gradient: gradient + trip())
        def trip(): return 1 / (len(done) < 5 or dist.get_rank() == 0) - 1
    """)
    out = "Tripwire.apply(model[0](x))" if "backward" in how else "model[0](x) + trip()"
    cell = nb.start(f"""%%ddp --auto --shard {ranks.flag}
done = []
for x, y in itertools.cycle(batches):
    x, y = x.to(where), y.to(where)
    out = {"model(x)" if how == "interrupt" else f"model[2](({out}).tanh())"}
    opt.zero_grad(); F.cross_entropy(out, y).backward(); opt.step(); done.append(1)
    if len(done) == 5: open({str(nb.folder / "sharded")!r}, "w").close()""")
    if how == "interrupt":
        nb.wait_for_file(cell, "sharded"), nb.interrupt()
    nb.wait(cell), (nb.folder / "sharded").unlink()
    assert cell.error == ("KeyboardInterrupt" if how == "interrupt" else "RankError"), (
        cell.traceback
    )
    assert_as_twin(nb, "itertools.islice(itertools.cycle(batches), len(done))")
    nb.run("%%ddp --auto\nfit(model, opt, batches)")
    assert_as_twin(nb)


@pytest.mark.slow
def test_it_trains_in_the_background_and_can_be_peeked_at(auto_notebook, ranks):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    nb.run(f"""%%ddp --auto --shard --background {ranks.flag}
epochs = 0
while epochs < 40: fit(model, opt, batches); epochs += 1; time.sleep(0.05)""")
    nb.run("seen = nb_ddp.peek('model')")
    assert nb.value("type(seen[0].weight).__name__, tuple(seen[0].weight.shape)") == (
        "Parameter",
        (5, 6),
    )
    nb.run("%ddp wait")
    assert_as_twin(nb, "batches * 40")


def test_fsdp_gathers_each_unit_twice_and_no_weight_by_itself(auto_notebook, ranks):
    nb = auto_notebook
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE)
    nb.run(f"""%%ddp --auto --shard {ranks.flag}
from unittest import mock
from nb_ddp.features.auto.sharding import collectives
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group
class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600))
        self.first, self.blocks = nn.Linear(6, 600), nn.ModuleList(block() for _ in range(3))
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks: x = x + block(x)
        return x
def count(holder, name):
    with mock.patch.object(holder, name, wraps=getattr(holder, name)) as spy:
        fit(deep, opt, [train[:8]])
    return spy.call_count
fit(deep := Deep().to(where), opt := sgd(deep), [train[:8]])
counts = [count(group, "foreach_all_gather"), count(group, "foreach_reduce")]
counts.append(count(collectives, "gather"))
del deep, opt""")
    assert nb.value("counts") == [8, 4, 0]


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("place", ["around", "inside"])
@pytest.mark.slow_on_gpus
def test_no_whole_gradient_outlasts_its_block(auto_notebook, ranks, place, is_reentrant):
    checkpointed = f"checkpoint({{}}, x, use_reentrant={is_reentrant})"
    case = f"""
        from torch.utils.checkpoint import checkpoint
        class Block(nn.Sequential):
            def forward(self, x):
                return {(checkpointed if place == "inside" else "{}(x)").format("super().forward")}
        class Deep(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(Block(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))
            def forward(self, x):
                for block in self.blocks:
                    x = {(checkpointed if place == "around" else "{}(x)").format("block")}
                return x
        def count_whole(_):
            import gc
            held = [it for it in gc.get_objects() if type(it) is nn.Parameter and it.shape == (36,)]
            waiting.append(sum(it.grad is not None for it in held))
        model, waiting, x = Deep().to(where), [], X.to(where).requires_grad_()
        (start := x * 1).register_hook(count_whole)
        model(start).sum().backward(); del start
        """
    run_both(auto_notebook, ranks, case)
    assert auto_notebook.value("waiting") == [0]


@pytest.mark.slow
def test_an_interrupt_at_any_moment_leaves_a_model_that_trains_on(auto_notebook, ranks):
    nb = auto_notebook
    for moment in range(10):
        begin_with_a_twin(nb, ranks)
        nb.run("model = make(*(nn.Linear(5, 5) for _ in range(40))); twin = copy.deepcopy(model)")
        nb.run("opt, twin_opt, done = sgd(model), sgd(twin), []")
        source = "print('on')\nwhile True: fit(model, opt, batches[:1]); done.append(1)"
        cell = nb.wait(nb.start(f"%%ddp --auto --shard {ranks.flag}\n{source}"), until="on")
        time.sleep(0.012 * moment**2), nb.interrupt()
        assert "the pool is ready" in nb.wait(cell).traceback, cell.traceback
        assert nb.run("%%ddp --auto --shard\nfit(model, opt, batches)").warnings == []
        assert_as_twin(nb, "batches[:1] * len(done) + batches")


@pytest.mark.slow
def test_a_handler_for_an_interrupt_saves_the_whole_model(auto_notebook, ranks):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    cell = nb.start(f"""%%ddp --auto --shard {ranks.flag}
fit(model, opt, batches); print("on")
try: fit(model, opt, itertools.cycle(batches))
except KeyboardInterrupt: torch.save(model.state_dict(), "last.pt")""")
    nb.wait(cell, until="on"), nb.interrupt(), nb.wait(cell)
    nb.run("torch.testing.assert_close(torch.load('last.pt'), model.state_dict())")


@pytest.mark.slow
def test_a_detached_run_stores_the_whole_model(new_notebook, ranks, tmp_path):
    nb = new_notebook(env={"NB_DDP_RUNS": str(tmp_path / "runs")}, prelude=oracle.PRELUDE)
    begin_with_a_twin(nb, ranks)
    name = run_id(nb.run(f"%%ddp --auto --shard --detach {ranks.flag}\nfit(model, opt, batches)"))
    (
        nb.run("%ddp wait"),
        nb.run("%ddp stop --discard\ndel model, opt"),
        nb.run(f"%ddp attach {name}"),
    )
    nb.run("model.to(where); opt.load_state_dict(opt.state_dict())")
    assert_as_twin(nb)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--shard"])
def test_wandb_watches_the_whole_weights_and_gradients(new_notebook, ranks, flags):
    nb = new_notebook(env={"WANDB_MODE": "offline"}, prelude=oracle.PRELUDE)
    begin_with_a_twin(nb, ranks)
    cell = nb.run(f"""%%ddp --auto {flags} {ranks.flag}
import wandb
with wandb.init() as run:
    wandb.watch(model, log="all", log_freq=2); fit(model, opt, batches); wandb.unwatch()""")
    assert "split among" in cell.text and "ran whole" not in cell.text, cell.text
    assert_as_twin(nb)


@pytest.mark.slow
def test_a_compiled_model_is_said_to_run_uncompiled_only_if_it_is_sharded(auto_notebook, ranks):
    nb = auto_notebook
    begin_with_a_twin(nb, ranks)
    train = "fit(torch.compile({0}, backend='aot_eager', fullgraph=True), {0}_opt, batches)"
    nb.run("model_opt = opt; plain = make(); plain_opt = sgd(plain)")
    cell = nb.run(f"%%ddp --auto --shard {ranks.flag}\n{train.format('model')}")
    assert "uncompiled, because its weights are sharded" in cell.text
    assert_as_twin(nb)
    assert "uncompiled" not in nb.run(f"%%ddp --auto\n{train.format('plain')}").text


@pytest.mark.slow
def test_a_backward_pass_in_another_thread_is_refused(auto_notebook, ranks):
    nb = auto_notebook
    oracle.begin_in(nb, ranks, BEFORE + "from concurrent.futures import ThreadPoolExecutor")
    source = "net = make(nn.Linear(5, 5))\n"
    source += "ThreadPoolExecutor().submit(fit, net, sgd(net), loader).result()"
    cell = nb.fails(f"%%ddp --auto --shard {ranks.flag}\n{source}", "RankError")
    assert "Only the cell's main thread can run a backward pass" in cell.traceback


def test_it_needs_auto(auto_notebook):
    refusal = auto_notebook.fails("%%ddp --shard\npass", "UsageError")
    assert "--shard goes only with --auto" in refusal.text
