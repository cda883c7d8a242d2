"""A trainer class around nn.DataParallel, with gradient accumulation and clipping."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Config:
    epochs: int = 3
    accumulate: int = 3
    max_norm: float = 0.2
    l1: float = 1e-3


X = torch.randn(43, 8)
loader = DataLoader(TensorDataset(X, (X[:, :4] > 0).double()), batch_size=6, shuffle=True)


class Trainer:
    def __init__(self, model, config):
        self.model, self.config = model, config
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)
        self.history = []

    def fit(self, loader):
        for epoch in range(self.config.epochs):
            running = 0.0
            for step, (x, y) in enumerate(loader, 1):
                loss = nn.BCEWithLogitsLoss()(self.model(x.to(where)), y.to(where))
                loss = loss + self.config.l1 * sum(p.abs().sum() for p in self.model.parameters())
                running += loss.item() * len(x)
                loss /= self.config.accumulate
                loss.backward()
                if step % self.config.accumulate == 0 or step == len(loader):
                    norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.config.max_norm)
                    self.optimizer.step()
                    self.optimizer.zero_grad()
            self.history.append(round(running / len(loader.dataset), 5))
            print(f"epoch {epoch} loss {self.history[-1]} gradient norm {norm:.4f}")


model = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 4))
# %%
model = nn.DataParallel(model, device_ids=None if where == "cpu" else [where]).to(where)
trainer = Trainer(model, Config())
trainer.fit(loader)
out = Path("runs") / "first"
out.mkdir(parents=True, exist_ok=True)
torch.save(model.module.state_dict(), out / "weights.pt")
(out / "run.json").write_text(json.dumps({**asdict(trainer.config), "loss": trainer.history}))
