"""Give gymnasium, old gym and dm_env envs the one shape that the engine steps."""

import contextlib
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium

from gym3lite import _snapshots
from gym3lite._engine import simulator_fixes
from gym3lite._engine.layers import find_attribute, layers_of, reward_shape
from gym3lite._values import kinds
from gym3lite._values.aliases import Info, Options, SingleStep
from gym3lite._values.copying import copy_containers
from gym3lite._values.kinds import pettingzoo_classes
from gym3lite._values.spaces import space_to_type, spec_to_type
from gym3lite.errors import NotSupportedError
from gym3lite.types import DictType, TupleType, ValType


class SingleEnvAdapter:
    """Adds rendering, methods and snapshots to a subclass's `_step` and `_reset`."""

    ob_space: ValType
    ac_space: ValType
    autoresets = True
    is_verbatim = False
    _step: Callable[[object], SingleStep]

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self.env = env
        self._render_mode = render_mode
        self.rew_shape = reward_shape(env)
        self._as_built = _snapshots.note_as_built(env)
        if render_mode is not None and not hasattr(env, "render_mode"):
            with contextlib.suppress(AttributeError):
                env.render_mode = render_mode  # adapters on top read it, as from a gymnasium env
        self.step = self._step if render_mode is None else self._step_and_render

    def _reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        raise NotImplementedError

    def _render(self) -> object:
        raise NotImplementedError

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        options = options and copy_containers(options)  # an env may pop from them
        ob, info = self._reset(seed, options)
        return ob, info if self._render_mode is None else self._with_frame(info)

    def before_casts(
        self, ob: object, rew: object, info: Info | None, *, has_ended: bool
    ) -> tuple[object, Info | None]:
        """Sees each step that the arrays may not hold as it is. Returns its reward and info."""
        return rew, info

    def _step_and_render(self, action: object) -> SingleStep:
        ob, rew, terminated, truncated, info = self._step(action)
        return ob, rew, terminated, truncated, self._with_frame(info)

    def _with_frame(self, info: Info | None) -> Info | None:
        frame = self._render()
        if self._render_mode != "rgb_array":
            return info
        if frame is None:
            raise ValueError("render() gave no frame: build the env with render_mode='rgb_array'")
        return {**(info or {}), "rgb": frame}

    def method(self, name: str) -> Callable[..., object]:
        if name in ("step", "reset"):
            raise ValueError(f"observe() would not show this {name}(): use act() or reset()")
        method: Callable[..., object] = find_attribute(self.env, name)
        return method

    @cached_property
    def _snapshotter(self) -> _snapshots.Snapshotter:
        return _snapshots.Snapshotter(self.env, self.ob_space, self.ac_space, self._as_built)

    def save(self, result: Info) -> bytes:
        return self._snapshotter.save(result)

    def check_saveable(self) -> None:
        # Not `self._snapshotter`: the first reset may replace the objects that it would refer to.
        _snapshots.Snapshotter(self.env, self.ob_space, self.ac_space, self._as_built).saveable()

    def check(self, state: bytes) -> None:
        self._snapshotter.check(state)

    def load(self, state: bytes) -> Info:
        return self._snapshotter.load(state)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class GymnasiumAdapter(SingleEnvAdapter):
    """A gymnasium env, whose own `step` the engine can call."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self.ob_space = space_to_type(env.observation_space)
        self.ac_space = space_to_type(env.action_space)
        self._step = env.step
        if render_mode is not None and env.render_mode != render_mode:
            if render_mode not in env.metadata.get("render_modes", [render_mode]):
                raise ValueError(f"{env} has no render mode {render_mode!r}")
            env.unwrapped.render_mode = render_mode
        super().__init__(env, render_mode)

    def _reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        if options is None:
            result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        else:
            result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), got {type(result).__name__}")
        return result

    def _render(self) -> object:
        # In these modes the env renders by itself, and a call would empty its list of frames.
        is_automatic = self._render_mode == "human" or str(self._render_mode).endswith("_list")
        return None if is_automatic else self.env.render()


class OldGymAdapter(SingleEnvAdapter):
    """Any release of gym. Its API changed piece by piece, so each piece is told by its shape."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        self.ob_space = space_to_type(env.observation_space)
        self.ac_space = space_to_type(env.action_space)
        super().__init__(env, render_mode)

    def _step(self, action: object) -> SingleStep:
        result: Any = self.env.step(action)
        if len(result) == 5:
            return tuple(result)
        ob, rew, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return ob, rew, bool(done) and not truncated, truncated, info

    def _reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        keywords: dict[str, object] = {"options": options} if options else {}
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        elif seed is not None:
            keywords["seed"] = seed
        result = self.env.reset(**keywords)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: object) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.ob_space  # a bare observation may itself be a pair that ends in a dict
        if isinstance(space, TupleType) and len(space) == 2 and isinstance(space[1], DictType):
            return result[1].keys() != space[1].keys()
        return True

    def _render(self) -> object:
        if "mode" in inspect.signature(getattr(self.env, "unwrapped", self.env).render).parameters:
            return self.env.render(mode=self._render_mode)
        return self.env.render()


