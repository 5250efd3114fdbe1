"""Keyboard play: each env's keys, and real key presses in a real window."""

import contextlib
import pickle
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter, Tally, make_retro
from helpers import eventually, needs, posix, without_display

from gym3lite import FromGymEnv, Interactive, vectorize_gym
from gym3lite.interactive import find_key_map

pytestmark = [needs("pygame", "PIL"), posix]


def keys_of(env):
    with FromGymEnv(env) as batch:
        return find_key_map(batch)


@needs("stable_retro")
@pytest.mark.parametrize(
    ("actions", "players"),
    [("ALL", 1), ("FILTERED", 1), ("FILTERED", 2), ("DISCRETE", 2), ("MULTI_DISCRETE", 1)],
)
def test_retros_keys_press_the_first_players_buttons(actions, players):
    import stable_retro

    game = make_retro(use_restricted_actions=stable_retro.Actions[actions], players=players)
    with FromGymEnv(game) as env:
        keys = find_key_map(env)
        action = keys.action(["LEFT", "UP", "X", "F3"])
        assert game.action_space.contains(action)
        pressed = game.action_to_array(action)[0]
        assert np.array(game.buttons)[pressed == 1].tolist() == ["B", "UP", "LEFT"]
        assert not np.any(keys.idle_action())
        assert ("Enter: button START" in keys.legend()) == (actions == "ALL")


@needs("ale_py")
def test_ataris_keys_and_the_arrows():
    game = gymnasium.make("ale_py:ALE/Seaquest-v5")
    meanings, keys = game.unwrapped.get_action_meanings(), keys_of(game)
    assert meanings[keys.action(["W", "A", "SPACE"])] == "UPLEFTFIRE"
    assert meanings[keys.action(["DOWN", "F3"])] == "DOWN"
    assert {"Space: fire", "A or Left: left"} <= set(keys.legend())


def test_mountain_car_coasts_when_no_key_is_down():
    keys = keys_of(gymnasium.make("MountainCar-v0"))
    assert [keys.action(held) for held in (["LEFT"], ["RIGHT"], [])] == [0, 2, None]
    assert keys.idle_action() == 1


def test_keys_are_not_taken_from_under_a_wrapper_that_changes_the_actions():
    car, space = gymnasium.make("MountainCar-v0"), gymnasium.spaces.Discrete(2)
    assert keys_of(gymnasium.wrappers.TransformAction(car, lambda ac: 2 * ac, space)) is None


def test_a_batch_of_several_is_refused():
    with pytest.raises(ValueError, match="batch of one"):
        Interactive(Tally(2))


def test_an_env_with_no_keys_gets_the_remedy():
    with vectorize_gym(1, Counter, render_mode="rgb_array") as env:
        with pytest.raises(ValueError, match=r"Counter declares no keys.*get_keys_to_action"):
            Interactive(env, info_key="rgb").run()


class Player:
    """Runs Python on a display, and uses its keyboard."""

    def __init__(self, display):
        self._display, self._environment = display, {**without_display(), "DISPLAY": display}

    @contextlib.contextmanager
    def playing(self, *arguments):
        """Afterwards, `out` is what it has printed."""
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE) as process:
            try:
                assert eventually(lambda: self.picture().any(), 60)
                self.use("mousemove 200 200")
                yield
                self.use("key Escape")
                self.out = process.communicate(timeout=60)[0].decode()
            finally:
                process.kill()
        assert process.returncode == 0

    def use(self, commands):
        subprocess.run(["xdotool", *commands.split()], env=self._environment, check=True)

    def picture(self):
        from PIL import ImageGrab

        return np.asarray(ImageGrab.grab(xdisplay=self._display))


class Keyed(Counter):
    """Its picture gets brighter with each step of an episode."""

    def get_keys_to_action(self):
        return {"a": 1, ("b",): 2, ord(" "): 3}


def recorded():
    return [pickle.loads(path.read_bytes()) for path in sorted(Path("demos").iterdir())]


def test_a_restore_takes_back_steps_and_the_last_episode_is_kept(display):
    def press(key, steps_shown):
        player.use(f"key {key}")
        assert eventually(lambda: (player.picture()[400, 400] == 20 * steps_shown).all())

    player = Player(display)
    line = "-m gym3lite play unit.test_play:Keyed -k length=4 --synchronous --record demos"
    with player.playing(*line.split()):
        assert player.picture()[-50:].max() == 255  # the keys
        press("a", 1), press("F5", 1), press("b", 2), press("b", 3), press("F9", 1)
        press("space", 2), press("a", 3), press("a", 0), press("b", 1)
        player.use("key o")
        assert eventually(lambda: player.picture().max() == 20)
    assert player.out == "episode over: return 6.0 in 4 steps\n"
    whole, cut_off = recorded()
    assert (whole["act"].tolist(), whole["ob"][:, 0].tolist()) == ([1, 3, 1, 1], [0, 1, 2, 3])
    assert (cut_off["act"].tolist(), cut_off["truncated"], cut_off["final_ob"][0]) == ([2], True, 1)
    assert not any("rgb" in info for info in [*whole["info"], whole["final_info"]])


AS_FOR_GYM3 = """
import envs, gym3lite as gym3

class Game(envs.Counter):
    def keys_to_act(self, keys):
        if keys:
            print(*keys, flush=True)
            return 1

env = gym3.vectorize_gym(1, Game, dict(length=10**9), render_mode="rgb_array")
gym3.interactive.Interactive(env, None, False, None, "rgb", 768, 768, 2).run()
"""


def test_an_envs_own_keys_to_act_gets_held_keys_and_short_taps(display):
    player = Player(display)
    with player.playing("-c", AS_FOR_GYM3):
        player.use("keydown Shift_L keydown Left sleep 2 keyup Left keyup Shift_L sleep 1")
        player.use("key Return sleep 1.5")
    lines = player.out.splitlines()
    assert lines.count("LEFT LEFT_SHIFT") > 1
    assert (lines[-1], lines.count("ENTER")) == ("ENTER", 1)


@needs("stable_retro")
def test_a_demonstration_of_retro_replays(display):
    player = Player(display)
    line = "-m gym3lite play retro:Airstriker-Genesis -k obs_type=RAM --record demos"
    with player.playing(*line.split()):
        player.use("keydown Left sleep 0.5 key F5 keyup Left keydown Right sleep 0.5 keyup Right")
        player.use("sleep 0.3 key F9 keydown x sleep 0.5 keyup x")
        time.sleep(0.2)
    (demo,) = recorded()
    import stable_retro

    with contextlib.closing(make_retro(obs_type=stable_retro.Observations.RAM)) as game:
        assert np.array(game.buttons)[demo["act"].any(axis=0)].tolist() == ["B", "LEFT"]
        replayed = [game.reset()[0], *(game.step(action)[0] for action in demo["act"])]
    assert np.array_equal(replayed, [*demo["ob"], demo["final_ob"]])
