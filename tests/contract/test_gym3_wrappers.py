"""A wrapper written for gym3 sees gym3's stream alone. All else is right, absent or refused."""

import copy
import ctypes
import pickle
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from envs import Counter, Faulty
from helpers import assert_same, needs, play

import gym3lite
from gym3lite import FromGymEnv, NotSupportedError, ToGymEnv, ToGymVectorEnv, Wrapper, types

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def clock(length=3, seed=None):
    """Observes the steps of its episode in the first entry, and is truncated by the action 1."""
    return FromGymEnv(Counter(length), seed=seed)


class Same(gym3lite.ObservationWrapper):
    def observation(self, ob):
        return ob


PLACES = {
    "on top": lambda wrap: wrap(clock()),
    "under ours": lambda wrap: Same(gym3lite.EpisodeStatsWrapper(wrap(clock()))),
    "over ours": lambda wrap: wrap(Same(gym3lite.EpisodeStatsWrapper(clock()))),
    "in a ConcatEnv": lambda wrap: gym3lite.ConcatEnv([wrap(clock())], pad=True),
    "in a batch": lambda wrap: gym3lite.vectorize_gym(1, lambda: wrap(clock()), use_subproc=False),
}
each_place = pytest.mark.parametrize("place", PLACES)


def declaring(wrap, **declarations):
    return type(wrap.__name__, (wrap,), declarations)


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


def run_same_step(env, episodes):
    adapter = ToGymVectorEnv(env, "SameStep")
    shown = [(adapter.reset()[0][0, 0], False)]
    while sum(ended for _, ended in shown) < episodes:
        ob, _, terminated, truncated, infos = adapter.step([1])
        assert not terminated[0]
        if truncated[0]:
            shown.append((infos["final_obs"][0][0], True))
        shown.append((ob[0, 0], False))
    return shown[:-1]


def episodes_of(*obs, count=2):
    return [(ob, ob == obs[-1]) for ob in obs] * count


# Final observations


