"""A denoising diffusion model with an averaged copy that does the sampling."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader

T = 10
betas = torch.linspace(0.01, 0.3, T).to(where)
alpha_bar = torch.cumprod(1 - betas, 0)
loader = DataLoader(torch.randn(42, 1, 4, 4) * 0.2 + torch.eye(4), batch_size=12, shuffle=True)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(4, 6)
        self.first, self.last = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 1, 3, padding=1)

    def forward(self, x, t):
        angles = t[:, None] * torch.tensor([1.0, 0.1]).to(x.device)
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], -1))
        return self.last(nn.functional.silu(self.first(x) + embedding[..., None, None]))


@torch.no_grad()
def sample(net, n):
    x = torch.randn(n, 1, 4, 4).to(where)
    for i in reversed(range(T)):
        eps = net(x, torch.full((n,), i).to(where))
        x = (x - betas[i] / (1 - alpha_bar[i]).sqrt() * eps) / (1 - betas[i]).sqrt()
        if i > 0:
            x += betas[i].sqrt() * torch.randn(x.shape).to(where)
    return x.clamp(-2, 2)


model = Denoiser().to(where)
# %%
ema = copy.deepcopy(model).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
smoothed = None
for epoch in range(3):
    for x0 in loader:
        t = torch.randint(0, T, (x0.shape[0],)).to(where)
        noise = torch.randn_like(x0).to(where)
        a = alpha_bar.gather(0, t).view(-1, 1, 1, 1)
        loss = nn.functional.mse_loss(
            model(a.sqrt() * x0.to(where) + (1 - a).sqrt() * noise, t), noise
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for old, new in zip(ema.parameters(), model.parameters(), strict=True):
            old.data = 0.8 * old.data + 0.2 * new.data
        smoothed = loss.item() if smoothed is None else 0.9 * smoothed + 0.1 * loss.item()
    samples = sample(ema, 5).cpu()
    print(f"epoch {epoch} loss {smoothed:.4f} sample std {samples.std():.4f}")
torch.save({"ema": ema.state_dict(), "samples": samples}, "ddpm.pt")
