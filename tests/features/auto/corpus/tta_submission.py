"""Test-time flips over a dataset read by a worker process, written to a submission file."""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

targets = np.random.randint(2, size=62)
pixels = (np.random.randint(0, 200, (62, 6, 6, 3)) + 50 * targets[:, None, None, None]).astype(
    "uint8"
)


class Leaves(Dataset):
    def __init__(self, pixels, targets=None):
        self.pixels, self.targets = pixels, targets

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, i):
        image = torch.from_numpy(self.pixels[i] / 127.5 - 1).permute(2, 0, 1)
        if self.targets is None:
            return image, f"leaf_{i:03d}.jpg"
        return image, int(self.targets[i])


train_loader = DataLoader(Leaves(pixels[:45], targets[:45]), 8, shuffle=True, num_workers=1)
test_loader = DataLoader(Leaves(pixels[45:]), 8, num_workers=1)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)).to(where)
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)
for epoch in range(2):
    correct = 0
    for x, y in train_loader:
        x, y = x.to(where), y.to(where)
        logits = model(x)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
        correct += logits.argmax(1).eq(y).sum().item()
    print(f"epoch {epoch}: {correct}/{len(train_loader.dataset)} correct")

model.eval()
image_ids, probabilities = [], []
with torch.no_grad():
    for x, names in test_loader:
        x = x.to(where)
        views = [x, x.flip(-1), x.flip(-2), x.transpose(-1, -2)]
        probabilities += [torch.stack([model(v).softmax(1) for v in views]).mean(0).cpu()]
        image_ids += names
probabilities = torch.cat(probabilities).numpy()
submission = pd.DataFrame({"image_id": image_ids, "sick": probabilities[:, 1]})
submission.to_csv("submission.csv", index=False, float_format="%.5f")
print(submission.head())
