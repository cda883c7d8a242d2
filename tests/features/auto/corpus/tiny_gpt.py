"""A character GPT with get_batch, tied weights, the loss inside the model and generation."""

import torch
import torch.nn.functional as F
from torch import nn

text = "the cat sat on the mat and the rat ran to the hat. " * 6
chars = sorted(set(text))
data = torch.tensor([chars.index(c) for c in text])
splits = {"train": data[:250], "val": data[250:]}
batch_size, block_size, width = 8, 8, 12


def get_batch(split):
    ix = torch.randint(len(splits[split]) - block_size, (batch_size,))
    rows = torch.stack([splits[split][i : i + block_size + 1] for i in ix])
    return rows[:, :-1].to(where), rows[:, 1:].contiguous().to(where)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(len(chars), width), nn.Embedding(block_size, width)
        self.qkv, self.norm = nn.Linear(width, 3 * width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))
        self.lm_head = nn.Linear(width, len(chars), bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        B, T = idx.shape
        x = self.wte(idx) + self.wpe(torch.arange(T).to(idx.device))
        q, k, v = self.qkv(x).view(B, T, 3, 2, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + y.transpose(1, 2).reshape(B, T, width)
        logits = self.lm_head(self.norm(x + self.mlp(x)))
        if targets is None:
            return logits[:, [-1]], None
        logits = logits.view(B * T, -1)
        return logits, F.cross_entropy(logits, targets.view(-1))


model = GPT().to(where)
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
for step in range(13):
    if step % 6 == 0:
        model.eval()
        estimates = torch.zeros(2)
        with torch.no_grad():
            for k in range(2):
                estimates[k] = model(*get_batch("val"))[1].item()
        model.train()
        print(f"step {step}: val loss {estimates.mean():.4f}")
    xb, yb = get_batch("train")
    logits, loss = model(xb, yb)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()

context = torch.zeros((2, 1), dtype=torch.long)
for _ in range(12):
    logits, _ = model(context[:, -block_size:].to(where))
    context = torch.cat((context, torch.multinomial(logits[:, -1].softmax(-1).cpu(), 1)), dim=1)
print(["".join(chars[i] for i in row) for row in context.tolist()])
