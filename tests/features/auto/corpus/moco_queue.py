"""MoCo, with the momentum encoder and the queue of keys updated inside forward."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def two_views(batch):
    x = torch.stack(batch)
    return [x + 0.2 * torch.randn_like(x) for _ in range(2)]


loader = DataLoader(torch.randn(44, 7), 8, shuffle=True, drop_last=True, collate_fn=two_views)


class MoCo(nn.Module):
    def __init__(self, size=24):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 5))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(5, size), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def forward(self, first, second):
        q = F.normalize(self.query(first))
        with torch.no_grad():
            for pq, pk in zip(self.query.parameters(), self.key.parameters(), strict=True):
                pk.data = 0.9 * pk.data + 0.1 * pq.data
            k = F.normalize(self.key(second))
        positive = torch.einsum("nc,nc->n", q, k).unsqueeze(-1)
        logits = torch.cat([positive, q @ self.queue.clone()], 1) / 0.2
        start = int(self.pointer)
        self.queue[:, start : start + len(k)] = k.T
        self.pointer[0] = (start + len(k)) % self.queue.size(1)
        return logits, torch.zeros(len(q), dtype=torch.long).to(q.device)


model = MoCo().to(where)
model.key[0].weight.mul_(0.5)  # as in the middle of a training, when each update counts
# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for epoch in range(3):
    total, seen = 0.0, 0
    for views in loader:
        logits, labels = model(first=views[0].to(where), second=views[1].to(where))
        loss = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += loader.batch_size
        total += loss.item() * loader.batch_size
    print(f"epoch {epoch} loss {total / seen:.4f} pointer {model.pointer.item()}")
torch.save(model.query.state_dict(), "encoder.pt")
