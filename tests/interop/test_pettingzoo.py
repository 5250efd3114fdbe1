"""PettingZoo's games, with a row for each agent."""

import os
import pickle
import signal
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import actions, assert_same, needs, play, row, step

import gym3lite
from gym3lite import FromPettingZooEnv, SubprocError, vectorize_gym

pytestmark = needs("pettingzoo", "mpe2")
HERE = {"use_subproc": False}


def arena(**kwargs):
    from games import Arena

    return Arena(**kwargs)


def make(name, kind="parallel", **kwargs):
    import mpe2  # noqa: F401
    import pettingzoo

    return pettingzoo.make(kind, name, **kwargs)


spread = partial(make, "mpe/simple_spread-v4", max_cycles=7)
adversary = partial(make, "mpe/simple_adversary-v3", max_cycles=7)
speaker = partial(make, "mpe/simple_speaker_listener-v4", max_cycles=7)
knights = partial(
    make, "butterfly/knights_archers_zombies-v11", spawn_delay=2, max_zombies=40, line_death=True
)


def assert_equals_bare_games(env, make_game, steps, seed=0):
    """Return how many episodes ended before their game did."""
    from games import plain_loop

    rng, ob_mask, early = np.random.default_rng(0), env.ob_mask, 0
    plan = [
        gym3lite.types_np.sample(env.ac_space, (env.num,), rng, mask=env.ac_mask)
        for _ in range(steps)
    ]
    shown, agents = play(env, plan), make_game().possible_agents
    assert env.row_names == agents * (env.num // len(agents))
    for index, start in enumerate(range(0, env.num, len(agents))):
        own_plan = [dict(zip(agents, ac[start:], strict=False)) for ac in plan]
        expected = plain_loop(make_game(), seed + index, own_plan)
        for (rews, obs, firsts, infos), entries in zip(shown, expected, strict=True):
            for place, (rew, ob, first, ending) in enumerate(entries, start):
                real, info = ob_mask[place], infos[place]
                assert (rews[place], firsts[place]) == (np.float32(rew), first)
                assert info["alive"] == (ob is not None) and not obs[place][~real].any()
                assert_same(obs[place][real], 0 * obs[place][real] if ob is None else ob.ravel())
                assert ("final_ob" in info) == bool(ending)
                if ending:
                    assert (info["terminated"], info["truncated"]) == ending[:2]
                    assert_same(info["final_ob"][real], ending[2].ravel())
                    early += ob is None
    return early


def test_agents_that_leave_early_and_join_late(protocol, no_leaks):
    with vectorize_gym(3, arena, seed=4, num_workers=2) as env:
        assert env.num == 9 and assert_equals_bare_games(env, arena, 12, seed=4)


@pytest.mark.parametrize(("game", "pad"), [(spread, False), (adversary, True), (speaker, True)])
def test_mpe2_equals_the_bare_games(game, pad):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*share a process")
        with vectorize_gym(3, game, seed=0, pad=pad, num_workers=2) as env:
            assert_equals_bare_games(env, game, 20)


def test_knights_and_archers_with_early_deaths():
    with vectorize_gym(2, knights, seed=0) as env:
        assert assert_equals_bare_games(env, knights, 260) > 0


def test_one_game_in_this_process():
    with FromPettingZooEnv(speaker(), seed=3, pad=True) as env:
        assert_equals_bare_games(env, speaker, 9, seed=3)
        assert env.ac_mask.sum(1).tolist() == [3, 5]
        assert repr(env).startswith("FromPettingZooEnv(simple_speaker_listener")
    gym3lite.testing.check_env(lambda: FromPettingZooEnv(arena()))


def test_unlike_games_in_one_batch():
    with vectorize_gym(2, [speaker, spread], seed=0, pad=True, **HERE) as env:
        assert env.ac_mask.sum(1).tolist() == [3, 5, 5, 5, 5]
        assert env.ob_mask.sum(1).tolist() == [3, 11, 18, 18, 18]
        assert play(env, actions(env, 7))[-1][3][0]["final_ob"].shape == (18,)


@needs("supersuit")
def test_it_equals_supersuit_where_no_agent_leaves_early():
    import supersuit

    theirs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(spread()), 3)
    with vectorize_gym(3, spread) as env:
        env.reset(seed=5)
        assert_same(env.observe()[1], theirs.reset(seed=5)[0])
        for ac in actions(env, 16):
            ((rew, ob, first, infos),) = play(env, [ac])[1:]
            their_ob, their_rew, terminated, truncated, their_infos = theirs.step(ac)
            assert_same([ob, rew, first], [their_ob, their_rew, (terminated | truncated) > 0])
            for info, their_info in zip(infos, their_infos, strict=True):
                assert_same(info.get("final_ob"), their_info.get("terminal_observation"))


