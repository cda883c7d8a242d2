"""An embedding network with GeM pooling and an ArcFace head that takes the labels."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

ids = torch.cat([torch.arange(5), torch.randint(5, (41,))])
photos = torch.randn(5, 2, 5, 5)[ids] + 0.5 * torch.randn(46, 2, 5, 5)
dataset = TensorDataset(photos, ids)
sampler = WeightedRandomSampler(1 / ids.bincount()[ids], num_samples=46)
loader = DataLoader(dataset, batch_size=10, sampler=sampler)


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.p = nn.Conv2d(2, 8, 3), nn.Parameter(torch.ones(1) * 3)
        self.neck = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.PReLU())

    def forward(self, x):
        return self.neck(self.conv(x).clamp(min=1e-3).pow(self.p).mean((2, 3)).pow(1 / self.p))


class ArcMargin(nn.Module):
    def __init__(self, s=8.0, m=0.3):
        super().__init__()
        self.s, self.m = s, m
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(5, 6)))

    def forward(self, features, label):
        cosine = F.linear(F.normalize(features), F.normalize(self.weight))
        phi = torch.cos(cosine.clamp(-0.999, 0.999).acos() + self.m)
        one_hot = torch.zeros(cosine.size()).to(where)
        one_hot.scatter_(1, label.view(-1, 1), 1)
        return self.s * (one_hot * phi + (1 - one_hot) * cosine)


model, head = Embedder().to(where), ArcMargin().to(where)
# %%
groups = [{"params": model.parameters()}, {"params": head.parameters(), "lr": 0.05}]
optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9, weight_decay=5e-4)
for epoch in range(3):
    head.m = 0.1 * (epoch + 1)
    running = 0.0
    for x, y in loader:
        x, y = x.to(where), y.to(where)
        loss = F.cross_entropy(head(model(x), y), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item() * len(x)
    print(f"epoch {epoch} loss {running / len(sampler):.4f} p {model.p.item():.4f}")

model.eval()
with torch.no_grad():
    gallery = torch.cat([F.normalize(model(x.to(where))).cpu() for x, _ in DataLoader(dataset, 16)])
nearest = (gallery @ gallery.T).fill_diagonal_(-1).argmax(1)
print("recall at 1:", (ids[nearest] == ids).double().mean().item())
