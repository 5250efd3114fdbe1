import gzip
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from envs import make_retro
from helpers import actions, assert_same, needs, play

from gym3lite import BatchSimulator, vectorize_gym
from gym3lite._snapshots import envelope

pytestmark = needs("stable_retro")


def custom(state):
    import stable_retro

    stable_retro.data.Integrations.add_custom_path(str(Path("games").resolve()))
    kind = stable_retro.data.Integrations.CUSTOM_ONLY
    return stable_retro.make("Mine-Genesis-v0", state, inttype=kind, render_mode=None)


def test_a_custom_integration_with_another_start_state():
    import stable_retro

    folder = Path("games/Mine-Genesis-v0")
    shutil.copytree(
        Path(stable_retro.data.get_romfile_path("Airstriker-Genesis-v0")).parent, folder
    )
    with vectorize_gym(1, make_retro) as env:
        play(env, actions(env, 90))
        (later,) = env.call_on_envs([lambda one: one.em.get_state()])
    (folder / "Later.state").write_bytes(gzip.compress(later))

    with vectorize_gym(2, custom, [{"state": "Level1"}, {"state": "Later"}]) as env:
        first, second = env.get_state()
        start = env.observe()[1][1]
        env.set_state([second, second])
        env.reset()
        assert_same(env.observe()[1], np.stack([start, start]))

        (folder / "Level1.state").unlink()
        with pytest.raises(ValueError, match=r"another state \(Level1"):
            env.set_state([first, second])
        env.reset()
        assert_same(env.observe()[1], np.stack([start, start]))


def test_each_state_renders_its_own_frame_and_holds_it_once():
    with BatchSimulator(make_retro, {"render_mode": "rgb_array"}, num_workers=1) as sim:
        result = sim.step_batch(np.zeros((2, 12), int), n_repeat_action=[150, 300])
        assert (result.ob[0] != result.ob[1]).any()
        assert_same(np.stack(sim.callmethod("render", states=result.states)), result.ob)
    kind = re.search(rb"RetroEnv.*?spaces=\w{8}", result.states[0])[0].decode()
    assert envelope.unseal(result.states[0], kind).count(result.ob[0].tobytes()) == 1


def replay(path):
    """The movie's frames, and the screen at its end."""
    import stable_retro

    movie = stable_retro.Movie(str(path))
    movie.step()
    with make_retro(use_restricted_actions=stable_retro.Actions.ALL) as env:
        env.initial_state, frames = movie.get_state(), 0
        ob, _ = env.reset()
        while movie.step():
            ob = env.step([movie.get_key(button, 0) for button in range(env.num_buttons)])[0]
            frames += 1
    return frames, ob


def test_a_movie_drops_the_abandoned_branch():
    with vectorize_gym(1, make_retro, {"record": "."}) as env:
        plan = actions(env, 300)
        play(env, plan[:150])
        state = env.get_state()
        play(env, plan[150:220])
        env.set_state(state)
        last_ob = play(env, plan[220:])[-1][1][0]
        env.callmethod("stop_record")
    (path,) = Path().glob("*.bk2")
    assert_same(replay(path), (230, last_ob))


def test_a_movie_ends_at_a_state_that_was_not_recorded():
    with vectorize_gym(1, make_retro) as other:
        state = other.get_state()
    with vectorize_gym(1, make_retro, {"record": "."}, use_subproc=False) as env:
        last_ob = play(env, actions(env, 50))[-1][1][0]
        with pytest.warns(UserWarning, match="movie ends here"):
            env.set_state(state)
        play(env, actions(env, 20))
    (path,) = Path().glob("*.bk2")
    assert_same(replay(path), (50, last_ob))


def cropped():
    scenario = Path("scenario.json")
    scenario.write_text('{"crop": [8, 16, 100, 120]}')
    return make_retro(scenario=str(scenario.resolve()))


def observing_ram():
    import stable_retro

    return make_retro(obs_type=stable_retro.Observations.RAM)


@pytest.mark.parametrize("env_fn", [make_retro, cropped, observing_ram])
def test_the_screen_is_that_of_the_restored_state_until_the_next_step(env_fn):
    def screens():
        return env.call_on_envs([lambda game: (game.get_screen(), game.em.get_screen())])

    with vectorize_gym(1, env_fn) as env:
        plan = actions(env, 300)
        play(env, plan[:150])
        state, at_save = env.get_state(), screens()
        play(env, plan[150:])
        at_end = screens()
        env.set_state(state)
        assert_same(screens(), at_save)
        play(env, plan[150:])
        assert_same(screens(), at_end)
    assert (at_save[0][1] != at_end[0][1]).any()


def recording(*, resets):
    env = make_retro(record="~/movies/new")
    if resets:
        env.reset(seed=0)
    return env


@pytest.mark.parametrize("resets", [False, True])
def test_envs_restarts_and_runs_share_a_folder_of_movies(resets, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with vectorize_gym(2, recording, {"resets": resets}, max_restarts=1) as env:
        play(env, actions(env, 5))
        env.reset()
        os.kill(env.call_on_envs([lambda _: os.getpid()] * 2)[0], 9)
        play(env, actions(env, 8))
    with vectorize_gym(1, recording, {"resets": resets}) as env:
        play(env, actions(env, 3))
    lengths = [replay(path)[0] for path in Path("movies/new").glob("*.bk2")]
    assert sorted(filter(None, lengths)) == [3, 5, 5, 7, 8]
    assert len(list(Path("movies/new").glob(".*"))) == 1  # the killed worker's
