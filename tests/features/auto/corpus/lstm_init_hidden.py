"""A sentiment LSTM whose hidden state is made for the configured batch size."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

batch_size = 10
reviews = np.random.randint(1, 20, (66, 7))
sentiment = (reviews[:, -1] > 9).astype(int)
data = TensorDataset(torch.from_numpy(reviews), torch.from_numpy(sentiment))
train_set, valid_set = torch.utils.data.random_split(data, [44, 22])
train_loader = DataLoader(train_set, batch_size, shuffle=True, drop_last=True)
valid_loader = DataLoader(valid_set, batch_size, drop_last=True)


class SentimentNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 8, 2, batch_first=True)
        self.fc = nn.Linear(8, 1)

    def forward(self, x, hidden):
        n = x.size(0)
        out, hidden = self.lstm(self.embedding(x.long()), hidden)
        out = torch.sigmoid(self.fc(out.contiguous().view(-1, 8)))
        return out.view(n, -1)[:, -1], hidden

    def init_hidden(self, batch_size):
        weight = next(self.parameters()).data
        return weight.new(2, batch_size, 8).zero_(), weight.new(2, batch_size, 8).zero_()


net = SentimentNet().to(where)
criterion = nn.BCELoss()
optimizer = torch.optim.Adam(net.parameters(), lr=0.03, eps=1e-4)
# %%
counter = 0
for e in range(3):
    h = net.init_hidden(batch_size)
    for inputs, labels in train_loader:
        counter += 1
        h = tuple([each.data for each in h])
        net.zero_grad()
        output, h = net(inputs.to(where), h)
        loss = criterion(output.squeeze(), labels.double().to(where))
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 5)
        optimizer.step()
        if counter % 5 == 0:
            val_h, val_losses = net.init_hidden(batch_size), []
            net.eval()
            for inputs, labels in valid_loader:
                output, val_h = net(inputs.to(where), tuple(each.data for each in val_h))
                val_losses.append(criterion(output, labels.double().to(where)).item())
            net.train()
            print(f"step {counter} loss {loss.item():.5f} val {np.mean(val_losses):.5f}")
