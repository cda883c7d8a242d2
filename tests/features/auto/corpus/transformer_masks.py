"""nn.TransformerEncoder with a causal mask as wide as the batch, and a padding mask."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader

PAD, VOCAB, WIDTH = 0, 12, 8
tokens = (torch.randint(11, (60, 1)) + torch.arange(9)) % 11 + 1
tokens[torch.arange(9) >= torch.randint(4, 10, (60, 1))] = PAD
train_loader = DataLoader(tokens[:43], batch_size=8, shuffle=True)
val_loader = DataLoader(tokens[43:], batch_size=8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        angles = torch.arange(20)[:, None] / 100 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("pe", torch.cat([angles.sin(), angles.cos()], 1).unsqueeze(1))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, src, mask, padding):
        x = self.embed(src) * math.sqrt(WIDTH) + self.pe[: src.size(0)]
        return self.head(self.encoder(x, mask=mask, src_key_padding_mask=padding))


def batch_loss(batch):
    batch = batch.t().to(where)
    src, tgt = batch[:-1], batch[1:]
    mask = torch.ones(len(src), len(src), dtype=torch.bool).triu(1).to(where)
    logits = model(src, mask, (src == PAD).t())
    return criterion(logits.reshape(-1, VOCAB), tgt.reshape(-1))


model = Model().to(where)
criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, (s + 1) / 4))
for epoch in range(2):
    model.train()
    losses = []
    for batch in train_loader:
        loss = batch_loss(batch)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        val = sum(batch_loss(b).item() for b in val_loader) / len(val_loader)
    print(f"epoch {epoch} train {sum(losses) / len(losses):.4f} val {val:.4f}")
