"""Hooks that collect features over a dataset, and gradients for a class activation map."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

y = torch.arange(39) % 2
X = 0.5 * torch.randn(39, 1, 6, 6)
X[y == 1, :, :3, :3] += 1.5
dataset = TensorDataset(X, y)
model = nn.Sequential(
    nn.Conv2d(1, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 2)
).to(where)


class Recorder:
    def __init__(self, layer):
        self.outputs, self.gradients = [], []
        self.handle = layer.register_forward_hook(self.record)

    def record(self, module, inputs, output):
        self.outputs.append(output.detach().cpu())
        if output.requires_grad:
            output.register_hook(lambda grad: self.gradients.append(grad.cpu()))

    def close(self):
        self.handle.remove()


# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-4)
for epoch in range(3):
    running = 0.0
    for xb, yb in DataLoader(dataset, batch_size=8, shuffle=True):
        loss = nn.functional.cross_entropy(model(xb.to(where)), yb.to(where))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item() * len(xb)
    print(f"epoch {epoch} loss {running / len(dataset):.4f}")

model.eval()
pooled = Recorder(model[3])
with torch.no_grad():
    for xb, _ in DataLoader(dataset, batch_size=16):
        model(xb.to(where))
pooled.close()
features = torch.cat(pooled.outputs).numpy()
np.save("features.npy", features)

maps = Recorder(model[1])
model.zero_grad()
model(X[:6].to(where))[:, 1].sum().backward()
maps.close()
cam = (maps.gradients[0].mean((2, 3), keepdim=True) * maps.outputs[0]).sum(1).relu()
print(features.shape, "heat per image", cam.sum((1, 2)).numpy().round(4))
