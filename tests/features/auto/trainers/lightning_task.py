"""Lightning with a logger, checkpoints, `test` and `predict`."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))

    def score(self, batch, name):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log(name, loss)
        return loss

    def training_step(self, batch):
        return self.score(batch, "loss")

    def validation_step(self, batch):
        self.score(batch, "held_out")

    def test_step(self, batch):
        self.score(batch, "tested")

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


data, task = TensorDataset(torch.randn(29, 4), torch.randint(3, (29,))), Task()
best = callbacks.ModelCheckpoint(monitor="held_out")
trainer = lightning.Trainer(
    max_epochs=3, logger=loggers.CSVLogger("logs"), callbacks=[best], log_every_n_steps=1
)
# %%
trainer.fit(task, DataLoader(data, 8, shuffle=True), DataLoader(data, 10))
# %%
found = trainer.global_step, Path(best.best_model_path).name, task.state_dict()
found += (trainer.test(task, DataLoader(data, 10), ckpt_path="best"),)
found += (torch.cat(trainer.predict(task, DataLoader(data, 10))),)
found += ([it.read_text() for it in sorted(Path("logs").rglob("*.csv"))],)
