"""A small U-Net on BCE plus Dice, with a gradient scaler turned off and a saved mask."""

import os

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

masks = (F.interpolate(torch.rand(40, 1, 4, 4), scale_factor=2) > 0.6).double()
images = masks + 0.4 * torch.randn(40, 2, 8, 8)
train_loader = DataLoader(TensorDataset(images[:31], masks[:31]), batch_size=7, shuffle=True)
val_loader = DataLoader(TensorDataset(images[31:], masks[31:]), batch_size=6)


def block(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.merge = block(2, 4), block(4, 8), block(8, 4)
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(self.middle(F.max_pool2d(skip, 2)))
        return self.head(self.merge(torch.cat([skip, x], dim=1)))


def dice(p, t, smooth=1.0):
    p, t = p.view(-1), t.view(-1)
    return (2 * (p * t).sum() + smooth) / (p.sum() + t.sum() + smooth)


model = UNet().to(where)
use_amp = False
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.03, eps=1e-4)
scaler = torch.amp.GradScaler(enabled=use_amp)
os.makedirs("predictions")
for epoch in range(2):
    model.train()
    for x, y in train_loader:
        x, y = x.to(where, non_blocking=True), y.to(where, non_blocking=True)
        with torch.autocast(x.device.type, enabled=use_amp):
            logits = model(x)
            loss = F.binary_cross_entropy_with_logits(logits, y) + 1 - dice(logits.sigmoid(), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    model.eval()
    score = 0
    with torch.no_grad():
        for x, y in val_loader:
            pred = (model(x.to(where)).sigmoid() > 0.5).double()
            score += dice(pred, y.to(where))
    print(f"epoch {epoch} loss {loss.item():.4f} dice {score / len(val_loader):.4f}")
    Image.fromarray((pred[-1, 0] * 255).byte().cpu().numpy()).save(f"predictions/{epoch}.png")
