import os
import random
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import protocols
import pytest
from envs import SIGKILL, Counter, Echo, Faulty, Scripted, Tally, UnpicklableError
from gymnasium import spaces
from helpers import (
    CRASHED,
    KILLED,
    actions,
    assert_same,
    before_call,
    eventually,
    is_running,
    play,
    step,
)

import gym3lite
from gym3lite import SubprocEnv, SubprocError, vectorize_gym
from gym3lite._process.link import SupervisorLink

pytestmark = pytest.mark.usefixtures("no_leaks")


def kill(pid):
    os.kill(pid, SIGKILL)
    assert eventually(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("fault", "cause"), [("segfault", CRASHED), ("sys.exit", "exit code 3"), ("gil", "timed out")]
)
@pytest.mark.slow
def test_a_lost_worker_is_replaced(fault, cause, caplog):
    kwargs = [{"length": 99}] * 3 + [{"fault": fault, "when": "step", "at_step": 3, "length": 99}]
    options = {"seed": 0, "num_workers": 2}
    with vectorize_gym(4, Faulty, kwargs, max_restarts=1, timeout=1.5, **options) as env:
        plan = actions(env, 6)
        shown = play(env, plan[:5])
        with pytest.raises(SubprocError, match=cause):  # the one restart is spent
            play(env, plan[5:])
    with vectorize_gym(4, Counter, {"length": 99}, **options) as env:
        undisturbed = play(env, plan[:5])
    for found, expected in zip(shown, undisturbed, strict=True):
        assert_same([part[:2] for part in found], [part[:2] for part in expected])
    rew, ob, first, infos = shown[3]
    assert (first.tolist(), rew[2:].tolist()) == ([False, False, True, True], [0, 0])
    for index in 2, 3:  # env 2 had already written its third step when env 3 failed
        assert_same(infos[index]["final_ob"], shown[2][1][index])
        assert (infos[index]["terminated"], infos[index]["truncated"]) == (False, True)
        assert cause in infos[index]["restarted"]
    assert ob[2:, 0].tolist() == [0, 0]
    assert len({*ob[2:, 2], *shown[0][1][:, 2]}) == 6
    assert shown[5][1][2:, 0].tolist() == [2, 2]
    assert [cause in text for text in caplog.messages if "close()" not in text] == [True]


def seeded_counters():
    return gym3lite.ConcatEnv([gym3lite.FromGymEnv(Counter(), seed=seed) for seed in (0, 1)])


