import random
import threading
import zlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, make_dm, make_retro
from gymnasium import wrappers
from helpers import CARTPOLE, actions, assert_same, case, needs, play, run_script

import gym3lite
from gym3lite import FromGymEnv, NotSupportedError, vectorize_gym


def gym(env_id, limit=30, **kwargs):
    return partial(gymnasium.make, env_id, max_episode_steps=limit, **kwargs)


def stacked():
    env = wrappers.NormalizeObservation(wrappers.ClipAction(gym("Pendulum-v1")()))
    rng = np.random.default_rng()
    noisy = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda rew: rew + rng.normal())
    return wrappers.FrameStackObservation(noisy, 3)


def dm(domain, task):
    return case(partial(make_dm, domain, task, time_limit=0.6), modules=["dm_control"], name=domain)


def assert_exact_replays(env_fn, saves=50, horizon=12):
    """Save in one process, and restore in shuffled order into another row of another."""
    with vectorize_gym(1, env_fn, seed=0) as source, vectorize_gym(2, env_fn, seed=5) as target:
        plan, records = actions(source, saves * horizon), []
        for start in range(0, len(plan), horizon):
            part = plan[start : start + horizon]
            records.append((source.get_state()[0], part, play(source, part)))
        random.Random(0).shuffle(records)
        for pair in zip(records[::2], records[1::2], strict=True):
            target.set_state([state for state, _, _ in pair])
            joint = [
                gym3lite.types_np.concat(both) for both in zip(pair[0][1], pair[1][1], strict=True)
            ]
            for found, one, other in zip(play(target, joint), pair[0][2], pair[1][2], strict=True):
                assert_same(found[:3], gym3lite.types_np.concat([one[:3], other[:3]]))
                assert_same(found[3], one[3] + other[3])
    return [shown for _, _, all_shown in records for shown in all_shown[1:]]


@pytest.mark.parametrize(
    "env_fn",
    [
        *(
            case(gym(one), name=one)
            for one in ("CartPole-v1", "Acrobot-v1", "Blackjack-v1", "FrozenLake-v1")
        ),
        case(stacked, name="wrappers"),
        case(
            gym("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"), modules=["minigrid"], name="MiniGrid"
        ),
        *(
            case(gym(f"{one}-v5"), modules=["mujoco"], name=one)
            for one in ("Ant", "Humanoid", "Reacher")
        ),
        dm("reacher", "hard"),
        dm("finger", "turn_easy"),
        dm("point_mass", "hard"),
        dm("walker", "walk"),
        case(
            gym("shimmy:dm_control/reacher-easy-v0"),
            modules=["dm_control", "shimmy"],
            name="shimmy",
        ),
        case(gym("ale_py:ALE/Pong-v5", 200), modules=["ale_py"], name="Pong"),
        case(
            gym(
                "ale_py:ALE/Seaquest-v5",
                250,
                frameskip=1,
                repeat_action_probability=0.8,
                obs_type="ram",
            ),
            modules=["ale_py"],
            name="very sticky",
        ),
    ],
)
@pytest.mark.slow
def test_fifty_shuffled_restores(env_fn):
    assert any(first[0] for _, _, first, _ in assert_exact_replays(env_fn))


@needs("stable_retro")
def test_fifty_shuffled_restores_of_retro():
    shown = assert_exact_replays(lambda: wrappers.TimeLimit(make_retro(), 1100), horizon=25)
    assert any(rew[0] for rew, _, _, _ in shown)
    assert any(first[0] for _, _, first, _ in shown)


@needs("ale_py")
def test_saving_does_not_disturb_atari():
    env_fn = gym("ale_py:ALE/Breakout-v5", 90, repeat_action_probability=0.7, frameskip=2)
    saved, untouched = (FromGymEnv(env_fn(), seed=0) for _ in range(2))
    for ac in actions(saved, 150):
        saved.get_state()
        assert_same(play(saved, [ac]), play(untouched, [ac]))


@needs("mujoco")
def test_a_randomised_mujoco_model_is_part_of_the_state():
    class Randomised(gymnasium.Wrapper):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            self.unwrapped.model.body_mass[1] = self.np_random.uniform(1, 9)
            self.unwrapped.model.opt.gravity[2] = self.np_random.uniform(-12, -5)
            return result

    assert assert_exact_replays(lambda: Randomised(gym("Hopper-v5")()), saves=10)


@needs("pygame")
def test_rendering_is_no_obstacle():
    env = FromGymEnv(gymnasium.make(**CARTPOLE), render_mode="rgb_array")
    state, plan = env.get_state(), actions(env, 3)
    expected = play(env, plan)
    env.set_state(state)
    assert_same(play(env, plan), expected)


