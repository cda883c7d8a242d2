"""A sequence-first LSTM language model that carries its hidden state from batch to batch."""

import math

import torch
from torch import nn

ntokens, bptt = 15, 6


def batchify(n, columns):
    stream = torch.randint(1, 3, (n,)).cumsum(0) % ntokens
    return stream[: n // columns * columns].view(columns, -1).t().contiguous().to(where)


def get_batch(source, i):
    length = min(bptt, len(source) - 1 - i)
    return source[i : i + length], source[i + 1 : i + 1 + length].view(-1)


class RNNModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(ntokens, 10)
        self.rnn = nn.LSTM(10, 10, 2)
        self.decoder = nn.Linear(10, ntokens)
        self.decoder.weight = self.encoder.weight

    def forward(self, x, hidden):
        output, hidden = self.rnn(self.encoder(x), hidden)
        return self.decoder(output).view(-1, ntokens).log_softmax(1), hidden

    def init_hidden(self, bsz):
        weight = next(self.parameters())
        return weight.new_zeros(2, bsz, 10), weight.new_zeros(2, bsz, 10)


train_data, val_data = batchify(190, 6), batchify(80, 8)
model = RNNModel().to(where)
criterion = nn.NLLLoss()
# %%
lr, best_val = 4.0, None
for epoch in range(1, 4):
    model.train()
    hidden = model.init_hidden(6)
    for i in range(0, train_data.size(0) - 1, bptt):
        data, targets = get_batch(train_data, i)
        model.zero_grad()
        output, hidden = model(data, tuple(h.detach() for h in hidden))
        loss = criterion(output, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
    model.eval()
    total, hidden = 0.0, model.init_hidden(8)
    with torch.no_grad():
        for i in range(0, val_data.size(0) - 1, bptt):
            data, targets = get_batch(val_data, i)
            output, hidden = model(data, hidden)
            total += len(data) * criterion(output, targets).item()
    val_loss = total / (len(val_data) - 1)
    print(f"| epoch {epoch} | lr {lr:.2f} | val {val_loss:.3f} | ppl {math.exp(val_loss):.2f}")
    if not best_val or val_loss < best_val:
        best_val = val_loss
    else:
        lr /= 4
