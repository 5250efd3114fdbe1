import gymnasium
import numpy as np
import pytest
from helpers import actions, assert_same, needs, play, run_script

from gym3lite import FromGymEnv, NotSupportedError
from gym3lite._snapshots.atari import _divert_calls

pytestmark = needs("ale_py")


def atari(game, **kwargs):
    return gymnasium.make(f"ale_py:ALE/{game}-v5", **kwargs)


def assert_saves_are_invisible_and_exact(env_fn, steps):
    """Compare a run that is saved at each step, and its restores, with one that is never saved."""
    untouched, saved, restored = (FromGymEnv(env_fn(), seed=seed) for seed in (0, 0, 1))
    plan = actions(saved, steps)
    expected, states = play(untouched, plan), {}
    play(saved, plan[:7])  # so that the first save has to find the joystick
    for step in range(7, steps):
        states[step] = saved.get_state()
        assert_same(play(saved, plan[step : step + 1]), expected[step : step + 2])
    for step in np.random.default_rng(0).permutation(list(states)):
        restored.set_state(states[step])
        assert_same(play(restored, plan[step : step + 2]), expected[step : step + 3])


class PaysForTheScreenBefore(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.parts = {"emulators": (env.unwrapped.ale,)}

    def step(self, action):
        gray = np.empty((210, 160), np.uint8)
        self.parts["emulators"][0].getScreenGrayscale(gray)
        ale = self.unwrapped.ale
        pictures = gray, ale.getScreenGrayscale(), ale.getScreenRGB(), ale.getScreen()
        sums = [int(np.dot(np.arange(one.size), one.ravel())) for one in pictures]
        ob, rew, terminated, truncated, info = self.env.step(action)
        return ob, rew, terminated, truncated, {**info, "before": sums}


def test_a_wrapper_that_reads_the_screen_before_it_steps():
    def make():
        return PaysForTheScreenBefore(atari("Seaquest", max_episode_steps=50))

    assert_saves_are_invisible_and_exact(make, 70)


@pytest.mark.parametrize("game", ["Pitfall2", "MiniatureGolf"])
def test_games_whose_states_have_bytes_that_vary(game):
    assert_saves_are_invisible_and_exact(lambda: atari(game, repeat_action_probability=0.6), 150)


def test_a_wrapper_that_steps_the_emulator_behind_our_back():
    class Skips(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            ale = self.unwrapped.ale
            _divert_calls(type(ale))["act"](ale, 5 - int(action))  # as a method bound early would
            return result

    def make():
        return Skips(atari("Pong", repeat_action_probability=0.6, obs_type="ram"))

    assert_saves_are_invisible_and_exact(make, 20)


def averaged():
    env = atari("Pong")
    env.unwrapped.ale.setBool("color_averaging", True)
    return env


@pytest.mark.parametrize(
    ("env_fn", "remedy"),
    [(lambda: atari("Pong", sound_obs=True), "sound_obs=False"), (averaged, "AtariPreprocessing")],
    ids=["sound", "colour averaging"],
)
def test_what_ale_cannot_restore_is_refused_and_the_run_goes_on(env_fn, remedy):
    refused, untouched = (FromGymEnv(env_fn(), seed=0) for _ in range(2))
    for ac in actions(refused, 10):
        with pytest.raises(NotSupportedError, match=remedy):
            refused.get_state()
        assert_same(play(refused, [ac]), play(untouched, [ac]))


def test_a_program_that_saves_keeps_its_emulator_and_exits_with_no_report_of_leaks():
    code = """
        import gymnasium, gym3lite
        pong = gymnasium.make("ale_py:ALE/Pong-v5")
        ale = pong.unwrapped.ale
        env = gym3lite.FromGymEnv(pong)
        env.set_state(env.get_state())
        assert pong.unwrapped.ale is ale
    """
    assert "leak" not in run_script(code)[1]
