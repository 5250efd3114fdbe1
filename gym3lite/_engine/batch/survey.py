"""Learn what some envs are like, in shards that keep none of them."""

from collections.abc import Sequence
from functools import partial

from gym3lite._engine.building import Description, Factory, describe
from gym3lite._engine.process_state import Sharing
from gym3lite._engine.protocol import SETUP
from gym3lite._engine.row_map import Numbers, pick
from gym3lite._engine.shard import Shard
from gym3lite._engine.transports.base import Transport


def survey(
    transport: Transport, factory: Factory, recipes: Sequence[object]
) -> list[tuple[Description, Sharing]]:
    """Build, describe and close each env in turn. It closes the transport."""
    try:
        with transport.lock:
            functions = [
                partial(
                    _survey, factory, pick(recipes, slots), slots, transport.worker_index(shard)
                )
                for shard, slots in enumerate(transport.row_map.shard_slots)
            ]
            transport.submit(calls := transport.call_each(SETUP, functions))
            transport.wait()
            return transport.row_map.by_slot(map(transport.result, calls))
    finally:
        transport.close()


def _survey(
    factory: Factory, recipes: list[object], indices: Numbers, worker_index: int, shard: Shard
) -> list[tuple[Description, Sharing]]:
    shard.set_up(factory, worker_index)
    found: list[tuple[Description, Sharing]] = []
    for index, recipe in zip(indices, recipes, strict=True):
        shard.slots.append(slot := shard.build_slot(index, recipe))
        found.append(
            (describe(slot.env, found[-1][0] if found else None), factory.sharing(slot.env))
        )
        shard.slots.pop().close()
    return found
