"""A recommender with sparse embeddings, a bag of tags with offsets and sampled negatives."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

n_users, n_items = 14, 20
users = torch.randint(n_users, (58,))
items = (users + torch.randint(3, (58,))) % n_items
item_tags = [torch.randint(9, (1 + i % 3,)) for i in range(n_items)]
loader = DataLoader(TensorDataset(users, items), batch_size=16, shuffle=True)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(n_users, 4, sparse=True)
        self.item = nn.Embedding(n_items, 4, sparse=True)
        self.tags = nn.EmbeddingBag(9, 4, sparse=True)
        self.out = nn.Linear(4, 1, bias=False)

    def forward(self, user, item, tags, offsets):
        return self.out(self.user(user) * (self.item(item) + self.tags(tags, offsets))).view(-1)


def score(user, item):
    bags = [item_tags[i] for i in item]
    offsets = torch.tensor([0] + [len(b) for b in bags[:-1]]).cumsum(0)
    return model(user.to(where), item.to(where), torch.cat(bags).to(where), offsets.to(where))


model = Recommender().to(where)
# %%
tables = [model.user.weight, model.item.weight, model.tags.weight]
optimizers = [
    torch.optim.SparseAdam(tables, lr=0.05, eps=1e-4),
    torch.optim.SGD(model.out.parameters(), lr=0.1),
]
for epoch in range(3):
    running = 0.0
    for user, liked in loader:
        other = torch.randint_like(liked, n_items)
        loss = -F.logsigmoid(score(user, liked) - score(user, other)).mean()
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        running += loss.item() * len(user)
    print(f"epoch {epoch} loss {running / len(users):.4f}")
with torch.no_grad():
    best = score(torch.full((n_items,), 3), torch.arange(n_items)).topk(4).indices
print("for user 3:", best.tolist())
