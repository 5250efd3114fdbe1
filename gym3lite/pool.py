"""Step envs as they become ready, without waiting for the slowest."""

from itertools import islice
from typing import Any

import numpy as np

from gym3lite._build.launch import Placement, close_with, launch
from gym3lite._spaces.values import write_rows
from gym3lite._util import arguments
from gym3lite._util.closing import Closing
from gym3lite._util.interrupts import HeldInterrupts

__all__ = ["EnvPool"]


class EnvPool(Closing):
    """`num` envs that reset themselves, each at its own pace.

    An env is outstanding from the start, or from `send`, until `recv` returns it. `batch_size`
    defaults to `num`. The other arguments are as in `vectorize_gym`.
    """

    def __init__(
        self,
        num: int,
        env_fn: Any = None,
        env_kwargs: Any = None,
        *,
        batch_size: int | None = None,
        seed: Any = None,
        num_workers: int | None = None,
        use_subproc: bool = True,
        render_mode: str | None = None,
        timeout: float | None = None,
        max_restarts: int = 0,
        backend: str = "process",
        ray_options: dict[str, Any] | None = None,
    ) -> None:
        self.num = arguments.whole_number(num, "num")
        size = num if batch_size is None else batch_size
        self.batch_size = arguments.whole_number(size, "batch_size", most=num)
        placement = Placement(use_subproc, num_workers, timeout, max_restarts, backend, ray_options)
        self._batch = batch = launch(
            num, env_fn, env_kwargs, placement, seed=seed, render_mode=render_mode, per_env=True
        )
        close_with(self, batch)
        self._transport, self._ob, self._ac = batch.transport, batch.layout.ob, batch.layout.ac
        self.ob_space, self.ac_space = self._ob.type, self._ac.type
        self._received: set[int] = set()

    def recv(self) -> tuple[Any, Any, Any, Any]:
        """Return `(ids, rew, ob, first)` for the `batch_size` envs that were ready first.

        If fewer are outstanding, it waits for all of those.
        """
        with self._transport.lock:
            self._transport.check()
            arrived = self._batch.arrived
            count = min(self.batch_size, self.num - len(self._received))
            if not count:
                raise RuntimeError("no env is outstanding: send() actions before the next recv()")
            self._transport.wait(lambda: len(arrived) >= count)
            rows, buffers = list(islice(arrived, count)), self._batch.buffers
            ids = np.array(rows)
            ob = self._ob.take(buffers.ob, ids)
            result = ids, buffers.rew[ids], ob, buffers.first[ids]
            with HeldInterrupts():
                self._received.update(rows)
                for row in rows:
                    del arrived[row]
            return result

    def send(self, ac: Any, ids: Any) -> None:
        """Start a step in the envs `ids`, with one row of `ac` each. It never waits."""
        with self._transport.lock:
            rows = self._received_rows(ids)
            write_rows(self._batch.buffers.ac, rows, self._ac.actions(ac, len(rows)))
            groups = [self._batch.groups[row] for row in rows]
            with HeldInterrupts():
                self._batch.step(groups)
                self._received.difference_update(rows)

    def get_info(self, ids: Any) -> list[dict[str, Any]]:
        """The infos of envs that `recv` has returned, and that have not been sent since."""
        with self._transport.lock:
            return self._batch.infos([self._batch.groups[row] for row in self._received_rows(ids)])

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        """Restart envs like `Env.reset`, dropping their unread steps. They become outstanding."""
        seeds, row_options, chosen = arguments.reset_arguments(seed, options, mask, self.num)
        with self._transport.lock:
            self._transport.recover(chosen)
            self._transport.wait()
            with HeldInterrupts():
                try:
                    self._batch.reset(seeds, row_options, chosen)
                finally:  # even a refused reset shows its rows again
                    self._received.difference_update(self._batch.arrived)

    def close(self) -> None:
        self._batch.close()

    def _received_rows(self, ids: Any) -> list[int]:
        self._transport.check()
        array = np.asarray(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"ids must be a list of ints, got {ids!r}")
        rows: list[int] = array.tolist()
        if len(self._received.intersection(rows)) < len(rows):
            for index, row in enumerate(rows):
                if not 0 <= row < self.num:
                    raise ValueError(f"there is no env {row}: ids go from 0 to {self.num - 1}")
                if row in rows[:index]:
                    raise ValueError(f"env {row} is repeated in ids")
                if row not in self._received:
                    raise ValueError(f"env {row} is still busy: recv() has not returned it yet")
        return rows
