"""What a user's type checker makes of the public names."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TESTS, needs, python_environment

PROGRAM = """
from concurrent.futures import Future

import gymnasium
import numpy as np
from numpy.typing import NDArray
from stable_baselines3 import PPO
from typing_extensions import assert_type

import gym3lite
from gym3lite.interop import ToGymEnv
from gym3lite.viewer import ViewerWrapper

cartpole = {"id": "CartPole-v1"}
env = gym3lite.vectorize_gym(4, env_kwargs=cartpole, seed=0, num_workers=2, backend="process")
gym3lite.vectorize_gym(2, [lambda: gymnasium.make("CartPole-v1")] * 2, seed=[1, 2], timeout=5)
gym3lite.vectorize_gym(4, "CartPole-v1")  # wrong
gym3lite.vectorize_gym(4, env_kwargs=cartpole, backend="thred")  # wrong
gym3lite.vectorize_gym(4, env_kwargs=cartpole, seed="1")  # wrong
gym3lite.EnvManager(2, num_wrokers=3)  # wrong
gym3lite.EnvPool(2, timeout="never")  # wrong
gym3lite.BatchSimulator(max_restart=1)  # wrong
gym3lite.SubprocEnv(dict, timeot=1)  # wrong
gym3lite.Wrapper(gymnasium.make("CartPole-v1"))  # wrong
ToGymEnv(gym3lite.EnvPool(2))  # wrong

assert_type(env.ob_space.shape, tuple[int, ...])
print(env.ob_space["screen"].shape, env.ac_space.eltype.n, list(env.ob_space.keys()))
rew, ob, first = env.observe()
assert_type(rew, NDArray[np.float32])
assert_type(first, NDArray[np.bool_])
env.reset(seed=1, mask=first)
env.reset(mask="all")  # wrong
with ViewerWrapper(env) as viewer:
    assert_type(viewer, ViewerWrapper)

vec_env = gym3lite.ToBaselinesVecEnv(env)
obs, rewards, dones, infos = vec_env.step(np.zeros(4))
PPO("MlpPolicy", vec_env)
vec_env.stpe(np.zeros(4))  # wrong
gymnasium.wrappers.vector.RecordEpisodeStatistics(gym3lite.ToGymVectorEnv(env, "SameStep"))

simulator = gym3lite.BatchSimulator(env_kwargs=cartpole)
assert_type(simulator.step_batch([0]), gym3lite.BatchStep)
assert_type(simulator.step_batch([0], blocking=False), Future[gym3lite.BatchStep])


class Mine(gym3lite.Env):
    can_defer_resets = True

    def act(self, ac: NDArray[np.int64]) -> None:
        print(self.resets_deferred)
"""


@pytest.mark.timeout(400)
@needs("mypy", "stable_baselines3")
def test_mypy_rejects_just_the_mistakes():
    Path("program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = python_environment(MYPY_CACHE_DIR=str(TESTS.parent / ".mypy_cache/users"))
    out = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    rejected = {int(line.split(":")[1]) for line in out.splitlines() if ": error: " in line}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert rejected == {number for number, line in lines if line.endswith("# wrong")}, out
