"""Each row has a name, and whatever speaks of a row shows it."""

import gymnasium
import pytest
from envs import Counter, Faulty, Scripted, Tally, make_retro
from helpers import CARTPOLE, needs, step

import gym3lite
from gym3lite import ConcatEnv, SubprocEnv, SubprocError, vectorize_gym

FAILS = {"fault": "raise", "when": "step"}


def test_the_default_is_the_id_or_the_class():
    def wrapped():
        return gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v0"), 0, 1)

    members = [
        vectorize_gym(2, [None, wrapped], [CARTPOLE, {}], use_subproc=False),
        gym3lite.EpisodeStatsWrapper(
            gym3lite.FromGymEnv(gymnasium.wrappers.TimeLimit(Counter(), 3))
        ),
        SubprocEnv(lambda: gym3lite.Wrapper(Tally(2))),
    ]
    assert [env.row_names for env in members] == [
        ["CartPole-v1", "CartPole-v0"],
        ["Counter"],
        ["Tally", "Tally"],
    ]
    for env in members:
        env.close()
    assert members[0].row_names == ["CartPole-v1", "CartPole-v0"]


@needs("stable_retro")
def test_retro_is_named_by_its_game():
    with vectorize_gym(1, make_retro) as env:
        assert env.row_names == ["Airstriker-Genesis-v0"]


@pytest.mark.parametrize(
    "front", [vectorize_gym, gym3lite.EnvPool, gym3lite.EnvManager, gym3lite.Collector]
)
def test_every_front_end_takes_names(front):
    with front(2, Counter, row_names=["easy", "hard"], use_subproc=False) as env:
        assert env.row_names == ["easy", "hard"]
        assert env.ac_mask.shape == (2, 10) and env.ob_mask.shape == (2, 3)


def test_a_concat_env_joins_or_sets_the_names():
    assert ConcatEnv([Tally(), gym3lite.Wrapper(Tally(2))]).row_names == ["Tally"] * 3
    members = [gym3lite.FromGymEnv(Counter()), gym3lite.Wrapper(vectorize_gym(1, Faulty, FAILS))]
    with ConcatEnv(members, row_names=["a", "b"]) as env:
        assert env.row_names == ["a", "b"]
        with pytest.raises(SubprocError, match=r"^env 1 raised in act\(\): KeyError.* \[b\]\n"):
            step(env)
    assert ConcatEnv([Tally(2), Tally()], row_names="same").row_names == ["same"] * 3


@pytest.mark.parametrize("names", [["one"], ["one", 2], 7, {"a", "b"}])
def test_bad_names(names):
    with pytest.raises((TypeError, ValueError), match=r"row_names must be .*list of 2"):
        vectorize_gym(2, Faulty, {"fault": "raise", "when": "build"}, row_names=names)


@pytest.mark.parametrize(
    ("fault", "when"),
    [("raise", "build"), ("raise", "step"), ("sigkill", "step"), ("hang", "step")],
)
@pytest.mark.slow
def test_errors_show_the_name(fault, when):
    kwargs = [{}, {"fault": fault, "when": when}]
    with pytest.raises(SubprocError, match=r"^env 1 .* \[hard\]"):
        with vectorize_gym(
            2, Faulty, kwargs, row_names=["easy", "hard"], num_workers=1, timeout=2
        ) as env:
            step(env)


def test_a_bad_result_in_this_process_shows_the_name():
    with vectorize_gym(1, Scripted, {"result": lambda: {"rew": "x"}}, use_subproc=False) as env:
        with pytest.raises(ValueError, match=r"^env 0: the reward .* \[Scripted\]$"):
            step(env)


def test_a_restart_logs_the_name(caplog):
    kwargs = {"fault": "sigkill", "when": "step"}
    with vectorize_gym(1, Faulty, kwargs, row_names="level 3", max_restarts=1) as env:
        step(env)
    assert "restart 1 of 1: env 0 died" in caplog.text and "[level 3]" in caplog.text


@needs("imageio", "PIL")
def test_the_video_grid_shows_the_names():
    import imageio.v2 as imageio

    screen = gym3lite.types.TensorType(gym3lite.types.Discrete(256, "uint8"), (96, 96, 3))
    members = [gym3lite.testing.TimingEnv(screen) for _ in range(4)]
    env = ConcatEnv(members, row_names=["Pong", "Pong", "A long name, 漢字, that is cut", ""])
    with gym3lite.VideoRecorderWrapper(env, "out", env_index=None) as env:
        step(env)
    with imageio.get_reader(env.videopath) as video:
        lit = video.get_data(0)[..., 0] > 100
    tiles = [lit[top : top + 96, left : left + 96] for top in (0, 96) for left in (0, 96)]
    widths = [tile.any(0).nonzero()[0].max(initial=0) for tile in tiles]
    assert 15 < widths[0] < 35 and abs(widths[0] - widths[1]) < 2 and widths[2] > 85
    assert widths[3] == 0 and not lit[20:96].any()
