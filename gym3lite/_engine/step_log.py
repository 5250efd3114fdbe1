"""Record the steps of a `collect`: in each worker a segment at a time, and then in the caller."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine.buffers import ALL_ROWS, Index, Layout
from gym3lite._engine.shard import Shard
from gym3lite._values.aliases import Array
from gym3lite._values.leaves import read_rows, without_gradient
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, why_not


class Columns(NamedTuple):
    """Arrays shaped (steps, rows, ...). `ob` and `ac` have one for each leaf."""

    ob: list[Array]
    ac: list[Array]
    rew: Array
    terminated: Array
    truncated: Array
    alive: Array

    @classmethod
    def empty(cls, layout: Layout, steps: int, rows: int) -> "Columns":
        shape = steps, rows
        ob, ac, (rew,) = (
            [np.empty(shape + leaf.shape, leaf.dtype) for leaf in layout.groups[name]]
            for name in ("ob", "ac", "rew")
        )
        return cls(ob, ac, rew, np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape, bool))

    def arrays(self) -> list[Array]:
        return [*self.ob, *self.ac, self.rew, self.terminated, self.truncated, self.alive]

    def until(self, steps: int) -> "Columns":
        ob, ac = ([leaf[:steps] for leaf in leaves] for leaves in (self.ob, self.ac))
        return Columns(ob, ac, *(array[:steps] for array in self[2:]))


class Segment(NamedTuple):
    """Some consecutive steps of one shard's rows, from the call's step `start`.

    :param final_ob, episode_returns: for each step that ended an episode, as `np.nonzero` has them
    :param infos: for each key, the time, the row and the value wherever it was present
    """

    start: int
    columns: Columns
    extras: dict[str, Array]
    final_ob: list[Array]
    episode_returns: Array
    infos: dict[str, list[tuple[int, int, object]]]
    next_ob: list[Array]

    @property
    def stop(self) -> int:
        return self.start + len(self.columns.rew)


class Extras:
    """The arrays that a policy fills, whose names and shapes its first step decides."""

    def __init__(self, steps: int, rows: int) -> None:
        self._shape = steps, rows
        self.arrays: dict[str, Array] = {}
        self._is_empty = True

    def write(self, times: slice, rows: Index, parts: Mapping[str, Array]) -> None:
        if self._is_empty:
            self._is_empty = False
            for name, part in parts.items():
                self.arrays[name] = np.empty(self._shape + part.shape[2:], part.dtype)
        if parts.keys() != self.arrays.keys():
            keys = f"{list(parts)} and {list(self.arrays)}"
            raise ValueError(f"extras must always have the same keys, but had {keys}")
        for name, part in parts.items():
            array = self.arrays[name]
            if part.shape[2:] != array.shape[2:]:
                shapes = f"{part.shape[2:]} and {array.shape[2:]}"
                raise ValueError(f"extras[{name!r}] has entries of shape {shapes}")
            if part.dtype != array.dtype:
                wider = np.result_type(part, array)
                with np.errstate(all="ignore"):  # of the entries that are not yet written
                    array = self.arrays[name] = array.astype(wider, copy=False)
            array[times, rows] = part


def _as_array(value: object) -> Array:
    array = np.asarray(without_gradient(value))
    return array.astype(object) if array.dtype.kind in "SU" else array


class StepLog:
    """Copies each step out of a shard's rows. It is plain data, since it may change processes.

    :param returns: each row's so far, which this keeps up to date
    :ivar time: the step under way, counted from `start`
    """

    def __init__(
        self, shard: Shard, start: int, steps: int, returns: Array, info_keys: Sequence[str]
    ) -> None:
        self._start = start
        self._returns = returns
        self.steps = steps
        self.time = 0
        self._columns = Columns.empty(shard.buffers.layout, steps, len(returns))
        self._extras = Extras(steps, len(returns))
        self._infos: dict[str, list[tuple[int, int, object]]] = {key: [] for key in info_keys}
        self._has_envs = any(isinstance(slot.env, Env) for slot in shard.slots)
        self._final_obs: list[object] = []
        self._episode_returns: list[object] = []

    def record_ob(self, shard: Shard) -> None:
        for recorded, current in zip(self._columns.ob, shard.buffers.ob):  # noqa: B905
            recorded[self.time] = current[shard.rows]
        if self._has_envs:  # only those can be games
            self._columns.alive[self.time] = shard.buffers.alive[shard.rows]

    def record_ac(self, shard: Shard) -> None:
        for recorded, current in zip(self._columns.ac, shard.buffers.ac):  # noqa: B905
            recorded[self.time] = current[shard.rows]

    def record_extras(self, extras: Mapping[str, object]) -> None:
        parts = {name: _as_array(value)[None] for name, value in extras.items()}
        for name, part in parts.items():
            if part.shape[1:2] != (len(self._returns),):
                raise ValueError(
                    f"extras[{name!r}] has shape {part.shape[1:]}, but needs an entry for each of "
                    f"this call's {len(self._returns)} rows"
                )
        self._extras.write(slice(self.time, self.time + 1), ALL_ROWS, parts)

    def record_step(self, shard: Shard) -> None:
        buffers = shard.buffers
        time = self.time
        self._columns.rew[time] = rew = buffers.rew[shard.rows]
        self._returns += rew
        if starting := buffers.first[shard.rows].nonzero()[0].tolist():
            self._end_episodes(shard, [row for row in starting if self._columns.alive[time, row]])
            for row in starting:
                self._returns[row] = 0.0
        if self._infos:
            self._record_infos(shard)
        self.time += 1

    def _record_infos(self, shard: Shard) -> None:
        infos = (info for slot in shard.slots for info in slot.infos()[0])
        for row, info in enumerate(infos):
            for key, entries in self._infos.items():
                if key in info:
                    entries.append((self.time, row, info[key]))

    def _end_episodes(self, shard: Shard, rows: list[int]) -> None:
        def earlier_ob(row: int) -> object:
            return shard.buffers.layout.ob.take([leaf[self.time] for leaf in self._columns.ob], row)

        def refusal() -> str:
            envs = (slot.env for slot in shard.slots if isinstance(slot.env, Env))
            return next(filter(None, (why_not(env, Ability.FINAL_OB) for env in envs)), "")

        result = shard.buffers.read(shard.rows)
        result.fill_in_endings(rows, earlier_ob, refusal)
        for row in rows:
            self._columns.terminated[self.time, row] = result.terminated[row]
            self._columns.truncated[self.time, row] = result.truncated[row]
            self._final_obs.append(result.final_obs[row])
            self._episode_returns.append(self._returns[row].copy())

    def finish(self, shard: Shard) -> Segment:
        """The steps that have been taken."""
        return Segment(
            self._start,
            self._columns.until(self.time),
            {name: array[: self.time] for name, array in self._extras.arrays.items()},
            shard.buffers.layout.ob.stack(self._final_obs),
            np.array(self._episode_returns, float).reshape(-1, *self._returns.shape[1:]),
            self._infos,
            read_rows(shard.buffers.ob, shard.rows),
        )


class JoinedSteps:
    """Takes in segments as they come, so that no step is held twice for long."""

    def __init__(self, layout: Layout, steps: int, info_keys: Sequence[str]) -> None:
        self._layout = layout
        self._shape = steps, layout.num
        self.columns = Columns.empty(layout, *self._shape)
        self.extras = Extras(*self._shape)
        self.next_ob = layout.ob.empty(layout.num)
        self._infos: dict[str, list[tuple[int, int, object]]] = {key: [] for key in info_keys}
        self._endings: list[tuple[Array, list[Array]]] = []  # each with the numbers of its steps

    def take(self, segment: Segment, rows: Index) -> None:
        times = slice(segment.start, segment.stop)
        if segment.columns.rew.shape[:2] == self._shape:
            self.columns = segment.columns
            self.extras.arrays = segment.extras
        elif segment.stop > segment.start:
            for whole, part in zip(self.columns.arrays(), segment.columns.arrays(), strict=True):
                whole[times, rows] = part
            self.extras.write(times, rows, segment.extras)
        for whole, part in zip(self.next_ob, segment.next_ob, strict=True):
            whole[rows] = part
        numbers = np.arange(self._layout.num)[rows]
        for key, entries in segment.infos.items():
            self._infos[key] += [
                (segment.start + time, numbers[row], value) for time, row, value in entries
            ]
        when, where = np.nonzero(segment.columns.terminated | segment.columns.truncated)
        steps = (segment.start + when) * self._layout.num + numbers[where]
        self._endings.append((steps, [segment.episode_returns, *segment.final_ob]))

    def endings(self) -> tuple[Array, list[Array]]:
        """The returns and the final observations. Call this once."""
        if len(self._endings) == 1:
            returns, *final_ob = self._endings.pop()[1]
            return returns, final_ob
        in_order = np.flatnonzero(self.columns.terminated | self.columns.truncated)
        returns = np.empty((len(in_order), *self._layout.rew.shape))
        final_ob = self._layout.ob.empty(len(in_order))
        while self._endings:
            steps, parts = self._endings.pop()
            for whole, part in zip([returns, *final_ob], parts, strict=True):
                whole[in_order.searchsorted(steps)] = part
        return returns, final_ob

    def infos(self) -> dict[str, Array]:
        """As a gymnasium vector env has them: under "_key" is where "key" was present."""
        infos = {}
        for key, entries in self._infos.items():
            values = infos[key] = _room_for((value for *_, value in entries), self._shape)
            is_present = infos[f"_{key}"] = np.zeros(self._shape, bool)
            for time, row, value in entries:
                values[time, row] = value
                is_present[time, row] = True
        return infos


def _room_for(values: Iterable[Any], shape: tuple[int, int]) -> Array:
    """Zeros, if these are all numbers or arrays of one shape. Otherwise None."""
    kinds = set()
    for value in values:
        if not isinstance(value, int | float | np.generic | np.ndarray):
            return np.full(shape, None)
        array = np.asarray(value)
        kinds.add((array.shape, array.dtype))
    shapes, dtypes = zip(*kinds or [((), np.dtype(float))], strict=True)
    if len({*shapes}) > 1 or any(dtype.kind not in "biuf" for dtype in dtypes):
        return np.full(shape, None)
    return np.zeros(shape + shapes[0], np.result_type(*dtypes))
