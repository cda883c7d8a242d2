"""A student that learns a teacher's logits and the features that forward hooks catch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(46, 6)
y = (X @ torch.randn(6, 3)).argmax(1)
loader = DataLoader(TensorDataset(X, y), batch_size=10, shuffle=True)
teacher = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)).to(where)
student = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)).to(where)
adapter = nn.Linear(5, 16).to(where)
activations = {}


def remember(name):
    def hook(module, inputs, output):
        activations[name] = output

    return hook


# %%
optimizer = torch.optim.SGD(teacher.parameters(), lr=0.3)
for epoch in range(2):
    for xb, yb in loader:
        optimizer.zero_grad()
        F.cross_entropy(teacher(xb.to(where)), yb.to(where)).backward()
        optimizer.step()
teacher.eval()

handles = [
    teacher[2].register_forward_hook(remember("teacher")),
    student[1].register_forward_hook(remember("student")),
]
optimizer = torch.optim.Adam([*student.parameters(), *adapter.parameters()], lr=0.03, eps=1e-4)
T = 2.0
for epoch in range(3):
    running = 0.0
    for xb, yb in loader:
        xb, yb = xb.to(where), yb.to(where)
        with torch.no_grad():
            soft = F.softmax(teacher(xb) / T, dim=1)
        logits = student(xb)
        kd = F.kl_div(F.log_softmax(logits / T, dim=1), soft, reduction="batchmean") * T * T
        hint = F.mse_loss(adapter(activations["student"]), activations["teacher"])
        loss = kd + 0.5 * F.cross_entropy(logits, yb) + hint
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item() * len(xb)
    print(f"epoch {epoch} loss {running / len(X):.4f}")
while handles:
    handles.pop().remove()
print("agreement", (student(X.to(where)).argmax(1) == teacher(X.to(where)).argmax(1)).sum().item())
