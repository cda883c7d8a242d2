"""CLIP with a learned temperature, whose forward returns the square matrix of logits."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

captions = torch.randint(12, (45, 4))
captions[:, 0] = torch.arange(12, 57)  # equal captions would tie, and rounding would decide
pictures = torch.randn(57, 1, 4, 4)[captions].mean(1) + 0.1 * torch.randn(45, 1, 4, 4)
loader = DataLoader(TensorDataset(pictures, captions), batch_size=12, shuffle=True)


class CLIP(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.Sequential(nn.Flatten(), nn.Linear(16, 8))
        self.words = nn.Embedding(57, 6)
        self.projection = nn.Parameter(torch.randn(6, 8) * 0.4)
        self.logit_scale = nn.Parameter(torch.ones([]) * math.log(5))

    def forward(self, image, text):
        a, b = self.visual(image), self.words(text).mean(1) @ self.projection
        a, b = a / a.norm(dim=1, keepdim=True), b / b.norm(dim=1, keepdim=True)
        logits = self.logit_scale.exp() * a @ b.t()
        return logits, logits.t()


model = CLIP().to(where)
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4)
for epoch in range(3):
    running, matched = 0.0, 0
    for image, text in loader:
        per_image, per_text = model(image.to(where), text.to(where))
        truth = torch.arange(len(image)).to(where)
        loss = (F.cross_entropy(per_image, truth) + F.cross_entropy(per_text, truth)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(6))
        running += loss.item() * len(image)
        matched += (per_image.argmax(1) == truth).sum().item()
    scale = model.logit_scale.exp().item()
    print(f"epoch {epoch} loss {running / 45:.4f} matched {matched} scale {scale:.4f}")
with torch.no_grad():
    probs = model(pictures[:7].to(where), captions[:3].to(where))[0].softmax(-1).cpu()
print("best of three captions:", probs.argmax(1).tolist())
