"""Real simulators give the same trajectories through us as through gymnasium."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import make_dm, make_retro
from helpers import actions, assert_same, case, needs, play, row

import gym3lite
from gym3lite import types

NUM = 4
DOOM = {"id": "vizdoom.gymnasium_wrapper:VizdoomBasic-v1", "depth_buffer_enabled": True}


def unordered_as_ours(ob):
    """gymnasium batches text as a tuple."""
    if isinstance(ob, dict) and "mission" in ob:
        return {**ob, "mission": np.array(ob["mission"], object)}
    return ob


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("kwargs", "steps"),
    [
        case({"id": "CartPole-v1"}, 120, name="CartPole"),
        case({"id": "Pendulum-v1"}, 420, name="Pendulum"),
        case({"id": "Blackjack-v1"}, 30, name="Blackjack"),
        case({"id": "Hopper-v5"}, 120, modules=["mujoco"], name="Hopper"),
        case(
            {"id": "ale_py:ALE/Pong-v5", "max_episode_steps": 40},
            100,
            modules=["ale_py"],
            name="Pong",
        ),
        case(
            {"id": "minigrid:MiniGrid-Fetch-5x5-N2-v0", "max_steps": 30},
            100,
            modules=["minigrid"],
            name="MiniGrid",
        ),
        case({**DOOM, "max_episode_steps": 15}, 40, modules=["vizdoom"], name="ViZDoom"),
    ],
)
@pytest.mark.slow
def test_rollouts_equal_sync_vector_env(kwargs, steps):
    makers = [partial(gymnasium.make, **kwargs)] * NUM
    sync = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    sync.action_space.seed(0)
    plan = [sync.action_space.sample() for _ in range(steps)]
    start = sync.reset(seed=7)[0]
    expected = [sync.step(ac) for ac in plan]
    sync.close()
    assert (sum(step[2] | step[3] for step in expected) >= 2).all()

    for options in [{"use_subproc": False}, *({"num_workers": n} for n in (1, 2, 3, NUM))]:
        with gym3lite.vectorize_gym(NUM, env_kwargs=kwargs, seed=7, **options) as env:
            shown = play(env, plan)
        assert_same(shown[0][1], unordered_as_ours(start))
        for (rew, ob, first, infos), step in zip(shown[1:], expected, strict=True):
            their_ob, their_rew, terminated, truncated, their_info = step
            assert_same(ob, unordered_as_ours(their_ob))
            assert_same(rew, their_rew.astype(np.float32))
            assert_same(first, terminated | truncated)
            for index in np.flatnonzero(first):
                info = infos[index]
                assert (info["terminated"], info["truncated"]) == (
                    terminated[index],
                    truncated[index],
                )
                assert_same(info["final_ob"], their_info["final_obs"][index])
    if kwargs["id"] == DOOM["id"]:
        assert shown[1][1]["depth"].any()


@needs("stable_retro")
def test_retro_in_subprocesses_while_the_caller_has_an_emulator():
    own = make_retro()
    try:
        members = [gym3lite.SubprocEnv(lambda: gym3lite.FromGymEnv(make_retro())) for _ in "12"]
        with gym3lite.ConcatEnv(members) as env:
            ob = env.observe()[1]
        assert ob.any()
        assert_same(ob, np.stack([own.reset()[0]] * 2))
    finally:
        own.close()


@needs("stable_retro")
def test_retro_gets_a_process_per_env_by_itself(no_leaks):
    with gym3lite.vectorize_gym(4, make_retro) as env:
        ob = play(env, actions(env, 100))[-1][1]
    assert ob.shape == (4, 224, 320, 3)
    assert len({frame.tobytes() for frame in ob}) > 1
    with pytest.raises(gym3lite.SubprocError, match="multiple emulator"):
        gym3lite.vectorize_gym(2, make_retro, num_workers=1)


def make_old(name, limit):
    import gym

    return gym.wrappers.TimeLimit(gym.make(name).unwrapped, limit)


@needs("gym")
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
@pytest.mark.parametrize("use_subproc", [False, True])
def test_old_gym(name, use_subproc):
    old = make_old(name, 15)
    old.seed(3)
    kwargs, endings = {"name": name, "limit": 15}, set()
    with gym3lite.vectorize_gym(1, make_old, kwargs, use_subproc, seed=3) as env:
        plan = actions(env, 150)
        start, *shown = play(env, plan)
    assert_same(row(start[1], 0), old.reset())
    for ac, (rew, ob, first, (info,)) in zip(plan, shown, strict=True):
        expected, reward, done, old_info = old.step(ac[0])
        assert (rew[0], first[0]) == (np.float32(reward), done)
        if done:
            assert_same(info["final_ob"], expected)
            assert (
                info["truncated"]
                == old_info.get("TimeLimit.truncated", False)
                != info["terminated"]
            )
            endings.add(info["truncated"])
            expected = old.reset()
        assert_same(row(ob, 0), expected)
    assert len(endings) == (2 if name == "CartPole-v1" else 1)


@needs("gym")
def test_old_gym_renders_with_a_mode_argument():
    env = gym3lite.FromGymEnv(make_old("CartPole-v1", 5), render_mode="rgb_array")
    assert env.get_info()[0]["rgb"].shape == (400, 600, 3)


@needs("dm_control")
def test_dm_control_equals_native_and_a_time_limit_is_truncation():
    native = make_dm("walker", "walk", time_limit=0.2, random=4)
    with gym3lite.FromDmEnv(make_dm("walker", "walk", time_limit=0.2), seed=4) as env:
        plan = actions(env, 20)
        start, *shown = play(env, plan)
        assert env.ob_space["height"] == types.TensorType(types.Real("float64"), ())
    assert_same(row(start[1], 0), dict(native.reset().observation))
    for ac, (rew, ob, first, (info,)) in zip(plan, shown, strict=True):
        step = native.step(ac[0])
        assert (rew[0], first[0]) == (np.float32(step.reward), step.last())
        if step.last():
            assert (info["terminated"], info["truncated"]) == (False, True)
            assert_same(info["final_ob"], dict(step.observation))
            step = native.reset()
        assert_same(row(ob, 0), dict(step.observation))
    assert sum(first[0] for _, _, first, _ in shown) == 2


@needs("vizdoom")
def test_vizdoom_games_do_not_race_to_make_their_folder():
    """The loser of that race crashes, in about one first run of three."""

    class Watching(gymnasium.Wrapper):
        def reset(self, **kwargs):
            found = Path("_vizdoom").is_dir()
            return super().reset(**kwargs)[0], {"found": found}

    with gym3lite.vectorize_gym(1, lambda: Watching(gymnasium.make(**DOOM))) as env:
        assert env.get_info() == [{"found": True}]