def test_a_game_gets_the_calls_of_a_plain_loop():
    with FromPettingZooEnv(game := arena()) as env:
        assert env.awaits_first_reset and not game.log
        env.reset(seed=2, options={"x": 1})
        play(env, [[0] * 3] * 5)
    assert game.log == [("reset", 2, {"x": 1}), ("reset", None, None)]


def test_an_int_seed_counts_games_under_a_concat_env():
    members = [FromPettingZooEnv(arena()), gym3lite.Wrapper(vectorize_gym(2, arena, **HERE))]
    with gym3lite.ConcatEnv(members) as env:
        env.reset(seed=7)
        draws = [np.random.default_rng(seed).random() for seed in (7, 8, 9)]
        assert env.observe()[1][::3, 3].tolist() == draws


def test_action_masks_and_the_global_state():
    with vectorize_gym(2, arena, seed=0) as env:
        shown = play(env, [[0] * 6] * 5)
        assert_same(shown[1][3][0]["action_mask"], np.arange(10) > 1)
        assert_same(shown[3][3][2]["reset_info"]["action_mask"], np.arange(10) > 3)
        assert_same(shown[5][3][0]["reset_info"]["action_mask"], np.arange(10) > 0)
        draws = shown[5][1][[0, 0, 0, 3, 3, 3], 3]
        assert_same(env.callmethod("state"), [np.array([0, draw]) for draw in draws])


def test_a_method_is_called_once_unless_its_arguments_differ():
    with vectorize_gym(2, arena, seed=0, **HERE) as env:
        assert env.callmethod("note") == [2] * 6
        assert env.callmethod("note", [[1], [1], [1], "a", "b", "c"]) == [3, 3, 3, 3, 4, 5]


