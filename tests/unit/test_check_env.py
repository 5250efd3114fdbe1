"""check_env finds each kind of breach."""

import gymnasium
import numpy as np
import pytest
from envs import Counter

import gym3lite
from gym3lite import Wrapper, testing


def counters():
    return gym3lite.vectorize_gym(2, Counter, use_subproc=False)


class DoubleRewards(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew.astype(float), ob, first


class Noisy(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, ob + np.random.default_rng().normal(), first


class NeverFirst(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, ob, first & False


class Scaled(Wrapper):
    can_defer_resets = keeps_final_ob = True

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, 2 * ob, first


class ShortFinalOb(Wrapper):
    def get_info(self):
        return [
            {**info, "final_ob": [0]} if "final_ob" in info else info
            for info in self.env.get_info()
        ]


class AlwaysFinal(Wrapper):
    def get_info(self):
        return [{"final_ob": np.zeros(3), **info} for info in self.env.get_info()]


class NoCause(Wrapper):
    def get_info(self):
        return [{**info, "terminated": False, "truncated": False} for info in self.env.get_info()]


class InfoOnce(Wrapper):
    news = False

    def act(self, ac):
        self.news = True
        self.env.act(ac)

    def get_info(self):
        news, self.news = self.news, False
        return [{"news": 1} if news else {} for _ in range(self.num)]


class IgnoresSeed(Wrapper):
    def reset(self, seed=None, options=None, mask=None):
        self.env.reset(None, options, mask)


class IgnoresMask(Wrapper):
    def reset(self, seed=None, options=None, mask=None):
        self.env.reset(seed, options)


class IgnoresReset(Wrapper):
    def reset(self, seed=None, options=None, mask=None):
        if seed is not None:
            self.env.reset(seed)


class KeepsLastAction(Wrapper):
    pending = None

    def act(self, ac):
        self.pending = ac

    def observe(self):
        if self.pending is not None:
            self.env.act(self.pending)
        self.pending = None
        return self.env.observe()


class IgnoresState(Wrapper):
    def set_state(self, states):
        pass


class TextStates(Wrapper):
    def get_state(self):
        return ["a", "b"]


class OnlyClaimsToDefer(Wrapper):
    def defer_resets(self, *, enabled=True):
        pass


class PaysMoreWhenDeferred(Wrapper):
    can_defer_resets = True

    def observe(self):
        rew, ob, first = self.env.observe()
        return rew * (1 + self.resets_deferred), ob, first


BREACHES = {
    DoubleRewards: "rew must be an array of float32",
    Noisy: "called again",
    NeverFirst: "a new Env must show first",
    Scaled: "final_ob.*differs.*ObservationWrapper",
    ShortFinalOb: r"final_ob'\] has shape",
    AlwaysFinal: "first is false",
    NoCause: "terminated or truncated",
    InfoOnce: r"get_info\(\) gave other keys",
    IgnoresSeed: r"after reset\(seed=0\)",
    IgnoresMask: "changed another row",
    IgnoresReset: r"after reset\(\)",
    KeepsLastAction: "not all applied",
    IgnoresState: r"after set_state\(\)",
    TextStates: "list of 2 bytes",
    OnlyClaimsToDefer: "while resets are deferred",
    PaysMoreWhenDeferred: "changed a reward",
}


@pytest.mark.parametrize("wrap", BREACHES)
def test_a_breach(wrap):
    with pytest.raises(AssertionError, match=BREACHES[wrap]):
        testing.check_env(lambda: wrap(counters()), steps=20)


class Penalised(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew - 0.5, ob, first


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        counters,
        testing.IdentityEnv,
        lambda: IgnoresSeed(testing.FixedSequenceEnv(episode_len=15)),
        lambda: Penalised(counters()),
        lambda: gym3lite.FromGymEnv(gymnasium.wrappers.NormalizeReward(Counter())),
    ],
)
def test_a_sound_env(make):
    assert testing.check_env(make, steps=40) is None


@pytest.mark.filterwarnings("error")
def test_a_sound_env_with_the_default_number_of_steps():
    assert testing.check_env(testing.FixedSequenceEnv) is None


def test_a_false_claim_to_reset():
    class Claiming(testing.FixedSequenceEnv):
        can_reset = True

    with pytest.raises(AssertionError, match="can_reset is true"):
        testing.check_env(Claiming)


def test_too_few_steps_and_wrong_arguments():
    with pytest.warns(UserWarning, match="no episode ended"):
        testing.check_env(testing.TimingEnv, steps=5)
    with pytest.raises(TypeError, match="a function that builds"):
        testing.check_env(testing.TimingEnv())
    with pytest.raises(TypeError, match="FromGymEnv"):
        testing.check_env(Counter)
