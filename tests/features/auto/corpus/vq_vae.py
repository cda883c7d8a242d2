"""A VQ-VAE whose codebook is a buffer, moved by a running average inside forward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

images = torch.randn(4, 1, 6, 6)[torch.arange(43) % 4] + 0.2 * torch.randn(43, 1, 6, 6)
loader = DataLoader(images, batch_size=10, shuffle=True)


class Quantizer(nn.Module):
    def __init__(self, codes, dim, decay=0.8):
        super().__init__()
        self.decay = decay
        self.register_buffer("codebook", torch.randn(codes, dim) * 0.5)
        self.register_buffer("sums", self.codebook.clone())
        self.register_buffer("counts", torch.ones(codes))

    def forward(self, z):
        z = z.permute(0, 2, 3, 1).contiguous()
        flat = z.view(-1, z.size(-1))
        index = (flat[:, None] - self.codebook).pow(2).sum(-1).argmin(1)
        one_hot = F.one_hot(index, len(self.codebook)).type(flat.dtype)
        q = (one_hot @ self.codebook).view_as(z)
        if self.training:
            self.counts.mul_(self.decay).add_(one_hot.sum(0), alpha=1 - self.decay)
            self.sums.mul_(self.decay).add_(one_hot.t() @ flat.detach(), alpha=1 - self.decay)
            self.codebook.copy_(self.sums / (self.counts[:, None] + 1e-5))
        usage = one_hot.mean(0)
        perplexity = torch.exp(-(usage * (usage + 1e-10).log()).sum())
        return (z + (q - z).detach()).permute(0, 3, 1, 2), F.mse_loss(z, q.detach()), perplexity


class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(1, 3, 2, 2), nn.ConvTranspose2d(3, 1, 2, 2)
        self.quantizer = Quantizer(8, 3)

    def forward(self, x):
        q, commitment, perplexity = self.quantizer(self.encoder(x))
        return self.decoder(q), commitment, perplexity


model = VQVAE().to(where)
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-4)
errors = []
for epoch in range(3):
    for x in loader:
        x = x.to(where)
        recon, commitment, perplexity = model(x)
        error = F.mse_loss(recon, x)
        optimizer.zero_grad()
        (error + 0.25 * commitment).backward()
        optimizer.step()
        errors.append(error.item())
    print(f"epoch {epoch} error {sum(errors[-5:]) / 5:.4f} perplexity {perplexity.item():.3f}")
model.eval()
recon, _, _ = model(next(iter(loader)).to(where))
print("codes in use:", int((model.quantizer.counts > 1).sum()))