MAKERS = {
    "vectorize_gym": lambda **options: vectorize_gym(2, Counter, seed=0, num_workers=1, **options),
    "SubprocEnv": lambda **options: SubprocEnv(seeded_counters, **options),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_death_while_idle_shows_at_the_next_step_and_reproduces(kind):
    runs = []
    for _ in range(2):
        with MAKERS[kind](max_restarts=2, copy=False) as env:
            starts = [env.observe()[1][:, 2].tolist()]
            for _ in range(2):
                env.act([1, 2])
                last = env.observe()[1].copy()
                infos = env.get_info()
                kill(env.callmethod("pid")[0])
                assert env.callmethod("add", [1, 2]) == [1, 2]
                assert_same(env.observe()[1], last)
                assert_same(env.get_info(), infos)
                env.act([1, 2])
                assert env.observe()[2].all()
                assert_same([info["final_ob"] for info in env.get_info()], list(last))
                starts.append(env.observe()[1][:, 2].tolist())
        runs.append(starts)
    assert runs[0] == runs[1]
    assert len(set(np.ravel(runs[0]))) == 6


def test_restoring_and_resetting_right_after_a_restart():
    with gym3lite.ConcatEnv([SubprocEnv(seeded_counters, max_restarts=1)]) as env:
        states = env.get_state()
        expected = play(env, [[1, 2]])
        kill(env.callmethod("pid")[0])
        env.callmethod("pid")
        with pytest.raises(gym3lite.NotSupportedError, match="lost in a restart"):
            env.reset(mask=[True, False])
        env.set_state(states)
        assert_same(play(env, [[1, 2]]), expected)


def test_an_exception_is_raised_and_causes_no_restart():
    with SubprocEnv(Faulty, {"fault": "raise", "when": "step"}, max_restarts=5) as env:
        env.act([0])
        with pytest.raises(SubprocError, match="KeyError"):
            env.observe()


def test_a_method_that_always_crashes_does_not_spend_every_restart():
    with SubprocEnv(Faulty, max_restarts=3) as env:
        with pytest.raises(SubprocError, match=rf"'suffer'.*{KILLED}"):
            env.callmethod("suffer", ["sigkill"])
        env.act([0])
        assert env.get_info()[0]["truncated"]


def test_opaque_observations_survive():
    class Mortal(Echo):
        pid = Counter.pid

    with vectorize_gym(1, Mortal, {"space": spaces.Text(9)}, max_restarts=1) as env:
        env.act(["last"])
        kill(env.callmethod("pid")[0])
        env.act(["unheard"])
        assert env.get_info()[0]["final_ob"] == "last"


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_results_stay_exact_through_a_hundred_random_kills():
    rng = random.Random(0)
    kwargs = {"length": 10**9, "pause": 0.0005}
    with vectorize_gym(4, Counter, kwargs, seed=0, num_workers=2, max_restarts=100) as env:
        previous = env.observe()[1]
        restarts = 0
        for _ in range(100):
            pid = rng.choice(env.callmethod("pid"))
            killer = threading.Timer(rng.uniform(0, 0.01), os.kill, (pid, SIGKILL))
            killer.start()
            first = np.zeros(4, bool)
            while not first.any():
                ac = [rng.randrange(10) for _ in range(4)]
                env.act(ac)
                time.sleep(rng.choice([0, 0.002]))
                (_, ob, first) = env.observe()
                infos = env.get_info()
                for index in range(4):
                    if first[index]:
                        assert_same(infos[index]["final_ob"], previous[index])
                        assert not ob[index, :2].any()
                    else:
                        assert_same(ob[index], previous[index] + [1, ac[index], 0])
                previous = ob
            killer.join()
            restarts += first.sum()
        assert restarts == 200


def test_a_lost_envs_last_step_stays_until_its_deferred_reset():
    with SubprocEnv(seeded_counters, max_restarts=1) as env:
        env.defer_resets()
        last = play(env, [[1, 2]])[-1][1]
        kill(env.callmethod("pid")[0])
        truncated = play(env, [[1, 2]])[-1]
        assert_same(truncated[1:3], (last, np.array([False, False])))
        env.callmethod("pid")
        with pytest.raises(gym3lite.NotSupportedError, match="lost in a restart"):
            env.reset(mask=[True, False])  # the next act() would skip that row too
        now, started = play(env, [[1, 2]])
    assert_same(now, truncated)
    assert (started[1][:, 0].tolist(), started[2].tolist()) == ([0, 0], [True, True])


def draw_after_a_restart(env):
    kill(env.callmethod("pid")[0])
    return play(env, [[0, 0]])[-1][1][:, 2].tolist()


def test_a_restart_derives_its_seeds_from_the_latest_reset():
    options = {"num_workers": 1, "max_restarts": 1}
    with vectorize_gym(2, Counter, seed=[0, 1], **options) as env:
        env.reset(seed=[5, 6], mask=[True, False])
        found = draw_after_a_restart(env)
    with vectorize_gym(2, Counter, seed=[5, 1], **options) as env:
        assert found == draw_after_a_restart(env)
    seeds = [np.random.SeedSequence([seed, 1]).generate_state(1)[0] >> 1 for seed in (5, 1)]
    assert found == [Counter().reset(seed=int(seed))[0][2] for seed in seeds]


@pytest.mark.parametrize(("steps", "info"), [(0, "began"), (1, "steps")])
def test_infos_that_were_never_read_survive(steps, info):
    with vectorize_gym(1, Counter, max_restarts=1) as env:
        pid = env.callmethod("pid")[0]
        for _ in range(steps):
            step(env)
        kill(pid)
        time.sleep(0.01)
        assert env.get_info()[0][info] == 1


def count_build():
    with open("builds", "a") as file:
        file.write("x")
        return file.tell()


def test_a_replacement_that_dies_while_it_starts_is_replaced():
    def build():
        return os._exit(4) if count_build() == 2 else Counter()

    with vectorize_gym(1, build, max_restarts=2) as env:
        kill(env.callmethod("pid")[0])
        assert (step(env)[2].tolist(), step(env)[0].tolist()) == ([True], [1])
    assert count_build() == 4


def test_a_replacement_of_another_size_is_refused():
    with SubprocEnv(lambda: Faulty() if count_build() == 1 else Tally(2), max_restarts=1) as env:
        kill(env.callmethod("pid")[0])
        with pytest.raises(SubprocError, match="built 2 rows, in place of 1"):
            step(env)


def test_a_replacement_that_cannot_be_started_fails_the_batch(monkeypatch):
    def fail():
        raise OSError("no more processes")

    with vectorize_gym(1, Counter, max_restarts=2) as env:
        kill(env.callmethod("pid")[0])
        before_call(monkeypatch, SupervisorLink, "start_worker", fail)
        with pytest.raises(OSError, match="no more processes"):
            step(env)
        with pytest.raises(SubprocError, match=KILLED):
            step(env)


class Mined(Counter):
    """If its row has a file, sending the info of its reset kills its worker, once."""

    def __init__(self, row=0):
        super().__init__(length=99)
        self.row = row

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"mine": Mine(self.row)}


