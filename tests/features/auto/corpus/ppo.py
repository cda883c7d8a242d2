"""PPO on six environments at once, with a model that returns a distribution."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        self.log_std = nn.Parameter(torch.zeros(1, 2))

    def forward(self, state):
        mean = self.actor(state)
        return Normal(mean, self.log_std.exp().expand_as(mean)), self.critic(state).flatten()


agent = ActorCritic().to(where)
optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, eps=1e-4)
n_steps, n_envs = 6, 6
# %%
for update in range(3):
    position = np.random.randn(n_envs, 2)
    states, actions = (torch.zeros(n_steps, n_envs, 2).to(where) for _ in range(2))
    log_probs, values, returns = (torch.zeros(n_steps, n_envs).to(where) for _ in range(3))
    for t in range(n_steps):
        states[t] = torch.as_tensor(position).to(where)
        with torch.no_grad():
            policy, values[t] = agent(states[t])
            actions[t] = Normal(policy.loc.cpu(), policy.scale.cpu()).sample().to(where)
            log_probs[t] = policy.log_prob(actions[t]).sum(1)
        position = position + 0.3 * actions[t].cpu().numpy()
        returns[t] = torch.tensor(-np.abs(position).sum(1)).to(where)
    for t in reversed(range(n_steps - 1)):
        returns[t] += 0.9 * returns[t + 1]
    for epoch in range(2):
        order = np.random.permutation(n_steps * n_envs)
        for start in range(0, len(order), 16):
            mb = order[start : start + 16]
            policy, value = agent(states.view(-1, 2)[mb])
            log_ratio = policy.log_prob(actions.view(-1, 2)[mb]).sum(1) - log_probs.view(-1)[mb]
            advantage = (returns - values).view(-1)[mb]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = log_ratio.exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            value_loss = (value - returns.view(-1)[mb]).pow(2).mean()
            optimizer.zero_grad()
            (0.5 * value_loss - gain - 0.01 * policy.entropy().mean()).backward()
            optimizer.step()
        approx_kl = (ratio - 1 - log_ratio).mean().item()
        if approx_kl > 0.01:
            break
    print(f"update {update} return {returns[0].mean():.3f} kl {approx_kl:.5f}")
