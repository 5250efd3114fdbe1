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
def test_ppo_learns_twice(procgen):
    from stable_baselines3 import PPO

    model = PPO(
        "CnnPolicy", gym3lite.ToBaselinesVecEnv(procgen()), seed=0, n_steps=8, batch_size=16
    )
    for wish in "with a seed", "before its episode ends":
        with pytest.warns(UserWarning, match=wish):
            model.learn(16)
        assert model.num_timesteps == 16
        assert np.any(model.rollout_buffer.observations)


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
