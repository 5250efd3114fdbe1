"""What planners need of BatchSimulator, beyond a step from a state."""

import random
from collections import deque
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Counter, make_dm
from gymnasium import spaces
from helpers import assert_same, needs

from gym3lite import BatchSimulator, FromGymEnv, NotSupportedError


@pytest.fixture(scope="module", params=["workers", "of an Env"])
def shared_sim(request, share):
    in_workers = request.param == "workers"
    env_fn = Counter if in_workers else lambda: FromGymEnv(Counter())
    return share(BatchSimulator, env_fn, use_subproc=in_workers)


@pytest.fixture
def sim(shared_sim):
    shared_sim.reset(seed=0)
    return shared_sim


def test_sequences_of_different_lengths(sim):
    result = sim.rollout([[1, 2], [], np.array([1] * 7), [3]])
    assert result.lengths.tolist() == [2, 0, 5, 1]
    assert result.rew.shape == (4, 7)
    assert result.rew.sum(1).tolist() == result.ob[:, 1].tolist() == [3, 0, 5, 3]
    assert sim.rollout(np.zeros((0, 4), int)).rew.shape == (0, 4)
    with pytest.raises(ValueError, match=r"sequence 1: .* has 10 at \[2\]"):
        sim.rollout([[1], [1, 2, 10]])


class TwoHands(Counter):
    action_space = spaces.Dict(left=spaces.Discrete(5), right=spaces.Box(0, 9, (2,)))

    def step(self, action):
        return super().step(int(action["left"] + action["right"].sum()))


def test_sequences_of_a_dict_space():
    with BatchSimulator(TwoHands, use_subproc=False) as sim:
        plans = {"left": [[1], [], [2, 3]], "right": [[[1, 1]], [], [[0, 0], [2, 2]]]}
        assert sim.rollout(plans).rew.tolist() == [[3, 0], [0, 0], [2, 7]]
        assert sim.rollout({"left": [[], []], "right": [[], []]}).rew.shape == (2, 0)
        with pytest.raises(ValueError, match=r"sequence 1: .*right"):
            sim.rollout({**plans, "right": [[[1, 1]], [[1, 1]], []]})
        with pytest.raises(ValueError, match="has 2 sequences, not 3"):
            sim.rollout({**plans, "right": plans["right"][:2]})


def test_every_steps_observation_info_and_state(sim):
    result = sim.rollout([[1, 2], [2] * 9, []], keep=["ob", "infos", "states"])
    assert [ob[:, 1].tolist() for ob in result.steps["ob"]] == [[1, 3], [2, 4, 6, 8, 10], []]
    assert [info["seen"][1] for info in result.steps["infos"][1]] == [2, 4, 6, 8, 10]
    assert_same(result.steps["infos"][1][-1], result.infos[1])
    assert sim.step_batch([1] * 5, result.steps["states"][1]).ob[:, 1].tolist() == [3, 5, 7, 9, 10]
    assert result[-1] is result.steps
    assert sim.rollout([[1]]).steps == {}
    for keep, named in (["obs"], "'obs'"), (True, "True"):
        with pytest.raises(ValueError, match=f"keep takes .* got {named}"):
            sim.rollout([[1]], keep=keep)


def test_small_observations_come_back_in_order_and_stay_the_callers(sim):
    actions = np.arange(29) % 10
    ob = sim.step_batch(actions).ob
    sim.step_batch([0] * 29)
    assert ob[:, 1].tolist() == actions.tolist()


def test_callmethod(sim):
    states = sim.step_batch([0, 0], n_repeat_action=[1, 3]).states
    assert [frame[0, 0, 0] for frame in sim.callmethod("render", states=states)] == [20, 60]
    assert sim.callmethod("add", [1, 2], other=[10, 20], states=states) == [11, 22]
    assert sim.callmethod("add", [4]) == [4]
    with pytest.raises(ValueError, match="argument 0"):
        sim.callmethod("add", [1], states=states)


