"""`restart_on` rebuilds an env that raises, and `recycle_after` gives an env a new process."""

import os
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from helpers import START_METHODS, assert_same, needs, play, run_script

import gym3lite
from gym3lite import (
    AsyncVectorEnv,
    BatchSimulator,
    Collector,
    EnvManager,
    EnvPool,
    SubprocError,
    evaluate,
    vectorize_gym,
)

SURVIVING = {"restart_on": (ConnectionError,), "max_restarts": 3}


class Remote(gymnasium.Env):
    """It sees its step and a random number. For each file named after a call, one call raises."""

    metadata = {"shares_process": True}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 99, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, name="a", length=3, error=ConnectionResetError):
        self.name, self.length, self.error, self.episodes = name, length, error, 0
        self.call("build")

    def call(self, what):
        for path in Path().glob(f"{self.name}.{what}.*"):
            path.unlink()
            raise self.error(f"no {what}")

    def show(self):
        ob = np.float32([self.steps, self.np_random.random()])
        return ob, {"pid": os.getpid(), "number": self.episodes}

    def reset(self, *, seed=None, options=None):
        self.call("reset")
        super().reset(seed=seed)
        self.steps = 0
        self.episodes += 1
        return self.show()

    def step(self, action):
        self.call(f"step{self.steps + 1}")
        self.steps += 1
        ob, info = self.show()
        return ob, 1 + action + ob[1], self.steps == self.length, False, info

    def close(self):
        Path(f"closed.{self.name}.{os.getpid()}.{id(self)}").touch()
        self.call("close")


def remote_batch(**kwargs):
    return gym3lite.FromGymEnv(Remote(**kwargs))


def fail(*calls):
    for number, call in enumerate(calls):
        Path(f"{call}.{number}").touch()


def after(env, plan):
    return play(env, plan)[1:]


def zeros(ob, first):
    return np.zeros(len(first), int)


PAIR = [{"name": "a"}, {"name": "b"}]


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("env_fn", [Remote, remote_batch])
def test_an_exception_rebuilds_only_its_env(env_fn, start_method, caplog):
    options = {"seed": 0, "num_workers": 1, "start_method": start_method}
    with vectorize_gym(2, env_fn, PAIR, **options) as env:
        expected = after(env, [[0, 0]] * 4)
    with vectorize_gym(2, env_fn, PAIR, **options, **SURVIVING) as env:
        fail("a.step2", "a.close", "a.build")
        steps = after(env, [[0, 0]] * 2)
        info, other = env.get_info()
        steps += after(env, [[0, 0]] * 2)
    assert info["restarted"] == "ConnectionResetError: no build"
    assert (info["terminated"], info["truncated"], "restarted" in other) == (False, True, False)
    assert_same(info["final_ob"], expected[0][1][0])
    assert [(step[1][0, 0], step[2][0]) for step in steps] == [(1, 0), (0, 1), (1, 0), (2, 0)]
    assert steps[1][0][0] == 0
    assert_same([step[1][1] for step in steps], [step[1][1] for step in expected])
    assert "restart 1 of 3: env 0 raised in act(): ConnectionResetError: no step2" in caplog.text
    assert "restart 2 of 3" in caplog.text


def test_an_exception_in_an_automatic_reset_keeps_the_episodes_own_ending():
    with vectorize_gym(1, Remote, seed=0, **SURVIVING) as env:
        fail("a.reset")
        rew, ob, first = after(env, [[2]] * 3)[-1][:3]
        (info,) = env.get_info()
    assert (rew[0] >= 3, ob[0, 0], first[0], info["final_ob"][0]) == (True, 0, True, 3)
    assert (info["terminated"], info["reset_info"]["number"]) == (True, 1)
    assert "no reset" in info["restarted"]


@pytest.mark.parametrize("when", ["built", "observed", "reset"])
def test_an_exception_in_a_reset_is_tried_again_with_its_seed(when):
    fail("a.reset", "a.reset")
    with vectorize_gym(1, Remote, seed=5 if when == "built" else None, **SURVIVING) as env:
        if when == "reset":
            env.reset(seed=5)
        _, ob, first = env.observe()
    assert (first[0], list(Path().glob("a.reset.*"))) == (True, [])
    assert when == "observed" or ob[0, 1] == Remote().reset(seed=5)[0][1]


@pytest.mark.parametrize("num_workers", [1, 2])
def test_exceptions_count_towards_max_restarts(num_workers):
    options = {**SURVIVING, "max_restarts": 1, "num_workers": num_workers}
    with vectorize_gym(2, Remote, PAIR, seed=0, **options) as env:
        fail("a.step1", "b.step2")
        after(env, [[0, 0]])
        with pytest.raises(SubprocError, match=r"env 1 raised in act.*no step2"):
            after(env, [[0, 0]])


