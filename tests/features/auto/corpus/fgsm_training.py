"""Adversarial training with FGSM, and accuracy under attacks of growing strength."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

y = torch.randint(3, (62,))
X = (torch.rand(3, 1, 5, 5)[y] + 0.2 * torch.randn(62, 1, 5, 5)).clamp(0, 1)
train_loader = DataLoader(TensorDataset(X[:47], y[:47]), batch_size=10, shuffle=True)
test_loader = DataLoader(TensorDataset(X[47:], y[47:]), batch_size=8)
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ELU(), nn.Flatten(), nn.Linear(36, 3)).to(where)


def fgsm(images, labels, epsilon):
    images = images.clone().detach()
    images.requires_grad = True
    model.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    return (images + epsilon * images.grad.data.sign()).clamp(0, 1).detach()


# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(3):
    running = 0.0
    for images, labels in train_loader:
        start = images + torch.empty_like(images).uniform_(-0.05, 0.05)
        images, labels = images.to(where), labels.to(where)
        adversarial = fgsm(start.to(where), labels, 0.05)
        clean, attacked = model(torch.cat([images, adversarial])).chunk(2)
        loss = (F.cross_entropy(clean, labels) + F.cross_entropy(attacked, labels)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item() * len(labels)
    print(f"epoch {epoch} loss {running / 47:.4f}")

model.eval()
accuracies = {}
for epsilon in [0, 0.1, 0.25]:
    correct = 0
    for images, labels in test_loader:
        images, labels = images.to(where), labels.to(where)
        correct += (model(fgsm(images, labels, epsilon)).argmax(1) == labels).sum().item()
    accuracies[epsilon] = correct / 15
    print(f"epsilon {epsilon}: accuracy {accuracies[epsilon]:.3f}")