class Intricate(Counter):
    """Views of a grid, a transposed matrix, and a generator that is made late."""

    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Discrete(10)
        self.grid = np.zeros(24).reshape(2, 12)
        self.agents, self.mix = list(self.grid), np.random.default_rng(0).normal(size=(12, 12)).T

    def step(self, action):
        self.agents[0][:] = np.tanh(self.mix @ (self.agents[0] + self.action_space.sample()))
        self.ob[2] = self.grid.sum()
        return super().step(action)


def test_views_layouts_and_late_generators_survive():
    assert assert_exact_replays(Intricate, saves=6)


def test_a_class_from_the_script_is_the_live_one_in_a_later_run():
    code = """
        import enum, pathlib, envs, gym3lite
        Phase = enum.Enum("Phase", "A B")

        class Phased(envs.Counter):
            def __init__(self):
                super().__init__()
                self.phase = Phase.A
            def step(self, action):
                return super().step(int(self.phase == Phase.A))

        for use_subproc in False, True:
            env, path = gym3lite.vectorize_gym(1, Phased, None, use_subproc), pathlib.Path("state")
            if not path.exists():
                path.write_bytes(env.get_state()[0])
            env.set_state([path.read_bytes()])
            env.act([0])
            print(env.observe()[0])
    """
    assert run_script(code)[0] == run_script(code)[0] == "[1.]\n[1.]\n"


class Locked(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def save_counter(env):
    return env.ob.copy(), env.steps


def restore_counter(env, saved):
    env.ob[:], env.steps = saved


def test_an_envs_own_pair_is_used():
    class Own(Locked):
        get_state, set_state = save_counter, restore_counter

    assert assert_exact_replays(lambda: wrappers.TimeLimit(Own(), 3), saves=4)


def test_a_registered_pair_reaches_the_workers(request):
    request.addfinalizer(gym3lite._snapshots.hooks.clear)

    class Registered(Locked):
        pass

    with pytest.raises(NotSupportedError, match=r"Registered.*`lock`.*register_snapshot"):
        FromGymEnv(Registered()).get_state()
    gym3lite.register_snapshot(Registered, save_counter, restore_counter)
    assert assert_exact_replays(Registered, saves=4)


class Rebuilt(Counter, gymnasium.utils.EzPickle):
    pass


def holding(**attributes):
    env = Counter()
    vars(env).update({name: make(env) for name, make in attributes.items()})
    return env


@pytest.mark.parametrize(
    ("env_fn", "name"),
    [
        case(Rebuilt, "Rebuilt", name="EzPickle"),
        case(lambda: holding(inner=lambda env: Rebuilt()), "Counter", name="EzPickle inside"),
        case(gym("ale_py:ALE/Qbert-v5"), "AtariEnv", modules=["ale_py"], name="Qbert"),
        case(gym("LunarLander-v3"), "LunarLander", modules=["Box2D"], name="Box2D"),
        case(
            gym("vizdoom.gymnasium_wrapper:VizdoomBasic-v1"),
            "Vizdoom",
            modules=["vizdoom"],
            name="ViZDoom",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused(env_fn, name):
    with vectorize_gym(1, env_fn) as env:
        with pytest.raises(NotSupportedError, match=f"{name}.*register_snapshot"):
            env.get_state()
        assert len(play(env, actions(env, 1))) == 2


def resealed(state, position, value):
    content = state[:position] + value + state[position + len(value) : -5]
    return content + zlib.crc32(content).to_bytes(4, "little") + b"."


@pytest.mark.parametrize("use_subproc", [False, True])
def test_bad_states_change_no_row(use_subproc):
    with vectorize_gym(2, env_kwargs=CARTPOLE, use_subproc=use_subproc) as env:
        good = env.get_state()[0]
        play(env, actions(env, 2))
        before = env.get_state()
        for bad, complaint in [
            (b"", "truncated"),
            (good[:-9], "truncated"),
            (good[:200] + bytes([good[200] ^ 1]) + good[201:], "corrupt"),
            (resealed(good, 4, b"\x04"), "version 4.*upgrade"),
            (FromGymEnv(gymnasium.make("Acrobot-v1")).get_state()[0], "another kind.*Acrobot"),
            (FromGymEnv(gymnasium.make(**CARTPOLE).unwrapped).get_state()[0], "another kind"),
        ]:
            with pytest.raises(ValueError, match=f"env 1: .*{complaint}"):
                env.set_state([good, bad])
            assert env.get_state() == before


@needs("dm_control", "ale_py")
@pytest.mark.parametrize(
    "pair",
    [
        (partial(make_dm, "walker", "walk"), partial(make_dm, "walker", "run")),
        (gym("ale_py:ALE/Pong-v5"), gym("ale_py:ALE/Pong-v5", frameskip=2)),
    ],
)
def test_envs_that_look_alike_are_told_apart(pair):
    one, other = (vectorize_gym(1, env_fn, use_subproc=False) for env_fn in pair)
    with pytest.raises(ValueError, match="another kind"):
        other.set_state(one.get_state())
