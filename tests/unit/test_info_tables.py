"""Infos that travel as a table arrive as they left, as dicts and as gymnasium's columns."""

import marshal
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gym3lite._engine import info_tables
from gym3lite._engine.info_tables import OF_LAST_STEP, OF_RESET, OF_STEP
from gym3lite._values.results import StepResult
from gym3lite.interop._vector_infos import batch_infos, batch_step_infos

NUMBERS = [
    st.floats(),
    st.integers(-(2**63), 2**63),
    st.booleans(),
    st.floats().map(np.float64),
    st.floats(width=32).map(np.float32),
    st.integers(-9, 9).map(np.int64),
    st.integers(-9, 9).map(np.int32),
]
ARRAYS = [np.ones(2), np.arange(2, dtype="i1"), np.eye(2, dtype=bool), np.ones(1, "f2")]
PLAIN_KEYS = st.sampled_from(["a", "b", "é d"])
TABULAR = st.recursive(
    st.one_of(*NUMBERS, *NUMBERS, st.sampled_from(ARRAYS)),
    lambda values: st.dictionaries(PLAIN_KEYS, values, min_size=1, max_size=2),
    max_leaves=3,
)
OTHERS = ["text", None, {}, np.True_, np.ones(()), np.ones(0), np.ones(2, ">f4"), np.ones(200)]
KEYS = st.sampled_from(["a", "b", "", "_row", "final_obs", 1])


@st.composite
def steps(draw):
    """Each row's info, and for the rows that have ended, that of the reset."""
    usual = draw(st.dictionaries(PLAIN_KEYS, st.sampled_from(NUMBERS), max_size=3))
    kinds = [st.fixed_dictionaries(usual), st.dictionaries(PLAIN_KEYS, TABULAR, max_size=2)]
    if draw(st.booleans()):
        kinds.append(st.dictionaries(KEYS, st.sampled_from(OTHERS) | TABULAR, max_size=2))
    infos = draw(st.lists(st.one_of(kinds), min_size=1, max_size=6))
    return infos, draw(st.dictionaries(st.integers(0, len(infos) - 1), st.one_of(kinds)))


def exactly(value):
    if isinstance(value, dict):
        return {key: exactly(one) for key, one in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, [*map(exactly, value.flat)]
    return type(value), repr(value)


def sent(infos, reset_infos, rows):
    entries = [(OF_LAST_STEP if row in reset_infos else OF_STEP, row, infos[row]) for row in rows]
    entries += [(OF_RESET, row, reset_infos.get(row)) for row in rows]
    tables = {}
    others = info_tables.pack([entry for entry in entries if entry[2]], tables)
    return marshal.loads(marshal.dumps(tables)), *info_tables.as_dicts(others)[1:]


def in_order(infos):
    return [(row, [*exactly(info).items()]) for row, info in sorted(infos.items()) if info]


@given(steps())
def test_as_dicts(step):
    infos, reset_infos = step
    tables, *found = info_tables.join([sent(infos, reset_infos, range(len(infos)))])
    info_tables.unpack(tables, *found)
    assert [*map(in_order, found)] == [in_order(dict(enumerate(infos))), in_order(reset_infos)]


@settings(max_examples=400)
@given(steps(), st.data())
def test_as_columns(step, data):
    infos, reset_infos = step
    num = len(infos)
    rows = data.draw(st.permutations(range(num)))
    edges = sorted({0, num, *data.draw(st.lists(st.integers(0, num), max_size=3))})
    parts = [sent(infos, reset_infos, rows[start:stop]) for start, stop in pairwise(edges)]
    result = StepResult.without_endings((np.zeros(num), None, np.zeros(num)))
    result.final_obs = {row: np.full(2, row) for row in sorted(reset_infos)}
    tables, result.infos, result.reset_infos = info_tables.join(parts)
    if result.infos or result.reset_infos:
        info_tables.unpack(tables, result.infos, result.reset_infos)
    expected = dict(enumerate(infos))
    for row, reset_info in reset_infos.items():
        expected[row] = {"final_info": infos[row], "final_obs": np.full(2, row), **reset_info}
    found = batch_step_infos(result, tables, is_same_step=True)
    assert repr(exactly(found)) == repr(exactly(batch_infos(expected, num)))


def test_only_infos_with_more_than_numbers_stay_dicts():
    ending = {"x": 3.0, "episode": {"r": 1.0, "l": 2}}
    infos = [{"x": 1.0}, ending, {"x": "text"}, {"x": 2, "mask": np.ones(3)}, {"x": 2**64}]
    tables, others, _ = sent(infos, {1: {}}, range(5))
    assert (len(tables), list(others)) == (3, [2, 4])
