"""A new head on a frozen backbone, with train and val phases and the best weights kept."""

import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make(n):
    y = torch.randint(2, (n,))
    return TensorDataset(torch.randn(n, 3, 6, 6) + y.view(-1, 1, 1, 1), y)


datasets = {"train": make(45), "val": make(19)}
dataloaders = {k: DataLoader(v, batch_size=8, shuffle=True) for k, v in datasets.items()}
sizes = {k: len(v) for k, v in datasets.items()}
features = nn.Sequential(
    nn.Conv2d(3, 8, 3),
    nn.BatchNorm2d(8),
    nn.ReLU(inplace=True),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
)
model_ft = nn.Sequential(OrderedDict(features=features, fc=nn.Linear(8, 10)))


def train_model(model, criterion, optimizer, scheduler, num_epochs):
    best_weights, best_acc = copy.deepcopy(model.state_dict()), 0.0
    for epoch in range(num_epochs):
        print(f"Epoch {epoch}/{num_epochs - 1}")
        for phase in ["train", "val"]:
            model.train(phase == "train")
            running_loss, corrects = 0.0, 0
            for inputs, labels in dataloaders[phase]:
                inputs, labels = inputs.to(where), labels.to(where)
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(inputs)
                    _, preds = torch.max(outputs, 1)
                    loss = criterion(outputs, labels)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                running_loss += loss.item() * inputs.size(0)
                corrects += torch.sum(preds == labels.data)
            if phase == "train":
                scheduler.step()
            acc = corrects.double() / sizes[phase]
            print(f"{phase} loss {running_loss / sizes[phase]:.4f} acc {acc:.4f}")
            if phase == "val" and acc > best_acc:
                best_acc, best_weights = acc, copy.deepcopy(model.state_dict())
    print(f"best val acc {best_acc:.4f}")
    model.load_state_dict(best_weights)
    return model


# %%
for param in model_ft.parameters():
    param.requires_grad = False
model_ft.fc = nn.Linear(model_ft.fc.in_features, 2)
model_ft = model_ft.to(where)
optimizer_ft = torch.optim.SGD(model_ft.fc.parameters(), lr=0.1, momentum=0.9)
decay = torch.optim.lr_scheduler.StepLR(optimizer_ft, step_size=2, gamma=0.1)
model_ft = train_model(model_ft, nn.CrossEntropyLoss(), optimizer_ft, decay, 3)
