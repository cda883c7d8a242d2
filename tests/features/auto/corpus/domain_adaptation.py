"""Two loaders in a zip, and a domain classifier behind a gradient reversal."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def domain(n, shift):
    y = torch.randint(2, (n,))
    return TensorDataset(torch.randn(n, 5) + 1.5 * y[:, None] + shift, y)


source_loader = DataLoader(domain(44, -0.7), batch_size=10, shuffle=True)
target_loader = DataLoader(domain(35, 0.0), batch_size=7, shuffle=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha = alpha
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.alpha * grad, None


class DANN(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.classifier, self.discriminator = nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x, alpha=0.0):
        h = self.features(x)
        return self.classifier(h), self.discriminator(Reverse.apply(h, alpha))


model = DANN().to(where)
# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
steps = min(len(source_loader), len(target_loader))
for epoch in range(3):
    model.train()
    for i, ((xs, ys), (xt, _)) in enumerate(zip(source_loader, target_loader, strict=False)):
        alpha = 2 / (1 + np.exp(-10 * (epoch * steps + i) / (3 * steps))) - 1
        classes, from_source = model(xs.to(where), alpha)
        _, from_target = model(xt.to(where), alpha=alpha)
        domains = torch.cat([torch.zeros(len(xs)), torch.ones(len(xt))]).long().to(where)
        class_loss = F.cross_entropy(classes, ys.to(where))
        domain_loss = F.cross_entropy(torch.cat([from_source, from_target]), domains)
        optimizer.zero_grad()
        (class_loss + domain_loss).backward()
        optimizer.step()
    model.eval()
    right = sum((model(x.to(where))[0].argmax(1).cpu() == y).sum() for x, y in target_loader)
    print(f"class {class_loss:.4f} domain {domain_loss:.4f} target accuracy {right / 35:.3f}")
