"""stable-baselines3's and gym3's batches as Envs, and the base that gymnasium's adapter shares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gym3lite._interrupts import HeldInterrupts, WholeCalls
from gym3lite._interrupts.closing import close_all
from gym3lite._snapshots import envelope
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import (
    EnvVisitor,
    Info,
    Mask,
    Observed,
    RowOptions,
    Seed,
)
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree, as_float32
from gym3lite._values.results import StepResult, info_dicts
from gym3lite._values.rows import RowSpec, Settable, names_of, renamed
from gym3lite._values.spaces import gym3_to_type, space_to_type
from gym3lite.env import Env, decode_step, has_masks
from gym3lite.errors import NotSupportedError
from gym3lite.interop._adapter import Adapter
from gym3lite.types import ValType
from gym3lite.wrapper import Wrapper

__all__ = ["FromBaselinesVecEnv", "FromGym3Env"]


class SteppedEnv(Env, WholeCalls):
    """An Env over another library's batch. It keeps the latest step, and hands out copies."""

    _awaits_first_reset = False

    def __init__(self, source: object, ob_space: ValType, ac_space: ValType, num: int) -> None:
        super().__init__(ob_space, ac_space, num)
        self._source = source
        self._ob, self._ac = Tree(ob_space, "ob"), Tree(ac_space, "ac")
        self._closed = False

    def _step(self, ac: object) -> None:
        raise NotImplementedError

    def _publish(
        self, rew: ArrayLike, ob: object, first: ArrayLike, infos: list[Info]
    ) -> StepResult:
        """Store a step as the latest, and return it so that the caller can add its endings."""
        self._leaves = [part.copy() for part in self._ob.observations(ob, self.num)]
        observed = (
            as_float32(rew),
            self._ob.unflatten(self._leaves),
            np.array(first, bool),
        )
        self._latest = StepResult.without_endings(observed, infos)
        self._awaits_first_reset = False
        self._cut_short = None
        return self._latest

    @property
    def awaits_first_reset(self) -> bool:
        return self._awaits_first_reset

    def _describe_rows(self) -> list[RowSpec]:
        if view := self._view_of_our_env():  # but a trainer's interface has no games
            specs = enumerate(view.row_specs)
            return [spec._replace(env_index=row, agent=None) for row, spec in specs]
        envs = getattr(self._base, "envs", None)  # of a vectorizer in this process
        if isinstance(envs, list) and len(envs) == self.num:
            return renamed(super()._describe_rows(), (names_of(env, 1)[0] for env in envs))
        return renamed(super()._describe_rows(), names_of(self._source, self.num))

    @Settable
    def ob_mask(self) -> Any:
        view = self._view_of_our_env()
        return view.ob_mask if view else super().ob_mask

    @Settable
    def ac_mask(self) -> Any:
        view = self._view_of_our_env()
        return view.ac_mask if view else super().ac_mask

    def _has_masks(self) -> bool:
        view = self._view_of_our_env()
        return (view is not None and has_masks(view)) or super()._has_masks()

    @property
    def _base(self) -> object:
        return getattr(self._source, "unwrapped", self._source)

    def _view_of_our_env(self) -> Wrapper | None:
        """The source may be one of our own adapters, under its library's wrappers."""
        if isinstance(self._base, Adapter):
            return Wrapper(self._base.env, self.ob_space, self.ac_space)
        return None

    def _ensure_reset(self) -> None:
        self._check_open()
        self._refuse_if_cut_short()
        if self._awaits_first_reset:
            self.reset()

    def observe(self) -> Observed:
        self._ensure_reset()
        return self._latest.rew.copy(), self._ob.take(self._leaves, ...), self._latest.first.copy()

    def act(self, ac: Any) -> None:
        self._ensure_reset()
        actions = self._ac.take(self._ac.actions(ac, self.num), ...)
        with self._whole("act()"):
            self._step(actions)

    def get_info(self) -> list[Info]:
        self._ensure_reset()
        return info_dicts(self._latest, [])

    def _read_step_result(self) -> StepResult:
        self._ensure_reset()
        result = self._latest.copy()
        result.ob = self._ob.take(self._leaves, ...)
        result.is_borrowed = False
        return result

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the adapted batch itself, with the arguments as they are."""
        self._check_open()
        if method == arguments.CALL_ON_ENVS:
            return self.call_on_envs(*args)
        if not isinstance(method, arguments.AdapterCall):
            self._ensure_reset()
        return self._find_method(method)(*args, **kwargs)

    def _find_method(self, name: str) -> Any:
        return getattr(self._source, name)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if hasattr(self._source, "close"):  # most gym3 envs have none
                close_all([self._source.close])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._source).__name__}, num={self.num})"

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the env is closed")


class FromBaselinesVecEnv(SteppedEnv):
    """A stable-baselines3 `VecEnv` as an Env. `render_mode="rgb_array"` fills `info["rgb"]`."""

    def __init__(self, bv_env: Any, render_mode: str | None = None) -> None:
        is_vec_env = hasattr(bv_env, "num_envs") and not hasattr(bv_env, "single_action_space")
        if not is_vec_env:
            raise kinds.wrong_kind(type(self).__name__, "a stable-baselines3 VecEnv", bv_env)
        spaces = space_to_type(bv_env.observation_space), space_to_type(bv_env.action_space)
        super().__init__(bv_env, *spaces, bv_env.num_envs)
        self.bv_env = bv_env
        self.render_mode = render_mode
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
                base.set_options([entry or {} for entry in row_options])
            ob = self.bv_env.reset()
            self._publish(np.zeros(self.num), ob, np.ones(self.num), self._reset_infos())
            self._render()

    def _step(self, ac: object) -> None:
        if not self._ac.is_leaf:  # a VecEnv takes one dict or tuple per env
            leaves = self._ac.flatten(ac)
            ac = [self._ac.take(leaves, row) for row in range(self.num)]
        ob, rew, done, infos = self.bv_env.step(ac)
        result = self._publish(rew, ob, done, [detach(info) for info in infos])
        reset_infos = self._reset_infos() if np.any(done) else []
        for row in np.flatnonzero(done).tolist():
            info = result.infos.get(row, {})
            result.truncated[row] = truncated = bool(info.get("TimeLimit.truncated"))
            result.terminated[row] = not truncated
            result.reset_infos[row] = reset_infos[row]
            if "terminal_observation" in info:
                result.final_obs[row] = self._ob.own(info.pop("terminal_observation"))
        self._render()

    def _reset_infos(self) -> list[Info]:
        base = getattr(self.bv_env, "unwrapped", self.bv_env)  # wrappers keep a stale list
        return [detach(info) for info in getattr(base, "reset_infos", [{}] * self.num)]

    def _render(self) -> None:
        if self.render_mode == "rgb_array":
            for row, frame in enumerate(self.bv_env.get_images()):
                if frame is None:
                    raise ValueError(
                        "the VecEnv gave no frame: build it with render_mode='rgb_array'"
                    )
                self._latest.infos.setdefault(row, {})["rgb"] = frame
        elif self.render_mode is not None:
            self.bv_env.render(mode=self.render_mode)


class FromGym3Env(SteppedEnv):
    """An original gym3 env, such as procgen. gym3 keeps no final observation, so there is none.

    Nor does gym3 have a reset. To get one, pass a function that takes a seed or None and builds
    the env. A reset then closes the env and builds another.
    """

    _build: Callable[[int | None], Any] | None = None
    _later_seeds: np.random.Generator | None = None  # for plain resets after a seeded one

    def __init__(self, gym3_env: Any) -> None:
        if callable(gym3_env) and not hasattr(gym3_env, "observe"):
            self._build = gym3_env
            gym3_env = gym3_env(None)
        kinds.require_attributes(
            gym3_env, ["ob_space", "observe"], type(self).__name__, "a gym3 env"
        )
        spaces = gym3_to_type(gym3_env.ob_space), gym3_to_type(gym3_env.ac_space)
        super().__init__(gym3_env, *spaces, gym3_env.num)
        self.gym3_env = gym3_env
        self.render_mode = "rgb_array" if self._options().get("render_human") else None

    def _step(self, ac: object) -> None:
        self.gym3_env.act(ac)

    @property
    def can_reset(self) -> bool:
        return self._build is not None or type(self).reset is not FromGym3Env.reset

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        if self._build is None:
            return super().reset(seed, options, mask)
        self._check_open()
        seeds, row_options, chosen = arguments.reset_arguments(seed, options, mask, self.num)
        if not any(chosen):
            return
        if not all(chosen) or any(row_options) or seeds != arguments.row_seeds(seeds[0], self.num):
            raise NotSupportedError(
                "a gym3 env resets all rows at once, with one seed and no options"
            )
        new_seed = seeds[0]
        if new_seed is not None:
            self._later_seeds = np.random.default_rng(new_seed)
        elif self._later_seeds:
            new_seed = int(self._later_seeds.integers(2**31))
        with HeldInterrupts():
            self.close()
            self.gym3_env = self._source = self._build(new_seed)
            self._closed = False

    def observe(self) -> Observed:
        self._check_open()
        rew, ob, first = self.gym3_env.observe()
        leaves = [part.copy() for part in self._ob.observations(ob, self.num)]
        return as_float32(rew), self._ob.unflatten(leaves), np.array(first, bool)

    def _read_step_result(self) -> StepResult:
        return decode_step(self, self.observe())

    def get_info(self) -> list[Info]:
        self._check_open()
        return [detach(info) for info in self.gym3_env.get_info()]

    def _find_method(self, name: str) -> Any:
        return partial(self.gym3_env.callmethod, name)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        self._check_open()
        return [function(self.gym3_env) if function else None for function in functions]

    def get_state(self) -> list[bytes]:
        return [envelope.seal(self._kind(), state) for state in self._call_optional("get_state")]

    def set_state(self, states: Sequence[bytes]) -> None:
        # procgen would end the process over a state that is not its own.
        bodies = envelope.unseal_rows(arguments.row_states(states, self.num), self._kind())
        self._call_optional("set_state", bodies)

    def _call_optional(self, name: str, *args: object) -> Any:
        try:
            return self.callmethod(name, *args)
        except AttributeError as error:
            raise NotSupportedError(f"{self} does not implement {name}(): {error}") from None

    def _kind(self) -> str:
        class_name = type(self._innermost()).__name__
        return f"gym3 {class_name} {self._options().get('env_name', '')}".strip()

    def _innermost(self) -> object:
        base = self.gym3_env
        while hasattr(base, "env"):
            base = base.env
        return base

    def _options(self) -> Info:
        """The options that a procgen env was built with. Other envs have none."""
        options = getattr(self._innermost(), "options", None)
        return options if isinstance(options, dict) else {}
