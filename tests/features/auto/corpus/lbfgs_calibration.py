"""Logistic regression fitted by LBFGS with a closure, then calibrated by a temperature."""

import pickle

import torch
import torch.nn.functional as F
from torch import nn

X = torch.randn(75, 4)
y = (X @ torch.randn(4, 3) + torch.randn(75, 3)).argmax(1)
X_train, y_train, X_val, y_val = (t.to(where) for t in (X[:50], y[:50], X[50:], y[50:]))
model = nn.Linear(4, 3).to(where)
# %%
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
evaluations = []


def closure():
    optimizer.zero_grad()
    loss = F.cross_entropy(model(X_train), y_train) + 0.01 * model.weight.pow(2).sum()
    loss.backward()
    evaluations.append(loss.item())
    return loss


for epoch in range(2):
    loss = optimizer.step(closure)
    print(f"epoch {epoch} loss {loss.item():.5f} after {len(evaluations)} evaluations")

with torch.no_grad():
    logits = model(X_val)
log_t = nn.Parameter(torch.zeros(1).to(where))
calibrator = torch.optim.LBFGS([log_t], max_iter=3, line_search_fn="strong_wolfe")


def calibrate():
    calibrator.zero_grad()
    loss = F.cross_entropy(logits / log_t.exp(), y_val)
    loss.backward()
    return loss


calibrator.step(calibrate)
print(f"temperature {log_t.exp().item():.4f}")
with open("fit.pkl", "wb") as f:
    pickle.dump({"weight": model.weight.detach().cpu().numpy(), "t": log_t.exp().item()}, f)
