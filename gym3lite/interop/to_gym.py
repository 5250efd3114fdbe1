"""A batch of one as a gymnasium env."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from gym3lite._values import kinds
from gym3lite._values.aliases import Info
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree
from gym3lite._values.results import waiting_rows
from gym3lite._values.spaces import is_discrete_space
from gym3lite.env import Env
from gym3lite.interop._attributes import gym_spaces
from gym3lite.interop._episodes import Episodes
from gym3lite.interop._rendering import Rendering, render
from gym3lite.interop._rows import RowsOfEnv

__all__ = ["ToGymEnv"]


class ToGymEnv(RowsOfEnv, gymnasium.Env[Any, Any]):
    """An Env with `num == 1` as a `gymnasium.Env`. Use only the adapter afterwards, not `env`.

    If the Env does not implement `reset`, a seeded or early one only warns.
    """

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        if env.num != 1:
            raise ValueError(f"ToGymEnv needs num == 1, got {env.num}: use ToGymVectorEnv")
        self.env = env
        self.observation_space, self.action_space = gym_spaces(env)
        self.metadata = Rendering(env).metadata
        if env.can_defer_resets:  # so that wrappers and render() see an episode's last step
            env.defer_resets()
        self._over: bool | None = False  # None if a call was interrupted, and nobody knows
        self._was_first = True  # before the latest step
        self._episodes = Episodes(env)
        self._ac = Tree(env.ac_space, "action")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        super().reset(seed=seed)
        if self.env.resets_deferred:  # else the env cannot tell later that an episode was over
            self._over = None
        self._episodes.reset(seed, options)
        self._over = False
        return self._sample_form(self._shown()), detach(self._episodes.reset_info(0))

    def step(self, action: object) -> tuple[Any, Any, bool, bool, Info]:
        episodes = self._episodes
        if self._over is None:
            self._over = self._has_ended_unseen()
        if self._over:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset() before step()")
        actions = self._ac.unflatten(self._ac.stack([action]))
        self._was_first, self._over = bool(episodes.first[0]), None
        episodes.start_step(actions)
        episodes.finish_step()
        ob, terminated, truncated, info = self._shown(), False, False, episodes.infos[0]
        if episodes.first[0]:  # it has reset itself
            ob, episodes.freshly_reset[0] = episodes.final_ob(0), True
            if self.env.resets_deferred:
                episodes.warn_of_moved_episodes("give its class can_defer_resets = False")
        self._over = bool(
            episodes.first[0] or ("final_ob" in info and waiting_rows(episodes.first, [info]))
        )
        if self._over:
            terminated, truncated, info = episodes.ending(0)
        rew = episodes.rew[0].copy() if episodes.rew.ndim > 1 else float(episodes.rew[0])
        return self._sample_form(ob), rew, terminated, truncated, detach(info)

    def _has_ended_unseen(self) -> bool:
        episodes = self._episodes
        episodes.catch_up()
        if self.env.resets_deferred:
            return bool(waiting_rows(episodes.first, episodes.infos))
        return bool(episodes.first[0]) and not self._was_first

    @cached_property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return Rendering(self.env).mode

    def render(self) -> Any:
        if self._over and "rgb" in self._episodes.infos[0]:
            return self._episodes.infos[0]["rgb"]  # the last frame, until reset() is called
        return render(self.env, self.render_mode)[0]

    def close(self) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"

    def _shown(self) -> object:
        return self._episodes.tree.take(self._episodes.leaves, 0)

    def _sample_form(self, ob: object) -> object:
        """gymnasium wants a scalar from Discrete, but an array of shape () from any other space."""
        tree = self._episodes.tree
        parts = [
            part if leaf.opaque or is_discrete_space(leaf.type) else np.array(part)
            for leaf, part in zip(tree.leaves, tree.flatten(ob), strict=True)
        ]
        return tree.unflatten(parts)
