"""A dueling DQN in a corridor, with a replay buffer and a softly updated target network."""

import random
from collections import deque, namedtuple

import torch
from torch import nn

Transition = namedtuple("Transition", "state action reward next_state")


def observe(position):
    return torch.tensor([[position / 4, 1 - position / 4, position % 2]]).to(where)


class QNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 12), nn.ReLU())
        self.value, self.advantage = nn.Linear(12, 1), nn.Linear(12, 2)

    def forward(self, x):
        h = self.body(x)
        advantage = self.advantage(h)
        return self.value(h) + advantage - advantage.mean()


policy_net, target_net = QNet().to(where), QNet().to(where)
target_net.load_state_dict(policy_net.state_dict())
optimizer = torch.optim.AdamW(policy_net.parameters(), lr=0.01, eps=1e-4, amsgrad=True)
memory = deque(maxlen=30)


def optimize():
    batch = Transition(*zip(*random.sample(memory, 8), strict=True))
    alive = torch.tensor([s is not None for s in batch.next_state]).to(where)
    future = torch.zeros(8).to(where)
    with torch.no_grad():
        if alive.any():
            future[alive] = (
                target_net(torch.cat([s for s in batch.next_state if s is not None])).max(1).values
            )
    q = policy_net(torch.cat(batch.state)).gather(1, torch.tensor(batch.action).to(where)[:, None])
    loss = nn.functional.smooth_l1_loss(
        q[:, 0], torch.tensor(batch.reward).to(where) + 0.9 * future
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(policy_net.parameters(), 0.5)
    optimizer.step()
    return loss.item()


# %%
epsilon, losses = 0.9, []
for episode in range(5):
    position = 1
    for t in range(8):
        state = observe(position)
        with torch.no_grad():
            action = (
                random.randrange(2)
                if random.random() < epsilon
                else policy_net(state).argmax().item()
            )
        position = max(0, position + 2 * action - 1)
        done = position == 4
        memory.append(
            Transition(state, action, 1.0 if done else -0.1, None if done else observe(position))
        )
        if len(memory) >= 8:
            losses.append(optimize())
            new, old = policy_net.state_dict(), target_net.state_dict()
            target_net.load_state_dict({k: 0.1 * new[k] + 0.9 * old[k] for k in new})
        if done:
            break
    epsilon *= 0.7
    print(f"episode {episode} steps {t + 1} loss {sum(losses) / max(len(losses), 1):.5f}")
