"""Bad arguments and batches too large for the machine are refused quickly, by name."""

import itertools
import mmap
import os
import re
import subprocess
import threading

import numpy as np
import pytest
from envs import Counter, Scripted, Unknown
from gymnasium import spaces
from helpers import CARTPOLE, missing, needs, posix, run_script, step

import gym3lite
from gym3lite import SubprocEnv, SubprocError, vectorize_gym
from gym3lite._process import system

pytestmark = pytest.mark.usefixtures("no_leaks")


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else spaces.Discrete(2)


def huge():
    return gym3lite.testing.TimingEnv(gym3lite.types.TensorType(gym3lite.types.Real(), (2**28,)))


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        ({"num": 0}, ValueError, "num must be at least 1"),
        ({"num": 2.0}, TypeError, "num must be an int"),
        ({"num_workers": 0}, ValueError, "num_workers must be at least 1"),
        ({"num_workers": 3}, ValueError, "num_workers must be from 1 to 2"),
        ({"env_kwargs": {"id": "CartPol-v1"}}, ValueError, "unknown env id.*CartPole"),
        ({"env_kwargs": {"id": "nowhere:Thing-v0"}}, ValueError, "No module named 'nowhere'"),
        ({"env_kwargs": None}, ValueError, "pass an env_fn"),
        ({"env_kwargs": [CARTPOLE]}, ValueError, "list of 2, got 1"),
        ({"env_fn": "CartPole-v1"}, TypeError, "callable"),
        ({"env_kwargs": {**CARTPOLE, "lock": threading.Lock()}}, TypeError, "picklable"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"close_timeout": 0}, ValueError, "close_timeout must be above 0"),
        ({"worker_env": ["A=1"]}, TypeError, "worker_env must be a dict"),
        ({"worker_env": {"A": None}}, TypeError, "must map names to strings, got 'A': None"),
        ({"worker_env": {"A=B": "1"}}, ValueError, "no environment can"),
        ({"worker_env": lambda index: None}, TypeError, r"worker_env\(0\) must be a dict"),
        ({"worker_init": 3}, TypeError, "worker_init must be a function"),
        ({"worker_init": threading.Lock().acquire}, TypeError, "worker_init must be picklable"),
        ({"worker_init": print, "use_subproc": False}, ValueError, "need workers"),
        ({"timeout": 1, "use_subproc": False}, ValueError, "need workers"),
        ({"backend": "thread"}, ValueError, "'process' or 'ray'"),
        ({"num": 10**12}, MemoryError, "the limit here is"),
        ({"num": 10**4, "env_fn": huge, "env_kwargs": None}, MemoryError, "the limit here is"),
        ({"env_fn": Scripted, "env_kwargs": {"space": nested(33)}}, SubprocError, "limit is 32"),
        ({"env_fn": dict, "env_kwargs": None}, SubprocError, "needs a gymnasium"),
        ({"env_kwargs": [CARTPOLE, {"id": "Acrobot-v1"}]}, ValueError, r"env 1 has R\[6\]"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, complaint):
    with pytest.raises(kind, match=complaint):
        vectorize_gym(**{"num": 2, "env_kwargs": CARTPOLE, **arguments})


@pytest.mark.parametrize(
    "call",
    [
        "EnvManager(10**9, Counter, seed=0)",
        "EnvManager(10**9, Counter, seed={0: 1})",
        "EnvPool(10**9, Counter, seed=0)",
        "BatchSimulator(Counter, num_workers=10**9)",
        "CachedEnvWrapper.in_processes(Counter, 10**6)",
        "make_vec('CartPole-v1', 10**9)",
    ],
)
@posix
def test_a_huge_size_is_refused_before_anything_grows_with_it(call):
    code = f"""
        import resource, psutil, gym3lite
        from envs import Counter
        most = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        try:
            gym3lite.{call}
        except MemoryError as error:
            print(error)
    """
    assert "the limit here is" in run_script(code)[0]


def test_nesting_up_to_the_limit_works():
    with SubprocEnv(Scripted, {"space": nested(32)}) as env:
        assert str(step(env)[1]).count("(") == 33


@pytest.mark.slow
def test_envs_that_would_outgrow_memory_are_refused_early():
    def heavy():
        env = Counter()
        env.ballast = np.ones(2**17)
        return env

    with pytest.raises(MemoryError, match="1000000 envs would need"):
        vectorize_gym(10**6, heavy, num_workers=1)


