"""`worker_env` and `worker_init`."""

import builtins
import os
from pathlib import Path

import pytest
from envs import SIGKILL, Counter, Scripted
from helpers import eventually, in_worker, is_running

import gym3lite
from gym3lite import SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def check_set_up_survives_a_restart(**options):
    def note(index):
        builtins.notes = [*getattr(builtins, "notes", []), index]

    def make():
        env = Scripted()
        env.seen = builtins.notes[:], os.environ["CUDA_VISIBLE_DEVICES"], os.environ["DEVICE"]
        return env

    def variables(index):
        return {"CUDA_VISIBLE_DEVICES": index, "DEVICE": f"number {index}"}

    options |= {"worker_env": variables, "worker_init": note, "max_restarts": 1}
    with vectorize_gym(4, make, num_workers=2, **options) as env:
        expected = [([index], str(index), f"number {index}") for index in (0, 0, 1, 1)]
        assert env.call_on_envs([lambda env: env.seen] * 4) == expected
        os.kill(pid := env.callmethod("run", [os.getpid] * 4)[3], SIGKILL)
        assert eventually(lambda: not is_running(pid))
        assert env.call_on_envs([lambda env: env.seen] * 4) == expected
    assert "DEVICE" not in os.environ


def test_worker_env_and_worker_init_apply_at_the_start_and_after_a_restart():
    check_set_up_survives_a_restart()


def test_variables_are_there_for_the_first_import(monkeypatch):
    Path("renderer.py").write_text(
        "import os, envs\nclass Env(envs.Scripted):\n    backend = os.environ.get('BACKEND')"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    env_fn = __import__("renderer").Env
    with vectorize_gym(3, env_fn, num_workers=3, worker_env=lambda i: {"BACKEND": i % 2}) as env:
        assert env.call_on_envs([lambda env: env.backend] * 3) == ["0", "1", "0"]
        assert len(set(env.callmethod("run", [os.getppid] * 3))) == 2


def test_worker_env_overrides_only_the_thread_limits_that_it_names(monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    found = in_worker(
        lambda: dict(os.environ), worker_env={"OMP_NUM_THREADS": "2", "AT": Path("a")}
    )
    assert (found["OMP_NUM_THREADS"], found["MKL_NUM_THREADS"], found["AT"]) == ("2", "1", "a")


def test_workers_that_are_split_off_have_their_own_indices(two_cores):
    def note(index):
        builtins.index = index

    class Unknown(Scripted):
        metadata = {}  # noqa: RUF012

    envs = gym3lite.AsyncVectorEnv([Unknown] * 4, worker_init=note, worker_env=lambda i: {"I": i})
    found = envs.call("run", lambda: (builtins.index, os.environ["I"]))
    envs.close()
    assert sorted(found) == [(index, str(index)) for index in range(4)]


def test_an_error_in_worker_init_is_named():
    with pytest.raises(SubprocError, match=r"envs 2 to 3 raised in .*worker_init: ZeroDivision"):
        vectorize_gym(4, Counter, num_workers=2, worker_init=lambda index: 1 / (index - 1))
