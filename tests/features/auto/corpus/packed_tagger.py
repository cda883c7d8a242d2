"""A bidirectional LSTM tagger on packed sequences of different lengths."""

import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

sentences = [torch.randint(1, 16, (n,)) for n in torch.randint(2, 10, (55,)).tolist()]


def collate(batch):
    batch.sort(key=len, reverse=True)
    tags = pad_sequence([s % 3 for s in batch], batch_first=True, padding_value=-1)
    return pad_sequence(batch, batch_first=True), tags, [len(s) for s in batch]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.fc = nn.Linear(10, 3)

    def forward(self, words, lengths):
        packed, _ = self.lstm(pack_padded_sequence(self.embed(words), lengths, batch_first=True))
        out, _ = pad_packed_sequence(packed, batch_first=True)
        return self.fc(out)


train_loader = DataLoader(sentences[:41], batch_size=9, shuffle=True, collate_fn=collate)
test_loader = DataLoader(sentences[41:], batch_size=9, collate_fn=collate)
model = Tagger().to(where)
# %%
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01, eps=1e-4)
for epoch in range(2):
    total, count = 0.0, 0
    for words, tags, lengths in train_loader:
        scores = model(words.to(where), lengths)
        loss = nn.functional.cross_entropy(scores.transpose(1, 2), tags.to(where), ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * sum(lengths)
        count += sum(lengths)
    print(f"epoch {epoch}: {total / count:.4f} per word")

model.eval()
y_true, y_pred = [], []
with torch.inference_mode():
    for words, tags, lengths in test_loader:
        guesses = model(words.to(where), lengths).argmax(-1).cpu()
        y_true.extend(tags[tags >= 0].tolist())
        y_pred.extend(guesses[tags >= 0].tolist())
print("macro F1", round(f1_score(y_true, y_pred, average="macro"), 4))
