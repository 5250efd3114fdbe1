"""With `start_method="fork"`, envs have all that the script has, and the script is left alone."""

import importlib
import logging
import multiprocessing
import os
import signal
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter, Faulty, Scripted, count_closed
from helpers import eventually, in_worker, is_running, needs, python_environment, run_script, step

import gym3lite
from gym3lite import AsyncVectorEnv, SubprocError, vectorize_gym
from script.notebook import notebook

CONTEXT = multiprocessing.get_context("fork")
FORK = {"start_method": "fork"}
FORKS_BY_DEFAULT = multiprocessing.get_all_start_methods()[0] == "fork"


def is_fork(vector_class, **options):
    """Only a fork has a change to an installed library."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "marked", True, raising=False)
        envs = vector_class([Scripted], **options)
    try:
        ask = envs.call if vector_class is AsyncVectorEnv else envs.env_method
        return ask("run", lambda: hasattr(np, "marked"))[0]
    finally:
        envs.close()


@pytest.mark.parametrize(
    ("options", "forks"),
    [
        ({}, FORKS_BY_DEFAULT),
        ({"context": "fork"}, True),
        ({"start_method": "fork", "worker_env": {"A": 1}}, True),
        ({"context": "spawn"}, False),
        ({"context": "forkserver"}, False),
        ({"start_method": "spawn"}, False),
    ],
)
def test_async_vector_env_starts_as_it_is_told(options, forks):
    assert is_fork(AsyncVectorEnv, **options) == forks


@needs("stable_baselines3")
@pytest.mark.parametrize("method", [None, "fork", "forkserver"])
def test_subproc_vec_env_starts_as_it_is_told(method):
    assert is_fork(gym3lite.SubprocVecEnv, start_method=method) == (method == "fork")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"context": "frok"}, "must be 'fork', 'spawn' or 'forkserver'"),
        ({"context": "fork", "start_method": "spawn"}, "only one"),
        ({"start_method": "fork", "backend": "ray"}, "cannot go with"),
    ],
)
def test_a_wrong_start_method_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        AsyncVectorEnv([Counter], **options)


RETRO = "import stable_retro; env = stable_retro.make('Airstriker-Genesis-v0', render_mode=None)"
RENDER = (
    "env = gymnasium.make('InvertedPendulum-v5', render_mode='rgb_array'); "
    "env.reset(); env.render(); env.close()"
)


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("multiprocessing.set_start_method('spawn', force=True)", ""),
        ("options['worker_env'] = {'A': 1}", "worker_env"),
        pytest.param(RETRO, "Retro", marks=needs("stable_retro")),
        pytest.param(RENDER, "GL context", marks=needs("mujoco")),
        pytest.param("import jax.numpy; jax.numpy.ones(1)", "JAX", marks=needs("jax")),
    ],
)
def test_the_default_is_spawn_where_a_fork_is_known_to_fail(before, reason):
    code = f"""
        import logging, multiprocessing, sys, gymnasium, numpy, envs, gym3lite
        logging.getLogger("gym3lite").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("gym3lite").setLevel("INFO")
        multiprocessing.set_start_method("fork")
        numpy.marked, options = True, {{}}
        {before}
        batch = gym3lite.AsyncVectorEnv([envs.Scripted], **options)
        print(*batch.call("run", lambda: hasattr(numpy, "marked")))
    """
    *logged, is_forked = run_script(code, env=python_environment(MUJOCO_GL="egl"))[0].splitlines()
    assert is_forked == "False"
    assert [reason in line for line in logged] == [True] * bool(reason)


def test_an_error_from_cuda_names_the_remedy():
    def make():
        raise RuntimeError("CUDA error: initialization error")

    with pytest.raises(SubprocError, match='pass start_method="spawn"'):
        vectorize_gym(1, make, **FORK)
    with pytest.raises(SubprocError, match=r"initialization error(?!.*fork)"):
        vectorize_gym(1, make)


def test_an_unrelated_error_gets_no_advice():
    with pytest.raises(SubprocError) as caught:
        vectorize_gym(2, partial(importlib.import_module, "cuda_games"), num_workers=1, **FORK)
    assert caught.value.args[0].endswith("No module named 'cuda_games'")


@needs("torch")
def test_envs_can_use_torch_after_the_script_has_used_its_threads():
    code = """
        import torch, helpers
        def work(threads=None):
            if threads:
                torch.set_num_threads(threads)
            product = torch.ones(300, 300) @ torch.ones(300, 3000)
            return torch.get_num_threads(), product.exp().numel()
        work(2)
        for function in work, lambda: work(2):
            print(*helpers.in_worker(function, start_method="fork", timeout=20))
        print(*work())
    """
    assert run_script(code)[0].split() == ["1", "900000", "2", "900000", "2", "900000"]


def test_queues_locks_and_shared_memory_work():
    queue = CONTEXT.Queue()
    total = CONTEXT.Value("i")
    raw = np.frombuffer(CONTEXT.RawArray("d", 3))
    lock = threading.Lock()
    queue.put("the script's")  # which starts a thread that the forks lack

    class Reporting(Counter):
        def __init__(self, row):
            super().__init__()
            with lock, total.get_lock():
                total.value += 1
            raw[row] = row + 1

        def close(self):
            queue.put("closed")

    vectorize_gym(3, [lambda row=row: Reporting(row) for row in range(3)], **FORK).close()
    assert sorted(queue.get(timeout=20) for _ in range(4)) == [*["closed"] * 3, "the script's"]
    assert (total.value, raw.tolist()) == (3, [1, 2, 3])
    queue.close()
    queue.join_thread()


@needs("mujoco")
def test_a_built_env_keeps_its_changes_and_each_row_has_its_own(two_cores):
    built = gymnasium.make("InvertedPendulum-v5")
    built.unwrapped.model.opt.gravity[2] = -1
    results = []
    for vector_class in gymnasium.vector.AsyncVectorEnv, AsyncVectorEnv:
        envs = vector_class([lambda: built] * 3, context="fork")
        envs.reset(seed=0)
        results.append(envs.step(np.ones((3, 1), np.float32))[0].tolist())
        envs.close()
    assert results[0] == results[1]


@pytest.mark.parametrize("holds_lock", [False, True])
def test_envs_in_one_worker_do_not_share_what_env_fn_holds(holds_lock, two_cores, caplog):
    held = {"lengths": [3, 4, 5, 6], "lock": threading.Lock() if holds_lock else None}
    with vectorize_gym(4, lambda: Scripted(result=held["lengths"].pop()), **FORK) as env:
        assert env.call_on_envs([lambda env: env.result] * 4) == [6] * 4
        assert len(set(env.callmethod("run", [os.getpid] * 4))) == (4 if holds_lock else 2)
    assert ("because env_fn holds" in caplog.text) == holds_lock


def test_one_built_env_cannot_fill_two_rows_of_a_worker():
    built = Scripted(result=threading.Lock())
    with pytest.raises(SubprocError, match="the same object twice"):
        vectorize_gym(2, lambda: gymnasium.Wrapper(built), num_workers=1, **FORK)


def test_none_of_the_users_pickling_code_runs():
    class Lossy:
        def __getstate__(self):
            Path("pickled").touch()

    held = Lossy()
    held.level = 3
    with vectorize_gym(4, lambda: Scripted(result=held.level), **FORK) as env:
        assert env.call_on_envs([lambda env: env.result] * 4) == [3] * 4
    assert not Path("pickled").exists()


def test_later_calls_use_the_scripts_own_functions_and_classes():
    code = """
        import multiprocessing, envs, gym3lite
        total = multiprocessing.Value("i")

        class Adder:
            def add(self): total.value += 1

        def add_ten(): total.value += 10

        with gym3lite.vectorize_gym(1, envs.Scripted, start_method="fork") as env:
            for function in Adder().add, add_ten:
                env.callmethod("run", [function])
        print(total.value)
    """
    assert run_script(code) == ("11\n", "")


def test_nothing_of_the_script_ends_or_is_written_twice():
    code = """
        import atexit, ctypes, gc, logging, os, tempfile, envs, gym3lite

        class Garbage:
            def __del__(self): print("collected")

        def use():
            gc.collect()
            logging.error("logged")
            os.own = open(f"{os.getpid()}.own", "w"), tempfile.TemporaryDirectory(dir=".")
            os.own[0].write("own")
            atexit.register(print, "own handler")

        logging.basicConfig(filename="log", format="%(message)s")
        gc.disable()
        garbage = Garbage(); garbage.ring = garbage; del garbage
        atexit.register(print, "handler")
        folder, file = tempfile.TemporaryDirectory(dir="."), open("file", "w")
        file.write("once")
        print("printed")
        ctypes.CDLL(None).printf(b"by C\\n")
        with gym3lite.vectorize_gym(2, envs.Scripted, num_workers=2, start_method="fork") as env:
            env.callmethod("run", [use] * 2)
        print([os.path.samefile(name, folder.name) for name in os.listdir() if name[:3] == "tmp"])
        folder.cleanup()
        file.close()
    """
    out, err = run_script(code, env=python_environment(PYTHONUNBUFFERED=""))
    expected = ["printed", *["own handler"] * 2, "[True]", "handler", "collected", "by C"]
    assert (sorted(out.splitlines()), err) == (sorted(expected), "")
    assert (Path("file").read_text(), Path("log").read_text()) == ("once", "logged\n" * 2)
    assert [path.read_text() for path in Path().glob("*.own")] == ["own"] * 2


def test_a_daemon_thread_does_not_cost_an_env_its_open_files():
    def leave_open():
        np.left_open = open("left", "w")  # noqa: SIM115
        np.left_open.write("kept")
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    in_worker(leave_open, **FORK)
    assert Path("left").read_text() == "kept"


def test_the_scripts_signal_handlers_are_for_workers_and_not_for_the_supervisor():
    before = signal.signal(signal.SIGWINCH, lambda *_: Path(f"{os.getpid()}.handled").touch())
    try:
        with vectorize_gym(1, Scripted, **FORK) as env:
            pids = env.callmethod("run", [lambda: (os.getppid(), os.getpid())])[0]
            for pid in pids:
                os.kill(pid, signal.SIGWINCH)
            assert eventually(Path(f"{pids[1]}.handled").exists)
    finally:
        signal.signal(signal.SIGWINCH, before)
    assert len(list(Path().glob("*.handled"))) == 1


@pytest.mark.parametrize("victim", [os.getpid, os.getppid])
def test_a_lost_worker_or_supervisor_is_replaced(victim, no_leaks):
    lock = threading.Lock()
    with vectorize_gym(1, lambda: lock and Faulty(), max_restarts=1, **FORK) as env:
        (pid,) = env.callmethod("pid")
        os.kill(env.call_on_envs([lambda env: victim()])[0], signal.SIGKILL)
        assert eventually(lambda: not is_running(pid))
        step(env)
        assert "SIGKILL" in env.get_info()[0]["restarted"]
    assert count_closed() == 1 + (victim is os.getppid)


def test_a_fork_keeps_no_other_batch_alive(no_leaks):
    first = vectorize_gym(1, Faulty, **FORK)
    (pid,) = first.callmethod("pid")
    with vectorize_gym(1, Faulty, **FORK) as second:
        step(first)
        first.close()
        assert not is_running(pid)
        step(second)


def test_a_thread_and_a_daemon_process_and_a_worker_can_fork(no_leaks):
    def run():
        return in_worker(lambda: in_worker(lambda: 7, **FORK), **FORK)

    results = []
    thread = threading.Thread(target=lambda: results.append(run()))
    thread.start()
    thread.join()
    daemon = CONTEXT.Process(target=lambda: os._exit(run()), daemon=True)
    daemon.start()
    daemon.join()
    assert (results, daemon.exitcode) == ([7], 7)
    daemon.close()


def test_records_reach_the_scripts_handlers_once(caplog):
    in_worker(lambda: logging.getLogger("game").warning("from a fork"), **FORK)
    assert caplog.messages == ["from a fork"]


def test_a_breakpoint_raises_with_the_remedy():
    with pytest.raises(SubprocError, match="use_subproc=False"):
        in_worker(lambda: __import__("pdb").Pdb().set_trace(), **FORK)


@needs("ipykernel")
def test_a_notebook_can_fork():
    with notebook() as run:
        run("import envs, gym3lite")
        run("env = gym3lite.vectorize_gym(1, envs.Scripted, start_method='fork')")
        assert run("env.callmethod('run', [print], ['from the env']);") == "from the env\n"
        assert run("env.close(); print('alive')") == "alive\n"
