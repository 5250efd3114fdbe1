"""PPO on CartPole, with the policy running in the workers. Needs gym3lite[torch]."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import gym3lite

NUM_ENVS, STEPS, UPDATES = 32, 64, 25
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2

Floats = NDArray[np.float32]
Policy = Callable[[Floats, NDArray[np.bool_]], NDArray[np.int64]]


def network(outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def sample(weights: list[Floats], ob: Floats, first: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The actor in numpy. A torch module works too, but each worker would then import torch."""
    w1, b1, w2, b2, w3, b3 = weights
    logits = np.tanh(np.tanh(ob @ w1.T + b1) @ w2.T + b2) @ w3.T + b3
    actions: NDArray[np.int64] = (logits + np.random.gumbel(size=logits.shape)).argmax(axis=1)
    return actions


class Learner:
    """An actor and a critic, and how a batch improves them."""

    def __init__(self) -> None:
        self.actor, self.critic = network(2), network(1)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, lr=2e-3)

    def policy(self) -> Policy:
        return partial(sample, [one.detach().numpy() for one in self.actor.parameters()])

    def value(self, ob: Floats | Tensor) -> Tensor:
        values: Tensor = self.critic(torch.as_tensor(ob))[..., 0]
        return values

    def log_prob(self, ob: Tensor, ac: Tensor) -> Tensor:
        return self.actor(ob).log_softmax(-1).gather(1, ac[:, None])[:, 0]  # type: ignore[no-any-return]

    def advantages(self, batch: gym3lite.Experience) -> Tensor:
        ended = batch.terminated | batch.truncated
        next_ob = np.concatenate([batch.ob[1:], batch.next_ob[None]])
        next_ob[ended] = batch.final_ob  # a time limit is bootstrapped from where it stopped
        future = self.value(next_ob) * torch.as_tensor(~batch.terminated)
        advantages = torch.as_tensor(batch.rew) + GAMMA * future - self.value(batch.ob)
        for time in reversed(range(len(ended) - 1)):
            goes_on = torch.as_tensor(~ended[time])
            advantages[time] += GAMMA * LAMBDA * goes_on * advantages[time + 1]
        return advantages.flatten()

    def learn(self, batch: gym3lite.Experience) -> None:
        ob, ac = torch.as_tensor(batch.ob).flatten(0, 1), torch.as_tensor(batch.ac).flatten()
        with torch.no_grad():
            advantages, old_log_prob = self.advantages(batch), self.log_prob(ob, ac)
            targets = advantages + self.value(ob)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(4):
            for rows in torch.randperm(len(ob)).chunk(4):
                ratio = (self.log_prob(ob[rows], ac[rows]) - old_log_prob[rows]).exp()
                clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
                gain = torch.min(ratio * advantages[rows], clipped * advantages[rows]).mean()
                loss = (self.value(ob[rows]) - targets[rows]).square().mean() - gain
                self.optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                self.optimizer.step()


def train(collect: Callable[[Policy, int], gym3lite.Experience]) -> float:
    """Return the mean return of the last 32 episodes."""
    torch.set_num_threads(1)  # the networks are tiny
    torch.manual_seed(0)
    learner, returns = Learner(), []
    for _ in range(UPDATES):
        batch = collect(learner.policy(), STEPS)
        learner.learn(batch)
        returns += batch.episode_returns.tolist()
    return float(np.mean(returns[-32:]))


if __name__ == "__main__":
    with gym3lite.Collector(NUM_ENVS, env_kwargs={"id": "CartPole-v1"}, seed=0) as collector:
        print(f"mean return: {train(collector.collect):.0f}")
