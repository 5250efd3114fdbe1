"""`ob_mask` and `ac_mask` on every Env, and sampling within them."""

import gymnasium
import numpy as np
import pytest
from envs import Echo, Tally
from gymnasium import spaces
from helpers import assert_same, needs

import gym3lite
from gym3lite import ConcatEnv, FromGymEnv, types, types_np

SMALL = spaces.Dict(
    picture=spaces.Box(0, 255, (1, 2, 1), np.uint8),
    pick=spaces.Discrete(2, start=1),
    picks=spaces.MultiDiscrete([2]),
)
LARGE = spaces.Dict(
    picture=spaces.Box(0, 255, (2, 2, 2), np.uint8),
    pick=spaces.Discrete(4),
    picks=spaces.MultiDiscrete([3, 2]),
    force=spaces.Box(-1, 1, (1,)),
)
PICTURES = np.array([[[[1, 0], [1, 0]], [[0, 0], [0, 0]]], np.ones((2, 2, 2))], bool)
FORCES = np.array([[False], [True]])
OB_MASK = {
    "picture": PICTURES,
    "force": FORCES,
    "pick": np.ones(2, bool),
    "picks": np.array([[1, 0], [1, 1]], bool),
}
AC_MASK = {
    "picture": PICTURES,
    "force": FORCES,
    "pick": np.array([[0, 1, 1, 0], [1, 1, 1, 1]], bool),
    "picks": np.array([[[1, 1, 0], [0, 0, 0]], [[1, 1, 1], [1, 1, 0]]], bool),
}


def padded(small=SMALL, large=LARGE):
    return ConcatEnv([FromGymEnv(Echo(small)), FromGymEnv(Echo(large))], pad=True)


def test_an_env_without_padding_has_full_masks():
    assert_same([Tally(2).ob_mask, Tally(2).ac_mask], [np.ones(2, bool), np.ones((2, 10), bool)])
    assert_same(FromGymEnv(Echo(LARGE)).ac_mask["picks"], AC_MASK["picks"][1:])


STACKS = {
    "bare": padded,
    "Wrapper": lambda: gym3lite.Wrapper(padded()),
    "statistics": lambda: gym3lite.AsynchronousWrapper(gym3lite.EpisodeStatsWrapper(padded())),
    "ConcatEnv": lambda: ConcatEnv([gym3lite.Wrapper(padded())]),
    "adapters": lambda: gym3lite.FromGymVectorEnv(
        gymnasium.vector.VectorWrapper(gym3lite.ToGymVectorEnv(padded()))
    ),
    "ToGymVectorEnv": lambda: gym3lite.ToGymVectorEnv(padded()),
    "SubprocEnv": lambda: gym3lite.SubprocEnv(padded),
}


@pytest.mark.parametrize("stack", STACKS)
def test_masks_pass_through(stack):
    env = STACKS[stack]()
    try:
        assert_same([env.ob_mask, env.ac_mask], [OB_MASK, AC_MASK])
        assert env.row_names == ["Echo"] * 2
    finally:
        env.close()


def test_padding_a_padded_batch_keeps_its_padding():
    env = ConcatEnv(
        [padded(), FromGymEnv(Echo(spaces.Dict(pick=spaces.Discrete(2, start=-1))))], pad=True
    )
    assert env.ac_mask["pick"].astype(int).tolist() == [
        [0, 0, 1, 1, 0],
        [0, 1, 1, 1, 1],
        [1, 1, 0, 0, 0],
    ]
    assert_same(env.ob_mask["picture"], np.concatenate([PICTURES, ~PICTURES[1:]]))


def test_our_wrappers_move_the_mask_with_the_observation():
    env = gym3lite.ChannelsFirstWrapper(gym3lite.ExtractDictObWrapper(padded(), "picture"))
    assert_same([env.ob_mask, env.ac_mask], [PICTURES.transpose(0, 3, 1, 2), AC_MASK])


class Flatten(gym3lite.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env, types.TensorType(types.Real(), (10,)))

    def observation(self, ob):
        constant = np.ones_like(ob["force"])
        return np.hstack([ob["force"], ob["picture"].reshape(-1, 8) / 255 - 0.5, constant])