@posix
@pytest.mark.parametrize("hard_limit", [120, 240])
def test_a_low_limit_on_descriptors_is_raised_if_it_can_be(hard_limit):
    code = f"""
        import resource, psutil, gym3lite
        from envs import Unknown
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, {hard_limit}))
        try:
            with gym3lite.vectorize_gym(60, Unknown) as env:
                pids = env.callmethod("pid")
                has_lifelines = psutil.Process(pids[0]).parent().num_fds() > 60
                print(len(set(pids)), "processes", has_lifelines)
        except OSError as error:
            print(error)
    """
    expected = "60 processes True" if hard_limit > 120 else r"limit of 120 .*ulimit -n.*num_workers"
    assert re.search(expected, run_script(code)[0])


@posix
@needs("torch")
@pytest.mark.skipif(len(system.allowed_cores()) < 2, reason="one core cannot be narrowed")
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND=true", "OMP_PLACES=threads"])
@pytest.mark.parametrize("count", [1, 2])
def test_workers_get_the_jobs_cores_when_openmp_pins_the_caller(variable, count):
    cores = system.allowed_cores()[-count:]
    code = f"""
        import os
        os.sched_setaffinity(0, {cores})
        os.environ.update([{variable.split("=")}])
        import torch, gym3lite
        from envs import Scripted
        assert len(os.sched_getaffinity(0)) == 1
        with gym3lite.vectorize_gym(2, Scripted) as env:
            ask = lambda: (torch.ones(9).sum(), os.getpid(), sorted(os.sched_getaffinity(0)))
            _, pids, affinities = zip(*env.callmethod("run", [ask] * 2))
        print(len(set(pids)), *affinities)
    """
    assert run_script(code)[0] == f"{count} {cores} {cores}\n"


def test_workers_lose_only_the_openmp_variables_that_pin(monkeypatch):
    monkeypatch.setenv("OMP_PLACES", "cores")
    monkeypatch.setenv("KMP_AFFINITY", "disabled")
    with vectorize_gym(1, Scripted) as env:
        (variables,) = env.callmethod("run", [lambda: dict(os.environ)])
    assert (variables.get("OMP_PLACES"), variables.get("KMP_AFFINITY")) == (None, "disabled")


@posix
def test_more_workers_than_the_cgroup_allows_are_refused(tmp_path, monkeypatch):
    for name, text in {"own": "0::/", "pids.max": "20", "pids.current": "10"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("gym3lite._engine.limits._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("gym3lite._engine.limits._CGROUP_ROOT", tmp_path)
    with pytest.raises(OSError, match=r"30 workers would exceed the limit of 20 .*num_workers"):
        vectorize_gym(30, Unknown)


def test_workers_that_would_outgrow_memory_are_refused(monkeypatch):
    monkeypatch.setattr("gym3lite._process.system.physical_memory", lambda: 20 << 20)
    with pytest.raises(MemoryError, match="2 workers would need"):
        vectorize_gym(2, Counter, num_workers=2)


@pytest.mark.parametrize("seeds", [range(10**10), itertools.count()], ids=["many", "endless"])
def test_too_many_episodes_are_refused(seeds, monkeypatch):
    monkeypatch.setattr(system, "physical_memory", lambda: 2**30)
    with pytest.raises(MemoryError, match="episodes would need about"):
        gym3lite.evaluate(print, Counter, seeds=seeds)


@pytest.mark.parametrize(
    ("method", "shape"),
    [("rollout", (10**10, 5)), ("rollout", (1, 10**12)), ("step_batch", (10**10,))],
)
def test_too_many_plans_are_refused(method, shape):
    with gym3lite.BatchSimulator(Counter, use_subproc=False) as sim:
        with pytest.raises(MemoryError, match="actions would need about"):
            getattr(sim, method)(np.broadcast_to(1, shape))
        assert sim.step(2)[2] == 2


@posix
def test_a_batch_starts_where_there_is_no_dev_fd():
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        missing("a mount namespace cannot be made here")
    code = """
        import os, envs, gym3lite
        assert not os.path.exists("/dev/fd")
        for start_method in "spawn", "fork":
            with gym3lite.vectorize_gym(2, envs.Counter, start_method=start_method) as env:
                print(env.callmethod("add", [1, 2]))
    """
    bare_dev = 'mount -t tmpfs tmpfs /dev && touch /dev/null && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", bare_dev, "sh"]
    assert run_script(code, prefix=prefix)[0] == "[1, 2]\n" * 2


@posix
def test_no_single_read_or_write_is_too_large_for_macos(monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "pwrite", lambda _, piece, at: sizes.append(len(piece)) or len(piece))
    monkeypatch.setattr(os, "pread", lambda _, size, at: sizes.append(size) or b"")
    with system.anonymous_file() as file:
        system.write_at(file, 0, memoryview(mmap.mmap(-1, 2**31 + 1)))
        assert sum(sizes) == 2**31 + 1
        system.read_at(file, 0, 2**31)
    assert max(sizes) < 2**31
