"""The reference, with no gym3lite code. An interrupt or a kill leaves several worlds possible."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from envs import Mortal


class Ending(NamedTuple):
    terminated: bool
    truncated: bool
    final_ob: tuple
    restarted: bool


class Row(NamedTuple):
    """What one Mortal shows, and what it will do next."""

    ob: tuple
    rew: float = 0
    first: bool = True
    ending: Ending | None = None
    stats: tuple = (0, 0)  # the return and the length, of the ended episode if there is one
    lost: bool = False  # its worker has died, and no step has told that yet
    replaced: bool = False  # its next episode is that of a new env
    deaths: int = 0
    received: bool = False  # in a pool
    task: int = 0  # the number that its env was built with
    successor: int | None = None  # that of the env that is to replace it

    @property
    def waits(self):
        return bool(self.ending) and not self.first

    def reset(self, seed=None):
        task = self.task if self.successor is None else self.successor
        is_new = self.replaced or self.successor is not None
        ob = Mortal.start(
            (task, *self.ob[1:]), Mortal.RESTARTED if seed is None and is_new else seed
        )
        return Row(ob, deaths=self.deaths, task=task)

    def step(self, action, defers=False):
        if self.waits:
            return self.reset()
        if self.lost:
            ob = self.ob
            rew = 0
            ending = Ending(False, True, self.ob, restarted=True)
        else:
            ob, rew, terminated, truncated = Mortal.after(self.ob, action)
            ending = Ending(terminated, truncated, ob, False) if terminated or truncated else None
        total, length = (0, 0) if self.ending else self.stats
        row = self._replace(ob=ob, first=False, lost=False, received=False)
        row = row.reset() if ending and not defers else row
        return row._replace(rew=rew, ending=ending, stats=(total + rew, length + 1))

    def die(self):
        return self._replace(lost=True, replaced=True, deaths=self.deaths + 1)


class World(NamedTuple):
    rows: tuple
    saved: tuple = ()  # the rows at the last get_state()

    def change(self, indices, function):
        """Put `function(index, row)` in place of each of these rows."""
        rows = [function(at, row) if at in indices else row for at, row in enumerate(self.rows)]
        return self._replace(rows=tuple(rows))


class Call(NamedTuple):
    """One call, and what the model says of it.

    :param effect: the world after it
    :param read: turns its result into plain values
    :param expect: gives those values, from the world after it
    :param refusal: the class of the error that it raises in a world, or None
    :param accept: in place of `effect` and `expect`, for a call that has a choice
    """

    name: str
    make: Callable
    effect: Callable = lambda world: world
    read: Callable = lambda result: None
    expect: Callable = lambda world: None
    refusal: Callable = lambda world: None
    accept: Callable | None = None


class Worlds:
    """All that may be true."""

    def __init__(self, num):
        self.possible = {
            World(tuple(Row((index, 0, 0, -1, -1), task=index) for index in range(num)))
        }

    def any(self):
        return min(self.possible, key=repr)

    def interrupted(self, call):
        """It has happened for all rows or for none."""
        self.possible |= {call.effect(world) for world in self.possible if not call.refusal(world)}

    def returned(self, call, result):
        seen = call.read(result)
        allowed = [world for world in self.possible if not call.refusal(world)]
        if call.accept:
            after = set(filter(None, (call.accept(world, seen) for world in allowed)))
        else:
            after = {world for world in map(call.effect, allowed) if call.expect(world) == seen}
        assert after, f"{call.name} gave {seen}, and these were possible:\n{self}"
        self.possible = after

    def raised(self, call, error):
        after = {world for world in self.possible if isinstance(error, call.refusal(world) or ())}
        if not after:
            raise error
        self.possible = after

    def may_lose(self, rows, deaths, apart):
        """These rows' worker may die now, for the `deaths`th time.

        :param apart: whether one row may have finished a step that another has not
        """
        sizes = range(1, len(rows) + 1) if apart else [len(rows)]
        groups = [group for size in sizes for group in itertools.combinations(rows, size)]
        for group in groups:
            alive = [
                world
                for world in self.possible
                if all(world.rows[at].deaths < deaths for at in group)
            ]
            self.possible |= {world.change(group, lambda _, row: row.die()) for world in alive}

    def have_lost(self, rows, deaths):
        self.possible = {
            world for world in self.possible if all(world.rows[at].deaths == deaths for at in rows)
        }

    def __str__(self):
        return "\n\n".join("\n".join(map(str, world.rows)) for world in self.possible)
