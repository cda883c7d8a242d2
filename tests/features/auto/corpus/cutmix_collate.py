"""CutMix in collate_fn with soft labels, keeping only the latest checkpoint."""

import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

samples = [(torch.randn(1, 6, 6) + i % 3 - 1, i % 3) for i in range(47)]


def cutmix(batch):
    x, y = default_collate(batch)
    y = F.one_hot(y, 3).double()
    if random.random() < 0.7:
        order = torch.randperm(len(x))
        side = np.random.randint(2, 5)
        top, left = np.random.randint(0, 7 - side, size=2)
        x[:, :, top : top + side, left : left + side] = x[
            order, :, top : top + side, left : left + side
        ]
        y = torch.lerp(y, y[order], side * side / 36)
    return x, y


loader = DataLoader(samples, batch_size=10, shuffle=True, collate_fn=cutmix)
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)).to(where)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
# %%
os.makedirs("checkpoints", exist_ok=True)
previous = None
for epoch in range(3):
    running = 0.0
    for x, y in loader:
        loss = torch.sum(-y.to(where) * F.log_softmax(model(x.to(where)), dim=-1), dim=-1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item() * len(x)
    scheduler.step()
    path = f"checkpoints/epoch{epoch}.pt"
    torch.save(
        {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()},
        path + ".tmp",
    )
    os.replace(path + ".tmp", path)
    if previous:
        os.remove(previous)
    previous = path
    print(f"epoch {epoch} loss {running / len(samples):.4f}", os.listdir("checkpoints"))
restored = torch.load(previous, map_location="cpu")
model.load_state_dict(restored["model"])
print("restored epoch", restored["epoch"])
