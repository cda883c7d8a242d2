"""Notebooks that use a framework, cell by cell. The oracle is the same notebook with no magic.

Each file in trainers/ has three cells: one that makes the trainer, one that trains, and one that
puts what a user would look at into `found`.
"""

import itertools
import re
from pathlib import Path

import oracle
import pytest
from long_runs import eventually

FOLDER = Path(__file__).with_name("trainers")
QUANTIZED = ("qlora", "eight_bits")
ON_A_LANGUAGE_MODEL = ("sft", "sft_one_by_one", *QUANTIZED, "dpo", "grpo", "sentences")
ON_A_LANGUAGE_MODEL += ("lightning_one_by_one", "tuner")
NOTEBOOKS = ("classifier", "lightning_task", "accelerated", *ON_A_LANGUAGE_MODEL)


def cases(*names):
    """The simulator has none of bitsandbytes' kernels."""
    both = [pytest.param(it, marks=[pytest.mark.any_pool] * (it not in QUANTIZED)) for it in names]
    real = [pytest.mark.any_pool, pytest.mark.real_gpu]
    return [*both, *(pytest.param(it, marks=real, id=f"{it} on a GPU") for it in QUANTIZED)]


def run(nb, ranks, name, magic="", is_made_there=False, looks=True, settings=""):
    """Runs the notebook, and returns its cell that trains."""
    source = (FOLDER / f"{name}.py").read_text().replace("**SETTINGS", f"{settings}**SETTINGS")
    make, train, look = source.split("# %%\n")
    first = (FOLDER / "language.py").read_text() * (name in ON_A_LANGUAGE_MODEL)
    nb.clear(), oracle.begin_in(nb, ranks, first, "float32")
    # With the magic, the trainer is made in a kernel that sees every GPU.
    one_gpu = "oracle.use_one_gpu({})" * ("Trainer(" in make and "lightning" not in make)
    nb.run(f"{one_gpu.format(not magic)}\n{make * (not is_made_there)}")
    cell = nb.run(magic + make * is_made_there + train)
    assert "the ranks" not in nb.run(f"{one_gpu.format(True)}\n{look * looks}").text
    return cell


def assert_same(nb, ranks, name, is_made_there=False, flags=""):
    run(nb, ranks, name)
    nb.run("oracle.note_found(found)")
    cell = run(nb, ranks, name, f"%%ddp --auto {flags} {ranks.flag}\n", is_made_there)
    differences = nb.value("oracle.compare_found(found, 2e-4)")
    assert not differences, "\n".join(differences)
    # Sharded ranks take each batch together, and these are too short to be split by their tokens.
    is_split = not (flags and name == "sft_one_by_one")
    assert cell.warnings == [] and ("split among" in cell.text) == is_split, cell.text
    assert not re.search(r"differs? between ranks|\[rank ", cell.text), cell.text
    # On a GPU, a layer in 8 bits chooses its outliers from the whole batch.
    is_partly_whole = name == "eight_bits" and ranks.kind == "gpu"
    assert ("ran whole" in cell.text) == is_partly_whole and cell.text.count("runs whole") <= 1
    return cell


@pytest.mark.parametrize("name", cases(*NOTEBOOKS))
@pytest.mark.slow("dpo", "grpo", "sentences", "sft", "eight_bits", "lightning_one", "tuner")
@pytest.mark.slow_on_gpus
def test_a_trainer_of_an_earlier_cell_gives_the_run_of_one_device(auto_notebook, ranks, name):
    assert_same(auto_notebook, ranks, name)
    assert "only on the ranks" not in auto_notebook.run("%ddp status").text


@pytest.mark.parametrize("name", cases("classifier", "lightning_task", "sft", *QUANTIZED))
@pytest.mark.slow("classifier", "lightning_task", *QUANTIZED)
@pytest.mark.slow_on_gpus
def test_so_does_one_of_the_same_cell_which_is_then_a_handle(auto_notebook, ranks, name):
    assert_same(auto_notebook, ranks, name, is_made_there=True)
    assert "Trainer `trainer`, on " in auto_notebook.run("trainer").result


