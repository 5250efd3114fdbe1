"""What happens when the caller exits, dies, forks, is interrupted or uses threads."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from envs import Counter, count_closed
from helpers import eventually, needs, posix, run_script, start_script, within

from gym3lite import SubprocEnv, vectorize_gym

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]

PRELUDE = "import os, signal, sys, time, numpy as np, envs, gym3lite\n"
BUILDS = {
    "SubprocEnv": "gym3lite.SubprocEnv(envs.Faulty, {kwargs})",
    "vectorize_gym": "gym3lite.vectorize_gym(3, envs.Faulty, [{{}},{{}},{kwargs}], num_workers=2)",
}
both = pytest.mark.parametrize("kind", BUILDS)


def script(kind, rest, **kwargs):
    return f"{PRELUDE}env = {BUILDS[kind].format(kwargs=kwargs)}\n{rest}"


def size(kind):
    return 1 if kind == "SubprocEnv" else 3


@both
@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [("", 0, []), ("sys.exit(7)", 7, []), ("1 / 0", 1, ["ZeroDivisionError: division by zero"])],
)
def test_envs_are_closed_when_the_script_exits_without_closing(kind, ending, status, last_line):
    out, err = run_script(script(kind, f"env.act([0] * env.num)\n{ending}"), status)
    assert (out, err.splitlines()[-1:]) == ("", last_line)
    assert count_closed() == size(kind)


@both
@pytest.mark.parametrize("fault", [None, "hang", "gil"])
def test_workers_end_when_the_caller_is_killed(kind, fault, no_leaks):
    rest = """
env.act([0] * env.num)
# A fork that outlives the caller must not keep the workers alive.
if hasattr(os, "fork") and os.fork() == 0:
    os.close(1), os.close(2)
    time.sleep(1000)
print(flush=True)
time.sleep(1000)"""
    code = script(kind, rest, fault=fault, when=fault and "step", child="spawn")
    with start_script(code) as caller:
        caller.stdout.readline()
        assert not fault or eventually(Path("suffering").exists)
        caller.kill()
        with within(5):
            assert eventually(lambda: not no_leaks.processes(but_script=True))
        for fork in no_leaks.processes():
            fork.kill()
        assert caller.stderr.read() == ""
    assert count_closed() == (size(kind) if fault != "gil" else size(kind) // 3)


@needs("vizdoom")
def test_a_killed_caller_leaves_nothing_of_vizdoom(no_leaks):
    code = f"""{PRELUDE}
env = gym3lite.vectorize_gym(2, env_kwargs=dict(id="vizdoom.gymnasium_wrapper:VizdoomBasic-v1"))
env.reset()
print(flush=True)
time.sleep(1000)"""
    with start_script(code) as caller:
        caller.stdout.readline()
        games = [process for process in no_leaks.processes() if process.name() == "vizdoom"]
        segments = {
            mapping.path
            for game in games
            for mapping in game.memory_maps()
            if "/shm/" in mapping.path
        }
        caller.kill()
    assert len(games) == 2
    assert eventually(lambda: not no_leaks.processes())
    assert segments
    assert not any(map(os.path.exists, segments))


@posix
def test_an_interrupt_during_the_constructor_leaves_nothing(no_leaks):
    code = script("vectorize_gym", "", fault="hang", when="build")
    with start_script(code, stderr=subprocess.DEVNULL) as caller:
        assert eventually(Path("suffering").exists, 30)
        caller.send_signal(signal.SIGINT)
        assert caller.wait(20) == -signal.SIGINT
    assert count_closed() == 2


@pytest.fixture(params=["SubprocEnv", "vectorize_gym"])
def make(request):
    return lambda: (
        SubprocEnv(Counter) if request.param == "SubprocEnv" else vectorize_gym(3, Counter)
    )


def test_a_batch_outlives_the_thread_that_created_it(make):
    made = []
    thread = threading.Thread(target=lambda: made.append(make()))
    thread.start()
    thread.join()
    time.sleep(0.3)
    with made[0] as env:
        env.act([2] * env.num)
        assert (env.observe()[0] == 2).all()


def test_several_threads_can_step_one_batch(make):
    def hammer():
        for _ in range(500):
            env.act(np.ones(env.num, int))
            assert len(set(env.observe()[1][:, 1])) == 1
            assert len({info["steps"] for info in env.get_info()}) == 1

    with make() as env, ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(hammer) for _ in range(3)]:
            future.result()
        assert env.observe()[1][:, 1].tolist() == [1500] * env.num


@both
@posix
def test_a_fork_is_refused_and_its_exit_is_harmless(kind):
    rest = """
