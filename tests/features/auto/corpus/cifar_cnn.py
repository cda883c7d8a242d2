"""An image classifier with BatchNorm, tested overall and class by class."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

classes = ("plane", "car", "bird")
y = torch.arange(75) % 3
X = torch.randn(75, 3, 8, 8) + F.one_hot(y)[:, :, None, None] * 0.5
trainloader = DataLoader(TensorDataset(X[:54], y[:54]), batch_size=12, shuffle=True)
testloader = DataLoader(TensorDataset(X[54:], y[54:]), batch_size=8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.pool = nn.MaxPool2d(2, 2)
        self.fc = nn.Linear(6 * 2 * 2, 3)

    def forward(self, x):
        x = self.pool(F.relu(self.bn1(self.conv1(x))))
        x = self.pool(F.relu(self.bn2(self.conv2(x))))
        return self.fc(x.view(-1, 6 * 2 * 2))


net = Net().to(where)
criterion = nn.CrossEntropyLoss()
optimizer = optim.SGD(net.parameters(), lr=0.03, momentum=0.9)
# %%
for epoch in range(2):
    running_loss = 0.0
    for i, data in enumerate(trainloader, 0):
        inputs, labels = data[0].to(where), data[1].to(where)
        optimizer.zero_grad()
        outputs = net(inputs)
        loss = criterion(outputs, labels)
        loss.backward()
        optimizer.step()
        running_loss += loss.item()
        if i % 2 == 1:
            print(f"[{epoch + 1}, {i + 1:3d}] loss: {running_loss / 2:.3f}")
            running_loss = 0.0
torch.save(net.state_dict(), "./cifar_net.pth")

net.eval()
hits, seen = dict.fromkeys(classes, 0), dict.fromkeys(classes, 0)
with torch.no_grad():
    for images, labels in testloader:
        _, predicted = torch.max(net(images.to(where)).data, 1)
        for label, guess in zip(labels, predicted.cpu(), strict=True):
            if label == guess:
                hits[classes[label]] += 1
            seen[classes[label]] += 1
for name in classes:
    print(f"{name:5s} {100 * hits[name] / seen[name]:.1f} %")