@pytest.mark.any_pool
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("sft", ""), ("dpo", ""), ("grpo", ""), ("grpo", "generation_batch_size=64, ")],
)
def test_without_auto_it_gives_the_run_of_one_that_the_ranks_make(
    auto_notebook, ranks, name, settings
):
    nb, found = auto_notebook, []
    for is_made_there in True, False:
        cell = run(nb, ranks, name, f"%%ddp {ranks.flag}\n", is_made_there, False, settings)
        assert cell.warnings == [] and "a step takes" in cell.text, cell.text
        found.append(
            nb.value("[(it['loss'], it['grad_norm']) for it in trainer.state.log_history[:2]]")
        )
    assert [*itertools.chain(*found[1])] == pytest.approx([*itertools.chain(*found[0])], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accelerated", "classifier", "lightning_task"])
@pytest.mark.parametrize("flags", ["--cpus 1", "--cpus 1 --auto"])
def test_one_rank_is_no_magic(auto_notebook, ranks, name, flags):
    run(auto_notebook, ranks, name)
    auto_notebook.run("oracle.note_found(found)")
    run(auto_notebook, ranks, name, f"%%ddp {flags}\n")
    assert auto_notebook.value("oracle.compare_found(found, 1e-5)") == []


@pytest.mark.any_pool
@pytest.mark.slow
@pytest.mark.parametrize("flag", ["", "--background"])
def test_a_stopped_trainer_is_whole_in_the_kernel_and_trains_again(auto_notebook, ranks, flag):
    nb = auto_notebook
    make = (FOLDER / "classifier.py").read_text().partition("# %%\n")[0]
    nb.clear(), oracle.begin_in(nb, ranks, "oracle.use_one_gpu()", "float32")
    nb.run(f"""{make}
class Announce(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2: open("under way", "w").close()
trainer.add_callback(Announce()); trainer.remove_callback(hf.EarlyStoppingCallback)
settings.num_train_epochs, start = 100_000, model.classifier.bias.tolist()""")
    cell = nb.start(f"%%ddp --auto {ranks.flag} {flag}\ntrainer.train()")
    eventually(lambda: list(nb.folder.glob("*/under way")))[0].unlink()
    if flag:
        nb.wait(cell), nb.attempt("%ddp cancel")
    else:
        nb.interrupt(), nb.wait(cell)
    assert nb.value("trainer.state.global_step >= 2 and model.classifier.bias.tolist() != start")
    nb.run("trainer.save_model('stopped'); trainer.remove_callback(Announce)")
    nb.run("saved = type(model).from_pretrained('stopped'); settings.num_train_epochs = 1")
    assert nb.value("saved.classifier.bias.tolist() == model.classifier.bias.tolist()")
    assert "split among" in nb.run("%%ddp --auto\ntrainer.train()").text
    assert nb.value("trainer.state.global_step") == 4


@pytest.mark.any_pool
@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        "model = load('base', tp_plan='auto')",
        "model = load('base').to(device); fully_shard(model, mesh=mesh(device.type, (2,)))",
    ],
    ids=["tensor parallel", "fully sharded"],
)
@pytest.mark.parametrize("limit", [10_000, 2 << 30], ids=["large", "small"])
@pytest.mark.own_cards("large-tensor", "small-tensor")
def test_a_sharded_model_generates_on_the_ranks_and_streams_once(auto_notebook, ranks, load, limit):
    nb = auto_notebook
    nb.clear(), oracle.begin_in(nb, ranks, (FOLDER / "language.py").read_text(), "float32")
    nb.run("""
        from torch.distributed.device_mesh import init_device_mesh as mesh
        from torch.distributed.fsdp import fully_shard
        import os
        load = hf.AutoModelForCausalLM.from_pretrained
        prompt = tokenizer("a b", return_tensors="pt")
        def chat(**more):
            streamer = hf.TextStreamer(tokenizer)
            return model.generate(**prompt, max_new_tokens=6, streamer=streamer, **more).tolist()
        model = load("base")
    """)
    alone = nb.run("expected = chat(); del model")
    nb.run(f"%config DDP.return_limit = {limit}")
    nb.run(f"%%ddp {'--gpus 2' if ranks.kind == 'gpu' else '--cpus 2'}\n{load};")
    nb.run("%%ddp\nmodel.register_forward_hook(lambda *_: os.environ.update(HAS_RUN='1'));")
    cell = nb.run("found = chat()")
    assert nb.on_ranks("os.environ.get('HAS_RUN')") == ["1", "1"]
    assert nb.value("found == expected") and cell.text.strip() == alone.text.strip()
    nb.run("chat(do_sample=True)")
    cell = nb.run("""
        import threading
        pieces = hf.TextIteratorStreamer(tokenizer, timeout=60)
        options = dict(prompt, max_new_tokens=6, streamer=pieces)
        (thread := threading.Thread(target=model.generate, kwargs=options)).start()
        print(*(said := list(pieces)), sep=""); thread.join()
    """)
    assert cell.text.strip() == alone.text.strip() and nb.value("len(said)") > 3
    # The kernel's copy serves for a graph, and once it has been changed. `tp_plan` leaves it none.
    if limit > 10_000 and "fully_shard" in load:
        assert nb.value("model(**prompt).logits.requires_grad")
        nb.run("model.double();")
        assert nb.value("chat() == expected")
    nb.run("%ddp stop --discard")


