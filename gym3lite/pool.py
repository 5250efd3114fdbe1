"""Step envs as they become ready, without waiting for the slowest."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.batch_env import BatchOwner
from gym3lite._engine.launch import launch
from gym3lite._engine.leases import Lease, LendingBatch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.pool_batch import NotInTimeError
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
_T = TypeVar("_T")


class EnvPool(BatchOwner):
    """`num` envs that reset themselves, each at its own pace.

    An env is outstanding from the start, or from `send`, until `recv` returns it. `batch_size`
    defaults to `num`. The other arguments are as in `vectorize_gym`.

    If an env has several rows, as a game does, they are received and sent together. `ids` and
    `pool.num` then count rows, but `batch_size` still counts envs.
    """

    _batch: LendingBatch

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
            LendingBatch,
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

    def recv(
        self, timeout: float | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], Any, Bools]:
        """Return `(ids, rew, ob, first)` for the `batch_size` envs that were ready first.

        If fewer are outstanding, it waits for all of those.

        :param timeout: after this many seconds, raise TimeoutError. No result is lost.
        """
        deadline = math.inf
        if timeout is not None:
            deadline = perf_counter() + (timeout and arguments.positive_number(timeout, "timeout"))
        self._batch.note_plain_use()
        try:
            return self._batch.receive(self.batch_size, deadline)
        except NotInTimeError:
            text = f"fewer than {self.batch_size} envs were ready in {timeout} s"
            raise TimeoutError(text) from None

    def send(self, ac: object, ids: Sequence[int] | Array) -> None:
        """Start a step in the envs `ids`, with one row of `ac` each. It never waits."""
        self._in_turn(self._batch.send, ac, _as_list(ids))

    def get_info(self, ids: Sequence[int] | Array) -> list[Info]:
        """The infos of envs that `recv` has returned, and that have not been sent since."""
        return self._in_turn(self._batch.get_info, _as_list(ids))

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        """Restart envs like `Env.reset`, dropping their unread steps. They become outstanding."""
        given = arguments.reset_arguments(seed, options, mask, self.num, self._batch.games)
        self._batch.note_plain_use()
        self._batch.reset(given)

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        """Wait for a free env, and hold it for an `async with` block.

        It has gymnasium's `reset` and `step`, and `call(name, *args)`, all to be awaited. If one
        fails or is cancelled, this lease ends, and the env is rebuilt for the next.
        """
        lease = Lease(self._batch)
        try:
            await lease.begin()
            yield lease
        finally:
            lease.end("its `async with` block is over")

    def _in_turn(self, call: Callable[..., _T], *args: object) -> _T:
        self._batch.note_plain_use()
        return self._batch.with_priority(call, *args)

    def _settings(self) -> dict[str, object]:
        return {"batch_size": self.batch_size}


def _as_list(ids: Sequence[int] | Array) -> list[int]:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be a list of ints, got {ids!r}")
    return list(array.tolist())
