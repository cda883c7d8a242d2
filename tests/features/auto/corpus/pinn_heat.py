"""A physics-informed network for the heat equation that also learns the diffusivity."""

import math

import numpy as np
import torch
from torch import nn


class PINN(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1)
        )
        self.diffusivity = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, t):
        return self.net(torch.cat([x, t], dim=1))


def derivative(u, v):
    return torch.autograd.grad(u, v, torch.ones_like(u), create_graph=True)[0]


def exact(x, t):
    return torch.sin(math.pi * x) * torch.exp(-0.1 * math.pi**2 * t)


x_seen, t_seen = torch.rand(30, 1).to(where), torch.rand(30, 1).to(where)
pinn = PINN().to(where)
# %%
optimizer = torch.optim.Adam(pinn.parameters(), lr=0.02, eps=1e-4)
for step in range(12):
    x = torch.rand(33, 1).to(where).requires_grad_()
    t = torch.rand(33, 1).to(where).requires_grad_()
    u = pinn(x, t)
    residual = derivative(u, t) - pinn.diffusivity * derivative(derivative(u, x), x)
    edges = torch.tensor([[0.0], [1.0]]).to(where)
    physics = residual.square().mean() + pinn(edges, t[:2]).square().mean()
    misfit = (pinn(x_seen, t_seen) - exact(x_seen, t_seen)).square().mean()
    optimizer.zero_grad()
    (0.1 * physics + misfit).backward()
    optimizer.step()
    if step % 4 == 3:
        print(f"{step}: physics {physics.item():.3e} data {misfit.item():.3e}")
grid = torch.linspace(0, 1, 11).view(-1, 1).to(where)
profile = pinn(grid, torch.zeros_like(grid)).detach().cpu().numpy()
np.savetxt("profile.txt", profile, fmt="%.5f")
print(f"diffusivity {pinn.diffusivity.item():.4f}")
