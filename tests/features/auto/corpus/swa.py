"""Stochastic weight averaging, with the BatchNorm statistics recomputed at the end."""

import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

X = torch.randn(70, 6)
y = (X @ torch.randn(6, 3)).argmax(1)
train_loader = DataLoader(TensorDataset(X[:51], y[:51]), batch_size=12, shuffle=True)
test_loader = DataLoader(TensorDataset(X[51:], y[51:]), batch_size=12)
model = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 3)).to(where)
loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
metric = MulticlassAccuracy(3, average="micro").to(where)
# %%
swa_model = AveragedModel(model)
swa_scheduler = SWALR(optimizer, swa_lr=0.05, anneal_epochs=2)
for epoch in range(3):
    for xb, yb in train_loader:
        xb, yb = xb.to(where), yb.to(where)
        optimizer.zero_grad()
        logits = model(xb)
        loss_fn(logits, yb).backward()
        optimizer.step()
        metric.update(logits, yb)
    print(f"epoch {epoch} accuracy {metric.compute():.4f}")
    metric.reset()
    if epoch >= 1:
        swa_model.update_parameters(model)
        swa_scheduler.step()
update_bn(train_loader, swa_model, where)
swa_model.eval()
with torch.no_grad():
    for xb, yb in test_loader:
        metric(swa_model(xb.to(where)), yb.to(where))
print(f"average of {swa_model.n_averaged.item()} models: accuracy {metric.compute():.4f}")