class Scaled(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 10 * ob, first


class ScaledWithNotes(Scaled):
    def get_info(self):
        return [{**info, "note": 1} for info in super().get_info()]


class ScaledWithCopiedInfos(Scaled):
    def get_info(self):
        return copy.deepcopy(super().get_info())


class ScaledWithKeptInfos(Scaled):
    can_reset = True
    infos = ({},)

    def act(self, ac):
        self.env.act(ac)
        self.infos = self.env.get_info()

    def get_info(self):
        return list(self.infos)


class ScaledByNativeCode(Wrapper):
    """As through torch.from_numpy, which ignores that an array is read-only."""

    def observe(self):
        rew, ob, first = self.env.observe()
        ctypes.memset(ob.ctypes.data, 1, ob.nbytes)
        return rew, ob, first


class DrawnOn(Wrapper):
    """As by OpenCV, which has an error of its own for a read-only array."""

    def observe(self):
        rew, ob, first = self.env.observe()
        if not ob.flags.writeable:
            raise TypeError("bad argument")
        ob[:, 1] = 1
        return rew, ob, first


class ScaledWithoutInfos(Scaled):
    def get_info(self):
        return [{} for _ in range(self.num)]


class ScalingWatcher(gym3lite.StepWatcher):
    can_defer_resets = False

    def observe(self):
        rew, ob, first = super().observe()
        return rew, 10 * ob, first


class Shortened(Wrapper):
    def __init__(self, env):
        super().__init__(env, types.TensorType(types.Real("float64"), (1,)))

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 10 * ob[:, :1], first


class ClippedInPlace(Wrapper):
    """It changes no observation but the final one, which it never sees."""

    def observe(self):
        rew, ob, first = self.env.observe()
        ob[ob[:, 0] > 2, 0] = 2
        return rew, ob, first


CHANGING_OBS = [
    Scaled,
    ScaledWithNotes,
    ScaledWithCopiedInfos,
    ScaledWithKeptInfos,
    ScaledByNativeCode,
    DrawnOn,
    ScaledWithoutInfos,
    ScalingWatcher,
    Shortened,
    ClippedInPlace,
]


@each_place
@pytest.mark.parametrize("wrap", CHANGING_OBS)
def test_final_ob_is_absent_above_a_wrapper_that_changes_observations(place, wrap):
    (info,) = play(PLACES[place](wrap), [[1]] * 3)[-1][3]
    assert "final_ob" not in info
    assert info.get("truncated") or wrap is ScaledWithoutInfos


@each_place
@pytest.mark.parametrize("wrap", CHANGING_OBS)
@pytest.mark.parametrize("run", [run_single, run_same_step])
def test_an_adapter_that_needs_final_ob_names_the_wrapper(place, wrap, run):
    with pytest.raises(NotSupportedError, match=f"{wrap.__name__} changes .*ObservationWrapper"):
        run(PLACES[place](wrap), 1)


def test_so_do_the_other_front_ends_that_need_final_ob():
    options = {"env_fn": lambda: Scaled(clock(1)), "use_subproc": False}
    with gym3lite.Collector(1, **options) as collector:
        with pytest.raises(NotSupportedError, match="Scaled changes observations"):
            collector.collect(lambda ob, first: [1], 1)
    with gym3lite.EnvManager(1, **options) as manager:
        with pytest.raises(NotSupportedError, match="Scaled changes observations"):
            manager.step({0: 1})


def test_a_wrapper_of_the_script_in_a_worker():
    class Local(Wrapper):
        def observe(self):
            rew, ob, first = self.env.observe()
            return rew, 10 * ob, first

    with gym3lite.SubprocEnv(lambda: Local(clock())) as env:
        assert "final_ob" not in play(env, [[1]] * 3)[-1][3][0]
        with pytest.raises(NotSupportedError, match="env 0: Local changes observations"):
            run_same_step(env, 1)


def test_a_recorder_stores_no_wrong_final_observation():
    play(gym3lite.TrajectoryRecorderWrapper(Scaled(clock()), "out"), [[1]] * 3)
    episode = pickle.loads(Path("out/000000000.pickle").read_bytes())
    assert (episode["truncated"], episode["final_ob"]) == (True, None)


class ScaledWithCare(Scaled):
    def get_info(self):
        infos = super().get_info()
        for info in infos:
            if "final_ob" in info:
                info["final_ob"] = 10 * info["final_ob"]
        return infos


class ScaledInPlace(Scaled):
    def get_info(self):
        infos = super().get_info()
        for info in infos:
            if "final_ob" in info:
                info["final_ob"] *= 10
        return infos


class ScaledInItsCopy(ScaledInPlace, ScaledWithCopiedInfos):
    pass


@each_place
@pytest.mark.parametrize("run", [run_single, run_same_step])
@pytest.mark.parametrize("wrap", [ScaledWithCare, ScaledInItsCopy, ScaledInPlace])
def test_a_wrapper_may_replace_final_ob_itself(place, run, wrap):
    assert run(PLACES[place](wrap), 2) == episodes_of(0, 10, 20, 30)


@each_place
@pytest.mark.parametrize("run", [run_single, run_vector, run_disabled])
@pytest.mark.parametrize("wrap", [Scaled, Shortened, ScaledWithNotes, ScaledWithoutInfos])
def test_with_deferred_resets_a_wrapper_sees_the_final_observation(run, place, wrap):
    env = PLACES[place](declaring(wrap, can_defer_resets=True))
    assert run(env, 2) == episodes_of(0, 10, 20, 30)


# The manual's stateless wrappers


class Copied(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, ob.copy(), first


@each_place
def test_a_wrapper_may_declare_that_final_ob_is_right(place):
    with pytest.raises(NotSupportedError, match="keeps_final_ob = True"):
        run_same_step(PLACES[place](Copied), 1)
    declared = declaring(Copied, keeps_final_ob=True)
    assert run_same_step(PLACES[place](declared), 2) == episodes_of(0, 1, 2, 3)


class Tagged(Wrapper):
    def get_info(self):
        obs = self.env.observe()[1]
        pairs = zip(super().get_info(), obs, strict=True)
        return [{**info, "clock": ob[0], "began": "began" in info and "yes"} for info, ob in pairs]


@each_place
def test_every_resets_info_has_passed_through_a_wrapper(place):
    adapter = ToGymEnv(PLACES[place](Tagged))
    for _ in range(2):
        assert adapter.reset()[1] == {"clock": 0, "began": "yes"}
        for _ in range(3):
            assert not adapter.step(1)[4]["began"]


def test_an_adapter_sees_the_get_info_of_a_second_base():
    class Both(ClipReward, Tagged):
        pass

    adapter = ToGymEnv(Both(clock()))
    adapter.reset()
    assert adapter.step(1)[4]["clock"] == 1


def test_a_wrapper_can_unwrap_itself_in_get_info():
    class Peeking(ClipReward):
        def get_info(self):
            return [{"length": gym3lite.unwrap(self).gym_env.length}]

    assert Peeking(Same(clock())).get_info() == [{"length": 3}]


class ClipReward(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return np.clip(rew, 0, 0.5), ob, first


class ScaleReward(Wrapper):
    def __init__(self, env, scale=2):
        super().__init__(env)
        self.scale = scale

    def observe(self):
        rew, ob, first = self.env.observe()
        return self.scale * rew, ob, first


class ClipAction(Wrapper):
    def act(self, ac):
        self.env.act(np.minimum(ac, 5))


class DropsInfos(Wrapper):
    def get_info(self):
        return [{} for _ in range(self.num)]


STATELESS = [ClipReward, ScaleReward, ClipAction, DropsInfos]


@each_place
@pytest.mark.parametrize("wrap", STATELESS)
@pytest.mark.parametrize("run", [run_single, run_same_step])
def test_a_stateless_wrapper_passes_final_ob(run, wrap, place):
    assert run(PLACES[place](wrap), 2) == episodes_of(0, 1, 2, 3)


@pytest.mark.parametrize("wrap", STATELESS)
def test_a_stateless_wrapper_passes_every_reset(wrap):
    env, plain = ToGymEnv(wrap(clock(seed=5))), Counter()
    for seed in 1, 2:
        assert_same(env.reset(seed=seed)[0], plain.reset(seed=seed)[0])
        env.step(1)
    both = wrap(gym3lite.ConcatEnv([clock(), clock()]))
    both.act([1, 1])
    both.reset(mask=[False, True])
    assert both.observe()[2].tolist() == [False, True]


@needs("stable_baselines3")
@pytest.mark.parametrize("wrap", STATELESS)
def test_a_stateless_wrapper_under_stable_baselines3(wrap):
    with closing(gym3lite.ToBaselinesVecEnv(wrap(clock(2, seed=5)))) as env:
        env.seed(1)
        assert_same(env.reset()[0], Counter().reset(seed=1)[0])
        env.step([1])
        (info,) = env.step([1])[3]
    assert (info["terminal_observation"][0], info["TimeLimit.truncated"]) == (2, True)


@pytest.mark.parametrize("wrap", [ClipReward, ClipAction, declaring(ScaleReward, stateless=True)])
def test_a_wrapper_with_nothing_to_save_passes_states(wrap):
    env = wrap(clock())
    states, expected = env.get_state(), play(env, [[1]] * 4)
    env.set_state(states)
    assert_same(play(env, [[1]] * 4), expected)


# Wrappers that keep track of steps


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


class CountsSteps(Wrapper):
    steps = 0

    def act(self, ac):
        self.env.act(ac)
        self.steps = 0 if self.env.observe()[2][0] else self.steps + 1


@each_place
@pytest.mark.parametrize("wrap", [RunningSum, CountsSteps])
def test_a_reset_or_a_restore_that_a_wrapper_would_miss_is_refused(place, wrap):
    env = PLACES[place](wrap)
    before = play(env, [[1]])[-1]
    with pytest.raises(NotSupportedError, match=f"{wrap.__name__} may keep .*`stateless = True`"):
        env.reset()
    with pytest.raises(NotSupportedError, match=f"{wrap.__name__} may keep"):
        ToGymEnv(env).reset(seed=0)
    with pytest.raises(NotSupportedError, match=f"{wrap.__name__} has attributes .*get_state"):
        env.get_state()
    assert_same(play(env, [])[0], before)


def test_check_env_passes_a_wrapper_that_allows_only_the_first_reset():
    gym3lite.testing.check_env(lambda: CountsSteps(clock()))


def test_a_restore_is_refused_too():
    with pytest.raises(NotSupportedError, match="RunningSum has attributes"):
        RunningSum(clock()).set_state(clock().get_state())


def test_the_first_reset_passes_a_wrapper_that_has_seen_nothing():
    assert_same(ToGymEnv(CountsSteps(clock())).reset(seed=1)[0], Counter().reset(seed=1)[0])


class RestartingSum(RunningSum):
    can_defer_resets = True

    def reset(self, seed=None, options=None, mask=None):
        super().reset(seed, options, mask)
        self.total = self.env.observe()[1]


@each_place
@pytest.mark.parametrize("run", [run_single, run_vector, run_disabled])
def test_a_wrapper_that_has_heard_of_resets(run, place):
    assert run(PLACES[place](RestartingSum), 2) == episodes_of(0, 1, 3, 6)


def test_a_declaration_does_not_speak_for_a_subclass():
    class Counting(declaring(ClipAction, stateless=True, can_defer_resets=True), CountsSteps):
        def act(self, ac):
            CountsSteps.act(self, ac)

    env = Counting(clock(seed=0))
    for call in env.reset, env.get_state, env.defer_resets:
        with pytest.raises(NotSupportedError, match="Counting"):
            call()


# Deferred resets


class Penalised(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew - 10 * first, ob, first


class Repeats(Wrapper):
    def act(self, ac):
        for _ in range(2):
            self.env.act(ac)
            if self.env.observe()[2][0]:
                break


def test_to_gym_env_puts_a_penalty_on_the_last_step():
    env = ToGymEnv(Penalised(clock(2)))
    for _ in range(2):
        env.reset()
        assert [env.step(1)[1] for _ in range(2)] == [1, -9]


def test_to_gym_env_over_an_action_repeat():
    assert run_single(Repeats(clock()), 2) == episodes_of(0, 2, 3)


def test_to_gym_env_sends_only_the_users_actions():
    class Logs(Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.seen = []

        def act(self, ac):
            self.env.act(ac)
            self.seen.append((ac[0], self.env.observe()[2][0]))

    run_single(env := Logs(clock()), 3)
    assert env.seen == [(1, False), (1, False), (1, True)] * 3


@each_place
@pytest.mark.parametrize("wrap", [Penalised, Repeats])
def test_next_step_mode_needs_a_declaration(place, wrap):
    with pytest.raises(NotSupportedError, match=f"{wrap.__name__} .*can_defer_resets = True.*SAME"):
        ToGymVectorEnv(PLACES[place](wrap))


def test_a_declaration_cannot_make_an_env_defer():
    env = declaring(ClipReward, can_defer_resets=True)(gym3lite.testing.FixedSequenceEnv(2, 1))
    with pytest.raises(NotSupportedError, match=r"FixedSequenceEnv.* cannot defer"):
        ToGymVectorEnv(env)
    assert ToGymEnv(env).step(0)[2]


def test_a_wrapper_that_ends_episodes_itself():
    class TwoLives(Wrapper):
        def observe(self):
            rew, ob, first = self.env.observe()
            return rew, ob, first | (ob[:, 0] == 2)

    env = ToGymVectorEnv(TwoLives(clock(9)), "SameStep")
    env.reset()
    assert [env.step([1])[2][0] for _ in range(4)] == [False, True, False, False]


# Rows


class Reversed(Wrapper):
    def observe(self):
        return tuple(part[::-1] for part in self.env.observe())

    def act(self, ac):
        self.env.act(ac[::-1])

    def get_info(self):
        return self.env.get_info()[::-1]


def test_a_call_for_chosen_rows_is_refused_by_a_wrapper_that_may_move_them():
    env = Reversed(gym3lite.vectorize_gym(2, Counter, use_subproc=False))
    for call in (
        lambda: env.reset(mask=[True, False]),
        lambda: env.reset(options=[{"start": 1}, None]),
        lambda: env.replace(0, Counter),
    ):
        with pytest.raises(NotSupportedError, match=r"Reversed may move rows.*can_reset = True"):
            call()


def test_a_concat_env_resets_no_member_if_one_refuses_chosen_rows():
    pairs = [gym3lite.vectorize_gym(2, Counter, use_subproc=False) for _ in range(2)]
    env = gym3lite.ConcatEnv([pairs[0], Reversed(pairs[1])])
    env.act([1] * 4)
    with pytest.raises(NotSupportedError, match="Reversed may move rows"):
        env.reset(mask=[True, False, True, False])
    assert not env.observe()[2].any()


def test_endings_move_with_their_rows():
    wrap = declaring(Reversed, can_defer_resets=True)
    env = ToGymVectorEnv(wrap(gym3lite.ConcatEnv([clock(1), clock(3)])))
    ob, _, _, truncated, _ = env.step(np.array([1, 1]))
    assert (ob[:, 0].tolist(), truncated.tolist()) == ([1, 1], [False, True])


# Failures


@pytest.mark.parametrize("seed", [None, 1])
def test_reset_recovers_from_an_exception_under_a_wrapper(seed):
    env = ToGymEnv(RestartingSum(FromGymEnv(Faulty("raise", "step", at_step=2))))
    env.step(1)
    with pytest.raises(KeyError):
        env.step(1)
    env.reset(seed=seed)
    assert gym3lite.unwrap(env.env).observe()[2].all()


# An Env that holds another without being a Wrapper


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


def test_a_concat_env_refuses_even_an_empty_reset_that_a_member_could_not_take():
    env = gym3lite.ConcatEnv([clock(), CountsSteps(clock())])
    env.act([1, 1])
    with pytest.raises(NotSupportedError, match="member 1: CountsSteps may keep track"):
        env.reset(mask=[False, False])
