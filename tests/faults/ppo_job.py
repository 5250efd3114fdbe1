"""PPO with a curriculum, as a cluster job. On a signal it saves and exits, and it resumes."""

import signal
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch

import gym3lite

NUM, ROLLOUT, UPDATES = 4, 16, 24
CHECKPOINT = Path("checkpoint.pt")
signals = []


class Windy(gymnasium.Wrapper):
    """CartPole in a wind from numpy's global generator."""

    def __init__(self, wind):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=25))
        self.wind = wind

    def step(self, action):
        self.unwrapped.state[3] += self.wind * np.random.randn()
        return super().step(action)


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)
        )

    def forward(self, ob):
        out = self.net(ob)
        return torch.distributions.Categorical(logits=out[..., :2]), out[..., 2]


def update(agent, optimizer, rollout, last_ob):
    ob, ac, rew, ended = map(torch.stack, zip(*rollout, strict=True))
    with torch.no_grad():
        old, value = agent(ob)
        returns, ahead = torch.zeros_like(rew), agent(last_ob)[1]
        for time in reversed(range(len(rew))):
            returns[time] = ahead = rew[time] + 0.95 * ahead * ~ended[time]
        advantage = returns - value
    for _ in range(3):
        new, value = agent(ob)
        ratio = (new.log_prob(ac) - old.log_prob(ac)).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        optimizer.zero_grad()
        ((value - returns) ** 2 / 2 - gain).mean().backward()
        optimizer.step()


def train(start_method):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 1e-2)
    options = {"seed": 0, "recycle_after": 5, "start_method": start_method}
    env = gym3lite.EpisodeStatsWrapper(gym3lite.vectorize_gym(NUM, Windy, {"wind": 0}, **options))
    start, rollout = 0, []
    if CHECKPOINT.exists():
        start, rollout, weights, moments, noise, states = torch.load(CHECKPOINT, weights_only=False)
        agent.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(noise)
        env.set_state(states)
    for step in range(start, ROLLOUT * UPDATES):
        print(step, flush=True)
        if signals:
            learner = agent.state_dict(), optimizer.state_dict(), torch.get_rng_state()
            torch.save((step, rollout, *learner, env.get_state()), CHECKPOINT)
            sys.exit(75)
        ob = torch.from_numpy(env.observe()[1])
        ac = agent(ob)[0].sample()
        env.act(ac)
        rew, next_ob, first = map(torch.from_numpy, env.observe())
        rollout.append((ob, ac, rew, first))
        for row, info in enumerate(env.get_info()):
            if info.get("episode_return", 0) > 15:
                env.replace(row, Windy, {"wind": 0.1 + step // 200 / 10}, name=f"from step {step}")
        if len(rollout) == ROLLOUT:
            update(agent, optimizer, rollout, next_ob)
            rollout = []
    weights = torch.nn.utils.parameters_to_vector(agent.parameters())
    print(env.row_names, weights.tolist())


if __name__ == "__main__":
    for number in signal.SIGUSR1, signal.SIGTERM:
        signal.signal(number, lambda number, _: signals.append(number))
    train(sys.argv[1])
