"""A VAE with summed losses, driven through encode and decode instead of forward."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

digits = torch.bernoulli(torch.rand(3, 1, 4, 4)[torch.arange(64) % 3])
train_loader = DataLoader(digits[:50], batch_size=16, shuffle=True)
test_loader = DataLoader(digits[50:], batch_size=8)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.mu, self.logvar = nn.Linear(16, 10), nn.Linear(10, 2), nn.Linear(10, 2)
        self.decoder = nn.Sequential(nn.Linear(2, 10), nn.ReLU(), nn.Linear(10, 16))

    def encode(self, x):
        h = F.relu(self.fc1(x.view(-1, 16)))
        return self.mu(h), self.logvar(h)

    def decode(self, z):
        return torch.sigmoid(self.decoder(z))


def elbo(recon, x, mu, logvar, beta=1.0):
    kl = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    return F.binary_cross_entropy(recon, x.view(-1, 16), reduction="sum") + beta * kl


model = VAE().to(where)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-4)
# %%
for epoch in range(1, 4):
    train_loss = test_loss = 0
    for x in train_loader:
        x = x.to(where)
        optimizer.zero_grad()
        mu, logvar = model.encode(x)
        z = mu + torch.randn(mu.shape).to(where) * torch.exp(0.5 * logvar)
        loss = elbo(model.decode(z), x, mu, logvar, beta=epoch / 3)
        loss.backward()
        train_loss += loss.item()
        optimizer.step()
    with torch.no_grad():
        for x in test_loader:
            mu, logvar = model.encode(x.to(where))
            test_loss += elbo(model.decode(mu), x.to(where), mu, logvar).item()
    print(f"epoch {epoch} train {train_loss / 50:.4f} test {test_loss / 14:.4f}")
samples = model.decode(torch.randn(6, 2).to(where)).detach().cpu().view(6, 4, 4)
np.save("samples.npy", samples.numpy())
