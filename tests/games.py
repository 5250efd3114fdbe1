"""A PettingZoo game for the tests, and a plain loop that says what its rows must show."""

import os

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Arena(ParallelEnv):
    """Each agent observes [its row + 1, time, its last action, a draw], in an array that is reused.

    :param lives: for each agent, the times at which it joins and leaves
    """

    metadata = {"name": "arena", "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, lives=((0, 2), (0, 5), (3, 4)), render_mode=None):
        self.lives, self.render_mode = lives, render_mode
        self.possible_agents = [*"abcdef"[: len(lives)]]
        self.arrays = {agent: np.zeros(4) for agent in self.possible_agents}
        self.rng, self.log = np.random.default_rng(), []

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (4,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(10)

    def reset(self, seed=None, options=None):
        self.log.append(("reset", seed, options))
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.time, self.draw, self.agents = 0, self.rng.random(), []
        return self._show({})

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        obs, infos = self._show(actions)
        left = {agent: agent not in self.agents for agent in obs}
        rewards = {agent: 1.0 + actions[agent] for agent in actions}
        terminated = {agent: gone and agent != "b" for agent, gone in left.items()}
        truncated = {agent: gone and agent == "b" for agent, gone in left.items()}
        return obs, rewards, terminated, truncated, infos

    def _show(self, actions):
        pairs = zip(self.possible_agents, self.lives, strict=True)
        self.agents = [agent for agent, (start, stop) in pairs if start <= self.time < stop]
        seen = sorted({*actions, *self.agents})
        for agent in seen:
            row = self.possible_agents.index(agent)
            self.arrays[agent][:] = row + 1, self.time, actions.get(agent, 0), self.draw
        infos = {agent: {"action_mask": np.arange(10) > self.time} for agent in seen}
        return {agent: self.arrays[agent] for agent in seen}, infos

    def state(self):
        return np.array([self.time, self.draw])

    def render(self):
        return np.full((48, 64, 3), 40 * self.time, np.uint8)

    def note(self, value=None):
        self.log.append(value)
        return len(self.log)

    def pid(self):
        return os.getpid()


def plain_loop(game, seed, plan):
    """What the game gave each agent at each step.

    An entry is (reward, ob or None, first, ending or None). An ending is (terminated, truncated,
    final ob).
    """
    obs, _ = game.reset(seed=seed)
    agents = game.possible_agents
    shown = [
        [(0, np.array(obs[one]) if one in game.agents else None, True, None) for one in agents]
    ]
    for actions in plan:
        before = list(game.agents)
        obs, rewards, terminated, truncated, _ = game.step({one: actions[one] for one in before})
        endings = {
            one: (terminated[one], truncated[one], np.array(obs[one]))
            for one in before
            if one not in game.agents
        }
        if is_over := not game.agents:
            obs, _ = game.reset()
        shown.append(
            [
                (
                    rewards.get(one, 0),
                    np.array(obs[one]) if one in game.agents else None,
                    is_over or (one in before) != (one in game.agents),
                    endings.get(one),
                )
                for one in agents
            ]
        )
    return shown
