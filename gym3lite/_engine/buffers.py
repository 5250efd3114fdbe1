"""The arrays of a batch, in one block of memory, and where each row lives."""

import math
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeAlias, TypeVar

import numpy as np

from gym3lite._engine import limits
from gym3lite._engine.protocol import WHOLE_SHARD
from gym3lite._values.aliases import Array
from gym3lite._values.leaves import Leaf, Tree, read_rows, write_rows
from gym3lite._values.results import StepResult
from gym3lite.types import Discrete, Real, TensorType, ValType

ALL_ROWS = slice(None)
_CACHE_LINE = 64
# The columns of `Buffers.flags`. They are one array, so that one store clears them before a step.
FIRST, TERMINATED, TRUNCATED, HAS_FINAL_OB = range(4)
_BOOL = Discrete(2, "bool")
_DTYPE_NUMBERS = {
    np.dtype(name): number
    for number, name in enumerate("? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
}
# The arrays that make up a step's result, apart from the final observations.
_RESULTS = "flags", "rew", "alive", "task", "ob"

Numbers: TypeAlias = Sequence[int]  # of slots or of rows, in increasing order
Index: TypeAlias = slice | Array
# A copy of some rows: their part of each result array, the places among them that have a final
# observation, and those final observations.
RowsCopy: TypeAlias = tuple[list[Array], list[int], list[Array]]
_T = TypeVar("_T")


class Layout:
    """Which arrays a batch has, and where. Raises MemoryError if the machine cannot hold them.

    :param takes_any_dtype: make room for GivenActions, if an action is one array
    :ivar step_size: the bytes that one step of all rows takes to record
    """

    def __init__(
        self,
        ob_space: ValType,
        ac_space: ValType,
        num: int,
        rew_dtype: str = "float32",
        rew_shape: tuple[int, ...] = (),
        *,
        takes_any_dtype: bool = False,
        must_fit_here: bool = True,
    ) -> None:
        self.num = num
        self._takes_any_dtype = takes_any_dtype
        self.ob = Tree(ob_space, "ob")
        self.ac = Tree(ac_space, "ac")
        self.rew = Leaf(TensorType(Real(rew_dtype), rew_shape), "reward")
        self.first = Leaf(TensorType(_BOOL, ()), "first")
        self.groups = {
            "rew": [self.rew],
            "flags": [Leaf(TensorType(_BOOL, (4,)), "flags")],
            "alive": [Leaf(TensorType(_BOOL, ()), "alive")],
            "task": [Leaf(TensorType(Discrete(2**31), ()), "task")],
            "ob": self.ob.leaves,
            "final_ob": self.ob.leaves,
            "ac": self.ac.leaves,
        }
        if takes_any_dtype and self.ac.is_leaf and not self.ac.leaves[0].opaque:
            widest = TensorType(Real("float64"), self.ac.leaves[0].shape)
            self.groups["given_ac"] = [Leaf(widest, "ac"), Leaf(TensorType(Discrete(256), ()), "")]
        sizes = {name: list(map(self._size_of, leaves)) for name, leaves in self.groups.items()}
        self.step_size = sum(sum(sizes[name]) for name in ("rew", "flags", "alive", "ob", "ac"))
        lines = (math.ceil(size / _CACHE_LINE) for group in sizes.values() for size in group)
        *self.offsets, self.size = (_CACHE_LINE * count for count in accumulate(lines, initial=0))
        if must_fit_here:
            limits.check_memory(self.size, f"the observations and actions of {num} envs")

    def _size_of(self, leaf: Leaf) -> int:
        return 0 if leaf.opaque else self.num * math.prod(leaf.shape) * leaf.dtype.itemsize

    def with_rows(self, num: int) -> "Layout":
        spaces = self.ob.type, self.ac.type
        rew = self.rew.dtype.name, self.rew.shape
        return Layout(*spaces, num, *rew, takes_any_dtype=self._takes_any_dtype)

    def __reduce__(self) -> tuple[object, ...]:
        # Unpickled dtypes are copies, and the fast paths compare dtypes by identity.
        rebuild = partial(
            Layout,
            takes_any_dtype=self._takes_any_dtype,
            must_fit_here=False,  # another machine holds only some rows
        )
        return rebuild, (self.ob.type, self.ac.type, self.num, self.rew.dtype.name, self.rew.shape)


class GivenActions:
    """Room for a batch of actions of any dtype, for envs that must get them as the user gave them.

    :param dtype_number: its first entry tells which dtype `room` holds now
    """

    def __init__(self, room: Array, dtype_number: Array) -> None:
        self._shape = room.shape
        self._views = [np.ndarray(room.shape, dtype, room) for dtype in _DTYPE_NUMBERS]
        self._dtype_number = dtype_number.data

    def write(self, actions: object) -> bool:
        """Return False if they are not an array of numbers, of the batch's shape."""
        if type(actions) is not np.ndarray or actions.shape != self._shape:
            return False
        number = _DTYPE_NUMBERS.get(actions.dtype)
        if number is None:
            return False
        self._views[number][...] = actions
        self._dtype_number[0] = number
        return True

    def read(self, rows: Index) -> Array:
        return self._views[self._dtype_number[0]][rows].copy()


class Buffers:
    """One side's view of a batch's step result and actions, in `memory` or in memory of its own.

    :param is_pickled: which arrays are not shared with the other side, and so go into messages
    :ivar ob, final_ob, ac: an array for each leaf. A row of `final_ob` counts only if flagged.
    :ivar task: the caller's number for the env or episode that a row has gone on to, or 0
    """

    def __init__(
        self, layout: Layout, memory: mmap.mmap | None, is_pickled: Callable[[Leaf], bool]
    ) -> None:
        self.layout = layout
        block = np.zeros(layout.size, np.uint8) if memory is None else np.frombuffer(memory, "u1")
        offsets = iter(layout.offsets)
        arrays: dict[str, list[Array]] = {name: [] for name in layout.groups}
        pickled: dict[str, list[Array]] = {name: [] for name in layout.groups}
        for name, leaves in layout.groups.items():
            for leaf, offset in zip(leaves, offsets, strict=False):
                if leaf.opaque:
                    array: Array = np.empty(layout.num, object)
                else:
                    array = np.ndarray((layout.num, *leaf.shape), leaf.dtype, block, offset)
                arrays[name].append(array)
                if is_pickled(leaf):
                    pickled[name].append(array)

        (self.rew,) = arrays["rew"]
        (self.flags,) = arrays["flags"]
        (self.alive,) = arrays["alive"]
        (self.task,) = arrays["task"]
        self.first, self.terminated, self.truncated, self.has_final_ob = self.flags.T
        self.ob = arrays["ob"]
        self.final_ob = arrays["final_ob"]
        self.ac = arrays["ac"]
        self._results = [array for name in _RESULTS for array in arrays[name]]
        self.pickled_results = [array for name in _RESULTS for array in pickled[name]]
        self._pickled_final_ob = pickled["final_ob"]
        self.pickled_actions = pickled["ac"]
        is_given = "given_ac" in arrays and not self.pickled_actions
        self.given_ac = GivenActions(*arrays["given_ac"]) if is_given else None
        self._row_numbers = np.arange(layout.num)
        if memory is None:
            self.alive[:] = True

    def read(self, rows: Index, ob: object = None) -> StepResult:
        """A copy of the result of these rows, without infos. In the copy, rows count from 0.

        :param ob: their observations, which are the costly part, if the caller wants them
        """
        if rows is ALL_ROWS:
            return self.read_all(ob)
        flags = self.flags[rows].T.copy()
        final_obs = {}
        if places := flags[HAS_FINAL_OB].nonzero()[0].tolist():
            numbers = self._row_numbers[rows][places].tolist()
            final_obs = dict(zip(places, self.layout.ob.take_each(self.final_ob, numbers)))  # noqa: B905
        rew = self.rew[rows].copy()
        alive = self.alive[rows].copy()
        return StepResult(
            rew, ob, flags[FIRST], flags[TERMINATED], flags[TRUNCATED], alive, final_obs, {}, {}
        )

    def read_all(self, ob: object) -> StepResult:
        """A quicker `read`, which each step of a drop-in calls."""
        final_obs = {}
        if rows := self.has_final_ob.nonzero()[0].tolist():
            final_obs = dict(zip(rows, self.layout.ob.take_each(self.final_ob, rows)))  # noqa: B905
        return StepResult(
            self.rew.copy(),
            ob,
            self.first.copy(),
            self.terminated.copy(),
            self.truncated.copy(),
            self.alive.copy(),
            final_obs,
            {},
            {},
        )

    def copy_rows(self, rows: Index, *, only_pickled: bool) -> RowsCopy:
        results, final_ob = self._arrays(only_pickled=only_pickled)
        places = self.has_final_ob[rows].nonzero()[0].tolist()
        finals = read_rows(final_ob, self._row_numbers[rows][places]) if places else []
        return read_rows(results, rows), places, finals

    def paste_rows(self, rows: Index, copied: RowsCopy, *, only_pickled: bool) -> None:
        results, final_ob = self._arrays(only_pickled=only_pickled)
        values, places, finals = copied
        write_rows(results, rows, values)
        if places:
            write_rows(final_ob, self._row_numbers[rows][places], finals)

    def _arrays(self, *, only_pickled: bool) -> tuple[list[Array], list[Array]]:
        if only_pickled:
            return self.pickled_results, self._pickled_final_ob
        return self._results, self.final_ob


def first_in(copied: RowsCopy) -> Array:
    """The `first` flags in a copy that was made with `only_pickled=False`."""
    return copied[0][_RESULTS.index("flags")][:, FIRST]


def is_opaque(leaf: Leaf) -> bool:
    return leaf.opaque


class RowMap:
    """Each shard has some slots, each slot holds one env, and each env fills some rows.

    Only a built env can tell how many rows it has. Until then, each slot counts as one.
    """

    def __init__(self, shard_slots: list[Numbers]) -> None:
        self.shard_slots = shard_slots
        self.num_slots = sum(map(len, shard_slots))
        self._first_rows: Numbers = range(self.num_slots + 1)

    def set_sizes(self, rows_per_slot: Iterable[int]) -> None:
        self._first_rows = [0, *accumulate(rows_per_slot)]

    @property
    def num_rows(self) -> int:
        return self._first_rows[-1]

    def of_each_slot(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self._first_rows)]

    def rows(self, shard: int, slot: int = WHOLE_SHARD) -> Numbers:
        """The rows of a slot or, for any negative slot number, of the whole shard."""
        return self.rows_of(self.shard_slots[shard] if slot < 0 else [slot])

    def rows_of(self, slots: Numbers) -> Numbers:
        first = self._first_rows
        if _has_no_gaps(slots):
            return range(first[slots[0]], first[slots[-1] + 1])
        return [row for slot in slots for row in range(first[slot], first[slot + 1])]

    def by_slot(self, per_shard: Iterable[Iterable[_T]]) -> list[_T]:
        """Join lists that have an entry for each slot of their shard."""
        entries: dict[int, _T] = {}
        for slots, shard_entries in zip(self.shard_slots, per_shard, strict=True):
            entries.update(zip(slots, shard_entries, strict=True))
        return [entries[slot] for slot in range(self.num_slots)]


def as_index(rows: Numbers) -> Index:
    return slice(rows[0], rows[-1] + 1) if _has_no_gaps(rows) else np.array(rows)


def pick(values: Sequence[_T] | Mapping[int, _T], numbers: Numbers) -> list[_T]:
    return [values[number] for number in numbers]


def _has_no_gaps(numbers: Numbers) -> bool:
    return numbers[-1] - numbers[0] == len(numbers) - 1
