import threading
from contextlib import nullcontext

import numpy as np
import pytest
from envs import Counter, Echo, Faulty, Tally
from gymnasium import spaces
from helpers import assert_same, needs, play

import gym3lite
from gym3lite import FromGymEnv, testing, vectorize_gym


def test_asynchronous_acts_return_at_once_and_keep_their_order(no_leaks):
    gate, seen = threading.Event(), []

    class Gated(Tally):
        def act(self, ac):
            gate.wait()
            seen.append(int(ac[0]))

    with gym3lite.AsynchronousWrapper(Gated()) as env:
        ac = np.zeros(1, int)
        for ac[0] in range(5):
            env.act(ac)
        assert seen == []
        gate.set()
        env.observe()
        assert seen == [0, 1, 2, 3, 4]


def test_asynchronous_errors_come_from_the_next_call():
    with gym3lite.AsynchronousWrapper(FromGymEnv(Faulty("raise", "step"))) as env:
        env.act([0])
        with pytest.raises(KeyError, match="on purpose"):
            env.get_info()


def test_observation_wrappers_map_the_final_observation_too():
    high = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
    space = spaces.Dict(image=spaces.Box(0 * high, high), note=spaces.Text(4))
    turned = gym3lite.ChannelsFirstWrapper(FromGymEnv(Echo(space)))
    env = testing.AssertSpacesWrapper(gym3lite.ExtractDictObWrapper(turned, "image"))
    shown = play(env, [{"image": high[None], "note": np.array(["hi"], object)}] * 2)
    for found in shown[1][1][0], shown[2][3][0]["final_ob"], env.ob_space.eltype.high:
        assert_same(found, high.transpose(2, 0, 1))
    assert_same(env.get_info(), shown[2][3])
    with pytest.raises(ValueError, match="no key 'imag'"):
        gym3lite.ExtractDictObWrapper(turned, "imag")
    with pytest.raises(ValueError, match="three axes"):
        gym3lite.ChannelsFirstWrapper(Tally())


def test_episode_stats():
    with gym3lite.EpisodeStatsWrapper(
        vectorize_gym(2, Counter, [{"length": 2}, {"length": 3}], use_subproc=False)
    ) as env:

        def stats():
            return [
                (one.get("episode_return"), one.get("episode_length")) for one in env.get_info()
            ]

        for ac in [1, 2], [3, 4]:
            env.act(ac)
        assert stats() == stats() == [(4, 2), (None, None)]
        env.act([5, 6])
        assert stats() == [(None, None), (12, 3)]
        env.reset(mask=[True, False])
        assert stats() == [(None, None), (12, 3)]
        for ac in [1, 1], [1, 1]:
            env.act(ac)
        assert stats() == [(2, 2), (None, None)]


@needs("gym3")
def test_an_original_gym3_env_in_a_worker():
    def make():
        import gym3

        inner = gym3.testing.IdentityEnv(gym3.types.DictType(x=gym3.types.discrete_scalar(9)))
        inner.twice = lambda values: [2 * values[0]]
        return gym3lite.FromGym3Env(inner)

    with vectorize_gym(2, make) as env:
        env.act(env.observe()[1])
        assert env.observe()[0].tolist() == [1, 1]
        assert env.callmethod("twice", [1, 2]) == [2, 4]


@pytest.mark.parametrize(
    ("deferred", "expected"),
    [
        (False, ["step", "end", "step", "end", "step"]),
        (True, ["step", "end", "idle", "step", "end"]),
    ],
)
def test_a_step_watcher_sees_each_step_and_each_reset_once(deferred, expected):
    seen = []

    class Watcher(gym3lite.StepWatcher):
        def on_step(self, step):
            assert step.rew[0] == 3 * step.stepped[0]
            seen.append("end" if step.ended[0] else "step" if step.stepped[0] else "idle")

        def on_reset(self, rows):
            seen.append(rows.tolist())

    env = Watcher(vectorize_gym(2, Counter, {"length": 2}, use_subproc=False))
    env.defer_resets(enabled=deferred)
    for _ in range(3):
        env.act([3, 3])
    play(env, [[3, 3]] * 2)
    env.reset(mask=[False, True])
    env.set_state(env.get_state())
    assert seen == [*expected, [False, True], [True, True]]


@pytest.mark.parametrize(
    ("shape", "is_refused"),
    [
        ((4, 84, 84), True),
        ((12, 210, 160), True),
        ((1, 8, 8), True),
        ((4, 7, 7), True),
        ((84, 84, 4), False),
        ((84, 84, 12), False),
        ((8, 8, 111), False),
        ((6, 7, 16), False),
        ((1, 20, 3), False),
    ],
)
def test_channels_first_refuses_a_last_axis_that_cannot_be_channels(shape, is_refused):
    space = gym3lite.types.TensorType(gym3lite.types.Real(), shape)
    with pytest.raises(ValueError, match="first already") if is_refused else nullcontext():
        env = gym3lite.ChannelsFirstWrapper(gym3lite.testing.TimingEnv(space))
        assert env.ob_space.shape == (shape[2], *shape[:2])
