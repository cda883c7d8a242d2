"""A DCGAN with separate backward passes for real and fake, and samples from fixed noise."""

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

nz = 5
pictures = torch.tanh(torch.linspace(-1, 1, 8) + 0.3 * torch.randn(37, 1, 8, 8))
dataloader = DataLoader(TensorDataset(pictures), batch_size=10, shuffle=True)


def weights_init(m):
    if "Conv" in type(m).__name__:
        nn.init.normal_(m.weight.data, 0.0, 0.1)


netG = nn.Sequential(
    nn.ConvTranspose2d(nz, 6, 4, bias=False),
    nn.BatchNorm2d(6),
    nn.ReLU(True),
    nn.ConvTranspose2d(6, 1, 4, 2, 1),
    nn.Tanh(),
).to(where)
netD = nn.Sequential(
    nn.Conv2d(1, 6, 4, 2, 1, bias=False),
    nn.BatchNorm2d(6),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(6, 1, 4),
    nn.Sigmoid(),
).to(where)
netG.apply(weights_init)
netD.apply(weights_init)
criterion = nn.BCELoss()
fixed_noise = torch.randn(4, nz, 1, 1).to(where)
optD = torch.optim.Adam(netD.parameters(), lr=0.005, betas=(0.5, 0.999), eps=1e-4)
optG = torch.optim.Adam(netG.parameters(), lr=0.005, betas=(0.5, 0.999), eps=1e-4)
# %%
G_losses, D_losses, snapshots = [], [], []
for epoch in range(2):
    for i, data in enumerate(dataloader):
        netD.zero_grad()
        real = data[0].to(where)
        n = real.size(0)
        label = torch.full((n,), 1.0).to(where)
        output = netD(real).view(-1)
        err_real = criterion(output, label)
        err_real.backward()
        D_x = output.mean().item()
        fake = netG(torch.randn(n, nz, 1, 1).to(where))
        label.fill_(0.0)
        err_fake = criterion(netD(fake.detach()).view(-1), label)
        err_fake.backward()
        optD.step()

        netG.zero_grad()
        label.fill_(1.0)
        errG = criterion(netD(fake).view(-1), label)
        errG.backward()
        optG.step()
        G_losses.append(errG.item())
        D_losses.append((err_real + err_fake).item())
        if i % 2 == 0:
            print(f"[{epoch}][{i}] D {D_losses[-1]:.4f} G {G_losses[-1]:.4f} D(x) {D_x:.4f}")
    with torch.no_grad():
        snapshots.append(netG(fixed_noise).detach().cpu())
grid = torch.cat(list(snapshots[-1][:, 0]), dim=1)
Image.fromarray(((grid + 1) * 127.5).byte().numpy()).save("samples.png")
