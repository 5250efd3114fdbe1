"""An env with a `reward_space` gives a vector of rewards in each row."""

import pickle
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter, Scripted
from helpers import actions, assert_same, needs, play

import gym3lite
from contract.worker_envs import TwoGoals, limited
from gym3lite import FromGymEnv, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_every_wrapper_and_adapter():
    members = [
        vectorize_gym(2, [limited, lambda: FromGymEnv(limited())], num_workers=1),
        FromGymEnv(limited()),
    ]
    recorded = gym3lite.TrajectoryRecorderWrapper(gym3lite.ConcatEnv(members), "out")
    with gym3lite.EpisodeStatsWrapper(recorded) as env:
        start, stepped = play(env, [[1, 2, 3]])
        assert_same(start[0], np.zeros((3, 2), np.float32))
        assert_same(stepped[0], np.float32([[1, -1], [2, -1], [3, -1]]))
        states, ended = env.get_state(), play(env, [[4, 4, 4]])
        assert ended[1][3][2]["episode_return"].tolist() == [7, -2]
        assert pickle.loads(min(Path("out").iterdir()).read_bytes())["reward"].shape == (2, 2)
        env.set_state(states)
        assert_same(play(env, [[4, 4, 4]]), ended)
        assert gym3lite.ToGymVectorEnv(env).step([5, 5, 5])[1].tolist() == [[5, -1]] * 3
    assert gym3lite.ToGymEnv(FromGymEnv(limited())).step(5)[1].tolist() == [5, -1]
    gym3lite.testing.check_env(lambda: FromGymEnv(limited()), steps=20)


def test_the_pool_and_the_manager():
    with gym3lite.EnvPool(2, limited, use_subproc=False) as pool:
        pool.send([3, 4], pool.recv()[0])
        assert pool.recv()[1].tolist() == [[3, -1], [4, -1]]
    with gym3lite.EnvManager(1, limited, use_subproc=False) as manager:
        first, last = (manager.step({0: 3})[0] for _ in range(2))
        assert (first.reward.tolist(), last.info["eval_episode_return"].tolist()) == (
            [3, -1],
            [6, -2],
        )
    with pytest.raises(gym3lite.NotSupportedError, match="one reward"):
        gym3lite.BatchSimulator(limited, use_subproc=False)


class Summing(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward.sum()


class Doubling(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def test_a_wrapper_that_may_scalarise_is_taken_to():
    assert play(FromGymEnv(Summing(TwoGoals())), [[3]])[1][0].tolist() == [2]
    with pytest.raises(ValueError, match="set reward_space in the outermost class"):
        FromGymEnv(Doubling(TwoGoals())).act([3])
    doubling = Doubling(TwoGoals())
    doubling.reward_space = TwoGoals.reward_space
    assert play(FromGymEnv(doubling), [[3]])[1][0].tolist() == [[6, -2]]


def test_a_subclass_has_the_reward_space_of_its_attribute():
    class Logging(TwoGoals):
        def step(self, action):
            return super().step(action)

    class Summed(TwoGoals):
        def step(self, action):
            ob, rew, *rest = super().step(action)
            return ob, rew.sum(), *rest

    assert play(FromGymEnv(Logging()), [[3]])[1][0].tolist() == [[3, -1]]
    with pytest.raises(ValueError, match="set its reward_space to None"):
        FromGymEnv(Summed()).act([3])
    Summed.reward_space = None
    assert play(FromGymEnv(Summed()), [[3]])[1][0].tolist() == [2]


def test_rewards_that_do_not_fit_are_refused():
    env = Scripted()
    env.reward_space = TwoGoals.reward_space
    with pytest.raises(ValueError, match=r"reward has shape \(\), expected \(2,\)"):
        FromGymEnv(env).act([0])
    with pytest.raises(ValueError, match=r"rewards: env 1 has shape \(2,\)"):
        vectorize_gym(2, [Counter, TwoGoals], use_subproc=False)
    with pytest.raises(ValueError, match=r"rewards: member 1 has shape \(2,\)"):
        gym3lite.ConcatEnv([FromGymEnv(Counter()), FromGymEnv(TwoGoals())])


def treasure(scalarised):
    import mo_gymnasium

    env = mo_gymnasium.make("deep-sea-treasure-v0")
    return mo_gymnasium.wrappers.LinearReward(env, np.array([0.5, 0.5])) if scalarised else env


@needs("mo_gymnasium")
@pytest.mark.parametrize("scalarised", [False, True])
def test_mo_gymnasium(scalarised):
    plain = treasure(scalarised)
    plain.reset(seed=0)
    with vectorize_gym(1, partial(treasure, scalarised), seed=0) as env:
        for ac in actions(env, 30):
            _, rew, terminated, *_ = plain.step(ac[0])
            assert_same(play(env, [ac])[1][0], np.float32([rew]))
            if terminated:
                plain.reset()
