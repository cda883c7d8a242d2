"""A loop of the user's own, on objects that an earlier cell has prepared."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=3)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
loader = DataLoader(TensorDataset(torch.randn(29, 4), torch.randint(3, (29,))), 8, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)


def epoch():
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        yield accelerator.gather_for_metrics(loss).item()


# %%
losses = [*epoch(), *epoch()]
accelerator.save_state("state")
# %%
found = losses, model.state_dict(), schedule.get_last_lr(), optimizer.state_dict()
accelerator.load_state("state")
found += ([*epoch()],)