def test_the_current_state_keeps_what_a_method_changes():
    with BatchSimulator(Counter, use_subproc=False) as sim:
        sim.callmethod("set_wrapper_attr", ["length"], [2])
        assert sim.rollout([[0] * 9]).lengths.tolist() == [2]


class Noisy(Counter):
    """Each entry of its observation comes from a generator of another kind."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def __init__(self):
        super().__init__()
        self.action_space, self.ob = spaces.Discrete(1 << 30), np.zeros(5)
        self.parts, hidden = {"old": np.random.RandomState(0)}, np.random.default_rng(0)
        self.python, self.draw = random.Random(0), lambda: hidden.random()

    def step(self, action):
        draws = self.np_random.random, self.parts["old"].rand, self.python.random, self.draw
        return (
            np.array([*(draw() for draw in draws), self.action_space.sample()]),
            0,
            False,
            False,
            {},
        )


def test_seeds_reach_every_generator_and_give_the_same_in_any_worker():
    with BatchSimulator(Noisy, num_workers=2) as sim:
        assert len(np.unique(sim.step_batch([0] * 8).ob)) == 5
        seeded = sim.step_batch([0] * 8, seeds=3).ob
        assert len(np.unique(seeded)) == 40
        assert_same(sim.rollout([[0]] * 8, seeds=range(10, 2, -1)).ob, seeded[::-1])
        assert_same(sim.step_batch([0, 0], seeds=[None, 4]).ob[0], sim.step_batch([0]).ob[0])
        with pytest.raises(ValueError, match="seed"):
            sim.step_batch([0, 0], seeds=[1])


@dataclass(slots=True)
class Wind:
    rng: np.random.Generator


HIDING_PLACES = {
    "method": (lambda rng: rng.normal, lambda held: held()),
    "partial": (lambda rng: partial(rng.normal, 0), lambda held: held()),
    "deque": (lambda rng: deque([rng]), lambda held: held[0].normal()),
    "slots": (Wind, lambda held: held.rng.normal()),
    "also on a long path": (
        lambda rng: {"far": [[wind := {"rng": rng}]], "near": wind},
        lambda held: held["near"]["rng"].normal(),
    ),
}


@pytest.mark.parametrize(("hide", "draw"), HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_seeds_reach_a_generator_inside_another_object(hide, draw):
    class Windy(gymnasium.RewardWrapper):
        def __init__(self):
            super().__init__(Counter())
            self.held = hide(np.random.default_rng(0))

        def reward(self, reward):
            return draw(self.held)

    with BatchSimulator(Windy, use_subproc=False) as sim:
        assert len(set(sim.step_batch([0] * 3, seeds=1).rew)) == 3


@needs("dm_control")
def test_seeds_reach_a_dm_control_task():
    with BatchSimulator(make_dm, {"domain": "reacher", "task": "easy"}, use_subproc=False) as sim:
        states = sim.step_batch(np.zeros((3, 2)), seeds=[1, 2, 1]).states
        starts = []
        for state in states:
            sim.set_state(state)
            starts.append(sim.reset()[1]["position"].tolist())
    assert starts[0] == starts[2] != starts[1]


@needs("ale_py")
def test_seeds_decide_which_atari_actions_stick():
    kwargs = {"id": "ale_py:ALE/Pong-v5", "frameskip": 1, "obs_type": "ram"}
    with BatchSimulator(env_kwargs=kwargs, use_subproc=False) as sim:
        sim.reset(seed=0)
        sim.step(0, n_repeat_action=80)
        sim.step(2, n_repeat_action=4)

        def outcomes(plans, **options):
            rams = sim.rollout(plans, **options).ob
            return sorted(np.unique(rams, axis=0, return_counts=True)[1].tolist())

        assert outcomes([[2, 3] * 6] * 8) == [8]
        assert len(outcomes([[2, 3] * 6] * 8, seeds=0)) > 2
        # A quarter of first frames repeat the saved joystick, and so move the paddle.
        *stuck, free = outcomes([[0] * 4] * 200, seeds=0)
        assert 30 < sum(stuck) < 70 < free


@pytest.mark.parametrize("options", [{"use_subproc": False}, {"num_workers": 2}], ids=str)
def test_a_simulator_refuses_an_env_with_state_that_a_save_misses(options):
    class CountsOnItsClass(Counter):
        total = 0

        def step(self, action):
            type(self).total += 1
            self.ob[2] = self.total
            return super().step(action)

    with BatchSimulator(partial(CountsOnItsClass, length=99), **options) as sim:
        for _ in range(2):
            with pytest.raises(NotSupportedError, match=r"at step \d, ob\[2\] is [\d.]+ and not"):
                sim.rollout([[1] * 20])


class Forgetful(gymnasium.Wrapper):
    """Its get_state() leaves out a bonus, which begins at the tenth step."""

    def __init__(self):
        super().__init__(Counter(length=99))
        self.time = Forgetful.bonus = 0

    def step(self, action):
        ob, rew, *rest = super().step(action)
        self.time, Forgetful.bonus = self.time + 1, self.bonus + (self.time >= 9)
        return ob, rew + self.bonus, *rest

    def get_state(self):
        return self.time

    def set_state(self, state):
        self.time, Forgetful.bonus = state, 0


@pytest.mark.parametrize(
    "plan",
    [
        lambda sim: sim.rollout([[1], [1] * 30]),
        lambda sim: sim.step(1, n_repeat_action=30),
        lambda sim: [sim.step(1) for _ in range(16)],
    ],
    ids=["rollout", "repeats", "single steps"],
)
def test_the_replay_check_follows_the_users_path(plan):
    with BatchSimulator(Forgetful, use_subproc=False) as sim:
        with pytest.raises(NotSupportedError, match=r"at step 13, the reward is 2.0 and not 5.0"):
            plan(sim)


def test_the_replay_check_takes_only_the_users_moves_and_can_be_left_out():
    calls = []

    class Logged(gymnasium.Wrapper):
        def step(self, action):
            calls.append(int(action))
            return super().step(action)

    for check_replay, extra in (True, [4, 5] * 2), (False, []):
        calls.clear()
        options = {"use_subproc": False, "check_replay": check_replay}
        with BatchSimulator(lambda: Logged(Counter()), **options) as sim:
            assert sim.rollout([[3], [4, 5]]).ob[:, 1].tolist() == [3, 9]
        assert calls == [*extra, 3, 4, 5]


class DrawsGlobally(Counter):
    """Its draws change no result, so its restores are exact."""

    def reset(self, **kwargs):
        np.random.seed(0)
        random.seed(0)
        return super().reset(**kwargs)

    def step(self, action):
        return *super().step(action)[:4], {"draw": np.random.rand() + random.random()}


@pytest.mark.parametrize("options", [{"use_subproc": False}, {"num_workers": 1}], ids=str)
def test_the_replay_check_leaves_the_global_generators_as_they_were(options):
    with BatchSimulator(DrawsGlobally, **options) as sim:
        draws = [info["draw"] for info in sim.step_batch([0, 1]).infos]
    numpys, pythons = np.random.RandomState(0), random.Random(0)
    assert draws == [numpys.rand() + pythons.random() for _ in range(2)]


@pytest.mark.parametrize("side", [700, 1200], ids=["two fit", "none fits"])
def test_frames_come_back_in_order_and_stay_the_callers(side):
    class Screen(gymnasium.ObservationWrapper):
        def __init__(self):
            super().__init__(Counter(length=99))
            self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

        def observation(self, ob):
            return np.full((side, side, 3), ob[1], np.uint8)

    counts = list(range(1, 6 if side > 1000 else 18))
    with BatchSimulator(Screen, num_workers=2, check_replay=False) as sim:
        frames = sim.step_batch([1] * len(counts), n_repeat_action=counts).ob
        sim.step_batch([0] * len(counts))
    assert frames.min((1, 2, 3)).tolist() == frames.max((1, 2, 3)).tolist() == counts
