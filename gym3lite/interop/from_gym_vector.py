"""A gymnasium vector env as an Env."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Bools, Info, Mask, Options, RowOptions, Seed
from gym3lite._values.copying import detach
from gym3lite._values.leaves import write_rows
from gym3lite._values.spaces import space_to_type
from gym3lite.errors import NotSupportedError
from gym3lite.interop._vector_infos import batch_infos, split_infos
from gym3lite.interop.from_batches import SteppedEnv
from gym3lite.interop.gymnasium_vector import ToGymVectorEnv

__all__ = ["FromGymVectorEnv"]
# gymnasium's wrappers that restart their counts for every row when one row is reset.
_RESET_ALL_ROWS = ("NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics")


class FromGymVectorEnv(SteppedEnv):
    """A natively batched env, such as envpool's, ale-py's or gymnasium's vector CartPole.

    In next-step mode an ended row would lose a step, so it is reset at once, on its own. An env
    that cannot do that is refused. `seed` goes to the first reset.
    """

    def __init__(self, vector_env: Any, seed: Seed = None) -> None:
        needed = "single_observation_space", "num_envs"
        kinds.require_attributes(vector_env, needed, type(self).__name__, "a gymnasium vector env")
        ob_space = space_to_type(vector_env.single_observation_space)
        ac_space = space_to_type(vector_env.single_action_space)
        super().__init__(vector_env, ob_space, ac_space, vector_env.num_envs)
        self.vector_env = vector_env
        if type(vector_env).__name__ == "DictInfoToList":
            raise TypeError("remove DictInfoToList: get_info() already returns a list")
        base = getattr(vector_env, "unwrapped", vector_env)
        # The attribute first: ale-py keeps the metadata on its class, where instances overwrite it.
        mode = getattr(base, "autoreset_mode", None) or vector_env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._is_envpool = hasattr(base, "all_env_ids")
        self._is_ale = type(base).__module__.startswith("ale_py")
        self._is_cartpole = type(vector_env).__name__ == "CartPoleVectorEnv"
        batch_size = (
            base.config["batch_size"] if self._is_envpool else getattr(base, "batch_size", 0)
        )
        if batch_size not in (0, self.num):
            raise ValueError(f"build it with batch_size={self.num}, so that all envs step together")
        self._resets_rows = self._can_reset_rows()  # None until the first reset tells
        self._refuse_unless_steppable()
        self._awaits_first_reset = True
        if seed is not None:
            self._publish_start(self._reset_all(seed, None))

    def _refuse_unless_steppable(self) -> None:
        if self._mode is not AutoresetMode.SAME_STEP and self._resets_rows is False:
            raise NotSupportedError(
                f"{self.vector_env} cannot reset one row at a time, as its autoreset mode needs: "
                "build it with autoreset_mode=AutoresetMode.SAME_STEP, or make its reset() honour "
                "options['reset_mask'], or run the single env with vectorize_gym"
            )

    def _reset_all(self, seed: Seed, options: Options) -> tuple[object, Info]:
        self._refuse_unless_steppable()
        if seed is not None and self._is_envpool:
            raise NotSupportedError("envpool takes its seed only in envpool.make()")
        if arguments.is_list(seed) and self._is_ale:
            seed = np.array([-1 if row_seed is None else row_seed for row_seed in seed])
        elif arguments.is_list(seed) and self._is_cartpole:  # its rows share one generator
            seed = seed[0]
        if self._resets_rows is None:
            return self._reset_and_watch_mask(seed, options)
        return self.vector_env.reset(seed=seed, options=options)  # type: ignore[no-any-return]

    def _reset_and_watch_mask(self, seed: Seed, options: Options) -> tuple[object, Info]:
        """Reset all rows with a mask, and note whether the env reads that mask.

        Comparing observations would prove nothing, since many envs always start the same way.
        """
        watched = _WatchedOptions(options or {}, reset_mask=np.ones(self.num, bool))
        try:
            result: tuple[object, Info] = self.vector_env.reset(seed=seed, options=watched)
        except (AssertionError, ValueError):  # it takes no mask
            self._resets_rows = False
            return self._reset_all(seed, options)
        self._resets_rows = watched.mask_was_read
        self._refuse_unless_steppable()
        return result

    def _publish_start(self, result: tuple[object, Info]) -> None:
        ob, info = result
        self._publish(
            np.zeros(self.num), ob, np.ones(self.num), split_infos(detach(info), self.num)
        )

    def _can_reset_rows(self) -> bool | None:
        layer = self.vector_env
        while isinstance(layer, VectorWrapper):
            if type(layer).__name__ in _RESET_ALL_ROWS:
                return False
            layer = layer.env
        if self._is_cartpole or self.num == 1 or (self._is_envpool and layer is self.vector_env):
            return True
        if self._is_ale or self._is_envpool:  # its masked reset does not return the batch
            return False
        is_known = type(self.vector_env) in (SyncVectorEnv, AsyncVectorEnv, ToGymVectorEnv)
        return True if is_known else None

    def _step(self, ac: object) -> None:
        ob, rew, terminated, truncated, batched = self.vector_env.step(ac)
        batched = detach(dict(batched))
        finals = batched.pop("final_obs", None)
        batched.pop("_final_obs", None)
        ended = np.logical_or(terminated, truncated)
        result = self._publish(rew, ob, ended, split_infos(batched, self.num))
        result.terminated[:], result.truncated[:] = terminated, truncated
        rows = np.flatnonzero(ended).tolist()
        if rows and self._mode is AutoresetMode.SAME_STEP:
            if finals is None:
                raise ValueError(f"{self.vector_env} ended an episode without info['final_obs']")
            for row in rows:
                result.final_obs[row] = self._ob.own(finals[row])
                result.reset_infos[row] = result.infos.get(row, {})
                result.infos[row] = result.reset_infos[row].pop("final_info", {})
        elif rows:
            result.final_obs = {row: self._ob.take(self._leaves, row) for row in rows}
            with _clearing_autoreset(getattr(self.vector_env, "unwrapped", None)):
                reset_infos = self._reset_rows(ended, None, None)
            result.reset_infos = dict(zip(rows, reset_infos, strict=True))

    def _reset_rows(self, mask: Bools, seed: Seed, options: Options) -> list[Info]:
        """Reset these rows alone, store their observations, and return their infos."""
        env = self.vector_env
        rows = np.flatnonzero(mask)
        if self._is_cartpole:  # it has no masked reset, so we do what its next step would do
            env.state[:, mask] = env.np_random.uniform(env.low, env.high, (4, len(rows)))
            env.steps[mask] = 0
            env.prev_done[mask] = False
            self._leaves[0][mask] = env.state.T[mask]
            return [{} for _ in rows]
        if self._is_envpool:  # it returns just these rows
            ob, info = env.reset(rows.astype(np.int32))
            order = np.argsort(info["env_id"])
            parts = self._ob.observations(ob, len(rows))
            infos = split_infos(detach(info), len(rows))
        else:
            masking = {"reset_mask": mask.copy()} if self.num > 1 else {}
            ob, info = env.reset(seed=seed, options={**(options or {}), **masking} or None)
            order = rows
            parts = self._ob.observations(ob, self.num)
            infos = split_infos(detach(info), self.num)
        write_rows(self._leaves, rows, [part[order] for part in parts])
        return [infos[index] for index in order]

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._check_open()
        with self._whole("reset()"):
            self._reset(arguments.reset_arguments(seed, options, mask, self.num))

    def _reset(self, reset_args: arguments.ResetArguments) -> None:
        seeds, row_options, chosen = reset_args
        options = row_options[0]
        if any(entry is not options for entry in row_options):
            raise NotSupportedError("a vector env takes the same options for all rows")
        seed = seeds if seeds != [None] * self.num else None
        is_native = self._is_envpool or self._is_cartpole
        if self._awaits_first_reset and any(chosen) and not (options or is_native):
            # The other rows need an observation too, so this is their plain first reset.
            seeds = [seeds[row] if chosen[row] else None for row in range(self.num)]
            self._publish_start(self._reset_all(seed and seeds, None))
        elif all(chosen):
            self._publish_start(self._reset_all(seed, options))
        elif any(chosen):
            self._ensure_reset()
            if not self._resets_rows or (is_native and (seed or options)):
                raise NotSupportedError(f"{self.vector_env} cannot reset only some rows this way")
            infos = self._reset_rows(np.array(chosen), seed, options)
            for row, info in zip(np.flatnonzero(chosen).tolist(), infos, strict=True):
                self._latest.start_episode(row, info)


class _WatchedOptions(dict[str, object]):
    """Options that notice when a reset looks at its mask."""

    mask_was_read = False

    def _read(self, key: str) -> None:
        self.mask_was_read |= key == "reset_mask"

    def __getitem__(self, key: str) -> object:
        self._read(key)
        return super().__getitem__(key)

    def get(self, key: str, *default: Any) -> Any:
        self._read(key)
        return super().get(key, *default)

    def pop(self, key: str, *default: Any) -> Any:
        self._read(key)
        return super().pop(key, *default)


@contextmanager
def _clearing_autoreset(base: Any) -> Iterator[None]:
    """Without shared memory, AsyncVectorEnv's workers still reset at the step after a reset().

    So for rows that have ended, make that very step stand in for the reset.
    """
    needs_it = isinstance(base, AsyncVectorEnv) and getattr(base, "parent_pipes", None)
    if not needs_it or base.shared_memory or base.autoreset_mode is not AutoresetMode.NEXT_STEP:
        yield
        return

    def reset_by_step(*, seed: None = None, options: Options = None) -> tuple[object, Info]:
        obs = list(iterate(base.observation_space, base.observations))
        infos: list[Info] = []
        for row, chosen in enumerate((options or {}).get("reset_mask", [True])):
            infos.append({})
            if chosen:
                base.parent_pipes[row].send(("step", None))
                result, succeeded = base.parent_pipes[row].recv()
                if not succeeded:
                    raise base.error_queue.get()[2]
                obs[row], *_, infos[row] = result
        batch: Any = create_empty_array(base.single_observation_space, base.num_envs)
        ob = concatenate(base.single_observation_space, obs, batch)
        return ob, batch_infos(dict(enumerate(infos)), len(infos))

    vars(base)["reset"] = reset_by_step  # wrappers on top still see a reset
    try:
        yield
    finally:
        del base.reset
