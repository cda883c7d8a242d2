"""The main job on a simulated Kaggle: cards like its two T4s, its libraries, and our wheel."""

import json
import os
import re
import sys

import hosted
import pytest
import torch
from notebook_driver import run_to_end
from simulator import faults

pytestmark = [pytest.mark.gpu_pool, pytest.mark.timeout(900)]

MACHINE = {
    "SIMULATED_GPUS": "2",
    "SIMULATED_GPU_MEMORY": str(15 * 10**9),
    "SIMULATED_CAPABILITY": "75",
    "OMP_NUM_THREADS": "1",
}
WHAT_THE_README_ASSUMES = """
import torch, torch.nn as nn, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
data = TensorDataset(torch.randn(3000, 20), torch.randint(4, (3000,)))
def Net():
    first = nn.Linear(20, 32, bias=False)  # a bias would have only rounding for a gradient
    return nn.Sequential(first, nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))
"""
LORA = """%%ddp --gpus 2
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling
from transformers import Trainer, TrainingArguments, set_seed

set_seed(0)
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"])
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name).float(), lora)
rows = [tokenizer(f"The answer to question {n} is {n * n}.") for n in range(10)]
args = TrainingArguments(
    "out", max_steps=5, per_device_train_batch_size=1, learning_rate=1e-3, logging_steps=1,
    save_strategy="no", report_to=[], ddp_find_unused_parameters=False, disable_tqdm=True,
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, args, train_dataset=rows, data_collator=collator)
trainer.train()
print("losses", [round(each["loss"], 3) for each in trainer.state.log_history[:5]])
"""
WEIGHTS = """
def weights(model):
    return [each.detach().cpu().clone() for each in model.parameters() if each.requires_grad]
"""
# The oracle notes the weights after each step. It has no nb_ddp.
ORACLE = """
import os, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
path, rank = [], int(os.environ.get("RANK", 0))
register_optimizer_step_post_hook(lambda *_: path.append(weights(model)))
if "RANK" in os.environ:
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    os.environ["LOCAL_RANK"] = str(device.index)
    torch.distributed.init_process_group("nccl")
{cells}
assert "nb_ddp" not in sys.modules
if rank == 0:
    torch.save(path, "path.pt")
sys.stdout.flush()
if "RANK" in os.environ:
    torch.cuda.synchronize()  # a rank that leaves may take NCCL's unsent data with it
    torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))
os._exit(0)
"""
# It strikes once, in rank 1's forward pass after three steps. The job's own cell stays as it is.
FAULT = """%%ddp --gpus 2 --no-out
def _arm():
    import os, time, torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    steps = []
    def strike(*_):
        if len(steps) == 3:
            for each in hooks: each.remove()
            {action}
    hooks = [register_optimizer_step_post_hook(lambda *_: steps.append(1))]
    hooks += [torch.nn.modules.module.register_module_forward_pre_hook(strike)]
if rank == 1: _arm()
"""
FAULTS = {
    "KeyboardInterrupt": "open('under way', 'w').close(); time.sleep(600)",
    "RankError": "torch.cuda.synchronize(); os.kill(os.getpid(), 9)",
}


def readme():
    blocks = re.findall(r"```python\n(.*?)```", (hosted.CHECKOUT / "README.md").read_text(), re.S)
    return [WHAT_THE_README_ASSUMES, blocks[0], blocks[1].replace("--gpus 4", "--gpus 2")]


def quickstart():
    cells = json.loads((hosted.CHECKOUT / "examples/quickstart.ipynb").read_text())["cells"]
    sources = ["".join(each["source"]) for each in cells if each["cell_type"] == "code"][:-1]
    if faults.is_simulated():
        return sources
    # cuDNN adds in a varying order. In single precision, two runs on one GPU end 0.09 apart.
    exact = [each.replace("torch.float32", "torch.float64") for each in sources]
    return ["import torch; torch.set_default_dtype(torch.float64)", *exact]


def oracle(folder, cells):
    """What one device or plain torchrun prints, and its weights after each step."""
    code = re.sub(r"^%.*", "", "\n".join(cells), flags=re.M)
    (script := folder / "oracle.py").write_text(WEIGHTS + ORACLE.format(cells=code))
    torchrun = [hosted.CHECKOUT / "tests/compat/adapters/reference.py", "2", "gpu"]
    command = [sys.executable, *([] if "--auto" in cells[-1] else torchrun), script]
    environment = os.environ | faults.new_machine() | MACHINE
    return run_to_end(command, folder, environment, 400), torch.load(folder / "path.pt")


def figures(text):
    return sorted(re.findall(r"epoch \d+: loss [\d.]{5}|losses \[.*?\]", text))


@pytest.mark.parametrize(
    "cells", [readme(), quickstart(), [LORA]], ids=["readme", "quickstart", "lora"]
)
@pytest.mark.slow_on_gpus("lora", "quickstart")
def test_it_equals_its_oracle_and_survives_faults(hosted_python, new_notebook, tmp_path, cells):
    printed, path = oracle(tmp_path, cells)
    prelude = f"%load_ext nb_ddp\nimport IPython, ipywidgets, nb_ddp, torch{WEIGHTS}"
    nb = new_notebook(python=hosted_python("kaggle"), env=MACHINE, prelude=prelude)
    assert nb.value("IPython.__version__, ipywidgets.__version__") == ("7.34.0", "8.1.5")
    assert "/env/" in nb.value("nb_ddp.__file__")

    def start():
        nb.run("globals().pop('model', None);")
        for each in cells[:-1]:
            nb.run(each)
        return nb.start(cells[-1])

    def assert_weights_after(steps):
        nb.run(f"torch.save(weights(model), {str(tmp_path / 'own.pt')!r})")
        own = torch.load(tmp_path / "own.pt")
        torch.testing.assert_close(own, path[steps - 1], atol=2e-5, rtol=1e-4)

    for error, action in FAULTS.items():
        nb.run(FAULT.format(action=action))
        cell = start()
        if error == "KeyboardInterrupt":
            nb.wait_for_file(cell, "under way")
            nb.interrupt()
        assert nb.wait(cell, deadline=400).error == error, cell.text + cell.traceback
        assert_weights_after(3)

    cell = nb.wait(start(), deadline=400)
    assert cell.error is None and cell.warnings == [], cell.text + cell.traceback
    assert "2 GPU ranks (nccl)" in nb.run("%ddp status").text
    assert_weights_after(len(path))
    assert figures(cell.text) == figures(printed)
