import copy
import pickle

import numpy as np
import pytest
from envs import Echo
from gymnasium import spaces
from helpers import assert_same, needs, row
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gym3lite
from gym3lite import space_to_type, type_to_space, types, types_np, types_th
from gym3lite.types import DictType, Discrete, Real, TensorType, TupleType

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64", "longdouble"]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    dtype, shape = np.dtype(draw(st.sampled_from([*INTEGERS, *FLOATS, "bool"]))), draw(shapes)
    if dtype.kind == "f":
        lows, highs = [-np.inf, -100.5, 0], [0.25, 7, np.inf]
    elif dtype.kind == "b":
        lows, highs = [0], [1]
    else:
        lows, highs = [np.iinfo(dtype).min, 0, 3], [3, 100, np.iinfo(dtype).max]
    size = int(np.prod(shape))
    low, high = (
        np.array(draw(st.lists(st.sampled_from(pool), min_size=size, max_size=size)), dtype)
        for pool in (lows, highs)
    )
    return spaces.Box(low.reshape(shape), high.reshape(shape), shape, dtype.type)


@st.composite
def multi_discretes(draw):
    rng, shape = np.random.default_rng(draw(st.integers(0, 99))), draw(shapes.filter(len))
    dtype = draw(st.sampled_from(INTEGERS))
    return spaces.MultiDiscrete(rng.integers(1, 9, shape), dtype, start=rng.integers(0, 5, shape))


class Custom(spaces.Space):
    def sample(self):
        return {"nested": [int(self.np_random.integers(9))]}

    def contains(self, value):
        return "nested" in value


leaves = st.one_of(
    boxes(),
    multi_discretes(),
    st.builds(spaces.Discrete, st.integers(1, 2**40), start=st.integers(-9, 9)),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(len)),
    st.sampled_from(
        [
            spaces.Text(6),
            spaces.Sequence(spaces.Discrete(3)),
            spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
            spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
            spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
            Custom(),
        ]
    ),
)
keys = st.sampled_from(["z", "a", "self", "two words", 3])
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(keys, inner, min_size=1).map(lambda one: spaces.Dict(list(one.items())))
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(any_space)
def test_space_round_trip_is_equal_and_samples_fit(space):
    vt = space_to_type(space)
    back = type_to_space(vt)
    assert back == space
    assert repr(back) == repr(space)  # key order and exact bounds
    assert pickle.loads(pickle.dumps(vt)) == vt
    for rng in np.random.default_rng(0), np.random.RandomState(0):
        batch = types_np.sample(vt, (2,), rng)
        value = types.multimap(as_member, vt, batch)
        assert space.contains(value)


def as_member(leaf, batch):
    return batch[1] if batch.dtype == object or leaf.origin == "Discrete" else np.array(batch[1])


@settings(max_examples=10, phases=[Phase.generate])  # shrinking would start hundreds of workers
@given(st.lists(any_space, min_size=8, max_size=8).map(spaces.Tuple))
@pytest.mark.slow
def test_values_cross_a_worker_unchanged(space):
    with gym3lite.vectorize_gym(3, Echo, {"space": space}, num_workers=2) as env:
        ac = types_np.sample(env.ac_space, (3,), np.random.default_rng(0))
        env.act(ac)
        assert_same(env.observe()[1], ac)
        env.act(ac)
        for index, info in enumerate(env.get_info()):
            assert_same(info["action"], row(ac, index))
            assert_same(info["final_ob"], row(ac, index))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_extreme_values_keep_every_bit(dtype):
    limits = (np.iinfo if dtype in INTEGERS else np.finfo)(dtype)
    values = np.array([limits.min, limits.max], dtype)
    space = spaces.Box(np.full(2, values[0]), np.full(2, values[1]), dtype=values.dtype.type)
    with gym3lite.vectorize_gym(1, Echo, {"space": space}, use_subproc=False) as env:
        for ac in values[None], [values.tolist()]:
            env.act(ac)
            assert_same(env.get_info()[0]["action"], values)


def test_an_unbounded_integer_box_stays_unbounded():
    back = type_to_space(space_to_type(spaces.Box(-np.inf, 5, (2,), np.int32)))
    assert (back.is_bounded("below"), back.is_bounded("above")) == (False, True)


def test_equality_and_text_are_as_in_gym3():
    assert space_to_type(spaces.Discrete(2)) == types.discrete_scalar(2)
    assert space_to_type(spaces.Box(-1, 1, (4,))) == TensorType(Real(), (4,))
    assert Real(low=0, high=1) != Real(low=0, high=2)
    assert Discrete(3) != Discrete(3, start=1) != Discrete(3, "int8", start=1)
    vt = DictType(a=types.discrete_scalar(3), b=TensorType(Real(), (2, 1)))
    assert str(vt) == "Dict(a=D3[], b=R[2,1])"
    assert (len(vt), "a" in vt, vt["b"].size, vt["b"].ndim) == (2, True, 2, 2)
    assert copy.deepcopy(vt) == vt


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Discrete(0), "at least 1"),
        (lambda: Discrete(2.5), "whole"),
        (lambda: Discrete(257, "uint8"), "do not fit"),
        (lambda: Discrete(2, "float32"), "integer"),
        (lambda: Real("int8"), "floating"),
        (lambda: Real(low=1, high=0), "exceed"),
        (lambda: TensorType(Real(), [2]), "tuple"),
        (lambda: TensorType(Discrete([2, 3]), (3,)), "do not match"),
        (lambda: DictType(a=3), "ValType"),
        (lambda: types.multimap(max, {"a": 1}, {"b": 1}), "keys"),
        (lambda: types_np.concat([]), "at least one"),
    ],
)
def test_bad_types_are_refused(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


NESTED = DictType(z=TupleType(types.discrete_scalar(3)), a=TensorType(Real(low=2, high=3), (2,)))


def test_tree_functions():
    batch = types_np.sample(NESTED, (4,), np.random.default_rng(0))
    assert list(batch) == ["z", "a"]
    assert list(types.multimap(len, batch).items()) == [("a", 4), ("z", (4,))]
    parts = types_np.split(batch, [1, 4])
    assert [len(part["a"]) for part in parts] == [1, 3]
    assert_same(types_np.concat(parts), batch)
    assert_same(types_np.stack([row(batch, index) for index in range(4)]), batch)
    assert_same(
        types_np.zeros(NESTED, (1,)), {"z": (np.zeros(1, int),), "a": np.zeros((1, 2), "f")}
    )


@needs("torch")
def test_torch_tree_functions():
    import torch

    batch, again = (types_th.sample(NESTED, (4,), torch.Generator().manual_seed(0)) for _ in "12")
    assert torch.equal(batch["a"], again["a"])
    assert ((batch["a"] >= 2) & (batch["a"] <= 3)).all()
    assert torch.equal(types_th.concat(types_th.split(batch, [1, 4]))["z"][0], batch["z"][0])
    assert types_th.stack([batch, batch], dim=1)["a"].shape == (4, 2, 2)
    assert types_th.zeros(NESTED, (1,))["z"][0].dtype == torch.int64