def test_a_turn_based_game_is_refused_and_the_remedy_works():
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    tictactoe = partial(make, "classic/tictactoe", "aec")
    for build in (
        lambda: FromPettingZooEnv(tictactoe()),
        lambda: vectorize_gym(2, tictactoe, **HERE),
    ):
        with pytest.raises(TypeError, match=r"take turns.*turn_based_aec_to_parallel"):
            build()
    with FromPettingZooEnv(turn_based_aec_to_parallel(tictactoe())) as env:
        shown = play(env, [[move] * 2 for move in (0, 3, 1, 4, 2)])
    assert shown[1][1]["action_mask"][1].tolist() == [0] + [1] * 8
    assert shown[5][0].tolist() == [1, -1] and shown[5][2].all()


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: vectorize_gym(1, adversary, **HERE), "agent 'agent_0' has R.10.*pad=True joins"),
        (lambda: gym3lite.FromGymEnv(arena()), "adapt a PettingZoo game with FromPettingZooEnv"),
        (lambda: gym3lite.EnvManager(1, arena, **HERE), "has 3 rows: vectorize_gym"),
        (lambda: FromPettingZooEnv(arena(lives=[])), "needs a list of possible_agents"),
        (lambda: FromPettingZooEnv(arena(lives=[(1, 2)]), seed=0), "no agents after its reset"),
    ],
)
def test_refusals(build, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        build()


def test_a_reset_of_part_of_a_game_is_refused_before_any_moves():
    members = [FromPettingZooEnv(arena()), gym3lite.SubprocEnv(arena)]
    with gym3lite.EpisodeStatsWrapper(gym3lite.ConcatEnv(members)) as env:
        before = step(env)
        with pytest.raises(ValueError, match="rows 3 to 5 are one game"):
            env.reset(mask=[True] * 4 + [False] * 2)
        assert_same(env.observe(), before)
        env.reset(mask=[False] * 3 + [True] * 3)
        assert env.observe()[2].tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("game", [arena, spread, speaker])
def test_snapshots(game):
    with (
        vectorize_gym(2, game, seed=0, pad=True, **HERE) as env,
        vectorize_gym(2, game, pad=True, num_workers=1) as other,
    ):
        plan, half = actions(env, 9), env.num // 2
        saves = [(env.get_state(), play(env, plan[:length])) for length in (2, 1, 1, 3, 9)]
        for states, expected in saves[::-1]:
            other.set_state(states)
            assert_same(play(other, plan[: len(expected) - 1]), expected)
        one, another, before = saves[1][0], saves[2][0], other.observe()
        for mix in [one[0], *another[1:]], [*one[1:], one[0]]:
            with pytest.raises(ValueError, match=r"restored as a whole|another kind of env"):
                other.set_state(mix)
            assert_same(other.observe(), before)
        other.set_state(one[half:] * 2)
        assert_same(other.observe()[1][:half], saves[1][1][0][1][half:])


def test_a_game_that_cannot_be_saved_says_so():
    with FromPettingZooEnv(knights()) as env, pytest.raises(gym3lite.NotSupportedError):
        env.get_state()


EPISODES = [("a", 2), ("c", 1), ("b", 5)] * 2


@pytest.mark.parametrize("deferred", [False, True])
def test_statistics_and_trajectories_skip_idle_stretches(deferred):
    stats = gym3lite.EpisodeStatsWrapper(FromPettingZooEnv(arena()))
    with gym3lite.TrajectoryRecorderWrapper(stats, "out") as env:
        env.defer_resets(enabled=deferred)
        infos = [
            pair for *_, own in play(env, [[1] * 3] * 11) for pair in zip("abc", own, strict=True)
        ]
    ended = [(name, info) for name, info in infos if "episode_return" in info]
    assert [(name, info["episode_length"]) for name, info in ended] == EPISODES
    assert [info["episode_return"] for _, info in ended] == [2 * length for _, length in EPISODES]
    episodes = [pickle.loads(path.read_bytes()) for path in sorted(Path("out").iterdir())]
    cut_off = [] if deferred else [("a", 1), ("b", 1)]
    assert [(one["name"], len(one["ob"])) for one in episodes] == EPISODES + cut_off
    assert all(one["ob"][:, 0].all() and "action_mask" in one["info"][0] for one in episodes)


@needs("imageio")
def test_videos():
    import imageio.v2 as imageio

    batch = vectorize_gym(2, arena, render_mode="rgb_array", **HERE)
    late = gym3lite.VideoRecorderWrapper(batch, "late", env_index=2, info_key="rgb")
    with gym3lite.VideoRecorderWrapper(late, "grid", env_index=None, info_key="rgb") as env:
        play(env, [[0] * 6] * 9)
    for folder, shape, times in ("late", (48, 64), [3]), ("grid", (48, 128), [0, 1]):
        videos = [imageio.mimread(path) for path in sorted(Path(folder).iterdir())]
        assert [[round(one[40, 60, 0] / 40) for one in video] for video in videos] == [times] * 2
        assert videos[0][0].shape[:2] == shape


@pytest.mark.parametrize("name", ["mpe/simple_spread-v4", "sisl/pursuit-v6"])
def test_real_games_render(name):
    with vectorize_gym(1, make, {"name": name}, render_mode="rgb_array") as env:
        frames = [infos[-1]["rgb"] for *_, infos in play(env, actions(env, 2))]
    assert frames[0].ndim == 3 and not np.array_equal(frames[0], frames[-1])


def columns(results):
    return ["".join(str(int(value)) for value in column) for column in np.transpose(results)]


@pytest.mark.parametrize(
    ("mode", "times", "dones", "alive"),
    [
        (
            "SameStep",
            ["120001", "123401", "003400"],
            ["000010", "000010", "000010"],
            ["100011", "111111", "001000"],
        ),
        (
            "NextStep",
            ["120000", "123450", "003400"],
            ["000010", "000010", "000010"],
            ["100001", "111101", "001000"],
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_as_a_gymnasium_vector_env(mode, times, dones, alive):
    env = gym3lite.ToGymVectorEnv(FromPettingZooEnv(arena()), mode)
    assert env.reset(seed=0)[1]["alive"].tolist() == [True, True, False]
    obs, _, terminated, truncated, infos = zip(*(env.step([0] * 3) for _ in range(6)), strict=True)
    assert columns([ob[:, 1] for ob in obs]) == times
    assert columns(np.logical_or(terminated, truncated)) == dones
    assert columns([info["alive"] for info in infos]) == alive


def test_with_autoreset_disabled_a_game_goes_on_until_all_have_left():
    env = gym3lite.ToGymVectorEnv(FromPettingZooEnv(arena()), "Disabled")
    env.reset()
    for _ in range(5):
        env.step([0] * 3)
    with pytest.raises(ValueError, match=r"envs \[0, 1, 2\] have ended"):
        env.step([0] * 3)
    assert env.reset(options={"reset_mask": np.ones(3, bool)})[0][:, 0].tolist() == [1, 2, 0]


@needs("stable_baselines3")
def test_as_a_baselines_vec_env():
    from stable_baselines3 import PPO

    env = gym3lite.ToBaselinesVecEnv(vectorize_gym(2, arena, **HERE))
    env.seed(3)
    assert env.reset()[3, 3] == np.random.default_rng(4).random()
    _, _, dones, infos = zip(*(env.step(np.zeros(6, int)) for _ in range(5)), strict=True)
    assert columns(dones)[:3] == ["00001"] * 3
    assert [info["TimeLimit.truncated"] for info in infos[4][:3]] == [False, True, False]
    assert [info["terminal_observation"][1] for info in infos[4][:3]] == [0, 5, 0]
    assert PPO("MlpPolicy", env, n_steps=8, batch_size=48).learn(48).num_timesteps == 48


def test_the_pool_steps_whole_games():
    with vectorize_gym(4, arena, seed=0, **HERE) as env:
        expected, times = play(env, [[1] * 12] * 9), np.zeros(12, int)
    with gym3lite.EnvPool(4, arena, seed=0, batch_size=1) as pool:
        while times.max() < 9:
            ids, *shown = pool.recv()
            assert ids.tolist() == [*range(ids[0], ids[0] + 3)]
            *arrays, infos = expected[times[ids[0]]]
            assert_same([shown, pool.get_info(ids)], [row(tuple(arrays), ids), infos[ids[0] :][:3]])
            with pytest.raises(ValueError, match="are one game"):
                pool.reset(mask=np.arange(12) == 1)
            pool.send([1] * 3, ids)
            times[ids] += 1


def test_the_collector_marks_idle_steps():
    with gym3lite.Collector(2, arena, seed=0) as collector:
        parts = [collector.collect(lambda ob, first: np.ones(len(ob), int), n) for n in (3, 7)]
    alive, ended = (
        np.concatenate([pick(one) for one in parts])
        for pick in (lambda one: one.alive, lambda one: one.terminated | one.truncated)
    )
    assert columns(alive) == ["1100011000", "1111111111", "0001000010"] * 2
    assert columns(ended) == ["0100001000", "0000100001", "0001000010"] * 2
    assert parts[1].episode_returns.tolist() == [2, 2, 10, 10, 4, 4, 2, 2, 10, 10]
    assert parts[0][8] is parts[0].alive


@pytest.mark.parametrize("deferred", [False, True])
def test_a_restart_truncates_only_the_live_agents(deferred, no_leaks):
    with gym3lite.EpisodeStatsWrapper(
        vectorize_gym(2, arena, seed=0, max_restarts=1, num_workers=2)
    ) as env:
        env.defer_resets(enabled=deferred)
        step(env)
        os.kill(env.callmethod("pid")[3], signal.SIGKILL)
        _, (_, _, first, infos), after = play(env, [[0] * 6] * 2)
    assert [info.get("episode_length") for info in infos[3:]] == [2, 2, None]
    assert [info["alive"] for info in infos[3:]] == [not deferred, not deferred, False]
    assert "final_ob" in infos[3] and ("final_ob" in infos[5]) == deferred
    assert (after[2] if deferred else first)[3:].all()


def test_a_time_out_names_the_agents():
    def stuck():
        game = arena()
        game.step = lambda actions: __import__("time").sleep(99)
        return game

    with vectorize_gym(2, [arena, stuck], timeout=1) as env:
        with pytest.raises(SubprocError, match=r"^envs 3 to 5 timed out .* \[a, b, c\]"):
            step(env)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run games:Arena --num 2 --steps 10 --seed 0", "episodes:         12\n"),
        (
            "run pettingzoo:mpe/simple_adversary-v3 --num 2 --steps 25 --video a.mp4",
            "episodes:         6\n",
        ),
        ("check pettingzoo:mpe/simple_speaker_listener --steps 30", "ok    snapshots"),
        ("bench games:Arena --num 1 --rounds 1", "best for 1 envs"),
    ],
)
def test_the_commands(command, expected, capsys):
    from gym3lite._cli import main

    assert main(command.split()) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("base", [gymnasium.Env, object])
def test_a_single_env_that_is_built_on_a_pettingzoo_wrapper(base):
    from pettingzoo.utils import BaseParallelWrapper

    class OneController(BaseParallelWrapper, base):
        observation_space = gymnasium.spaces.Box(0, np.inf, (4,), np.float64)
        action_space = gymnasium.spaces.Discrete(10)

        def reset(self, seed=None, options=None):
            return self.env.reset(seed=seed)[0]["a"], {}

        def step(self, action):
            obs, rewards, *_ = self.env.step(dict.fromkeys(self.env.agents, action))
            return obs["a"], sum(rewards.values()), not self.env.agents, False, {}

    with vectorize_gym(2, lambda: OneController(arena()), seed=0, **HERE) as env:
        assert step(env)[0].tolist() == [4, 4]
        assert b"OneController spaces=" in env.get_state()[0]  # one layer, as in stored states


def test_an_idle_rows_action_does_not_reach_a_game_that_still_lists_its_agent():
    from games import Arena

    class ListsTheDead(Arena):
        def step(self, actions):
            self.log.append(list(actions))
            result = super().step({**dict.fromkeys(self.agents, 0), **actions})
            result[2]["a"] = self.time == 1
            return result

    game = ListsTheDead(((0, 6), (0, 6)))
    play(FromPettingZooEnv(game), [[1, 1]] * 3)
    assert game.log[1:] == [["a", "b"], ["b"], ["a", "b"]]


def test_agents_that_relieve_each_other_have_one_episode_each():
    relay = partial(arena, lives=((0, 2), (2, 4)))
    with closing(gym3lite.ToGymVectorEnv(vectorize_gym(1, relay), "SameStep")) as env:
        env.reset(seed=0)
        _, _, terminated, truncated, _ = zip(*(env.step([0, 0]) for _ in range(8)), strict=True)
    assert columns(np.logical_or(terminated, truncated)) == ["00010001"] * 2


@needs("stable_baselines3", "pygame")
def test_vec_monitor_counts_the_episodes_of_knights_and_archers_as_they_are():
    from stable_baselines3.common.vec_env import VecMonitor

    inner = gym3lite.EpisodeStatsWrapper(vectorize_gym(2, knights, **HERE))
    counted, true_episodes = [], []
    with closing(VecMonitor(gym3lite.ToBaselinesVecEnv(inner))) as envs:
        envs.seed(0)
        envs.reset()
        pending = {}
        for ac in actions(inner, 400):
            for agent, info in enumerate(envs.step(ac)[3]):
                if "episode_return" in info:
                    pending[agent] = info["episode_return"], info["episode_length"]
                if "episode" in info:
                    counted.append((info["episode"]["r"], info["episode"]["l"]))
                    true_episodes.append(pending.pop(agent))
    (returns, lengths), (true_returns, true_lengths) = (
        np.array(counted).T,
        np.array(true_episodes).T,
    )
    assert returns.tolist() == true_returns.tolist()
    assert (true_lengths < lengths).any()  # some agent has died early