@pytest.mark.gpu_pool
@pytest.mark.own_cards
@pytest.mark.slow
def test_a_model_that_the_kernel_has_spread_trains_on_each_ranks_own_gpu(auto_notebook, ranks):
    nb, found = auto_notebook, {}
    spread = {"model": 0, "lm_head": 1}
    for places, flag in itertools.product((None, spread), ("--auto", "")):
        nb.clear(), oracle.begin_in(nb, ranks, (FOLDER / "language.py").read_text(), "float32")
        nb.run(f"""
            import trl; oracle.use_one_gpu(False)
            model = hf.AutoModelForCausalLM.from_pretrained("base", device_map={places})
            settings = trl.SFTConfig(per_device_train_batch_size=4, **SETTINGS)
            trainer = trl.SFTTrainer(model, settings, train_dataset=data, peft_config=lora)
        """)
        cell = nb.run(f"%%ddp {ranks.flag} {flag}\ntrainer.train()")
        assert cell.warnings == [] and ("split among" in cell.text) == bool(flag), cell.text
        losses = nb.value("[it['loss'] for it in trainer.state.log_history[:3]]")
        assert losses == pytest.approx(found.setdefault(flag, losses), abs=1e-4)
    on = "[it.device.index for it in (model.model.norm.weight, model.lm_head.weight)]"
    assert nb.value(f"{on}, model(torch.tensor([[2, 3]])).logits.shape[1]") == ([0, 1], 2)


@pytest.mark.slow
def test_a_method_that_another_library_has_replaced_is_replaced_on_the_ranks(new_notebook):
    nb = new_notebook()
    (nb.folder / "faster.py").write_text(
        "def load():\n"
        "    exec('FACTOR = 2\\ndef doubled(self, x): return FACTOR * x', globals())\n"
        "    from transformers.models.llama.modeling_llama import LlamaRMSNorm\n"
        "    LlamaRMSNorm.forward = doubled\n"
        "    return LlamaRMSNorm(1)\n"
    )
    nb.run(
        "from transformers import LlamaModel, Trainer; from nb_ddp.compat import foreign_methods"
    )
    assert nb.value("len(list(foreign_methods.found()))") == 0
    nb.run("%%ddp --cpus 2\nimport faster; own = faster.load()")
    assert nb.value("own(torch.tensor([3.0])).item()") == 6
    assert "faster has replaced its class's methods" in nb.run("own").result
    nb.run("del own"), nb.run("%ddp restart")
    nb.run("import faster; layer = faster.load()")
    assert nb.on_ranks("layer(torch.tensor([3.0])).item()") == [6, 6]
