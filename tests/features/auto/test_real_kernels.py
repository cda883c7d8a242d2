"""`--auto` with the kernels that the simulator lacks. The oracle is the same cell with no magic."""

import oracle
import pytest

pytestmark = [pytest.mark.gpu_pool, pytest.mark.real_gpu, pytest.mark.timeout(400)]

BEFORE = """
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.set_default_dtype(torch.float32)
X, Y = torch.randn(64, 8, 16, 16), torch.randint(4, (64,))
loader = DataLoader(TensorDataset(X, Y), 16, shuffle=True)
def head(width): return nn.Flatten(), nn.Linear(width, 4)
def convolutional():
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, *head(32)).to(where)
class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).mean(2)
class Recurrent(nn.LSTM):
    def forward(self, x): return super().forward(x.flatten(2))[0]
def fit(model, dtype=None, loader=loader, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.005, eps=1e-2, **options)
    # The first step overflows by far, and no other comes near that.
    scaler = torch.amp.GradScaler("cuda", 2.0**26, 2, 2.0**-16, enabled=dtype == torch.float16)
    for epoch in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
    return [loss.item()]
"""
ATTENTION = "nn.Sequential(Attention(16, 32), *head(256)).to(where)"
CASES = {
    "inductor": ("convolutional()", "fit(torch.compile(model))", 1e-4),
    "CUDA graphs": ("convolutional()", "fit(torch.compile(model, mode='reduce-overhead'))", 1e-4),
    "fp16 that overflows, channels last, a fused optimizer": (
        "convolutional().to(memory_format=torch.channels_last)",
        "fit(model, torch.float16, fused=True)",
        5e-3,
    ),
    "tuned convolutions, pinned memory": (
        "convolutional()",
        "with torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=False):\n"
        "    fit(model, loader=DataLoader(loader.dataset, 16, num_workers=1, pin_memory=True))",
        1e-4,
    ),
    "efficient attention": (ATTENTION, "fit(model)", 1e-4),
    "flash attention": (ATTENTION, "fit(model, torch.float16)", 5e-3),
    "cuDNN's LSTM": (
        "nn.Sequential(Recurrent(256, 8, 2, batch_first=True), *head(64)).to(where)",
        "fit(model)",
        1e-4,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_one_device_gives(auto_notebook, ranks, case):
    model, source, tolerance = CASES[case]
    before = f"{BEFORE}\nmodel = {model}"
    found = oracle.run_both(auto_notebook, ranks, before, source, tolerance, counts=False)
    assert "12 model calls split" in found.cell.text and "whole" not in found.cell.text