def test_an_env_that_never_recovers_ends_the_batch():
    with vectorize_gym(1, Remote, seed=0, **SURVIVING) as env:
        fail("a.step1", *["a.build"] * 9)
        with pytest.raises(SubprocError, match="no build"):
            after(env, [[0]])
    assert len(list(Path().glob("a.build.*"))) == 6


def test_other_exceptions_surface():
    with vectorize_gym(1, Remote, {"error": KeyError}, seed=0, **SURVIVING) as env:
        fail("a.step1")
        with pytest.raises(SubprocError, match="KeyError"):
            after(env, [[0]])


@pytest.mark.parametrize("guard", ["True", "__name__ == '__main__'"])
@pytest.mark.parametrize("start_method", START_METHODS)
def test_restart_on_takes_a_class_of_the_script(guard, start_method):
    printed = run_script(
        f"""
        import gymnasium, gym3lite
        class Hiccup(Exception): pass
        class Env(gymnasium.Wrapper):
            def step(self, action): raise Hiccup("hic")
        if {guard}:
            make = lambda: Env(gymnasium.make("CartPole-v1"))
            with gym3lite.vectorize_gym(
                1, make, restart_on=Hiccup, max_restarts=1, start_method="{start_method}"
            ) as env:
                env.act([0])
                print(env.get_info()[0]["restarted"])
        """
    )
    assert "Hiccup: hic" in printed[0]


def lengths_and_restarts(envs, steps, between=lambda step: None):
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    lengths, restarts = [], []
    for step in range(1, steps + 1):
        *_, info = envs.step(np.zeros(1, int))
        lengths += [info["episode"]["l"][0]] if "episode" in info else []
        restarts += [step] if "restarted" in info else []
        between(step)
    envs.close()
    return lengths, restarts


@pytest.mark.parametrize("trouble", ["kill", "raise"])
def test_a_restart_just_after_an_ending_does_not_end_the_row_again(trouble):
    envs = AsyncVectorEnv([Remote], **SURVIVING)

    def between(step):
        if step == 3 and trouble == "kill":
            envs.processes[0].kill()
            envs.processes[0].join(0.2)
        elif step == 3:
            fail("a.reset")

    assert lengths_and_restarts(envs, 8, between) == ([3, 3], [4])


def test_next_step_mode_shows_an_exception_as_a_truncation():
    fail("a.step2")
    assert lengths_and_restarts(AsyncVectorEnv([Remote], **SURVIVING), 7) == ([2, 3], [2])


def test_a_pool_and_a_collector_show_an_exception_as_a_truncation():
    with EnvManager(2, Remote, PAIR, seed=0, num_workers=1, **SURVIVING) as manager:
        fail("b.step1")
        steps = manager.step({0: 0, 1: 0})
    assert [(steps[row].done, "restarted" in steps[row].info) for row in (0, 1)] == [(0, 0), (1, 1)]
    with Collector(2, Remote, PAIR, seed=0, num_workers=1, **SURVIVING) as collector:
        fail("b.step2")
        experience = collector.collect(zeros, 5)
    assert np.argwhere(experience.truncated).tolist() == [[1, 1]]
    assert np.argwhere(experience.terminated).tolist() == [[2, 0], [4, 1]]


@pytest.mark.parametrize("env_fn", [Remote, remote_batch])
@pytest.mark.parametrize("options", [{}, {"recycle_after": 1}])
def test_evaluate_plays_an_episode_again_after_an_exception(env_fn, options):
    expected = evaluate(zeros, env_fn, seeds=range(4), use_subproc=False)
    fail("a.step2", "a.reset", "a.step3")
    result = evaluate(zeros, env_fn, seeds=range(4), num=1, **SURVIVING, **options)
    assert_same(result[:2], expected[:2])
    assert not list(Path().glob("a.*"))


def test_a_simulator_does_a_job_again_after_an_exception():
    with BatchSimulator(Remote, {"length": 9}, num_workers=1, **SURVIVING) as simulator:
        fail("a.reset", "a.step1")
        state, _ = simulator.reset(seed=0)
        expected = simulator.rollout([[0] * 5, [1] * 5], [state] * 2)
        fail("a.step4")
        assert_same(simulator.rollout([[0] * 5, [1] * 5], [state] * 2).rew, expected.rew)
    assert not list(Path().glob("a.*"))


# Recycling


