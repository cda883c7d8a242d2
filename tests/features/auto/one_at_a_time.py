"""A hand-written RNN that classifies one name at a time, updated without an optimizer."""

import random

import torch
from torch import nn

letters = "abcdefgh"
names = {
    "north": ["".join(random.choices(letters[:5], k=random.randint(3, 6))) for _ in range(15)],
    "south": ["".join(random.choices(letters[3:], k=random.randint(3, 6))) for _ in range(15)],
}
categories = list(names)


def to_tensor(name):
    tensor = torch.zeros(len(name), 1, len(letters))
    for i, letter in enumerate(name):
        tensor[i][0][letters.find(letter)] = 1
    return tensor.to(where)


class RNN(nn.Module):
    def __init__(self, n_in, n_hidden, n_out):
        super().__init__()
        self.n_hidden = n_hidden
        self.i2h = nn.Linear(n_in + n_hidden, n_hidden)
        self.h2o = nn.Linear(n_hidden, n_out)

    def forward(self, letter, hidden):
        hidden = torch.tanh(self.i2h(torch.cat((letter, hidden), 1)))
        return self.h2o(hidden).log_softmax(1), hidden

    def init_hidden(self):
        return torch.zeros(1, self.n_hidden).to(where)


rnn = RNN(len(letters), 10, 2).to(where)
criterion = nn.NLLLoss()
# %%
current_loss, all_losses = 0, []
for step in range(1, 31):
    category = random.choice(categories)
    name = random.choice(names[category])
    line = to_tensor(name)
    hidden = rnn.init_hidden()
    rnn.zero_grad()
    for i in range(line.size()[0]):
        output, hidden = rnn(line[i], hidden)
    loss = criterion(output, torch.tensor([categories.index(category)]).to(where))
    loss.backward()
    for p in rnn.parameters():
        p.data.add_(p.grad.data, alpha=-0.1)
    current_loss += loss.item()
    if step % 10 == 0:
        all_losses.append(current_loss / 10)
        current_loss = 0
        print(step, f"{all_losses[-1]:.4f}", name, categories[output.topk(1)[1][0].item()])
