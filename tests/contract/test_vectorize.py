"""Building batches: arguments, and the kinds of program that may do it."""

import inspect
import multiprocessing
import os
import pydoc
import subprocess
import sys
import sysconfig
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import WINDOWS, Counter, Scripted, Tally
from helpers import CARTPOLE, assert_same, in_worker, needs, posix, python_environment, run_script

import gym3lite
from gym3lite import SubprocEnv, vectorize_gym
from gym3lite._engine import limits
from gym3lite._process import startup, system


@pytest.fixture(scope="module")
def shared_tally(share):
    size = 2
    env = share(SubprocEnv, lambda more: Tally(size + more), {"more": 1})
    assert not env.awaits_first_reset  # it has no reset to wait for
    return env


def test_three_acts_are_all_applied(shared_tally):
    shared_tally.callmethod("set_total", [0] * 3)
    steps = shared_tally.get_info()[0]["steps"]
    for value in 1, 2, 4:
        shared_tally.act(np.array([value, 2 * value, 0]))
    assert shared_tally.get_info() == [{"steps": steps + 3}] * 3
    assert shared_tally.observe()[1].tolist() == [7, 14, 0]


def test_a_subproc_envs_methods_pass_straight_through(shared_tally):
    assert shared_tally.callmethod("square", 2) == 4
    shared_tally.callmethod("set_total", [5, 6, 7])
    assert shared_tally.observe()[1].tolist() == [5, 6, 7]


def test_callmethod_reaches_under_gymnasium_wrappers():
    wrapped = gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(gymnasium.Wrapper(Counter())), 9)
    assert gym3lite.FromGymEnv(wrapped).callmethod("add", [1], other=[2]) == [3]


def test_callmethod_refuses_to_step_behind_the_batch():
    with pytest.raises(ValueError, match=r"use act\(\) or reset\(\)"):
        gym3lite.FromGymEnv(Counter()).callmethod("reset")


def test_lists_of_functions_kwargs_and_seeds():
    kwargs = [{"length": 1}, {"length": 2}]
    with vectorize_gym(2, [Counter, Counter], kwargs, seed=[9, 4], use_subproc=False) as env:
        assert_same(env.observe()[1], np.stack([Counter().reset(seed=s)[0] for s in (9, 4)]))
        env.act([0, 0])
        assert env.observe()[2].tolist() == [True, False]


def test_envs_in_one_worker_share_nothing_through_their_recipe():
    drawn = []

    def make():
        drawn.append(1)
        return Counter(length=len(drawn))

    with vectorize_gym(3, make, num_workers=1) as env:
        env.act([0] * 3)
        assert env.observe()[2].all()


@pytest.mark.parametrize("use_subproc", [False, True])
def test_views_are_read_only_and_outlive_the_env(use_subproc):
    with vectorize_gym(2, Counter, use_subproc=use_subproc, num_workers=1, copy=False) as env:
        env.act([3, 4])
        shown = env.observe()
    del env
    assert not any(array.flags.writeable for array in shown)
    assert shown[1][:, 1].tolist() == [3, 4]


def test_frames_from_the_first_observation_on():
    with vectorize_gym(1, Counter, {"length": 2}, render_mode="rgb_array") as env:
        brightness = [env.get_info()[0]["rgb"][0, 0, 0]]
        for _ in range(2):
            env.act([0])
            brightness.append(env.get_info()[0]["rgb"][0, 0, 0])
        assert brightness == [0, 20, 40]
        assert not env.get_info()[0]["reset_info"]["rgb"].any()


def test_an_id_registered_again_means_the_same_in_workers(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("CartPole-v1", "envs:Counter")
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", spec)
    with vectorize_gym(1, lambda: gymnasium.make("CartPole-v1")) as env:
        assert env.ob_space.shape == (3,)


@pytest.fixture
def thread_limits(monkeypatch):
    """Unsets them here, and gives a function that reads them anywhere."""
    names = startup.THREAD_LIMITS
    for name in names:
        monkeypatch.delenv(name, raising=False)
    return lambda: [os.environ.get(name) for name in names]


def test_by_default_each_core_has_a_worker_that_caps_threads_and_is_not_pinned(thread_limits):
    def settings(env):
        return os.getpid(), thread_limits(), system.allowed_cores()

    with vectorize_gym(64, env_kwargs=CARTPOLE) as env:
        pids, threads, cores = zip(*env.call_on_envs([settings] * 64), strict=True)
    assert len(set(pids) - {os.getpid()}) == min(64, limits.usable_cores())
    assert (threads, cores) == ((["1"] * 4,) * 64, (system.allowed_cores(),) * 64)
    assert thread_limits() == [None] * 4


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        (
            "1:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
@posix
def test_cgroup_quota_limits_the_cores(line, files, cores, tmp_path, monkeypatch):
    for name, text in {**files, "self/cgroup": line}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "self/cgroup")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "allowed_cores", lambda: list(range(8)))
    assert limits.usable_cores() == cores


