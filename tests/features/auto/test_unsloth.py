"""A notebook of unsloth's, whose Triton kernels need a real GPU. The oracle has no magic."""

from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.gpu_pool,
    pytest.mark.real_gpu,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not find_spec("unsloth"), reason="unsloth is not installed"),
]

IMPORTS = """
from unsloth import FastLanguageModel
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
import torch, transformers as hf

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
small = dict(hidden_size=192, num_attention_heads=3, num_key_value_heads=3, intermediate_size=256)
config = hf.AutoConfig.from_pretrained(name, num_hidden_layers=2, **small)
torch.manual_seed(0)
hf.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("tiny")
hf.AutoTokenizer.from_pretrained(name).save_pretrained("tiny")
"""
LOAD = """
model, tokenizer = FastLanguageModel.from_pretrained("tiny", max_seq_length=64, load_in_4bit=True)
model = FastLanguageModel.get_peft_model(model, r=4, use_gradient_checkpointing="unsloth")
data = Dataset.from_dict({"text": [f"Order: {n}. Reply: One {n * n}!" for n in range(32)]})
settings = SFTConfig(
    "out", max_steps=4, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    learning_rate=1e-3, logging_steps=1, report_to=[], optim="adamw_8bit", dataset_num_proc=1,
)
trainer = SFTTrainer(model=model, processing_class=tokenizer, train_dataset=data, args=settings)
"""
LOOK = """
losses = [each[key] for each in trainer.state.log_history[:4] for key in ("loss", "grad_norm")]
prompt = tokenizer("Order: 3.", return_tensors="pt").to("cuda")
answer = model.generate(**prompt, max_new_tokens=3, do_sample=False).tolist()
"""


def run(new_notebook, *cells):
    nb = new_notebook(env={"UNSLOTH_DISABLE_STATISTICS": "1"}, prelude="%load_ext nb_ddp")
    *_, trained, _ = (nb.run(each, deadline=300) for each in (IMPORTS, *cells, LOOK))
    assert trained.warnings == []
    return nb.value("losses"), nb.value("answer"), trained.text


@pytest.mark.parametrize("is_loaded_there", [False, True])
def test_auto_gives_the_run_of_one_gpu(new_notebook, is_loaded_there):
    expected, answer, _ = run(new_notebook, LOAD, "trainer.train()")
    before, there = ("pass", LOAD) if is_loaded_there else (LOAD, "")
    found = run(new_notebook, before, f"%%ddp --auto --gpus 2\n{there}trainer.train()")
    assert found[:2] == (pytest.approx(expected, rel=2e-3), answer)
    assert "split among 2 ranks" in found[2] and (is_loaded_there or "ran whole" not in found[2])


def test_the_kernels_trainer_gives_the_distributed_run(new_notebook):
    expected, answer, _ = run(new_notebook, f"%%ddp --gpus 2\n{LOAD}trainer.train()")
    found = run(new_notebook, LOAD, "%%ddp --gpus 2\ntrainer.train()")
    assert found[:2] == (pytest.approx(expected, rel=2e-3), answer)