class Mine:
    def __init__(self, row):
        self.row = row

    def __reduce__(self):
        in_publish = any(
            frame.name == "infos_if_they_pickle" for frame in traceback.extract_stack()
        )
        if in_publish and Path(f"mine-{self.row}").exists():
            Path(f"mine-{self.row}").unlink()
            os.kill(os.getpid(), SIGKILL)
        return Mine, (self.row,)


@pytest.mark.parametrize("call", ["reset", "set_state"])
def test_a_reset_or_set_state_survives_a_death_before_its_rows_are_published(call):
    with vectorize_gym(2, Mined, seed=5, num_workers=1, max_restarts=1) as env:
        states = env.get_state()
        expected = env.observe()
        step(env)
        Path("mine-0").touch()
        env.reset(seed=5) if call == "reset" else env.set_state(states)
        assert not Path("mine-0").exists()
        assert_same(env.observe(), expected)
        assert step(env)[1][:, 0].tolist() == [1, 1]


def test_a_pools_reset_survives_a_death_between_publishing_two_envs():
    kwargs = [{"row": 0}, {"row": 1}]
    with gym3lite.EnvPool(2, Mined, kwargs, seed=5, num_workers=1, max_restarts=1) as pool:
        expected = pool.recv()
        pool.send([1, 1], [0, 1])
        pool.recv()
        Path("mine-1").touch()
        pool.reset(seed=5)
        assert not Path("mine-1").exists()
        assert_same(pool.recv(), expected)
        pool.send([1, 1], [0, 1])
        assert pool.recv()[2][:, 0].tolist() == [1, 1]


class LoadsAsALock:
    def __reduce__(self):
        return threading.Lock, ()


@pytest.mark.parametrize(
    "make",
    [
        lambda: UnpicklableError("it lacks an argument when loaded", None),
        LoadsAsALock,
        threading.Lock,
    ],
    ids=["does not load", "does not go back", "does not pickle"],
)
def test_an_unpicklable_info_does_not_stop_a_restart(make):
    kwargs = {"result": lambda: {"info": {"odd": make()}}}
    with vectorize_gym(1, Scripted, kwargs, max_restarts=1) as env:
        env.act([0])
        os.kill(env.callmethod("run", [os.getpid])[0], SIGKILL)
        env.act([0])
        assert "restarted" in env.get_info()[0]


@pytest.mark.parametrize(
    "force", [protocols.fast_steps, protocols.recalled_steps, protocols.messages]
)
def test_a_replacement_takes_just_the_step_that_was_lost(force, monkeypatch):
    force(monkeypatch)
    kwargs = [{"length": 9}, {"length": 9, "fault": "sigkill", "when": "step", "at_step": 3}]
    with vectorize_gym(2, Faulty, kwargs, seed=0, num_workers=2, max_restarts=1) as env:
        times = [step(env)[1][:, 0].tolist() for _ in range(5)]
    assert times == [[1, 1], [2, 2], [3, 0], [4, 1], [5, 2]]
