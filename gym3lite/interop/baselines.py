"""stable-baselines3's VecEnv, in both directions."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Array, Bools, Info, Mask, RowOptions, Seed
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree
from gym3lite._values.results import make_room_for_ending
from gym3lite._values.spaces import space_to_type
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.interop import _attributes
from gym3lite.interop._episodes import Episodes
from gym3lite.interop._rendering import Rendering, render
from gym3lite.interop._rows import ACTION_MASKS, RowsOfEnv, action_masks, offers_action_masks
from gym3lite.interop._stepped import SteppedEnv
from gym3lite.interop._vec_env_base import Indices, LazyVecEnv

__all__ = ["FromBaselinesVecEnv", "ToBaselinesVecEnv"]


class ToBaselinesVecEnv(RowsOfEnv, LazyVecEnv):
    """`env` as a stable-baselines3 `VecEnv`. A padded batch has `action_masks`, for MaskablePPO."""

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        self.env = env
        if env.resets_deferred:
            env.defer_resets(enabled=False)
        self._episodes, self._ac = Episodes(env), Tree(env.ac_space, "ac")
        self._rendering = Rendering(env)
        super().__init__(env.num, *_attributes.gym_spaces(env))
        self.metadata = self._rendering.metadata
        del self.render_mode  # it is the property below

    @cached_property
    def render_mode(self) -> str | None:
        return self._rendering.mode

    def reset(self) -> Any:
        episodes, num = self._episodes, self.env.num
        seeds: Seed = self._seeds if any(seed is not None for seed in self._seeds) else None
        games = self.env._rows_of_games()  # noqa: SLF001
        if games and self._seeds == arguments.row_seeds(self._seeds[0], num):
            seeds = self._seeds[0]  # so that it counts up through the games, and not the rows
        options = [one or None for one in self._options] if any(self._options) else None
        self._seeds, self._options = [None] * num, [{} for _ in range(num)]
        episodes.reset(seeds, options)
        self.reset_infos = [episodes.reset_info(row) for row in range(num)]
        return episodes.tree.unflatten(episodes.leaves)

    def step_async(self, actions: object) -> None:
        if not self._ac.is_leaf:
            actions = _as_batch(self._ac, actions, self.num_envs)
        self._episodes.start_step(actions)

    def step_wait(self) -> tuple[Any, NDArray[np.float32], Bools, list[Info]]:
        episodes = self._episodes
        episodes.finish_step()
        infos = [{**info, "TimeLimit.truncated": False} for info in episodes.infos]
        for row in np.flatnonzero(episodes.first).tolist():
            terminated, truncated, infos[row] = episodes.ending(row)
            infos[row]["TimeLimit.truncated"] = truncated and not terminated
            infos[row]["terminal_observation"] = episodes.final_ob(row)
            self.reset_infos[row] = episodes.reset_info(row)
        return episodes.tree.unflatten(episodes.leaves), episodes.rew, episodes.first.copy(), infos

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        self._episodes.set_state(states)
        return self._episodes.tree.unflatten(self._episodes.leaves)

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> list[Array | None]:
        return render(self.env, self.render_mode)

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == ACTION_MASKS and offers_action_masks(self.env):
            return True
        return all(_attributes.has_attribute(self.env, attr_name, self._rows(None)))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self._rendering.mode_if_known for _ in self._rows(indices)]
        return _attributes.get_attribute(self.env, attr_name, self._rows(indices))

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        self._episodes.freshly_reset[:] = False  # the next reset must see what this changes
        _attributes.set_attribute(self.env, attr_name, dict.fromkeys(self._rows(indices), value))

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: Indices = None,
        **method_kwargs: object,
    ) -> list[Any]:
        rows = self._rows(indices)
        is_plain = not (method_args or method_kwargs)
        if method_name == ACTION_MASKS and is_plain and offers_action_masks(self.env):
            return action_masks(self.env, rows)
        self._episodes.freshly_reset[:] = False
        if method_name == "reset" and not method_args and set(method_kwargs) <= {"seed", "options"}:
            return self._reset_rows(rows, **method_kwargs)
        return _attributes.call_method(self.env, method_name, rows, method_args, method_kwargs)

    def _reset_rows(
        self, rows: list[int], seed: Any = None, options: Any = None
    ) -> list[tuple[object, Info]]:
        """Through the Env and not around it, so that its wrappers and its rows stay true."""
        episodes, num = self._episodes, self.env.num
        episodes.reset(None if seed is None else [seed] * num, options, np.isin(range(num), rows))
        obs = [episodes.tree.take(episodes.leaves, row) for row in rows]
        return list(zip(obs, map(episodes.reset_info, rows), strict=True))

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        check = partial(_attributes.is_wrapped, wrapper_class)
        return _attributes.apply(self.env, check, self._rows(indices))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"


def _as_batch(tree: Tree, actions: object, num: int) -> object:
    """stable-baselines3 gives one dict or tuple per env. A dict or a tuple of arrays is a batch."""
    if not arguments.is_list(actions):
        return actions
    if isinstance(actions, tuple) and all(isinstance(one, np.ndarray | dict) for one in actions):
        with suppress(ValueError):
            return tree.unflatten(tree.actions(actions, num))
    try:
        rows = [tuple(one) if isinstance(one, np.ndarray) else one for one in actions]
        return tree.unflatten(tree.actions(tree.unflatten(tree.stack(rows)), num))
    except ValueError as error:
        with suppress(ValueError):
            return tree.unflatten(tree.actions(actions, num))
        raise ValueError(f"actions must be a list of {num}, one for each env: {error}") from None


class FromBaselinesVecEnv(SteppedEnv):
    """A stable-baselines3 `VecEnv` as an Env. `render_mode="rgb_array"` fills `info["rgb"]`."""

    def __init__(self, bv_env: Any, render_mode: str | None = None) -> None:
        is_vec_env = hasattr(bv_env, "num_envs") and not hasattr(bv_env, "single_action_space")
        if not is_vec_env:
            raise kinds.wrong_kind(type(self).__name__, "a stable-baselines3 VecEnv", bv_env)
        spaces = space_to_type(bv_env.observation_space), space_to_type(bv_env.action_space)
        super().__init__(bv_env, *spaces, bv_env.num_envs)
        self.bv_env, self.render_mode = bv_env, render_mode
        self._awaits_first_reset = True

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._check_open()
        seeds, row_options, chosen = arguments.reset_arguments(seed, options, mask, self.num)
        if not any(chosen):
            return
        if not all(chosen) or seeds != arguments.row_seeds(seeds[0], self.num):
            raise NotSupportedError("a VecEnv resets all rows at once, with consecutive seeds")
        with self._whole("reset()"):
            if seeds[0] is not None:
                self.bv_env.seed(seeds[0])
            if any(row_options):
                base = getattr(self.bv_env, "unwrapped", self.bv_env)
                base.set_options([one or {} for one in row_options])
            ob = self.bv_env.reset()
            self._publish(np.zeros(self.num), ob, np.ones(self.num), self._reset_infos())
            self._render()

    def _step(self, ac: object) -> None:
        if not self._ac.is_leaf:  # a VecEnv takes one dict or tuple per env
            leaves = self._ac.flatten(ac)
            ac = [self._ac.take(leaves, row) for row in range(self.num)]
        ob, rew, done, infos = self.bv_env.step(ac)
        self._publish(rew, ob, done, [detach(info) for info in infos])
        reset_infos = self._reset_infos() if np.any(done) else []
        for row in np.flatnonzero(done):
            self._infos[row] = info = make_room_for_ending(self._infos[row])
            truncated = bool(info.get("TimeLimit.truncated"))
            info.update(terminated=not truncated, truncated=truncated, reset_info=reset_infos[row])
            if "terminal_observation" in info:
                info["final_ob"] = self._ob.own(info.pop("terminal_observation"))
        self._render()

    def _reset_infos(self) -> list[Info]:
        base = getattr(self.bv_env, "unwrapped", self.bv_env)  # wrappers keep a stale list
        return [detach(info) for info in getattr(base, "reset_infos", [{}] * self.num)]

    def _render(self) -> None:
        if self.render_mode == "rgb_array":
            for info, frame in zip(self._infos, self.bv_env.get_images(), strict=True):
                if frame is None:
                    raise ValueError(
                        "the VecEnv gave no frame: build it with render_mode='rgb_array'"
                    )
                info["rgb"] = frame
        elif self.render_mode is not None:
            self.bv_env.render(mode=self.render_mode)
