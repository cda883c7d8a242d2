"""SimCLR with a loss built for the configured batch size, then a linear probe."""

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader

BATCH_SIZE = 10
labels = torch.arange(54) % 3
data = torch.randn(3, 8)[labels] + 0.7 * torch.randn(54, 8)
loader = DataLoader(data, batch_size=BATCH_SIZE, shuffle=True, drop_last=True)


class NTXent(nn.Module):
    def __init__(self, batch_size, temperature):
        super().__init__()
        self.n, self.temperature = batch_size, temperature
        same = torch.eye(batch_size, dtype=torch.bool).repeat(2, 2)
        self.register_buffer("negatives", ~same)

    def forward(self, a, b):
        z = torch.cat((a, b))
        sim = F.cosine_similarity(z.unsqueeze(1), z.unsqueeze(0), dim=2) / self.temperature
        positive = torch.cat((sim.diag(self.n), sim.diag(-self.n))).reshape(2 * self.n, 1)
        logits = torch.cat((positive, sim[self.negatives].reshape(2 * self.n, -1)), 1)
        zeros = torch.zeros(2 * self.n).long().to(z.device)
        return F.cross_entropy(logits, zeros, reduction="sum") / (2 * self.n)


def augment(x):
    return x * (torch.rand(x.shape) > 0.2) + 0.1 * torch.randn_like(x)


encoder = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU())
model = nn.Sequential(encoder, nn.Linear(12, 5)).to(where)
criterion = NTXent(BATCH_SIZE, 0.5).to(where)
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-4, weight_decay=1e-4)
for epoch in range(3):
    total = 0
    for x in loader:
        loss = criterion(model(augment(x).to(where)), model(augment(x).to(where)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")
model.eval()
features = encoder(data.to(where)).detach().cpu().numpy()
print(
    "probe", LogisticRegression().fit(features[:40], labels[:40]).score(features[40:], labels[40:])
)
