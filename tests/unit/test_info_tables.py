"""Infos that travel as a table arrive as they left, as dicts and as gymnasium's columns."""

import pickle
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gym3lite._engine import info_tables
from gym3lite.interop._vector_infos import batch_infos, batch_table

NUMBERS = [
    st.floats(),
    st.integers(-(2**63), 2**63),
    st.booleans(),
    st.floats().map(np.float64),
    st.floats(width=32).map(np.float32),
    st.integers(-9, 9).map(np.int64),
    st.integers(-9, 9).map(np.int32),
]
KEYS = st.sampled_from(["a", "b", "c", "é d", "", "final_obs", 1])
ANY_VALUE = st.one_of(*NUMBERS, st.sampled_from(["text", None, {"a": 1}, np.ones(2), np.True_]))


@st.composite
def batches(draw):
    usual = draw(st.dictionaries(KEYS, st.sampled_from(NUMBERS), min_size=1, max_size=3))
    usual = st.fixed_dictionaries(usual)
    info = st.one_of(usual, usual, st.dictionaries(KEYS, ANY_VALUE, max_size=2))
    return draw(st.lists(info, min_size=1, max_size=6))


def exactly(value):
    if isinstance(value, dict):
        return {key: exactly(one) for key, one in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, [*map(exactly, value.flat)]
    return type(value), repr(value)


def sent(infos, ended=None):
    return pickle.loads(pickle.dumps(info_tables.pack(infos, ended or bytes(len(infos)))))


@given(batches())
def test_as_dicts(infos):
    if isinstance(found := sent(infos), tuple):
        found = info_tables.unpack(found)
    assert [[*exactly(one).items()] for one in found] == [[*exactly(one).items()] for one in infos]


@settings(max_examples=300)
@given(batches(), st.data())
def test_as_columns(infos, data):
    num = len(infos)
    dealt = data.draw(st.permutations(range(num)))
    edges = sorted({0, num, *data.draw(st.lists(st.integers(0, num), max_size=3))})
    parts = [sent([infos[row] for row in dealt[a:b]]) for a, b in pairwise(edges)]
    for schema in {part[0] for part in parts if isinstance(part, tuple)}:
        others, table = info_tables.join(parts, schema, np.argsort(dealt).tolist())
        expected = batch_infos(dict(enumerate(infos)), num)
        assert [*exactly(batch_table(table, others)).items()] == [*exactly(expected).items()]


def test_only_the_unusual_infos_stay_dicts():
    ending = {"x": 3.0}
    assert sent([{"x": 1.0}, ending, {}, {"x": 2}, {"x": 2.0}], [0, 1, 0, 0, 0])[2] == {
        1: ending,
        2: {},
        3: {"x": 2},
    }
