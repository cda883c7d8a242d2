"""Regression on an RMSE loss, with a plateau scheduler and an early stopper that saves."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(70, 5)
y = X @ torch.randn(5, 1) + 0.3 * torch.randn(70, 1)
train_loader = DataLoader(TensorDataset(X[:49], y[:49]), batch_size=16, shuffle=True)
X_val, y_val = X[49:].to(where), y[49:].to(where)


class EarlyStopping:
    def __init__(self, patience, delta):
        self.patience, self.delta = patience, delta
        self.best, self.counter, self.stop = np.inf, 0, False

    def __call__(self, score, model):
        if score < self.best - self.delta:
            print(f"improved from {self.best:.4f} to {score:.4f}")
            self.best, self.counter = score, 0
            torch.save(model.state_dict(), "checkpoint.pt")
        else:
            self.counter += 1
            self.stop = self.counter >= self.patience


model = nn.Sequential(nn.Linear(5, 12), nn.SiLU(), nn.Linear(12, 1)).to(where)
mse = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8, nesterov=True)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
stopper = EarlyStopping(patience=2, delta=0.2)
# %%
history = {"train": [], "val": []}
for epoch in range(10):
    model.train()
    running = 0.0
    for xb, yb in train_loader:
        loss = torch.sqrt(mse(model(xb.to(where)), yb.to(where)) + 1e-8)
        if torch.isnan(loss):
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        running += loss.item() * len(xb)
    model.eval()
    with torch.no_grad():
        val_rmse = mse(model(X_val), y_val).sqrt().item()
    history["train"].append(running / len(train_loader.dataset))
    history["val"].append(val_rmse)
    scheduler.step(val_rmse)
    stopper(val_rmse, model)
    if stopper.stop:
        print("stopped at epoch", epoch, "lr", optimizer.param_groups[0]["lr"])
        break
model.load_state_dict(torch.load("checkpoint.pt", map_location=where))
print("MAE", (model(X_val) - y_val).abs().mean().item())