def test_an_observation_wrapper_that_reshapes_needs_no_mask_of_its_own():
    expected = np.hstack([FORCES, PICTURES.reshape(2, 8), [[True]] * 2])
    assert_same(Flatten(padded()).ob_mask, expected)


def test_a_wrapper_that_adds_or_drops_a_key():
    inner = padded()

    class Doubling(gym3lite.ObservationWrapper):
        def observation(self, ob):
            return {**ob, "double": 2 * ob["force"]}

    more = Doubling(inner, types.DictType(inner.ob_space, double=inner.ob_space["force"]))
    assert_same(more.ob_mask, {**OB_MASK, "double": FORCES})
    fewer = gym3lite.Wrapper(inner, types.DictType(force=inner.ob_space["force"]))
    assert_same(fewer.ob_mask, {"force": FORCES})


def test_any_other_reshaping_is_refused_only_where_there_is_padding():
    flat = types.TensorType(types.Real(), (3,))
    env = gym3lite.Wrapper(padded(), flat)
    with pytest.raises(gym3lite.NotSupportedError, match="give it an ob_mask property"):
        env.ob_mask  # noqa: B018
    assert_same(env.ac_mask, AC_MASK)
    assert_same(gym3lite.Wrapper(padded(LARGE), flat).ob_mask, np.ones((2, 3), bool))


class OddActions(Tally):
    @property
    def ac_mask(self):
        return np.tile(np.arange(10) % 2 != self.steps % 2, (self.num, 1))


def test_an_env_may_assign_or_override_its_masks():
    assigning = Tally()
    assigning.ac_mask = np.arange(10)[None] < 2
    env = gym3lite.Wrapper(
        ConcatEnv([assigning, gym3lite.vectorize_gym(1, OddActions, use_subproc=False)])
    )
    assert [row.nonzero()[0].tolist() for row in env.ac_mask] == [[0, 1], [1, 3, 5, 7, 9]]
    env.act([0, 0])
    assert env.ac_mask[1].nonzero()[0].tolist() == [0, 2, 4, 6, 8]


def check_samples(drawn):
    shares = [np.bincount(drawn["pick"][:, row], minlength=4) / 4000 for row in (0, 1)]
    assert np.allclose(shares, [[0, 0.5, 0.5, 0], [0.25] * 4], atol=0.03)
    assert shares[0][0] == shares[0][3] == 0
    assert drawn["picks"].max(0).tolist() == [[1, 0], [2, 1]]
    assert_same([drawn["picture"].any(0), drawn["force"].any(0)], [PICTURES, FORCES])


@pytest.mark.parametrize("rng", [np.random.default_rng(0), np.random.RandomState(0)], ids=type)
def test_sampling_is_even_among_real_choices(rng):
    env = padded()
    drawn = types_np.sample(env.ac_space, (4000, 2), rng, mask=env.ac_mask)
    check_samples(drawn)
    assert drawn["picture"].dtype == np.uint8 and drawn["force"].dtype == np.float32


@needs("torch")
def test_the_torch_twin_takes_masks_of_tensors():
    import torch

    env = padded()
    mask = types.multimap(torch.as_tensor, env.ac_mask)
    drawn = gym3lite.types_th.sample(env.ac_space, (4000, 2), torch.manual_seed(0), mask=mask)
    check_samples(types.multimap(torch.Tensor.numpy, drawn))


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        (OB_MASK, r"mask\['pick'\] has shape \(2,\), expected \(2, 4\)"),
        ({**AC_MASK, "pick": np.ones((2, 4), int)}, "must hold bools"),
        (PICTURES, "mask needs keys"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        types_np.sample(padded().ac_space, (2,), mask=mask)


def test_a_members_attribute_that_is_no_mask_is_refused():
    member = Tally(2)
    member.ob_mask = np.zeros((5, 5))
    with pytest.raises(ValueError, match="member 0's ob_mask does not fit"):
        _ = ConcatEnv([member]).ob_mask
