"""Start a batch, and see to it that it is closed."""

import atexit
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from gym3lite._engine import forked_recipes, limits
from gym3lite._engine.batch import Batch
from gym3lite._engine.buffers import Numbers, pick
from gym3lite._engine.descriptions import Description, describe
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.options import Placement
from gym3lite._engine.protocol import SETUP
from gym3lite._engine.recipes import Factory, Recipe, SingleEnvWrap, make_recipes, pickle_recipes
from gym3lite._engine.setup import Blueprint
from gym3lite._engine.shard import Shard
from gym3lite._engine.sharing import Obstacle
from gym3lite._engine.transport import Transport
from gym3lite._interrupts import log
from gym3lite._interrupts.closing import close_all
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFns, EnvKwargs, Pad, RowNames, Seed
from gym3lite._values.padding import Padding
from gym3lite._values.rows import checked_names
from gym3lite.errors import SubprocError

_BatchT = TypeVar("_BatchT", bound=Batch)

_unclosed: dict[Batch, int] = {}  # each with the process that made it


def launch(
    batch_class: type[_BatchT],
    num: int,
    env_fn: EnvFns,
    env_kwargs: EnvKwargs,
    placement: Placement,
    *,
    seed: Seed = None,
    render_mode: str | None = None,
    row_names: RowNames = None,
    pad: Pad = False,
    max_rows: int | None = 1,
    wrap: SingleEnvWrap | None = None,
) -> _BatchT:
    """Build and start a batch of `num` envs, each of at most `max_rows` rows.

    :param wrap: is applied to each env's adapter, and then only single envs are taken
    """
    num = arguments.whole_number(num, "num")
    placement.workers_for(num)
    limits.check_memory(num * placement.bytes_here_per_env(), f"{num} envs")
    seeds = arguments.row_seeds(seed, num)
    padding = Padding.of(pad)
    if row_names is not None:  # only built envs can tell whether they have more rows
        has_more = max_rows != 1 and arguments.is_list(row_names) and len(row_names) > num
        row_names = checked_names(row_names, len(row_names) if has_more else num)
    envs = Envs(num, env_fn, env_kwargs, placement, render_mode, max_rows, wrap, pad=padding.is_on)
    blueprint = Blueprint(
        envs.factory,
        [*envs.recipes],
        seeds,
        placement,
        render_mode=render_mode,
        row_names=row_names,
        pad=padding,
    )
    blueprint.seeds_count_up = seed is not None and not arguments.is_list(seed)
    return envs.start(batch_class, blueprint)


class Envs:
    """Recipes for some envs, made ready for the place where they will run."""

    def __init__(
        self,
        num: int,
        env_fn: EnvFns,
        env_kwargs: EnvKwargs,
        placement: Placement,
        render_mode: str | None = None,
        max_rows: int | None = 1,
        wrap: SingleEnvWrap | None = None,
        *,
        pad: bool = False,
    ) -> None:
        self._placement = placement
        packing = placement.packing()
        self.factory = Factory(render_mode, max_rows, wrap, placement.worker_init, packing, pad=pad)
        recipes = make_recipes(num, env_fn, env_kwargs, render_mode)
        self._restart_on = b""
        if isinstance(packing, Inheritance):
            self._restart_on = packing.add(placement.restart_on)
        elif packing and placement.restart_on:
            self._restart_on = packing.dumps(placement.restart_on, "restart_on must be picklable")
        self._ids = list(map(_id_of, recipes))
        self.recipes: list[object] = [*recipes]
        self._modules: list[str] = []
        self._array_file = None
        self._inheritance = None
        if isinstance(packing, Inheritance):
            self._inheritance = packing
            self.recipes[:] = forked_recipes.refer_to(recipes, packing)
        elif packing:
            self._array_file = packing.array_file
            self.recipes[:], self._modules = pickle_recipes(recipes, packing)

    def start(self, batch_class: type[_BatchT], blueprint: Blueprint) -> _BatchT:
        """Start a batch from a blueprint of the first envs, adding what the placement decides."""
        placement = self._placement
        row_names = blueprint.row_names
        blueprint.keeps = self._array_file
        blueprint.restart_on = self._restart_on
        num = len(blueprint.recipes)
        planned = placement.workers_for(num)
        transport = placement.transport(
            blueprint.recipes, planned, self._modules, self._inheritance
        )
        names = row_names if row_names and len(row_names) == num else self._ids
        transport.names_of = partial(pick, names)  # for errors in constructors
        batch = batch_class(transport, blueprint)
        try:
            if placement.use_subproc:
                _report_sharing(batch, planned)
        except BaseException:
            batch.close(hurry=True)
            raise
        return batch

    def survey(self, envs: Sequence[int]) -> list[Description]:
        """Build, describe and close each of these envs."""
        recipes = pick(self.recipes, envs)
        workers = min(len(envs), self._placement.num_workers or self._placement.default_workers())
        transport = self._placement.transport(recipes, workers, self._modules, self._inheritance)
        transport.names_of = partial(pick, pick(self._ids, envs))
        try:
            return _survey(transport, self.factory, recipes)
        except SubprocError as error:
            error.env_indices = pick(envs, error.env_indices)
            raise


