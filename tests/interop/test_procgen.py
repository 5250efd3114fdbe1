import numpy as np
import pytest
from helpers import actions, assert_same, needs, play

import gym3lite

pytestmark = needs("procgen")


def procgen(name="coinrun"):
    from procgen import ProcgenGym3Env

    batch = ProcgenGym3Env(2, name, rand_seed=0, num_threads=0)
    return gym3lite.ExtractDictObWrapper(gym3lite.FromGym3Env(batch), "rgb")


@needs("stable_baselines3")
def test_ppo_learns_twice():
    from stable_baselines3 import PPO

    model = PPO(
        "CnnPolicy", gym3lite.ToBaselinesVecEnv(procgen()), seed=0, n_steps=8, batch_size=16
    )
    for wish in "with a seed", "before its episode ends":
        with pytest.warns(UserWarning, match=wish):
            model.learn(16)
        assert model.num_timesteps == 16
        assert np.any(model.rollout_buffer.observations)


def test_states():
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
