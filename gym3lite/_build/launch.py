"""Start a batch, and see to it that it is closed."""

import atexit
import os
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from gym3lite._build.options import Placement
from gym3lite._build.recipes import Factory, Recipe, make_recipes, pickle_recipes
from gym3lite._build.verbatim import Verbatim
from gym3lite._engine import limits
from gym3lite._engine.batch import Batch, Sharing
from gym3lite._engine.row_map import pick
from gym3lite._engine.setup import Blueprint
from gym3lite._engine.shared_objects import COPY_WARNING
from gym3lite._engine.transports.base import Transport
from gym3lite._rows.names import checked_names
from gym3lite._util import arguments, log
from gym3lite._util.aliases import EnvFns, EnvKwargs, RowNames, Seed
from gym3lite.errors import SubprocError

_BatchT = TypeVar("_BatchT", bound=Batch)

_HOW_TO_GO_FASTER = (
    "%d envs run in %d processes. If they keep no process-wide state, it is faster to pass "
    'num_workers=%d, or to set their metadata["shares_process"] = True.'
)

_unclosed: dict[Batch, int] = {}  # each with the process that made it


def launch(
    kind: type[_BatchT],
    num: int,
    env_fn: EnvFns,
    env_kwargs: EnvKwargs,
    placement: Placement,
    *,
    seed: Seed = None,
    render_mode: str | None = None,
    row_names: RowNames = None,
    max_rows: int | None = 1,
    verbatim: Verbatim | None = None,
) -> _BatchT:
    """Build and start a batch of `num` envs, each of at most `max_rows` rows.

    :param verbatim: for a drop-in, whose envs share a process only if that is known to be safe
    """
    num = arguments.whole_number(num, "num")
    workers = placement.num_workers or min(num, placement.default_workers())
    arguments.whole_number(workers, "num_workers", most=num)
    limits.check_memory(num * placement.bytes_here_per_env(), f"{num} envs")
    seeds = arguments.row_seeds(seed, num)
    pickling = placement.pickling()
    factory = Factory(render_mode, max_rows, verbatim, placement.worker_init, pickling)
    made = make_recipes(num, env_fn, env_kwargs, render_mode)
    early_names = _names_before_building(made, row_names, is_one_row_each=max_rows == 1)
    recipes: Sequence[object] = made
    modules: list[str] = []
    if pickling:
        recipes, modules = pickle_recipes(made, pickling, placement.worker_init)
        if pickling.copies_shared_memory:
            warnings.warn(COPY_WARNING, stacklevel=3)
    isolates: tuple[Sharing, ...] = ()
    if placement.use_subproc and not placement.num_workers:
        isolates = (Sharing.NEVER, Sharing.UNKNOWN) if verbatim else (Sharing.NEVER,)

    def start(transport: Transport, envs: slice = slice(None)) -> _BatchT:
        keeps, restarts = pickling and pickling.array_file, placement.max_restarts
        transport.names_of = partial(pick, early_names[envs])
        names = row_names if envs == slice(None) else None
        return kind(
            transport,
            Blueprint(factory, recipes[envs], seeds[envs], keeps, restarts, isolates, names),
        )

    transport = placement.transport(recipes, workers, modules)
    try:
        batch = start(transport)
    except SubprocError as error:
        if placement.num_workers or verbatim or not transport.may_need_isolation(error):
            raise
        index = error.env_indices[0]
        try:  # one process tells a crowded env from a broken one, before we start `num` of them
            start(placement.transport(recipes[:1], 1), slice(index, index + 1)).close()
        except SubprocError:
            raise error from None
    else:
        with ExitStack() as on_interrupt:
            on_interrupt.callback(batch.close, hurry=True)
            if batch.num_workers > workers and batch.isolated_in_doubt:
                log.warning(_HOW_TO_GO_FASTER, num, batch.num_workers, workers)
            elif batch.num_workers > workers:
                log.info("some envs cannot share a process, so there are %d", batch.num_workers)
            on_interrupt.pop_all()
        return batch
    log.info("env %d cannot share a process, so each env gets its own", index)
    return start(placement.transport(recipes, num, modules))


def _names_before_building(
    recipes: list[Recipe], row_names: RowNames, *, is_one_row_each: bool
) -> list[str]:
    """For errors in constructors."""
    if row_names is not None and is_one_row_each:
        return checked_names(row_names, len(recipes))
    return [str(getattr(kwargs.get("id"), "id", "")) for _, kwargs in recipes]


def check_room(num: int, *, in_own_workers: bool = False) -> None:
    """For a front end that makes something for each env before it calls `launch`."""
    each = limits.LEAST_BYTES_PER_WORKER if in_own_workers else limits.CALLERS_BYTES_PER_ENV
    limits.check_memory(num * each, f"{num} envs")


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