class DmEnvAdapter(SingleEnvAdapter):
    """A dm_env env. An episode that ends with discount 0 is terminated, and any other truncated."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        if render_mode is not None and (render_mode != "rgb_array" or not hasattr(env, "physics")):
            raise ValueError("a dm_env can render only as 'rgb_array', through its `physics`")
        self.ob_space = spec_to_type(env.observation_spec())
        self.ac_space = spec_to_type(env.action_spec())
        super().__init__(env, render_mode)

    def _step(self, action: object) -> SingleStep:
        step = self.env.step(action)
        last = step.last()
        terminated = last and step.discount == 0
        info = {"discount": step.discount}
        return step.observation, step.reward, terminated, last and not terminated, info

    def _reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        if options:
            raise NotSupportedError("a dm_env takes no reset options")
        if seed is not None:
            task = getattr(self.env, "task", None)
            random = getattr(self.env, "random_state", None) or getattr(task, "random", None)
            if random is None:
                raise NotSupportedError(
                    f"{type(self.env).__name__} has no `task.random` or `random_state` to seed"
                )
            random.seed(seed)
        return self.env.reset().observation, {}

    def _render(self) -> object:
        return self.env.physics.render(camera_id=0 if self.env.physics.model.ncam else -1)


def adapter_for(env: object, who: str) -> type[SingleEnvAdapter]:
    """The adapter for this env's library. If there is none, the TypeError names `who`."""
    is_vec_env = hasattr(env, "step_async") and hasattr(env, "num_envs")
    if isinstance(env, gymnasium.Env) and inspect.signature(env.unwrapped.reset).parameters:
        return GymnasiumAdapter
    is_batch = is_vec_env or isinstance(env, gymnasium.vector.VectorEnv)
    if not (is_batch or pettingzoo_classes(env) or inspect.isclass(env)):
        if hasattr(env, "observation_space") and hasattr(env, "action_space"):
            return OldGymAdapter
        if hasattr(env, "observation_spec"):
            return DmEnvAdapter
    raise kinds.wrong_kind(who, "a gymnasium, gym or dm_env env", env)


def adapt(env: object, render_mode: str | None) -> SingleEnvAdapter:
    adapter = adapter_for(env, "each row")
    for layer in layers_of(env):
        for name in "step", "reset":
            if inspect.iscoroutinefunction(getattr(type(layer), name, None)):
                raise TypeError(
                    f"{type(layer).__name__}.{name} is `async def`, but a worker has no event "
                    "loop: await such an env yourself, or call asyncio.run in a plain method"
                )
    simulator_fixes.apply_to(layers_of(env)[-1])
    return adapter(env, render_mode)
