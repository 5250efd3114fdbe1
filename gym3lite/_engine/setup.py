"""The requests that set up a shard, at the start and after a loss."""

import math
import pickle
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gym3lite._engine import info_tables, pickling, renewal
from gym3lite._engine.buffers import Layout, Numbers, first_in, pick
from gym3lite._engine.descriptions import Description, Factory
from gym3lite._engine.generators import CallersStreams, Seeds
from gym3lite._engine.membership import shifted
from gym3lite._engine.options import Placement
from gym3lite._engine.protocol import SETUP, Request
from gym3lite._engine.renewal import Care, Handover, derive_seed
from gym3lite._engine.row_groups import RowGroup
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import RowInfos
from gym3lite._engine.transport import ShardFunction, Transport
from gym3lite._interrupts import log
from gym3lite._values.aliases import Info
from gym3lite._values.padding import Padding
from gym3lite.errors import SubprocError


class CannotShareError(Exception):
    """Tells whoever set `must_share` to try again with fewer envs."""


@dataclass
class Blueprint:
    """All that it takes to build a batch's envs, and to build them again.

    :param recipes: one for each slot
    :param seeds: each slot's latest seed, from which its seed after a restart derives
    :param keeps: what the recipes refer to
    :param restart_on: the classes, pickled as the recipes are so that they are those of the envs
    :param must_share: an env that needs a process to itself raises CannotShareError
    :param row_names: in place of the envs' own
    :param seeds_count_up: they came from one int, so an Env of several rows takes several
    :param later_envs: those that will take over rows, and so must fit the spaces too
    """

    factory: Factory
    recipes: list[object]
    seeds: list[int | None]
    placement: Placement
    keeps: object = None
    render_mode: str | None = None
    restart_on: bytes = b""
    must_share: bool = False
    row_names: Sequence[str] | None = None
    pad: Padding = field(default_factory=Padding)
    seeds_count_up: bool = False
    later_envs: dict[int, Description] = field(default_factory=dict)


