"""Three-class segmentation with a focal Tversky loss, an auxiliary head and mean IoU."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

labels = torch.randint(3, (37, 3, 3)).repeat_interleave(2, 1).repeat_interleave(2, 2)
images = F.one_hot(labels).permute(0, 3, 1, 2) + 0.4 * torch.randn(37, 3, 6, 6)
loader = DataLoader(TensorDataset(images, labels), batch_size=8, shuffle=True)


class FocalTversky(nn.Module):
    def forward(self, logits, target):
        p = logits.softmax(1)
        t = torch.zeros_like(p).scatter_(1, target.unsqueeze(1), 1)
        tp, fp, fn = (v.sum((0, 2, 3)) for v in (p * t, p * (1 - t), (1 - p) * t))
        return ((1 - (tp + 1) / (tp + 0.3 * fp + 0.7 * fn + 1)) ** 0.75).mean()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 2, stride=2), nn.GroupNorm(2, 8), nn.GELU())
        self.head, self.aux = nn.Conv2d(8, 3, 1), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        h = F.interpolate(self.body(x), size=x.shape[-2:], mode="bilinear")
        return {"out": self.head(h), "aux": self.aux(h)} if self.training else {"out": self.head(h)}


model = Segmenter().to(where)
tversky = FocalTversky()
weighted = nn.CrossEntropyLoss(weight=torch.tensor([0.5, 1.0, 2.0])).to(where)
# %%
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=2 * len(loader))
for epoch in range(2):
    model.train()
    losses = []
    for x, y in loader:
        result, y = model(x.to(where)), y.to(where)
        loss = tversky(result["out"], y)
        loss += 0.4 * weighted(result["aux"], y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    model.eval()
    confusion = np.zeros((3, 3))
    with torch.no_grad():
        for x, y in loader:
            pred = model(x.to(where))["out"].argmax(1).cpu()
            confusion += torch.bincount((3 * y + pred).flatten(), minlength=9).view(3, 3).numpy()
    iou = np.diag(confusion) / (confusion.sum(0) + confusion.sum(1) - np.diag(confusion))
    print(f"epoch {epoch} loss {torch.stack(losses).mean():.4f} mIoU {iou.mean():.4f}")
