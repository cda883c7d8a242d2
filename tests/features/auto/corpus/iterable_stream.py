"""Forecasting from an IterableDataset with a shuffle buffer, counted in steps."""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

series = torch.sin(torch.arange(70) * 0.4) + 0.05 * torch.randn(70)


class Windows(IterableDataset):
    def __init__(self, values):
        self.values, self.epoch = values, 0

    def __iter__(self):
        rng, buffer = random.Random(self.epoch), []
        for i in range(len(self.values) - 8):
            buffer.append((self.values[i : i + 8].unsqueeze(0), self.values[i + 8]))
            if len(buffer) > 10:
                yield buffer.pop(rng.randrange(len(buffer)))
        yield from buffer


stream = Windows(series[:60])
loader = DataLoader(stream, batch_size=12)
model = nn.Sequential(nn.Conv1d(1, 4, 3, dilation=2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)).to(
    where
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03, eps=1e-4)
# %%
batches, step = iter(loader), 0
while step < 12:
    try:
        x, y = next(batches)
    except StopIteration:
        stream.epoch += 1
        batches = iter(loader)
        continue
    loss = nn.functional.huber_loss(model(x.to(where)).squeeze(-1), y.to(where))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if step % 4 == 0:
        with open("train.log", "a") as log:
            print(f"step {step} pass {stream.epoch} loss {loss.item():.5f}", file=log)
del batches

forecast = series[52:60].tolist()
with torch.no_grad():
    for _ in range(10):
        forecast.append(model(torch.tensor(forecast[-8:]).view(1, 1, 8).to(where)).item())
print(f"forecast MAE {(torch.tensor(forecast[8:]) - series[60:]).abs().mean():.4f}")
