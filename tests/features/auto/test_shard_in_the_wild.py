"""`--auto --shard` on what people report as failing under FSDP. The oracle has no magic."""

import oracle
import pytest
from simulator import faults
from test_auto import BEFORE
from test_shard import LANGUAGE, run_both

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

SMALL = "vocab_size=23, hidden_size=16, num_hidden_layers=2, num_attention_heads=2"
TRAINER = """
rows = [{{"input_ids": it, "labels": it}} for it in ids]
for steps in 2, 4:
    settings = hf.TrainingArguments(
        "checkpoints", max_steps=steps, per_device_train_batch_size=4, save_steps=2, optim={!r},
        adam_epsilon=1e-3, learning_rate=0.01, disable_tqdm=True, dataloader_pin_memory=False,
    )
    settings._n_gpu = min(1, settings.n_gpu)
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    trainer = hf.Trainer(model, settings, train_dataset=rows)
    trainer.remove_callback(hf.PrinterCallback); trainer.train(resume_from_checkpoint=steps > 2)
shutil.rmtree("checkpoints"); del trainer, settings
"""
CASES = {
    "experts of which a step uses only some": """
        class Routed(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate = nn.Linear(5, 9)
                self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(9))
            def forward(self, x):
                weights, chosen = self.gate(x).softmax(1).max(1)
                out = torch.zeros_like(x)
                for at in chosen.unique().tolist():
                    out[chosen == at] = self.experts[at](x[chosen == at])
                return out * weights[:, None]
        fit(model := make(Routed()), sgd(model), loader)
        """,
    "a mixture of experts from transformers": f"""
        config = hf.MixtralConfig({SMALL}, num_key_value_heads=1, intermediate_size=8)
        config._experts_implementation = "eager"
        tune(model := hf.MixtralForCausalLM(config).to(where)); del config
        """,
    "an encoder and a decoder that share an embedding": """
        config = hf.T5Config(
            vocab_size=23, d_model=16, d_kv=4, d_ff=8, num_layers=2, num_heads=2, dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        tune(model := hf.T5ForConditionalGeneration(config).to(where)); del config
        print(model.eval().generate(ids[:2].to(where), max_new_tokens=3, num_beams=2))
        """,
    "a model that is made on the meta device and then loaded": """
        saved = hf.AutoModelForCausalLM.from_pretrained("base").state_dict()
        with torch.device("meta"): model = hf.LlamaForCausalLM(config)
        model.to_empty(device=where).load_state_dict(saved); del saved
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(where)
        tune(model)
        """,
    "one that accelerate has left empty": """
        with __import__("accelerate").init_empty_weights(): empty = nn.Linear(6, 6)
        print(empty.weight); del empty; fit(model, sgd(model), loader)
        """,
    "torch's own average, updated after a forward pass": """
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        for epoch in range(3):
            fit(model, sgd(model), loader); model(X.to(where)); average.update_parameters(model)
        print(average(X.to(where))[0].tolist())
        """,
    "adapters in another dtype than their base": f"""
        config = hf.Gemma2Config({SMALL}, num_key_value_heads=1, intermediate_size=8, head_dim=8)
        lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
        model = peft.get_peft_model(hf.Gemma2ForCausalLM(config).to(where), lora)
        for each in model.parameters():
            if each.requires_grad: each.data = each.data.float()
        tune(model); model = model.state_dict(); del config, lora
        """,
    "an optimizer that needs each whole matrix": """
        matrices = [it for it in model.parameters() if it.ndim == 2]
        for x, y in loader:
            model.zero_grad(); F.cross_entropy(model(x.to(where)), y.to(where)).backward()
            for each in matrices:
                step = each.grad / each.grad.norm()
                each.data.add_(1.5 * step - 0.5 * step @ step.T @ step, alpha=-0.1)
        """,
    "an attention layer that has a fused path for inference": """
        layer = nn.TransformerEncoderLayer(6, 2, 8, 0, batch_first=True)
        model = nn.TransformerEncoder(layer, 2).to(where).eval()
        with torch.no_grad(): out = model(X[:48].view(8, 6, 6).to(where))
        """,
    "a Trainer that resumes, with AdamW": TRAINER.format("adamw_torch"),
    "a Trainer that resumes, with Adafactor": TRAINER.format("adafactor"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_as_on_one_device(auto_notebook, ranks, name):
    before = f"{LANGUAGE}\nimport shutil"
    run_both(auto_notebook, ranks, (before, CASES[name]), 2e-5)


def test_an_optimizer_in_8_bits_gives_the_same_weights(auto_notebook, ranks):
    if ranks.kind == "gpu" and faults.is_simulated():  # which has none of its kernels
        ranks = ranks._replace(kind="cpu")
    before = "import bitsandbytes; X = X.float(); torch.set_default_dtype(torch.float32)"
    source = """
        model = make(nn.Linear(5, 90), nn.Linear(90, 90), nn.Linear(90, 5))
        fit(model, bitsandbytes.optim.AdamW8bit(model.parameters()), [(X, Y)] * 3)
        """
    run_both(auto_notebook, ranks, (before, source), 2e-3)


def test_under_autocast_it_agrees_as_far_as_16_bits_do(auto_notebook, ranks):
    before = (
        f"{BEFORE}{LANGUAGE}\nmodel = hf.AutoModelForCausalLM.from_pretrained('base').to(where)"
    )
    assert oracle.gap_in_16_bits(auto_notebook, ranks, before, "tune(model)", "--shard") < 0.1
