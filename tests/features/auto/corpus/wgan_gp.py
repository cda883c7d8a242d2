"""A WGAN with a gradient penalty, whose generator learns on every second batch."""

import torch
from torch import autograd, nn
from torch.utils.data import DataLoader

points = torch.randn(53, 3) * 0.3 + torch.tensor([1.0, -1.0, 0.5])
loader = DataLoader(points, batch_size=12, shuffle=True)
generator = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 3)).to(where)
critic = nn.Sequential(nn.Linear(3, 12), nn.LayerNorm(12), nn.LeakyReLU(0.2), nn.Linear(12, 1)).to(
    where
)


def gradient_penalty(real, fake):
    alpha = torch.rand(real.size(0), 1).to(where)
    mixed = (alpha * real + (1 - alpha) * fake).requires_grad_(True)
    scores = critic(mixed)
    gradients = autograd.grad(
        scores, mixed, grad_outputs=torch.ones_like(scores), create_graph=True, retain_graph=True
    )[0]
    return ((gradients.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()


# %%
opt_g = torch.optim.Adam(generator.parameters(), lr=0.01, betas=(0.0, 0.9), eps=1e-4)
opt_c = torch.optim.Adam(critic.parameters(), lr=0.01, betas=(0.0, 0.9), eps=1e-4)
for epoch in range(3):
    for i, real in enumerate(loader):
        real = real.to(where)
        critic.requires_grad_(True)
        z = torch.randn(len(real), 4).to(where)
        fake = generator(z).detach()
        penalty = gradient_penalty(real, fake)
        distance = critic(real).mean() - critic(fake).mean()
        opt_c.zero_grad()
        (10 * penalty - distance).backward()
        opt_c.step()
        if i % 2 == 0:
            critic.requires_grad_(False)
            g_loss = -torch.mean(critic(generator(z)))
            opt_g.zero_grad()
            g_loss.backward()
            opt_g.step()
    print(f"epoch {epoch} W {distance.item():.4f} GP {penalty.item():.4f} G {g_loss.item():.4f}")
with torch.no_grad():
    print("sample mean", generator(torch.randn(30, 4).to(where)).mean(0).cpu().numpy().round(4))
