"""Run the policy where the envs are, so that no step waits for another worker."""

from concurrent.futures import Future
from functools import cached_property
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from gym3lite._build.launch import close_with, launch
from gym3lite._build.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._build.rows import RowsOfBatch
from gym3lite._engine.batch import CollectorBatch, Order, Policy
from gym3lite._interrupts.background import Background
from gym3lite._values import arguments
from gym3lite._values.aliases import Bools, EnvFns, EnvKwargs, RowNames, Seed
from gym3lite.env import Closing

__all__ = ["Collector", "Experience"]


class _Fields(NamedTuple):
    """Those that an Experience unpacks into."""

    ob: Any
    ac: Any
    rew: NDArray[np.float32]
    terminated: Bools
    truncated: Bools
    final_ob: Any
    next_ob: Any
    episode_returns: NDArray[np.float64]


class Experience(_Fields):
    """`ob`, `ac`, `rew`, `terminated` and `truncated` are shaped (steps, num, ...).

    The policy saw `ob`, chose `ac`, and got `rew`. `final_ob` and `episode_returns` have an entry
    for each step that ended an episode, in the order of `ob[terminated | truncated]`. `next_ob` is
    what the policy will see next, shaped (num, ...).
    """

    @cached_property
    def alive(self) -> Bools:
        """Shaped (steps, num). False where a game's row was idle, and its action ignored."""
        return np.ones(self.terminated.shape, bool)

    def _replace(self, /, **changes: Any) -> Self:
        """A named tuple's own would drop the attribute above."""
        changed = super()._replace(**changes)
        vars(changed).update(vars(self))
        return changed

    __replace__ = _replace  # for `copy.replace`, from Python 3.13


class Collector(RowsOfBatch, Closing):
    """`num` envs whose episodes run on from one `collect` to the next.

    `seed` also seeds each worker's global generators: those of numpy, `random` and torch. The
    arguments are otherwise as in `vectorize_gym`.
    """

    _batch: CollectorBatch

    @takes_worker_options
    def __init__(
        self,
        num: int,
        env_fn: EnvFns = None,
        env_kwargs: EnvKwargs = None,
        *,
        seed: Seed = None,
        use_subproc: bool = True,
        pad: bool = False,
        row_names: RowNames = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        placement = Placement(options, use_subproc=use_subproc)
        self._batch = launch(
            CollectorBatch,
            num,
            env_fn,
            env_kwargs,
            placement,
            seed=seed,
            row_names=row_names,
            pad=pad,
            max_rows=None,
        )
        close_with(self, self._batch)
        self.num = self._batch.num
        self.ob_space, self.ac_space = self._batch.ob.type, self._batch.ac.type
        self._background: Background | None = None

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: Literal[True] = True
    ) -> Experience: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: Literal[False]
    ) -> Future[Experience]: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: bool
    ) -> Experience | Future[Experience]: ...

    def collect(
        self, policy: Policy, steps: int, *, blocking: bool = True
    ) -> Experience | Future[Experience]:
        """Take `steps` steps in every env. Each worker gets a copy of `policy`, as it is now.

        `policy(ob, first)` returns the actions for the rows of the worker that it runs in. If it
        has a parameter `ac_mask` too, that gets the masks of those rows. With `blocking=False` the
        result is a `concurrent.futures.Future`. Calls run in their order.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
        order = self._batch.order(policy, arguments.whole_number(steps, "steps"))
        # A future's callback runs on the background thread, which must not wait for itself.
        if blocking and (not self._background or self._background.owns_current_thread()):
            return self._collect(order)
        self._background = self._background or Background(1)
        future = self._background.submit(self._collect, order)
        return future.result() if blocking else future

    def _collect(self, order: Order) -> Experience:
        found, as_ob = self._batch.collect(order), self._batch.ob.unflatten
        experience = Experience(
            as_ob(found.ob),
            self._batch.ac.unflatten(found.ac),
            found.rew,
            found.terminated,
            found.truncated,
            as_ob(found.final_ob),
            as_ob(found.next_ob),
            found.episode_returns,
        )
        experience.alive = found.alive
        return experience

    def close(self) -> None:
        self._batch.close()
        if self._background:
            self._background.stop(patience=1.0)

    def __repr__(self) -> str:
        sizes = f"num={self.num}, num_workers={self._batch.num_workers}"
        return f"{type(self).__name__}({sizes}, ob_space={self.ob_space}, ac_space={self.ac_space})"
