"""A detector that takes lists of images and targets and returns a dict of losses."""

import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def scene(i):
    n = random.randint(1, 3)
    target = {"boxes": torch.rand(n, 4), "labels": torch.randint(2, (n,)), "id": torch.tensor(i)}
    return torch.rand(3, random.randint(5, 8), random.randint(5, 8)), target


def collate(batch):
    return tuple(zip(*batch, strict=True))


def reduce_dict(losses):
    if not (dist.is_available() and dist.is_initialized()):
        return losses
    with torch.no_grad():
        names = sorted(losses)
        values = torch.stack([losses[k] for k in names])
        dist.all_reduce(values)
        return dict(zip(names, values / dist.get_world_size(), strict=True))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, 6, 4, 4), nn.Conv2d(6, 6, 1)

    def forward(self, images, targets=None):
        x = torch.stack([F.pad(im, (0, 8 - im.size(2), 0, 8 - im.size(1))) for im in images])
        cells = self.head(self.backbone(x).relu()).flatten(2).transpose(1, 2)
        if not self.training:
            scores = cells[..., 4:].softmax(-1)[..., 1]
            return [
                {"boxes": c[s > 0.4, :4], "scores": s[s > 0.4]}
                for c, s in zip(cells, scores, strict=True)
            ]
        matched = torch.cat([cells[i, : len(t["boxes"])] for i, t in enumerate(targets)])
        return {
            "loss_box": F.smooth_l1_loss(matched[:, :4], torch.cat([t["boxes"] for t in targets])),
            "loss_class": F.cross_entropy(
                matched[:, 4:], torch.cat([t["labels"] for t in targets])
            ),
        }


scenes = [scene(i) for i in range(34)]
loader = DataLoader(scenes[:27], batch_size=6, shuffle=True, collate_fn=collate)
model = Detector().to(where)
# %%
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9)
for epoch in range(2):
    for images, targets in loader:
        images = [image.to(where) for image in images]
        targets = [{k: v.to(where) for k, v in t.items()} for t in targets]
        loss_dict = model(images, targets)
        losses = sum(loss for loss in loss_dict.values())
        logged = {k: round(v.item(), 4) for k, v in reduce_dict(loss_dict).items()}
        optimizer.zero_grad()
        losses.backward()
        optimizer.step()
    print(epoch, logged)
model.eval()
with torch.no_grad():
    detections = model([image.to(where) for image, _ in scenes[27:]])
print("boxes per image:", [len(d["boxes"]) for d in detections])