class ShardSetup:
    """Makes the requests that build and start each shard, and counts the restarts.

    :param seeds_generators: the workers' global generators follow from the slots' seeds, if those
        are given, and whatever the envs' constructors do to them
    """

    def __init__(
        self, transport: Transport, blueprint: Blueprint, *, seeds_generators: bool
    ) -> None:
        self._transport = transport
        self.blueprint = blueprint
        self._seeds_generators = seeds_generators
        self._streams = CallersStreams() if transport.is_remote else None
        self._starts: Counter[int] = Counter()  # of workers, by their first slot
        self.restarts_left = blueprint.placement.max_restarts
        self._restarts: Counter[int] = Counter()  # by slot
        self._replacements: Counter[int] = Counter()  # by slot, since it was last given a seed

    def build_all(self) -> list[Description]:
        """Build every env, and describe each. Those that may not share a shard get new ones."""
        transport, isolates = self._transport, self.blueprint.placement.isolates
        descriptions: dict[int, Description] = {}
        evicted: list[int] = []  # safe envs that had to leave their shard to one that is not
        planned = len(transport.row_map.shard_slots)
        settled: list[Numbers] = []
        if self.blueprint.placement.conventions.builds_first_env_alone:
            descriptions = self._run([self.build(0, [0])])[0]
            others = range(1, transport.row_map.num_slots)
            if isolates and descriptions[0].obstacle:
                settled.append([0])
                transport.regroup([[0], *self._shards_for(others, descriptions)])
        head_start = {} if settled else dict(descriptions)  # of the first shard
        while unsettled := transport.row_map.shard_slots[len(settled) :]:
            replies = self._run(
                self.build(
                    shard, [slot for slot in slots if slot not in head_start], isolates=isolates
                )
                for shard, slots in enumerate(unsettled, len(settled))
            )
            replies[0] = head_start | replies[0]
            head_start = {}
            new_shards: list[Numbers] = []
            for built in replies:
                descriptions |= built
            for slots, built in zip(unsettled, replies, strict=True):
                *earlier, last = built
                if isolates and built[last].obstacle:
                    if self.blueprint.must_share:
                        raise CannotShareError
                    settled.append([last])
                    evicted += earlier
                    new_shards += self._shards_for(slots[len(built) :], descriptions)
                else:
                    settled.append(slots)
            if evicted and not new_shards:
                share = len(evicted) / transport.row_map.num_slots
                parts = np.array_split(sorted(evicted), math.ceil(share * planned))
                new_shards = [part.tolist() for part in parts]
                evicted = []
            if new_shards:
                transport.regroup([*settled, *new_shards])
        return [descriptions[slot] for slot in range(len(descriptions))]

    def _run(self, builds: Iterable[Request]) -> list[dict[int, Description]]:
        calls = list(builds)
        self._transport.submit(calls)
        self._transport.wait()
        return list(map(self._transport.result, calls))

    def _shards_for(self, slots: Numbers, described: dict[int, Description]) -> list[Numbers]:
        """New shards for the slots that a worker has left unbuilt.

        They are probably like the env that stopped it, so each gets its own, unless its recipe has
        proved safe. But a padded batch is a mix, in which only envs of the same recipe are alike.
        """
        recipes = self.blueprint.recipes
        unsafe = {recipes[slot] for slot, env in described.items() if env.obstacle}
        safe = {
            recipes[slot] for slot in (slots if self.blueprint.pad.is_on else described)
        } - unsafe
        together = [slot for slot in slots if recipes[slot] in safe]
        alone: list[Numbers] = [[slot] for slot in sorted({*slots} - {*together})]
        return [*alone, together] if together else alone

    def build(
        self,
        shard: int,
        slots: Numbers,
        *,
        isolates: bool = False,
        handover: Handover | None = None,
    ) -> Request:
        blueprint = self.blueprint
        is_rebuild = bool(handover or any(self._restarts[slot] for slot in slots))
        build = partial(
            Shard.build,
            factory=blueprint.factory,
            recipes=[handover.lineage.recipe] if handover else pick(blueprint.recipes, slots),
            worker_index=shard,
            indices=slots,
            slots_in_batch=len(blueprint.recipes),
            generator_seeds=self._generator_seeds(slots, handover),
            isolates=isolates,
            seeds_again=self._seeds_generators or is_rebuild,
            care=Care(blueprint.restart_on, self.restarts_left, blueprint.placement.recycle_after),
            is_rebuild=is_rebuild,
        )
        request = self._transport.call(shard, SETUP, build)
        request.keeps += (blueprint.keeps,)
        return request

    def _generator_seeds(self, slots: Numbers, handover: Handover | None) -> list[Seeds]:
        if self._streams is None or not slots:  # in this process, the generators are the caller's
            return []
        first, entropies = slots[0], self._streams.entropies
        if handover:
            return [Seeds(handover.entropies, (first,))]
        if not self._seeds_generators:
            self._starts[first] += 1
            restarts = self._restarts[first]
            return [
                Seeds(entropies, (first, 0, restarts) if restarts else (first, self._starts[first]))
            ]
        slot_seeds = zip(slots, pick(self.blueprint.seeds, slots), strict=True)
        return [
            Seeds(entropies if seed is None else [seed] * 3, (slot, self._restarts[slot]))
            for slot, seed in slot_seeds
        ]

    def seeds_for_policy(self, slot: int) -> np.random.SeedSequence:
        """For the worker whose first slot this is. No env's seed gives the same stream."""
        seed = self.blueprint.seeds[slot]
        entropy = (self._streams or CallersStreams()).entropies[0] if seed is None else seed
        return np.random.SeedSequence(entropy, spawn_key=(slot, 2**31))

    def drop_recipes(self) -> None:
        self.blueprint.recipes, self.blueprint.keeps = [], None

    def start(self, shard: int, layout: Layout) -> Request:
        seeds = pick(self.blueprint.seeds, self._transport.row_map.shard_slots[shard])
        return self._start(shard, layout, seeds, [False] * len(seeds))

    def _start(
        self, shard: int, layout: Layout, seeds: list[int | None], lost: list[bool]
    ) -> Request:
        blueprint = self.blueprint
        start = partial(
            Shard.start,
            layout=layout,
            rows=self._transport.row_map.rows(shard),
            seeds=seeds,
            lost=lost,
            pad=blueprint.pad.is_on,
        )
        return self._transport.call(shard, SETUP, start)

    @property
    def has_seeds(self) -> bool:
        return None not in self.blueprint.seeds

    def note_seeds(self, seeds: list[int | None]) -> None:
        """These slots have been given new seeds, but for those with None."""
        for slot, seed in enumerate(seeds):
            if seed is not None:
                self.blueprint.seeds[slot] = seed
                self._replacements.pop(slot, None)

    def next_seed(self, slot: int) -> int | None:
        """For an env that replaces the one in this slot."""
        self._replacements[slot] += 1
        return derive_seed(self.blueprint.seeds[slot], 0, self._replacements[slot])

    def seeds_of(self, slot: int) -> Info:
        """All that the seeds of the slot's later envs follow from. States hold these keys."""
        return {
            "seed": self.blueprint.seeds[slot],
            "restarts": self._restarts[slot],
            "replacements": self._replacements[slot],
        }

    def restore_seeds(self, slot: int, saved: Info) -> None:
        self.blueprint.seeds[slot] = saved.get("seed")
        self._restarts[slot] = saved.get("restarts", 0)
        self._replacements[slot] = saved.get("replacements", 0)

    def change_recipe(self, slot: int, recipe: object) -> None:
        self.blueprint.recipes[slot] = recipe

    def restart(
        self,
        groups: list[RowGroup],
        error: SubprocError,
        layout: Layout,
        *,
        resets_deferred: bool,
        awaits_first_reset: bool,
    ) -> list[Request]:
        """Spend a restart on the shard of these groups. The new one gets their last results."""
        shard = groups[0].shard
        cause = self.spend_restart(error)
        last_results = {
            group.slot: (group.last_good, _infos_that_can_be_sent(group))
            for group in groups
            if group.last_good
        }
        # An env that was never reset has lost nothing. While some wait, `first` tells which.
        row_map = self._transport.row_map
        first = np.concatenate([first_in(copied) for copied, _ in last_results.values()])
        is_first = dict(zip(row_map.rows(shard), first.tolist(), strict=True))
        lost = [
            not awaits_first_reset or is_first[row_map.rows(shard, slot)[0]]
            for slot in row_map.shard_slots[shard]
        ]
        take_over = partial(Shard.take_over, cause=cause, last_results=last_results)
        return [
            *self.start_afresh(shard, layout, lost),
            *self._last_calls(shard, take_over, resets_deferred=resets_deferred),
        ]

    def start_afresh(
        self, shard: int, layout: Layout, lost: list[bool] | None = None
    ) -> list[Request]:
        """Build and start a lost shard's envs again, with new seeds."""
        slots = self._transport.row_map.shard_slots[shard]
        self._restarts.update(slots)
        seeds = [derive_seed(self.blueprint.seeds[slot], self._restarts[slot]) for slot in slots]
        return [
            self.build(shard, slots),
            self._start(shard, layout, seeds, lost or [False] * len(slots)),
        ]

    def spend_restart(self, error: SubprocError) -> str:
        """Count and log it, and return its cause."""
        self.restarts_left -= 1
        most = self.blueprint.placement.max_restarts
        cause = str(shifted(error, self._transport.membership.first_row)).partition("\n")[0]
        log.warning("restart %d of %d: %s", most - self.restarts_left, most, cause)
        return cause

    def recycle(
        self, shard: int, handover: Handover, layout: Layout, *, resets_deferred: bool
    ) -> list[Request]:
        arrive = partial(renewal.arrive, handover=handover)
        return [
            self.build(shard, self._transport.row_map.shard_slots[shard], handover=handover),
            self._start(shard, layout, [None], [False]),
            *self._last_calls(shard, arrive, resets_deferred=resets_deferred),
        ]

    def _last_calls(
        self, shard: int, last: ShardFunction, *, resets_deferred: bool
    ) -> list[Request]:
        defer: ShardFunction = partial(Shard.defer_resets, enabled=True)
        functions = [defer, last] if resets_deferred else [last]
        return [self._transport.call(shard, SETUP, function) for function in functions]


def _infos_that_can_be_sent(group: RowGroup) -> RowInfos:
    """The user may never ask for these, so a bad one must not stop the restart."""
    try:
        tables, infos, reset_infos = info_tables.join([group.load_infos()])
        info_tables.unpack(tables, infos, reset_infos)
        pickle.loads(pickling.dumps((infos, reset_infos)))
    except Exception:
        infos, reset_infos = {}, {}
    rows = group.row_numbers
    by_place = {place: reset_infos[row] for place, row in enumerate(rows) if row in reset_infos}
    return [infos.get(row, {}) for row in rows], by_place
