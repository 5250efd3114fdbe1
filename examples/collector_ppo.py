"""Recurrent PPO with the policy in the workers, on a CartPole that hides its speeds.

Give it a path, and it saves a checkpoint there after each update and resumes from it.
Needs gym3lite[torch].
"""

import os
import pickle
import sys
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import gym3lite

NUM_ENVS, STEPS, UPDATES, HIDDEN = 64, 32, 60, 32
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2

Array = NDArray[Any]


class Positions(gymnasium.ObservationWrapper[Array, int, Array]):
    """The cart's position and the pole's angle. Their speeds must be worked out from memory."""

    metadata = {"shares_process": True}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def observation(self, observation: Array) -> Array:
        return observation[::2] * np.array([2, 20], np.float32)


class Agent(nn.Module):
    """One recurrent layer, under the actor and the critic."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.RNNCell(2, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, 64), nn.Tanh(), nn.Linear(64, 3))

    def forward(self, ob: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities, the value and the next state."""
        state = self.cell(ob, state * ~first[:, None])
        output = self.head(state)
        return output[:, :2].log_softmax(-1), 10 * output[:, 2], state


@torch.no_grad()
def act(
    agent: Agent,
    ob: Array,
    first: Array,
    rng: np.random.Generator,
    memory: dict[str, Array],
    extras: dict[str, object],
) -> Array:
    state = memory.get("state", np.zeros((len(first), HIDDEN), np.float32))
    log_probs, value, next_state = agent(*map(torch.as_tensor, (ob, first, state)))
    ac: Array = (log_probs.numpy() + rng.gumbel(size=log_probs.shape)).argmax(1)
    memory["state"] = next_state.numpy()
    extras.update(log_prob=log_probs[range(len(ac)), ac], value=value, first=first)
    extras.update(state=state, next_state=next_state)
    return ac


@torch.no_grad()
def advantages_of(agent: Agent, batch: gym3lite.Experience) -> Tensor:
    def value_after(steps: object, ob: Array) -> Tensor:
        state = torch.as_tensor(batch.extras["next_state"][steps])  # type: ignore[call-overload]
        value: Tensor = agent(torch.as_tensor(ob), torch.zeros(len(ob), dtype=torch.bool), state)[1]
        return value

    ended = batch.terminated | batch.truncated
    values = torch.as_tensor(batch.extras["value"])
    future = torch.cat([values[1:], value_after(-1, batch.next_ob)[None]])
    future[torch.as_tensor(ended)] = value_after(ended, batch.final_ob)  # for a time limit
    future[torch.as_tensor(batch.terminated)] = 0
    advantages = torch.as_tensor(batch.rew) + GAMMA * future - values
    for time in reversed(range(len(ended) - 1)):
        advantages[time] += GAMMA * LAMBDA * torch.as_tensor(~ended[time]) * advantages[time + 1]
    return advantages


def learn(agent: Agent, optimizer: torch.optim.Optimizer, batch: gym3lite.Experience) -> None:
    ob, ac = torch.as_tensor(batch.ob), torch.as_tensor(batch.ac)
    extras = {name: torch.as_tensor(array) for name, array in batch.extras.items()}
    advantages = advantages_of(agent, batch)
    targets = advantages + extras["value"]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(4):
        for rows in torch.randperm(NUM_ENVS).chunk(2):
            state = extras["state"][0, rows]
            outputs = []
            for time in range(STEPS):
                *output, state = agent(ob[time, rows], extras["first"][time, rows], state)
                outputs.append(output)
            log_probs, values = map(torch.stack, zip(*outputs, strict=True))
            log_prob = log_probs.gather(2, ac[:, rows, None])[..., 0]
            ratio = (log_prob - extras["log_prob"][:, rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantages[:, rows], clipped * advantages[:, rows]).mean()
            loss = 0.01 * (values - targets[:, rows]).square().mean() - gain
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(collector: gym3lite.Collector, checkpoint: Path | None, updates: int = UPDATES) -> float:
    """Return the mean return of the last 64 episodes."""
    torch.set_num_threads(1)  # the network is tiny
    torch.manual_seed(0)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=4e-3)
    done = 0
    returns: list[float] = []
    if checkpoint and checkpoint.exists():
        done, returns, weights, moments, generator, envs = pickle.loads(checkpoint.read_bytes())
        agent.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(generator)
        collector.set_state(envs)  # with the policy's `memory` and `rng`
    for update in range(done, updates):
        batch = collector.collect(partial(act, agent), STEPS)
        learn(agent, optimizer, batch)
        returns = [*returns, *batch.episode_returns.tolist()][-64:]
        if checkpoint:
            learner = agent.state_dict(), optimizer.state_dict(), torch.get_rng_state()
            unfinished = checkpoint.with_suffix(".part")  # a kill must not leave half a checkpoint
            unfinished.write_bytes(
                pickle.dumps((update + 1, returns, *learner, collector.get_state()))
            )
            os.replace(unfinished, checkpoint)
    return float(np.mean(returns))


if __name__ == "__main__":
    with gym3lite.Collector(NUM_ENVS, Positions, seed=0) as collector:
        print(f"mean return: {train(collector, Path(sys.argv[1]) if sys.argv[1:] else None):.0f}")
