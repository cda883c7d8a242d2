"""A GRU encoder and an attention decoder that reverse sequences, with teacher forcing."""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SOS, VOCAB, HIDDEN = 1, 10, 12
source = torch.randint(2, VOCAB, (38, 5))
target = source.flip(1)
target[::3, -2:] = 0
loader = DataLoader(TensorDataset(source, target), batch_size=12, shuffle=True)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, HIDDEN)
        self.gru = nn.GRU(2 * HIDDEN, HIDDEN, batch_first=True)
        self.out = nn.Linear(HIDDEN, VOCAB)

    def forward(self, token, hidden, memory):
        weights = torch.bmm(hidden.permute(1, 0, 2), memory.transpose(1, 2)).softmax(-1)
        x = torch.cat([self.embedding(token), torch.bmm(weights, memory)], dim=2)
        output, hidden = self.gru(x, hidden)
        return self.out(output.squeeze(1)), hidden, weights


encoder = nn.Sequential(nn.Embedding(VOCAB, HIDDEN), nn.GRU(HIDDEN, HIDDEN, batch_first=True))
encoder, decoder = encoder.to(where), Decoder().to(where)
# %%
enc_opt = torch.optim.Adam(encoder.parameters(), lr=0.01, eps=1e-4)
dec_opt = torch.optim.Adam(decoder.parameters(), lr=0.01, eps=1e-4)
criterion = nn.CrossEntropyLoss(ignore_index=0)
for epoch in range(2):
    total = 0
    for src, trg in loader:
        src, trg = src.to(where), trg.to(where)
        enc_opt.zero_grad()
        dec_opt.zero_grad()
        memory, hidden = encoder(src)
        token = torch.full((src.size(0), 1), SOS).to(where)
        outputs = torch.zeros(src.size(0), trg.size(1), VOCAB).to(where)
        for t in range(trg.size(1)):
            output, hidden, attention = decoder(token, hidden, memory)
            outputs[:, t] = output
            token = trg[:, t : t + 1] if random.random() < 0.5 else output.topk(1)[1].detach()
        loss = criterion(outputs.view(-1, VOCAB), trg.view(-1))
        loss.backward()
        enc_opt.step()
        dec_opt.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")

with torch.no_grad():
    memory, hidden = encoder(source[:1].to(where))
    token, decoded = torch.tensor([[SOS]]).to(where), []
    for _ in range(5):
        output, hidden, attention = decoder(token, hidden, memory)
        token = output.argmax(1, keepdim=True)
        decoded.append(token.item())
print(source[0].tolist(), "->", decoded)
