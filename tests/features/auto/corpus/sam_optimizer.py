"""Sharpness-aware minimisation: a wrapping optimizer and two backward passes a step."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(45, 6)
loader = DataLoader(TensorDataset(X, (X[:, 0] + X[:, 1] > 0).long()), batch_size=10, shuffle=True)


class SAM(torch.optim.Optimizer):
    def __init__(self, params, rho, **kwargs):
        super().__init__(params, {"rho": rho, **kwargs})
        self.base = torch.optim.SGD(self.param_groups, **kwargs)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        for group in self.param_groups:
            norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
            for p in group["params"]:
                self.state[p]["before"] = p.data.clone()
                p.add_(p.grad * group["rho"] / (norm + 1e-12))
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = self.state[p]["before"]
        self.base.step()
        self.zero_grad()


model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)).to(where)
criterion = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)
optimizer = SAM(model.parameters(), rho=0.05, lr=0.1, momentum=0.9)
# %%
for epoch in range(3):
    total, correct = 0.0, 0
    for x, y in loader:
        x, y = x.to(where), y.to(where)
        model[1].momentum = 0.1
        predictions = model(x)
        loss = criterion(predictions, y)
        loss.mean().backward()
        optimizer.climb()
        model[1].momentum = 0.0
        criterion(model(x), y).mean().backward()
        optimizer.descend()
        total += loss.sum().item()
        correct += (predictions.argmax(1) == y).sum().item()
    print(f"epoch {epoch} loss {total / len(X):.4f} accuracy {correct / len(X):.2%}")
