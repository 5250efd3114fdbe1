"""Find out whether a gymnasium vector env resets single rows, and help one that nearly does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from gym3lite._values.aliases import Info, Options
from gym3lite.interop._vector_infos import batch_infos


@contextmanager
def clearing_autoreset(base: Any) -> Iterator[None]:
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
        return concatenate(base.single_observation_space, obs, batch), batch_infos(
            dict(enumerate(infos)), len(infos)
        )

    vars(base)["reset"] = reset_by_step  # wrappers on top still see a reset
    try:
        yield
    finally:
        del base.reset


class WatchedOptions(dict[str, object]):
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
