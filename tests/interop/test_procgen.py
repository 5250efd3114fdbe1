from contextlib import ExitStack

import numpy as np
import pytest
from helpers import actions, assert_same, needs, play

import gym3lite

pytestmark = needs("procgen")


@pytest.fixture
def procgen():
    """Closes its envs, since one that is collected while cffi holds its lock hangs in __del__."""
    from procgen import ProcgenGym3Env

    with ExitStack() as stack:

        def make(name="coinrun"):
            batch = ProcgenGym3Env(2, name, rand_seed=0, num_threads=0)
            env = gym3lite.ExtractDictObWrapper(gym3lite.FromGym3Env(batch), "rgb")
            return stack.enter_context(env)

        yield make


@needs("stable_baselines3")
def test_ppo_learns_twice_and_its_seed_repeats_the_run():
    from procgen import ProcgenGym3Env
    from stable_baselines3 import PPO

    def build(seed):
        return ProcgenGym3Env(2, "coinrun", rand_seed=seed, num_threads=0)

    def observations(seed):
        with gym3lite.ExtractDictObWrapper(gym3lite.FromGym3Env(build), "rgb") as env:
            envs = gym3lite.ToBaselinesVecEnv(env)
            model = PPO("CnnPolicy", envs, seed=seed, n_steps=8, batch_size=16, n_epochs=1)
            return [model.learn(16).rollout_buffer.observations.copy() for _ in range(2)]

    first, second = observations(0)
    assert_same(observations(0), [first, second])
    assert (first[0] != second[0]).any() and (first[0] != observations(1)[0][0]).any()


def test_a_built_env_refuses_a_seeded_or_early_reset(procgen):
    envs = gym3lite.ToGymVectorEnv(procgen(), "SameStep")
    with pytest.raises(gym3lite.NotSupportedError, match=r"with a seed.*function of the seed"):
        envs.reset(seed=0)
    envs.reset()
    envs.step(np.zeros(2, int))
    with pytest.raises(gym3lite.NotSupportedError, match="before its episode ends"):
        envs.reset()


def test_states(procgen):
    env, other = procgen(), procgen()
    plan = actions(env, 300)
    play(env, plan[:20])
    states, expected = env.get_state(), play(env, plan)
    other.set_state(states)
    assert_same(play(other, plan), expected)
    with pytest.raises(ValueError, match=r"env 1: .*corrupt"):
        other.set_state([states[0], states[1][:-9]])
    with pytest.raises(ValueError, match=r"another kind.*coinrun"):
        procgen("bigfish").set_state(states)
