"""A trainer's envs resume exactly in a new process."""

import pickle
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import assert_same, case, needs

import gym3lite

pytestmark = pytest.mark.usefixtures("no_leaks")

ADAPTERS = {
    "next step": lambda fns: gym3lite.ToGymVectorEnv(gym3lite.vectorize_gym(2, fns)),
    "same step": lambda fns: gym3lite.ToGymVectorEnv(gym3lite.vectorize_gym(2, fns), "SameStep"),
    "stable-baselines3": lambda fns: gym3lite.ToBaselinesVecEnv(gym3lite.vectorize_gym(2, fns)),
    "AsyncVectorEnv": gym3lite.AsyncVectorEnv,
    "SubprocVecEnv": gym3lite.SubprocVecEnv,
}
STEPS = 9


def recorded(folder, row):
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3 + row)
    env = gymnasium.wrappers.NormalizeObservation(env)
    return gymnasium.wrappers.RecordVideo(env, f"{folder}/{row}", lambda episode: episode == 1)


def frames(path):
    import imageio.v2 as imageio

    with imageio.get_reader(path) as video:
        return list(video.iter_data())


@needs("moviepy", "pygame")
@pytest.mark.parametrize("kind", [case(kind, modules=["stable_baselines3"]) for kind in ADAPTERS])
def test_a_checkpoint_at_any_step_even_while_a_video_is_recorded(kind):
    def build(folder):
        return ADAPTERS[kind]([partial(recorded, folder, row) for row in range(2)])

    env, states, results = build("first"), [], []
    env.reset()
    for step in range(STEPS):
        states.append(pickle.dumps(env.get_state()))
        results.append(env.step(np.array([step % 2, 1])))
    env.close()
    Path("first").rename("moved")
    env = build("second")
    for start in [5, *range(STEPS), 5]:  # at step 5, row 0 is in the middle of its video
        env.set_state(pickle.loads(states[start]))
        for step in range(start, STEPS):
            assert_same(env.step(np.array([step % 2, 1])), results[step])
    env.close()
    video = "0/rl-video-episode-1.mp4"
    assert_same(frames(f"second/{video}"), frames(f"moved/{video}"))


@needs("stable_baselines3")
def test_a_monitor_that_writes_a_file():
    from stable_baselines3.common.env_util import make_vec_env

    options = {"vec_env_cls": gym3lite.SubprocVecEnv, "env_kwargs": {"max_episode_steps": 3}}
    states = None
    for folder in "first", "second":
        with closing(make_vec_env("CartPole-v1", 1, monitor_dir=folder, **options)) as env:
            env.set_state(states) if states else env.reset()
            env.step([0]), env.step([1])
            states = env.get_state()
    (episode,) = Path("second/0.monitor.csv").read_text().splitlines()[2:]
    assert episode.startswith("3.0,3,")