def infos_over(env, steps):
    seen = []
    for _ in range(steps):
        env.act([1] * env.num)
        seen.append((*env.observe(), env.get_info()))
    return seen


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("env_fn", [Remote, remote_batch])
def test_a_recycled_env_loses_no_step_and_repeats(env_fn, start_method):
    def run():
        with vectorize_gym(
            2, env_fn, PAIR, seed=0, recycle_after=2, start_method=start_method
        ) as env:
            return infos_over(env, 13)

    steps, again = run(), run()
    assert len(list(Path().glob("closed.*"))) == 2 * 2 * 3
    assert_same([step[:3] for step in steps], [step[:3] for step in again])
    assert [ob[0, 0] for _, ob, _, _ in steps] == [1, 2, 0] * 4 + [1]
    assert len({number for _, ob, _, _ in steps for number in ob[:, 1]}) == 26
    pids = [infos[0]["pid"] for *_, infos in steps]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [6, 6, 1]
    rew, _, first, (info, _) = steps[5]
    assert (first[0], info["terminated"], info["truncated"]) == (True, True, False)
    assert (info["final_ob"][0], rew[0]) == (3, np.float32(2 + info["final_ob"][1]))
    assert (info["reset_info"]["pid"], "restarted" in info) == (pids[6], False)
    assert not any(map(psutil.pid_exists, pids))


class SeedsItself(Remote):
    def __init__(self):
        super().__init__(length=1)
        self.reset(seed=0)

    def show(self):
        ob, info = super().show()
        return ob, {**info, "noise": np.random.rand()}


def test_an_env_that_seeds_itself_repeats_its_run_but_not_its_episodes():
    def run():
        np.random.seed(0)
        with vectorize_gym(1, SeedsItself, recycle_after=1) as env:
            return [(ob[0, 1], infos[0]["noise"]) for _, ob, _, infos in infos_over(env, 3)]

    first = run()
    assert (len(set(np.ravel(first))), first) == (6, run())


class SeedsNumpy(Remote):
    def __init__(self):
        super().__init__(length=1)
        np.random.seed(5)

    def show(self):
        return np.float32([0, np.random.rand()]), {}


@pytest.mark.parametrize("options", [{"recycle_after": 1}, SURVIVING])
def test_a_constructor_does_not_repeat_the_global_generators(options):
    with vectorize_gym(1, SeedsNumpy, seed=0, **options) as env:
        fail(*["a.reset"] * ("restart_on" in options) * 2)
        numbers = [step[1][0, 1] for step in play(env, [[0]] * 4)]
    assert len(set(numbers)) == 5


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_drop_in_recycles_in_each_mode(mode):
    def run(**options):
        envs = AsyncVectorEnv([Remote], autoreset_mode=mode, **options)
        envs.reset(seed=0)
        seen, pids = [], set()
        for _ in range(9):
            ob, _, terminated, truncated, info = envs.step(np.zeros(1, int))
            seen.append((ob[0, 0], terminated[0], truncated[0], sorted(info)))
            pids.add(info["pid"][0])
            if terminated[0] and mode.name == "DISABLED":
                envs.reset(options={"reset_mask": terminated})
        envs.close()
        return seen, len(pids)

    seen, processes = run(recycle_after=1)
    assert (seen, processes >= 3) == (run()[0], True)


def test_every_way_of_stepping_recycles_alike():
    arguments = {"env_fn": Remote, "env_kwargs": PAIR, "seed": 0, "recycle_after": 1}
    with vectorize_gym(2, **arguments) as env:
        rewards = np.array([step[0] for step in after(env, [[0, 0]] * 8)])
    with Collector(2, **arguments) as collector:
        first, second = collector.collect(zeros, 7), collector.collect(zeros, 1)
    assert_same(np.concatenate([first.rew, second.rew]), rewards)
    assert np.allclose(first.episode_returns, rewards[:6].reshape(2, 3, 2).sum(1).ravel())
    assert first.final_ob[:, 0].tolist() == [3] * 4
    by_row = [[], []]
    with EnvPool(2, batch_size=1, **arguments) as pool:
        while min(map(len, by_row)) < 9:
            (row,), (rew,), *_ = pool.recv()
            by_row[row].append(rew)
            pool.send([0], [row])
    assert_same(np.array([seen[1:9] for seen in by_row]).T, rewards)


def test_a_collectors_policy_goes_on_where_it_was():
    generator = np.random.default_rng(0)

    def policy(ob, first):
        return generator.integers(3, size=1)

    def with_memory(ob, first, rng, memory, extras):
        memory["total"] = memory.get("total", 0) + rng.random()
        extras["total"] = [memory["total"]]
        return policy(ob, first)

    found = []
    for recycle_after in None, 1:
        with Collector(1, Remote, seed=0, recycle_after=recycle_after) as collector:
            experience = collector.collect(with_memory, 10)
        found.append((experience.ac, experience.extras))
    assert_same(*found)


def test_a_policy_that_cannot_move_is_named():
    held = []

    def policy(ob, first, memory):
        held.append(threading.Lock())
        return [0]

    with (
        Collector(1, Remote, recycle_after=1) as collector,
        pytest.raises(SubprocError, match="pickling the policy"),
    ):
        collector.collect(policy, 4)


class SlowToClose(Remote):
    def close(self):
        time.sleep(100 if self.steps == 3 else 0)


