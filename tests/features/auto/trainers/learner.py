"""fastai's Learner, which keeps its best model in a file."""

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, accuracy
from fastai.callback import progress, schedule, tracker  # noqa: F401
from torch import nn

rows = list(zip(torch.randn(40, 4), torch.randint(3, (40,)), strict=True))
data = DataLoaders.from_dsets(rows[:32], rows[32:], bs=8, num_workers=0, device=torch.device(where))
model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
keeping = tracker.SaveModelCallback()
learn = Learner(data, model, CrossEntropyLossFlat(), metrics=accuracy, cbs=[keeping])
# %%
learn.fit_one_cycle(2, 1e-2)
# %%
found = [list(each) for each in learn.recorder.values], model.state_dict(), learn.get_preds()[0]
