"""Step envs as they become ready, without waiting for the slowest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.batch_env import BatchOwner
from gym3lite._engine.launch import launch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.pool_batch import PoolBatch
from gym3lite._values import arguments
from gym3lite._values.aliases import (
    Array,
    Bools,
    EnvFns,
    EnvKwargs,
    Info,
    Mask,
    Pad,
    RowNames,
    RowOptions,
    Seed,
)

__all__ = ["EnvPool"]


class EnvPool(BatchOwner):
    """`num` envs that reset themselves, each at its own pace.

    An env is outstanding from the start, or from `send`, until `recv` returns it. `batch_size`
    defaults to `num`. The other arguments are as in `vectorize_gym`.

    If an env has several rows, as a game does, they are received and sent together. `ids` and
    `pool.num` then count rows, but `batch_size` still counts envs.
    """

    _batch: PoolBatch

    @takes_worker_options
    def __init__(
        self,
        num: int,
        env_fn: EnvFns = None,
        env_kwargs: EnvKwargs = None,
        *,
        batch_size: int | None = None,
        seed: Seed = None,
        use_subproc: bool = True,
        render_mode: str | None = None,
        pad: Pad = False,
        row_names: RowNames = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        num = arguments.whole_number(num, "num")
        size = num if batch_size is None else batch_size
        self.batch_size = arguments.whole_number(size, "batch_size", most=num)
        placement = Placement(options, use_subproc=use_subproc)
        batch = launch(
            PoolBatch,
            num,
            env_fn,
            env_kwargs,
            placement,
            seed=seed,
            render_mode=render_mode,
            row_names=row_names,
            pad=pad,
            max_rows=None,
        )
        super().__init__(batch)

    def recv(self) -> tuple[NDArray[np.int64], NDArray[np.float32], Any, Bools]:
        """Return `(ids, rew, ob, first)` for the `batch_size` envs that were ready first.

        If fewer are outstanding, it waits for all of those.
        """
        return self._batch.receive(self.batch_size)

    def send(self, ac: object, ids: Sequence[int] | Array) -> None:
        """Start a step in the envs `ids`, with one row of `ac` each. It never waits."""
        self._batch.send(ac, _as_list(ids))

    def get_info(self, ids: Sequence[int] | Array) -> list[Info]:
        """The infos of envs that `recv` has returned, and that have not been sent since."""
        return self._batch.get_info(_as_list(ids))

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        """Restart envs like `Env.reset`, dropping their unread steps. They become outstanding."""
        self._batch.reset(
            arguments.reset_arguments(seed, options, mask, self.num, self._batch.games)
        )

    def _settings(self) -> dict[str, object]:
        return {"batch_size": self.batch_size}


def _as_list(ids: Sequence[int] | Array) -> list[int]:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be a list of ints, got {ids!r}")
    return list(array.tolist())