def test_a_slow_close_is_cut_off_and_costs_no_step(caplog):
    with vectorize_gym(1, SlowToClose, recycle_after=1, timeout=2, close_timeout=3) as env:
        assert after(env, [[0]] * 3)[-1][3][0]["terminated"]
    assert "timed out in close() after 3 s" in caplog.text


@pytest.mark.parametrize("call", ["build", "close"])
@pytest.mark.parametrize("occasion", ["recycle", "swap"])
def test_an_exception_on_the_way_to_a_new_process_or_a_swap_is_survived(occasion, call):
    recycle_after = 1 if occasion == "recycle" else None
    with vectorize_gym(1, Remote, seed=0, recycle_after=recycle_after, **SURVIVING) as env:
        env.replace(0, Remote)
        fail(f"a.{call}")
        steps = after(env, [[0]] * 4)
        for unused in Path().glob("a.build.*"):  # a swap builds its env early
            unused.unlink()
    assert (steps[2][3][0]["terminated"], steps[3][1][0, 0]) == (True, 1)


def test_evaluate_scores_the_same_with_recycling():
    lengths = [{"length": length} for length in (1, 2, 3, 2, 1)]
    expected = evaluate(zeros, Remote, lengths, seeds=range(5), use_subproc=False)
    result = evaluate(zeros, Remote, lengths, seeds=range(5), num=1, recycle_after=2)
    assert_same(result[:2], expected[:2])
    assert len({info["pid"] for info in result.infos}) == 3


def test_a_replacement_is_built_in_the_new_process():
    with vectorize_gym(1, Remote, seed=0, recycle_after=1) as env:
        env.replace(0, Remote, {"length": 2}, name="short")
        assert [step[2][0] for step in after(env, [[0]] * 7)] == [0, 0, 1, 0, 1, 0, 1]
        assert env.row_names == ["short"]


@needs("mpe2")
def test_a_game_is_recycled_when_it_ends():
    from mpe2.simple_spread.simple_spread import parallel_env

    with vectorize_gym(1, parallel_env, {"max_cycles": 2}, recycle_after=1) as env:
        pids = set()
        for step in range(1, 7):
            env.act([0] * 3)
            assert [info.get("truncated", False) for info in env.get_info()] == [step % 2 == 0] * 3
            pids.update(env.call_on_envs([lambda _: os.getpid()] * 3))
    assert len(pids) == 4


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: vectorize_gym(2, Remote, num_workers=1, recycle_after=1), "2 envs would share 1"),
        (lambda: vectorize_gym(1, Remote, use_subproc=False, recycle_after=1), "use_subproc=False"),
        (
            lambda: gym3lite.SubprocEnv(
                lambda: vectorize_gym(2, Remote, None, False), recycle_after=1
            ),
            "a batch whose envs share one",
        ),
        (lambda: BatchSimulator(Remote, recycle_after=1), "plays only parts"),
        (lambda: vectorize_gym(1, Remote, recycle_after=0), "recycle_after"),
        (lambda: vectorize_gym(1, Remote, restart_on=(OSError,)), "needs max_restarts"),
        (lambda: vectorize_gym(1, Remote, restart_on="OSError", max_restarts=1), "of Exception"),
    ],
)
def test_what_cannot_work_is_refused(build, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        build()


@needs("stable_baselines3", "moviepy")
@pytest.mark.parametrize("trouble", ["recycle", "raise", "kill"])
def test_a_rebuilt_env_keeps_the_records_of_the_earlier_ones(trouble):
    from stable_baselines3.common.monitor import Monitor

    class Drawn(Remote):
        metadata, render_mode = {"render_modes": ["rgb_array"], "render_fps": 5}, "rgb_array"

        def render(self):
            return np.zeros((16, 16, 3), np.uint8)

    def make():
        return Monitor(gymnasium.wrappers.RecordVideo(Drawn(), "videos", lambda _: True), "0")

    recycle_after = 2 if trouble == "recycle" else None
    options = {"recycle_after": recycle_after, "start_method": START_METHODS[-1], **SURVIVING}
    with vectorize_gym(1, make, seed=0, **options) as env:
        play(env, [[0]] * 3 + [[2]] * 3)
        if trouble == "kill":
            worker = psutil.Process(env.get_info()[0]["pid"])
            worker.kill()
            worker.wait(60)
        fail(*["a.step1"] * (trouble == "raise"))
        before = {path: path.stat().st_mtime_ns for path in Path("videos").iterdir()}
        play(env, [[0]] * 4)
    rewards, _, times = np.loadtxt("0.monitor.csv", delimiter=",", skiprows=2).T
    assert ((rewards > 9).tolist(), sorted(times)) == ([False, True, False], list(times))
    assert len(before) == 2
    assert {path: path.stat().st_mtime_ns for path in before} == before
