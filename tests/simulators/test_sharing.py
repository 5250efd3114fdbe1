"""Envs that cannot share a process get their own, and those on the safe list really can."""

import gc
import importlib.util
import os
import re
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from envs import Counter, make_dm, make_retro
from helpers import actions, assert_same, case, needs, play

import gym3lite
from gym3lite import NotSupportedError, vectorize_gym
from gym3lite._engine.sharing import SAFE_MODULES

pytestmark = pytest.mark.usefixtures("no_leaks", "two_cores")


def pids(env):
    return env.call_on_envs([lambda env: os.getpid()] * env.num)


class Falling(gymnasium.Env):
    """A ball in pybullet."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, own_client=False):
        import pybullet

        with open("builds", "a") as file:
            file.write("x")
        if own_client:
            from pybullet_utils.bullet_client import BulletClient

            self.bullet = BulletClient(pybullet.DIRECT)
        else:
            self.bullet = pybullet
            pybullet.connect(pybullet.DIRECT)
        self.bullet.setGravity(0, 0, -10)
        self.ball = self.bullet.createMultiBody(1)

    def reset(self, *, seed=None, options=None):
        return 0.0, {}

    def step(self, action):
        self.bullet.stepSimulation()
        return self.bullet.getBasePositionAndOrientation(self.ball)[0][2], 0, False, False, {}


@needs("pybullet")
@pytest.mark.parametrize("own_client", [False, True])
def test_pybullet(own_client):
    with vectorize_gym(5, Falling, {"own_client": own_client}) as env:
        heights = play(env, [[0] * 5] * 9)[-1][1]
        assert (len(set(pids(env))), Path("builds").read_text()) == (5, "xxxxx")
    with vectorize_gym(1, Falling) as alone:
        assert heights.tolist() == play(alone, [[0]] * 9)[-1][1].tolist() * 5


@needs("stable_retro")
def test_retro_is_not_built_twice():
    def make():
        with open("builds", "a") as file:
            file.write("x")
        return make_retro()

    with vectorize_gym(3, make) as env:
        assert (len(set(pids(env))), Path("builds").read_text()) == (3, "xxx")


class Loner(Counter):
    metadata = {"shares_process": False}  # noqa: RUF012


@pytest.mark.slow
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_rows_keep_their_order_when_a_worker_is_split(max_restarts):
    env_fns = [Counter, Counter, Counter, Counter, Loner, Counter, Counter, Counter]
    with (
        vectorize_gym(8, env_fns, seed=0, max_restarts=max_restarts) as env,
        vectorize_gym(8, Counter, seed=0, use_subproc=False) as reference,
    ):
        found, plan = pids(env), actions(env, 7)
        assert [found.index(pid) for pid in found] == [0, 0, 0, 0, 4, 5, 5, 5]
        assert_same(play(env, plan), play(reference, plan))
        if max_restarts:
            psutil.Process(found[4]).kill()
            assert np.flatnonzero(play(env, plan[:1])[1][2]).tolist() == [4]


def wrapped_cartpole():
    wrappers = gymnasium.wrappers
    env = wrappers.StickyAction(gymnasium.make("CartPole-v1", render_mode="rgb_array"), 0.3)
    return wrappers.AddRenderObservation(wrappers.NormalizeReward(env))


def atari():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    env = Monitor(gymnasium.make("ale_py:ALE/Breakout-v5"))
    return AtariWrapper(env, action_repeat_probability=0.25)


def by_id(env_id):
    return partial(gymnasium.make, env_id, max_episode_steps=15)


@pytest.mark.parametrize(
    "env_fn",
    [
        case(wrapped_cartpole, modules=["pygame"], name="gymnasium"),
        case(by_id("LunarLander-v3"), modules=["Box2D"], name="Box2D"),
        case(by_id("Ant-v5"), modules=["mujoco"], name="MuJoCo"),
        case(
            by_id("minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0"), modules=["minigrid"], name="grid"
        ),
        case(
            by_id("shimmy:dm_control/reacher-easy-v0"),
            modules=["dm_control", "shimmy"],
            name="shimmy",
        ),
        case(partial(make_dm, "finger", "spin"), modules=["dm_control"], name="dm_control"),
        case(atari, modules=["ale_py", "stable_baselines3", "cv2"], name="Atari"),
    ],
)
def test_a_listed_env_shares_and_does_as_it_would_alone(env_fn):
    runs = []
    for workers in None, 3:
        with closing(gym3lite.AsyncVectorEnv([env_fn] * 3, num_workers=workers)) as envs:
            assert len({process.pid for process in envs.processes}) == (workers or 2)
            envs.action_space.seed(0)
            first = envs.reset(seed=0)[0]
            runs.append([first, *(envs.step(envs.action_space.sample())[:4] for _ in range(40))])
    assert_same(*runs)


@needs("mpe2")
def test_no_agent_of_mpe2_asks_for_global_noise():
    folder = Path(importlib.util.find_spec("mpe2").origin).parent
    sources = "".join(file.read_text() for file in folder.rglob("*.py"))
    assert set(re.findall(r"\.[uc]_noise\b[^=\n]*= (\w+)", sources)) == {"None"}


GLOBAL_DRAW = re.compile(
    r"^import random$|^from random import|\b(np|numpy)\.random\.(?![A-Z]|default_rng)\w+\(|"
    r"os\.chdir|os\.environ\[.*\] =",
    re.MULTILINE,
)


@needs("ale_py", "dm_control", "minigrid", "mpe2", "shimmy", "stable_baselines3")
@pytest.mark.parametrize("module", SAFE_MODULES)
def test_a_listed_module_leaves_the_process_alone(module):
    top, *rest = module.split(".")
    path = Path(importlib.util.find_spec(top).origin).parent.joinpath(*rest)
    files = [*path.rglob("*.py")] if path.is_dir() else [path.with_suffix(".py")]
    sources = {
        file: re.sub(r"(?m)^\s*(>>>|\.\.\.) .*", "", file.read_text())
        for file in files
        if not file.stem.endswith("_test") and file.parts[-2:] != ("_mpe_utils", "core.py")
    }
    assert [file for file, source in sources.items() if GLOBAL_DRAW.search(source)] == []


@needs("mujoco")
def test_mujoco_envs_in_one_worker_draw_their_own_scenes(monkeypatch):
    def drawing(name):
        env = gymnasium.make(name, render_mode="rgb_array", width=32, height=32)
        env.reset(seed=0)  # the camera is aimed at the first frame
        return gymnasium.wrappers.AddRenderObservation(env)

    monkeypatch.setenv("MUJOCO_GL", "egl")
    env_fns, frames = [partial(drawing, name) for name in ("Swimmer-v5", "Reacher-v5")], []
    for workers in 1, 2:
        with vectorize_gym(2, env_fns, seed=0, num_workers=workers) as env:
            frames.append(env.observe()[1])
    assert frames[0].any()
    assert_same(*frames)


class HoldsASimulator(gymnasium.Env):
    """As in panda-gym, no method of the env names pybullet."""

    observation_space, action_space = Falling.observation_space, Falling.action_space
    reset = Falling.reset

    def __init__(self):
        self.sim = Falling(own_client=True)

    def step(self, action):
        return self.sim.step(action)


@needs("pybullet")
@pytest.mark.parametrize("env_fn", [Falling, HoldsASimulator])
def test_pybullet_refuses_to_save_and_goes_on(env_fn):
    with vectorize_gym(1, env_fn) as env:
        with pytest.raises(NotSupportedError, match=r"pybullet keeps its world.*register_snapshot"):
            env.get_state()
        assert play(env, [[0]] * 2)[-1][1][0] < 0


@needs("mujoco")
@pytest.mark.parametrize("backend", ["egl", "glfw"])
def test_closing_a_rendered_mujoco_env_leaves_its_neighbours_frames_alone(backend, display):
    def drawing():
        env = gymnasium.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)
        env.reset(seed=0)  # the camera is aimed at the first frame
        return gymnasium.wrappers.AddRenderObservation(env)

    variables = {"MUJOCO_GL": backend, "DISPLAY": display}
    with vectorize_gym(2, drawing, seed=0, num_workers=1, worker_env=variables) as env:
        expected = env.observe()[1]
        for _ in range(4):
            env.replace(0, drawing)
            env.reset(seed=0)
            env.call_on_envs([None, lambda neighbour: gc.collect()])
            env.reset(seed=0)
            assert_same(env.observe()[1], expected)
    assert expected.any()
