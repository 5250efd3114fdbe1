"""Check the options of a batch, choose its transport and split its envs over shards."""

import atexit
import logging
import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from gym3lite._util import arguments
from gym3lite._engine import limits
from gym3lite._engine.row_map import RowMap
from gym3lite._engine.setup import Blueprint
from gym3lite._engine.batch import Batch
from gym3lite._engine.transports.ray import RayTransport
from gym3lite._engine.process.transport import ProcessTransport
from gym3lite._engine.transports.base import Transport
from gym3lite._engine.transports.inline import InlineTransport
from gym3lite._build.recipes import Factory, make_recipes
from gym3lite.errors import SubprocError, SubprocTimeoutError

_BatchT = TypeVar("_BatchT", bound=Batch)

_logger = logging.getLogger("gym3lite")
_LEAST_BYTES_PER_ENV = 2048

_unclosed: dict[Batch, int] = {}  # each with the process that made it


@dataclass
class Placement:
    """Where envs run, and what happens when they fail."""

    use_subproc: bool = True
    num_workers: int | None = None
    timeout: float | None = None
    max_restarts: int = 0
    backend: str = "process"
    ray_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        arguments.whole_number(self.max_restarts, "max_restarts", least=0)
        if self.num_workers is not None:
            arguments.whole_number(self.num_workers, "num_workers")
        if self.timeout is not None:
            self.timeout = arguments.positive_number(self.timeout, "timeout")
        if self.backend not in ("process", "ray"):
            raise ValueError(f"backend must be 'process' or 'ray', got {self.backend!r}")
        if self.ray_options is not None and self.backend != "ray":
            raise ValueError("ray_options needs backend='ray'")
        if not self.use_subproc and (self.timeout or self.max_restarts or self.backend == "ray"):
            raise ValueError(
                "timeout, max_restarts and backend need workers: drop use_subproc=False"
            )

    def default_workers(self) -> int:
        if not self.use_subproc:
            return 1
        if self.backend == "ray":
            return RayTransport.capacity(self.ray_options)
        return limits.usable_cores()

    def transport(self, num: int, workers: int) -> Transport:
        if not self.use_subproc:
            return InlineTransport(num)
        if self.backend == "ray":
            return RayTransport(RowMap(num, workers), self.timeout, self.ray_options)
        return ProcessTransport(RowMap(num, workers), self.timeout)


def launch(
    kind: type[_BatchT],
    num: int,
    env_fn: Any,
    env_kwargs: Any,
    placement: Placement,
    *,
    seed: Any = None,
    render_mode: str | None = None,
    max_rows: int | None = 1,
) -> _BatchT:
    """Build and start a batch of `num` envs, each of at most `max_rows` rows."""
    num = arguments.whole_number(num, "num")
    workers = placement.num_workers or min(num, placement.default_workers())
    arguments.whole_number(workers, "num_workers", most=num)
    limits.check_memory(num * _LEAST_BYTES_PER_ENV, f"{num} envs")
    seeds = arguments.row_seeds(seed, num)
    recipes = make_recipes(num, env_fn, env_kwargs, render_mode, remote=placement.use_subproc)
    factory = Factory(render_mode, max_rows, remote=placement.use_subproc)

    def start(transport: Transport, envs: slice = slice(None)) -> _BatchT:
        return kind(transport, Blueprint(factory, recipes[envs], seeds[envs], placement.max_restarts))

    transport = placement.transport(num, workers)
    try:
        return start(transport)
    except SubprocError as error:
        if placement.num_workers or not transport.may_need_isolation(error):
            raise
        index = error.env_indices[0]
        try:  # one process tells a crowded env from a broken one, before we start `num` of them
            start(placement.transport(1, 1), slice(index, index + 1)).close()
        except SubprocError:
            raise error from None
    _logger.info("env %d cannot share a process, so each env gets its own", index)
    return start(placement.transport(num, num))


def close_with(owner: object, batch: Batch) -> None:
    """Close the batch when `owner` is dropped, or when the program exits."""
    _unclosed[batch] = os.getpid()
    weakref.finalize(owner, _close_if_ours, batch).atexit = False


def _close_if_ours(batch: Batch) -> None:
    if _unclosed.pop(batch, None) == os.getpid():
        batch.close()


@atexit.register
def _close_all() -> None:
    ours = [batch for batch, pid in list(_unclosed.items()) if pid == os.getpid()]
    with ExitStack() as closing:
        for batch in ours:
            batch.begin_close()  # all are asked before any is waited for
            closing.callback(batch.close)


