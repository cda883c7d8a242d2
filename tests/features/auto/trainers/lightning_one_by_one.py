"""Lightning on a language model, one sequence at a time, with accumulation and checkpoints."""

import lightning
import torch
import transformers as hf
from torch.utils.data import DataLoader


class Tuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = hf.AutoModelForCausalLM.from_pretrained("base").train(), []
        self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, ids):
        loss = self.net(input_ids=ids, labels=ids).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


task, rows = Tuning(), [torch.randint(2, 10, (17 + 3 * n,)) for n in range(6)]
quiet = {"logger": False, "enable_checkpointing": False}
trainer = lightning.Trainer(devices=1, max_epochs=1, accumulate_grad_batches=3, **quiet)
# %%
trainer.fit(task, DataLoader(rows, batch_size=1))
# %%
found = task.losses, task.state_dict(), trainer.global_step
