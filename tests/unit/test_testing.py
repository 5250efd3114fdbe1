"""The envs in `testing` behave as gym3's do."""

import numpy as np
import pytest
from helpers import actions, assert_same, needs, play

import gym3lite
from gym3lite import testing, types


def two_leaves(module):
    return module.DictType(b=module.discrete_scalar(3), a=module.TensorType(module.Real(), ()))


@needs("gym3")
@pytest.mark.parametrize(
    "make",
    [
        lambda gym3: gym3.testing.IdentityEnv(),
        lambda gym3: gym3.testing.IdentityEnv(two_leaves(gym3.types), 4, delay_steps=2, seed=5),
        lambda gym3: gym3.testing.TimingEnv(num=2, episode_len=3),
        lambda gym3: gym3.testing.FixedSequenceEnv(n_actions=2, episode_len=4, num=3),
    ],
)
def test_same_as_gym3(make):
    import gym3

    ours, theirs = make(gym3lite), gym3lite.FromGym3Env(make(gym3))
    assert (ours.ob_space, ours.ac_space) == (theirs.ob_space, theirs.ac_space)
    plan = actions(ours, 20)
    found, expected = play(ours, plan), play(theirs, plan)
    assert_same(found[0][1:], expected[0][1:])  # gym3's FixedSequenceEnv may start with a reward
    assert_same(found[1:], expected[1:])


def test_identity_env_scores_a_real_vector():
    env = testing.IdentityEnv(types.TensorType(types.Real(), (2,)))
    env.act(env.observe()[1] + 2)
    assert env.observe()[0] == pytest.approx([-4])


@pytest.mark.parametrize("ac", [[0], np.int32([0]), np.array([2]), np.array([[0]])])
def test_assert_spaces_wrapper_is_strict(ac):
    with pytest.raises(AssertionError, match="ac"):
        testing.AssertSpacesWrapper(testing.IdentityEnv()).act(ac)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_identity_env_has_the_same_episodes_in_every_autoreset_mode(mode):
    def steps(mode):
        env = gym3lite.ToGymVectorEnv(testing.IdentityEnv(two_leaves(types), 3), mode)
        ob, found = env.reset()[0], []
        while len(found) < 12:
            before, (ob, rew, terminated, truncated, _) = ob, env.step(ob)
            found.append((before, rew, terminated, truncated))
            if terminated[0] and mode == "NextStep":
                ob, rew, terminated, *_ = env.step(ob)
                assert (rew[0], terminated[0]) == (0, False)
            elif terminated[0] and mode == "Disabled":
                ob = env.reset(options={"reset_mask": terminated})[0]
        return found

    assert_same(steps(mode), steps("SameStep"))
    assert [step[2][0] for step in steps(mode)] == [False, False, True] * 4


def test_a_subclass_of_identity_env_does_not_inherit_deferring():
    class Telling(testing.IdentityEnv):
        def get_info(self):
            return [{"note": 1}]

    env = gym3lite.ToGymEnv(Telling(episode_len=3))
    assert [env.step(0)[2] for _ in range(3)] == [False, False, True]