if os.fork() == 0:
    try:
        env.act([9] * env.num)
    except RuntimeError as error:
        print(error)
    env.close()
    sys.exit()
os.wait()
env.act([1] * env.num)
print(set(env.observe()[1][:, 1].tolist()), envs.count_closed())"""
    out, err = run_script(script(kind, rest))
    assert (out.splitlines()[1:], err) == (["{1.0} 0"], "")
    assert "cannot be used from a fork" in out


@posix
def test_a_fork_while_another_thread_waits_is_refused_too():
    rest = """
import threading
env.act([0])
threading.Thread(target=env.observe, daemon=True).start()
time.sleep(0.3)
if os.fork() == 0:
    signal.alarm(10)
    try:
        env.observe()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
os._exit(0)"""
    out, _ = run_script(script("SubprocEnv", rest, fault="hang", when="step"))
    assert "cannot be used from a fork" in out


def test_exit_waits_for_the_envs_to_close():
    code = f"""{PRELUDE}
env = gym3lite.SubprocEnv(envs.Saving, dict(seconds=1))
import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(env))  # never dropped"""
    with start_script(code) as caller:
        assert (caller.wait(), count_closed()) == (0, 1)


@needs("torch")
def test_a_forking_data_loader_leaves_the_batch_usable(make):
    from torch.utils.data import DataLoader

    with make() as env:
        env.act([1] * env.num)
        assert sum(DataLoader(range(5), num_workers=2, multiprocessing_context="fork")) == 10
        env.act([2] * env.num)
        assert (env.observe()[1][:, 1] == 3).all()


@posix
def test_a_dead_worker_sends_the_caller_no_sigpipe():
    rest = """
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.kill(env.callmethod("pid")[0], signal.SIGKILL)
try:
    while True:
        env.act([0])
except gym3lite.SubprocError as error:
    print(error.exitcode)"""
    assert run_script(script("SubprocEnv", rest))[0] == "-9\n"


@pytest.mark.parametrize("closing", ["<&-", ">&- 2>&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("opens_files", [False, True])
@posix
def test_closed_standard_descriptors_do_not_corrupt_shared_memory(closing, opens_files):
    code = f"""
        import contextlib, os, numpy, envs, gym3lite

        def scribble():
            for descriptor in 0, 1, 2:
                with contextlib.suppress(OSError):
                    os.write(descriptor, b"a warning" * 100)

        class Noisy(envs.Counter):
            def step(self, action):
                scribble()
                return super().step(action)

        own = [open(os.devnull) for _ in range(3 * {opens_files})]  # which no child inherits
        with gym3lite.vectorize_gym(2, Noisy, seed=0, num_workers=2, timeout=5) as env:
            for _ in range(3):
                env.act([1, 2])
                before = env.observe()
                scribble()
                numpy.testing.assert_equal(env.observe(), before)
        open("result", "w").write(str(before[1][:, :2].tolist()))
    """
    run_script(code, prefix=["sh", "-c", f'exec "$@" {closing}', "sh"], stdin=subprocess.DEVNULL)
    assert Path("result").read_text() == "[[3.0, 3.0], [3.0, 6.0]]"
