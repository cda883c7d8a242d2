"""Mixup in the loop, with running meters, top-k accuracy, a tqdm bar and a CSV log."""

import csv
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

labels = torch.randint(5, (52,))
loader = DataLoader(
    TensorDataset(torch.randn(5, 10)[labels] + torch.randn(52, 10), labels), 12, shuffle=True
)


class Meter:
    def __init__(self):
        self.sum = self.count = self.avg = 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n
        self.avg = self.sum / self.count


def accuracy(output, target, k):
    hits = output.topk(k, 1)[1].t().eq(target.view(1, -1))
    return hits.reshape(-1).double().sum(0, keepdim=True).mul_(100 / target.size(0))


model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5)).to(where)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
# %%
for epoch in range(3):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * 0.7**epoch
    losses, top2 = Meter(), Meter()
    bar = tqdm(enumerate(loader), total=len(loader), leave=False)
    for step, (x, y) in bar:
        x, y = x.to(where), y.to(where)
        lam = np.random.beta(0.4, 0.4)
        index = torch.randperm(x.size(0)).to(where)
        output = model(lam * x + (1 - lam) * x[index, :])
        loss = lam * criterion(output, y) + (1 - lam) * criterion(output, y[index])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.update(loss.item(), x.size(0))
        top2.update(accuracy(output, y, 2)[0].item(), x.size(0))
        bar.set_postfix(loss=losses.avg)
    is_new = not os.path.exists("log.csv")
    with open("log.csv", "a", newline="") as f:
        writer = csv.writer(f)
        if is_new:
            writer.writerow(["epoch", "loss", "top2"])
        writer.writerow([epoch, f"{losses.avg:.5f}", f"{top2.avg:.2f}"])
with open("log.csv") as f:
    print(f.read())
