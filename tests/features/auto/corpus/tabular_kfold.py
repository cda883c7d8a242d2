"""Tabular embeddings trained in K folds, with out-of-fold predictions and their AUC."""

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader

df = pd.DataFrame(np.random.randn(66, 3), columns=["age", "income", "debt"])
df["city"], df["job"] = np.random.randint(5, size=66), np.random.randint(3, size=66)
df["target"] = (df.income + df.job > 1).astype(int)


class Rows(torch.utils.data.Dataset):
    def __init__(self, frame):
        self.cats = frame[["city", "job"]].to_numpy(copy=True)
        self.nums = frame[["age", "income", "debt"]].to_numpy(copy=True)
        self.y = frame.target.to_numpy(dtype=float)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return {"cats": self.cats[i], "nums": self.nums[i], "y": self.y[i]}


class TabularNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeds = nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(3, 2)])
        self.norm = nn.BatchNorm1d(3)
        self.mlp = nn.Sequential(nn.Linear(7, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, cats, nums):
        parts = [embed(cats[:, i]) for i, embed in enumerate(self.embeds)]
        return self.mlp(torch.cat([*parts, self.norm(nums)], 1)).squeeze()


# %%
oof = np.zeros(len(df))
for fold, (trn, val) in enumerate(
    StratifiedKFold(3, shuffle=True, random_state=1).split(df, df.target)
):
    torch.manual_seed(42 + fold)
    model = TabularNet().to(where)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, eps=1e-4)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.5).to(where))
    for epoch in range(2):
        for batch in DataLoader(Rows(df.iloc[trn]), batch_size=13, shuffle=True):
            batch = {k: v.to(where) for k, v in batch.items()}
            optimizer.zero_grad()
            criterion(model(batch["cats"], batch["nums"]), batch["y"]).backward()
            optimizer.step()
    model.eval()
    preds = []
    for batch in DataLoader(Rows(df.iloc[val]), batch_size=10):
        logits = model(batch["cats"].to(where), batch["nums"].to(where))
        preds.append(logits.sigmoid().detach().cpu().numpy())
    oof[val] = np.concatenate(preds)
    print(f"fold {fold} AUC {roc_auc_score(df.target.iloc[val], oof[val]):.4f}")
    torch.save(model.state_dict(), f"fold{fold}.pt")
    del model, optimizer
    torch.cuda.empty_cache()
df["oof"] = oof
np.save("oof.npy", oof)
print(f"CV AUC {roc_auc_score(df.target, oof):.4f}")
