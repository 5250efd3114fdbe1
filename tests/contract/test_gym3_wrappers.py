"""Wrappers that know only gym3's calls are right under the adapters, or get a warning."""

import itertools
import pickle
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from envs import Counter, Faulty
from helpers import needs, play

import gym3lite
from gym3lite import FromGymEnv, ToGymEnv, ToGymVectorEnv, Wrapper, types

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def clock(length=3):
    """Observes the steps of its episode in the first entry, and is truncated by the action 1."""
    return FromGymEnv(Counter(length))


class Scaled(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 100 * ob, first


class Shortened(Wrapper):
    def __init__(self, env):
        super().__init__(env, types.TensorType(types.Real("float64"), (1,)))

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 100 * ob[:, :1], first


class ScaledWithNotes(Scaled):
    def get_info(self):
        return [{**info, "note": 1} for info in self.env.get_info()]


class ScaledWithoutInfos(Scaled):
    def get_info(self):
        return [{} for _ in range(self.num)]


class Same(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return ob


PLACES = {
    "on top": lambda wrap: wrap(clock()),
    "under ours": lambda wrap: Same(gym3lite.EpisodeStatsWrapper(wrap(clock()))),
    "in a ConcatEnv": lambda wrap: gym3lite.ConcatEnv([wrap(clock())], pad=True),
    "in a batch": lambda wrap: gym3lite.vectorize_gym(1, lambda: wrap(clock()), use_subproc=False),
}


def run_single(env, episodes):
    adapter, shown = ToGymEnv(env), []
    for _ in range(episodes):
        shown.append((adapter.reset()[0][0], False))
        while not shown[-1][1]:
            ob, _, terminated, truncated, _ = adapter.step(1)
            assert not terminated
            shown.append((ob[0], truncated))
    return shown


def run_vector(env, episodes, mode="NextStep"):
    adapter = ToGymVectorEnv(env, mode)
    shown = [(adapter.reset()[0][0, 0], False)]
    while sum(ended for _, ended in shown) < episodes:
        if shown[-1][1] and mode == "Disabled":
            shown.append((adapter.reset(options={"reset_mask": np.array([True])})[0][0, 0], False))
        ob, _, terminated, truncated, _ = adapter.step([1])
        assert not terminated[0]
        shown.append((ob[0, 0], truncated[0]))
    return shown


def run_disabled(env, episodes):
    return run_vector(env, episodes, "Disabled")


each_adapter = pytest.mark.parametrize("run", [run_single, run_vector, run_disabled])


@each_adapter
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrap", [Scaled, Shortened, ScaledWithNotes, ScaledWithoutInfos])
def test_a_wrapper_that_changes_observations(run, place, wrap):
    episode = [(0, False), (100, False), (200, False), (300, True)]
    assert run(PLACES[place](wrap), 2) == episode * 2


def test_a_wrapper_that_reorders_rows():
    class Reversed(Wrapper):
        def observe(self):
            return tuple(part[::-1] for part in self.env.observe())

        def get_info(self):
            return self.env.get_info()[::-1]

    env = ToGymVectorEnv(Reversed(gym3lite.ConcatEnv([clock(1), clock(3)])))
    ob, _, _, truncated, _ = env.step([1, 1])
    assert (ob[:, 0].tolist(), truncated.tolist()) == ([1, 1], [False, True])


def test_such_a_wrapper_in_a_worker():
    with gym3lite.SubprocEnv(lambda: Scaled(clock())) as env:
        assert [ob for ob, _ in run_vector(env, 2)] == [0, 100, 200, 300] * 2


class CountsBeforeActing(Wrapper):
    episodes = 0

    def act(self, ac):
        self.episodes += self.env.observe()[2].sum()
        self.env.act(ac)


class CountsAfterActing(Wrapper):
    episodes = 1

    def act(self, ac):
        self.env.act(ac)
        self.episodes += self.env.observe()[2].sum()


class CountsWhatItShows(Wrapper):
    episodes = 0

    def observe(self):
        shown = self.env.observe()
        self.episodes += shown[2].sum()
        return shown


@each_adapter
@pytest.mark.parametrize("wrap", [CountsBeforeActing, CountsAfterActing, CountsWhatItShows])
def test_a_wrapper_that_counts_episodes(run, wrap):
    env = wrap(clock())
    run(env, 10)
    assert env.episodes == 10


class RunningSum(Wrapper):
    """Works out its observation in `act`, as a frame stack does."""

    def __init__(self, env):
        super().__init__(env)
        self.total = env.observe()[1]

    def act(self, ac):
        self.env.act(ac)
        _, ob, first = self.env.observe()
        self.total = np.where(first[:, None], ob, self.total + ob)

    def observe(self):
        rew, _, first = self.env.observe()
        return rew, self.total, first


@each_adapter
@pytest.mark.parametrize("place", PLACES)
def test_a_wrapper_with_a_memory(run, place):
    assert [ob for ob, _ in run(PLACES[place](RunningSum), 3)] == [0, 1, 3, 6] * 3


def test_a_wrapper_that_misses_a_reset_gets_one_warning():
    env = ToGymEnv(RunningSum(clock()))
    with pytest.warns(UserWarning, match=r"RunningSum .*[Oo]verride reset\(\)") as caught:
        for seed in range(3):
            env.reset(seed=seed)
            env.step(1)
    assert len(caught) == 1


def test_a_wrapper_with_its_own_reset_gets_every_reset():
    class Starting(CountsBeforeActing):
        def reset(self, seed=None, options=None, mask=None):
            super().reset(seed, {"start": 1}, mask)

    assert [ob for ob, _ in run_single(Starting(clock()), 2)] == [0, 1, 2, 3, 1, 2, 3]


class ScalingWatcher(gym3lite.StepWatcher):
    def observe(self):
        rew, ob, first = super().observe()
        return rew, 100 * ob, first


@pytest.mark.parametrize(
    ("place", "wrap"),
    [
        *itertools.product(PLACES, [Scaled, ScaledWithNotes, ScalingWatcher]),
        ("on top", Shortened),
        ("in a batch", Shortened),
        ("over ours", ScaledWithNotes),
    ],
)
def test_same_step_mode_warns_once_about_final_ob(place, wrap):
    env = ToGymVectorEnv(PLACES.get(place, lambda wrap: wrap(Same(clock())))(wrap), "SameStep")
    env.reset()
    with pytest.warns(UserWarning, match="final_ob.*ObservationWrapper") as caught:
        shown = [env.step([1]) for _ in range(9)]
    assert len(caught) == 1
    assert [step[0][0, 0] for step in shown] == [100, 200, 0] * 3
    assert shown[2][3][0]
    assert shown[2][4]["final_obs"][0] in env.single_observation_space


@pytest.mark.parametrize("place", ["under ours", "in a ConcatEnv"])
def test_a_final_ob_that_cannot_be_mapped_names_the_remedy(place):
    with pytest.raises(ValueError, match=r"shape \(3,\).*ObservationWrapper"):
        play(PLACES[place](Shortened), [[1]] * 3)


def test_a_wrapper_that_seldom_changes_an_observation_is_noticed():
    class Clipped(Wrapper):
        def observe(self):
            rew, ob, first = self.env.observe()
            return rew, np.minimum(ob, [29, np.inf, np.inf]), first

    env = ToGymVectorEnv(Clipped(clock(32)), "SameStep")
    with pytest.warns(UserWarning, match="^Clipped changes observations"):
        for _ in range(32 * 20):
            env.step([0])


def test_a_native_caller_still_gets_final_ob_as_it_is():
    (info,) = play(gym3lite.EpisodeStatsWrapper(Shortened(clock(1))), [[1]])[-1][3]
    assert info["final_ob"].shape == (3,)


@needs("stable_baselines3")
def test_the_baselines_adapter_warns_too():
    with closing(gym3lite.ToBaselinesVecEnv(Scaled(clock(1)))) as env:
        env.reset()
        env.set_attr("length", 2)
        env.step([1])
        with pytest.warns(UserWarning, match="final_ob"):
            env.step([1])


class ScaledReward(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return 2 * rew, ob, first

    def act(self, ac):
        self.env.act(ac)


class ClippedWithCare(Wrapper):
    """Its final observation happens to stay as it is."""

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, np.maximum(ob, [2, 0, 0]), first

    def get_info(self):
        infos = self.env.get_info()
        for info in infos:
            if "final_ob" in info:
                info["final_ob"] = np.maximum(info["final_ob"], [2, 0, 0])
        return infos


class Negated(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return -ob


@pytest.mark.parametrize(
    "wrap",
    [
        ScaledReward,
        ClippedWithCare,
        lambda env: Negated(ScaledReward(env)),
        lambda env: ScaledReward(Negated(env)),
    ],
)
def test_a_correct_wrapper_gets_no_warning(wrap):
    env = ToGymVectorEnv(wrap(clock()), "SameStep")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.reset()
        env.reset(seed=1)
        assert sum(env.step([1])[3][0] for _ in range(9)) == 3
    assert caught == []


def test_a_recorder_stores_the_final_observation_that_was_shown():
    run_vector(gym3lite.TrajectoryRecorderWrapper(Scaled(clock()), "out"), 1)
    episode = pickle.loads(Path("out/000000000.pickle").read_bytes())
    assert [*episode["ob"][:, 0], episode["final_ob"][0]] == [0, 100, 200, 300]


def test_a_wrapper_that_ends_episodes_itself_needs_same_step_mode():
    class TwoLives(Wrapper):
        def observe(self):
            rew, ob, first = self.env.observe()
            return rew, ob, first | (ob[:, 0] == 2)

    env = ToGymVectorEnv(TwoLives(clock(9)))
    env.reset()
    with pytest.warns(UserWarning, match="SAME_STEP") as caught:
        assert [env.step([1])[2][0] for _ in range(4)] == [False, True, False, False]
    assert len(caught) == 1


class SkipsFrames(Wrapper):
    def act(self, ac):
        for _ in range(2):
            self.env.act(ac)
            if self.env.observe()[2][0]:
                break


def test_a_wrapper_that_acts_twice_is_told_not_to_defer_resets():
    with pytest.warns(UserWarning, match="can_defer_resets = False") as caught:
        env = ToGymEnv(SkipsFrames(clock()))
        for _ in range(2):
            env.reset(), env.step(1), env.step(1)
    assert len(caught) == 1

    class Mended(SkipsFrames):
        can_defer_resets = False

    assert run_single(Mended(clock()), 2) == [(0, False), (2, False), (3, True)] * 2


def test_a_wrapper_that_never_looks_gets_no_act_but_the_users():
    class Logs(Wrapper):
        acts = 0

        def act(self, ac):
            self.acts += 1
            self.env.act(ac)

    env = Logs(clock())
    run_single(env, 3)
    assert env.acts == 9


@pytest.mark.parametrize("wrap", [CountsAfterActing, RunningSum])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.filterwarnings("ignore:RunningSum")
def test_reset_recovers_from_an_exception_under_a_wrapper(wrap, seed):
    env = ToGymEnv(wrap(FromGymEnv(Faulty("raise", "step", at_step=2))))
    env.step(1)
    with pytest.raises(KeyError):
        env.step(1)
    env.reset(seed=seed)
    assert gym3lite.unwrap(env.env).observe()[2].all()


def test_a_worker_that_dies_in_a_deferred_reset():
    kwargs = {"fault": "sigkill", "when": "reset", "length": 2}
    with gym3lite.SubprocEnv(Faulty, kwargs, max_restarts=1) as env:
        assert run_single(CountsAfterActing(env), 2) == [(0, False), (1, False), (2, True)] * 2


class Holder(gym3lite.Env):
    """Holds an Env without being a Wrapper, and reaches it through `callmethod`."""

    def __init__(self, inner):
        super().__init__(inner.ob_space, inner.ac_space, inner.num)
        self.observe, self.act, self._inner = inner.observe, inner.act, inner

    def callmethod(self, method, *args, **kwargs):
        return self._inner.callmethod(method, *args, **kwargs)


class Dispatcher(Holder):
    length = 7

    def callmethod(self, method, *args, **kwargs):
        return getattr(self, method)(*args, **kwargs)


class Strict(Dispatcher):
    def callmethod(self, method, *args, **kwargs):
        raise NotImplementedError(method)


def drawing():
    return FromGymEnv(Counter(render_mode="rgb_array"))


@pytest.mark.parametrize(
    "make", [drawing, lambda: gym3lite.ConcatEnv([drawing()]), lambda: gym3lite.SubprocEnv(drawing)]
)
def test_attributes_and_frames_of_an_env_that_is_held(make):
    with make() as inner:
        env = ToGymVectorEnv(Holder(inner), "SameStep")
        assert env.get_attr("length") == (5,)
        env.set_attr("length", 1)
        assert env.step([0])[2].all()
        assert env.render()[0].shape == (15, 21, 3)


@pytest.mark.parametrize("kind", [Dispatcher, Strict])
def test_attributes_of_an_env_with_a_callmethod_of_its_own(kind):
    assert ToGymVectorEnv(kind(clock()), "SameStep").get_attr("length") == (7,)
