"""What the programs of the audits' tests have in common."""

SET_UP = """
import contextlib, copy, itertools, json, random
import torch.nn.functional as F
from torch.utils.data import IterableDataset, Subset, TensorDataset, random_split
torch.manual_seed(100)
X = torch.randn(64, 4)
Y = X @ torch.tensor([[1.0], [-2.0], [0.5], [0.0]])
data = TensorDataset(X, Y)
def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))
def sharded(dataset=data, batch_size=None, **options):
    size = batch_size or 8 // world_size
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset), **options)
def batches(loader=None, epochs=1):
    loader, home = sharded() if loader is None else loader, device
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for x, y in loader:
            yield x.to(home), y.to(home)
def sgd(*parts, lr=0.05, **options):
    held = [p for it in parts for p in (it.parameters() if isinstance(it, nn.Module) else [it])]
    return torch.optim.SGD(held, lr, **options)
def step(opt, loss):
    opt.zero_grad(); loss.backward(); opt.step()
def train(model, opt=None, loader=None, epochs=1):
    opt = opt or sgd(model)
    for x, y in batches(loader, epochs):
        step(opt, F.mse_loss(model(x), y))
"""
