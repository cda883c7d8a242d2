"""A graph convolution over edge_index, trained on the whole graph with node masks."""

import torch
import torch.nn.functional as F
from torch import nn

N = 48
y = torch.arange(N) % 3
x = torch.randn(3, 6)[y] + torch.randn(N, 6)
linked = torch.rand(N, N) < torch.where(y[:, None] == y, 0.15, 0.01)
edge_index = (linked | linked.T | torch.eye(N, dtype=torch.bool)).nonzero().t()
train_mask = torch.rand(N) < 0.6


class GraphConv(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.linear = nn.Linear(n_in, n_out)

    def forward(self, x, edge_index):
        row, col = edge_index
        degree = x.new_zeros(x.size(0)).index_add_(0, col, x.new_ones(col.size(0)))
        h = self.linear(x)
        messages = h[row] * (degree[row] * degree[col]).rsqrt().unsqueeze(1)
        return torch.zeros_like(h).index_add(0, col, messages)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GraphConv(6, 8), GraphConv(8, 3)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index).log_softmax(1)


model = GCN().to(where)
# %%
x, y, edge_index, train_mask = (t.to(where) for t in (x, y, edge_index, train_mask))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=5e-4, eps=1e-4)
for epoch in range(1, 10):
    model.train()
    optimizer.zero_grad()
    loss = F.nll_loss(model(x, edge_index)[train_mask], y[train_mask])
    loss.backward()
    optimizer.step()
    if epoch % 3 == 0:
        model.eval()
        pred = model(x, edge_index).argmax(1)
        accuracy = int((pred == y)[~train_mask].sum()) / int((~train_mask).sum())
        print(f"epoch {epoch:03d} loss {float(loss.detach()):.4f} test {accuracy:.4f}")