def _survey(transport: Transport, factory: Factory, recipes: Sequence[object]) -> list[Description]:
    """Build, describe and close each env in turn. It closes the transport."""
    try:
        with transport.lock:
            functions = [
                partial(_survey_shard, factory, pick(recipes, slots), slots, shard)
                for shard, slots in enumerate(transport.row_map.shard_slots)
            ]
            calls = transport.call_each(SETUP, functions)
            transport.submit(calls)
            transport.wait()
            return transport.row_map.by_slot(map(transport.result, calls))
    finally:
        transport.close()


def _survey_shard(
    factory: Factory, recipes: list[object], indices: Numbers, worker_index: int, shard: Shard
) -> list[Description]:
    shard.set_up(factory, worker_index)
    descriptions: list[Description] = []
    for index, recipe in zip(indices, recipes, strict=True):
        slot = shard.build_slot(
            index, recipe, is_rebuild=True
        )  # a running env may write to its files
        shard.slots.append(slot)  # so that it is closed if describing it fails
        previous = descriptions[-1] if descriptions else None
        descriptions.append(describe(slot.env, factory, previous))
        shard.slots.pop().close()
    return descriptions


def _report_sharing(batch: Batch, planned_workers: int) -> None:
    """Log a hint if sharing might be faster, or warn if `num_workers` is known to do harm."""
    obstacles = {slot: obstacle for slot, obstacle in enumerate(batch.obstacles) if obstacle}
    num = len(batch.obstacles)
    if batch.num_workers > planned_workers:
        hint_at_sharing(obstacles.values(), num, batch.num_workers, planned_workers)
        return
    for slot, obstacle in obstacles.items():
        if obstacle.is_certain and batch.shares_a_worker(slot):
            name = obstacle.class_name
            log.warn(f"{name} needs a process to itself, but shares one: pass num_workers={num}")
            return


def hint_at_sharing(obstacles: Iterable[Obstacle], num: int, processes: int, planned: int) -> None:
    unknown = next((obstacle for obstacle in obstacles if not obstacle.is_certain), None)
    if unknown and unknown.held_object:
        log.warning(
            f"{num} envs run in {processes} processes, because env_fn holds {unknown.held_object}, "
            "which envs in one process would share. If they may, sharing is faster: "
            f"pass num_workers={planned}."
        )
    elif unknown:
        log.warning(
            f"{num} envs run in {processes} processes, because {unknown.class_name} is not "
            "known to be able to share one. If `gym3lite check` shows that it is, sharing is "
            "faster: put "
            '`"shares_process": True` in a `metadata` dict in the body of your outermost class, '
            f"or pass num_workers={planned}."
        )


def _id_of(recipe: Recipe) -> str:
    return str(getattr(recipe[1].get("id"), "id", ""))


def check_room(num: int, *, in_own_workers: bool = False) -> None:
    """Refuse too many envs early, for a front end that allocates per env before `launch`."""
    bytes_each = limits.LEAST_BYTES_PER_WORKER if in_own_workers else limits.CALLERS_BYTES_PER_ENV
    limits.check_memory(num * bytes_each, f"{num} envs")


# Closing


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
    # All are asked before any is waited for.
    close_all([*(batch.begin_close for batch in ours), *(batch.close for batch in ours)])