def test_the_users_thread_limit_is_kept(thread_limits, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert in_worker(thread_limits) == ["3", "1", "1", "1"]
    assert os.environ["OMP_NUM_THREADS"] == "3"


def test_an_env_may_start_processes(no_leaks):
    def fan_out():
        with (
            multiprocessing.get_context("spawn" if WINDOWS else "fork").Pool(2) as pool,
            SubprocEnv(Tally) as inner,
        ):
            return pool.map(abs, [-1, -2]), inner.callmethod("square", 3)

    with vectorize_gym(1, Scripted) as env:
        assert env.callmethod("run", [fan_out]) == [([1, 2], 9)]


MAIN = """
import gymnasium, gym3lite

class Note:
    pass

class Mine(gymnasium.Env):
    metadata = {"render_modes": [], "shares_process": True}  # else, on one core, there is a hint
    observation_space = action_space = gymnasium.spaces.Discrete(5)
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return action, 0, False, False, {"note": Note()}

gymnasium.register("Mine-v0", Mine)
for arguments in (None, {"id": "Mine-v0"}), (Mine,), (lambda: gymnasium.make("Mine-v0"),):
    with gym3lite.vectorize_gym(2, *arguments) as env:
        env.act([3, 4])
        print(env.observe()[1], isinstance(env.get_info()[0]["note"], Note))
"""


def test_a_script_with_no_main_guard_and_its_own_env():
    assert run_script(MAIN) == ("[3 4] True\n" * 3, "")


@pytest.mark.slow
def test_python_dash_c():
    out = subprocess.check_output([sys.executable, "-c", MAIN], env=python_environment(), text=True)
    assert out == "[3 4] True\n" * 3


@needs("mpi4py")
def test_under_mpiexec():
    code = """
        from mpi4py import MPI
        import envs, gym3lite

        def make():
            from mpi4py import MPI
            return envs.Counter(length=MPI.COMM_WORLD.size)

        with gym3lite.vectorize_gym(2, make) as env:
            env.act([1, 1])
            alone = MPI.COMM_WORLD.gather(env.observe()[2].tolist())
        if alone:
            print(alone)
    """
    mpiexec = str(Path(sysconfig.get_path("scripts"), "mpiexec"))
    out, _ = run_script(
        code, prefix=[mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
    )
    assert out == "[[True, True], [True, True]]\n"


def test_importing_loads_no_optional_package():
    code = """
        import sys
        from gym3lite import *
        optional = "torch stable_baselines3 ray pygame imageio mujoco ale_py lz4 dm_env gym"
        print(sorted(sys.modules.keys() & optional.split()))
    """
    assert run_script(code)[0] == "[]\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"gym3lite\[ray\]"):
        vectorize_gym(2, env_kwargs=CARTPOLE, backend="ray")


def test_call_func():
    assert gym3lite.call_func("envs:Tally", num=2).num == 2
    with pytest.raises(ValueError, match="module:function"):
        gym3lite.call_func("envs.Tally")


FRONT_ENDS = {
    gym3lite.vectorize_gym: [1],
    gym3lite.SubprocEnv: [],
    gym3lite.EnvPool: [1],
    gym3lite.EnvManager: [1],
    gym3lite.Collector: [1],
    gym3lite.BatchSimulator: [],
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_every_front_end_shows_and_checks_the_worker_options(front_end):
    parameters, manual = inspect.signature(front_end).parameters, pydoc.render_doc(front_end)
    assert (parameters["max_restarts"].default, parameters["backend"].default) == (0, "process")
    for name in "num_workers", "timeout", "max_restarts", "backend", "ray_options":
        assert name in parameters
        assert f":param {name}:" in manual
    with pytest.raises(TypeError, match="'num_wrokers': did you mean 'num_workers'"):
        front_end(*FRONT_ENDS[front_end], Counter, num_wrokers=1)
    with pytest.raises(ValueError, match="'process' or 'ray'"):
        front_end(*FRONT_ENDS[front_end], Counter, backend="thred")


def test_a_list_of_seeds_must_leave_room_for_an_envs_rows():
    def four():
        return vectorize_gym(4, Counter, use_subproc=False)

    with pytest.raises(ValueError, match="env 0 take the seeds 0 to 3, but env 1 has the seed 1"):
        vectorize_gym(2, four, seed=[0, 1], use_subproc=False)
    for seed, distinct in ([4, 0], 8), ([7, 7], 4), (0, 8):
        with vectorize_gym(2, four, seed=seed, use_subproc=False) as env:
            assert len(set(env.observe()[1][:, 2])) == distinct
