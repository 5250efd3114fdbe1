"""A scheduler signals every process of a job. What the script outlives, ours do too."""

import os
import pickle
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from envs import Counter, count_closed
from helpers import START_METHODS, eventually, is_running, needs, posix, run_script, step

import gym3lite

pytestmark = [posix, pytest.mark.usefixtures("no_leaks")]

SCRIPT = """
    import os, signal, sys, time, psutil, envs, gym3lite

    SIGNALS = signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP

    def handle_signals():
        for number in SIGNALS:
            signal.signal(number, {handler})

    if {at_top}:
        handle_signals()
    if __name__ == "__main__":
        env = gym3lite.vectorize_gym(2, envs.Faulty, dict(pause=0.1), num_workers=2, {options})
        if not {at_top}:
            handle_signals()
        pids = env.callmethod("pid")
        for number in SIGNALS:
            env.act([1, 1])
            for process in psutil.Process().children(recursive=True):
                process.send_signal(number)
            env.observe()
        assert env.callmethod("pid") == pids
        print(env.observe()[1][:, 0].tolist(), len(env.get_state()))
        {ending}
"""


@pytest.mark.parametrize(
    ("handler", "at_top", "options"),
    [
        *(("lambda *_: sys.exit(0)", True, f"start_method={name!r}") for name in START_METHODS),
        ("lambda *_: sys.exit(0)", True, "worker_init=bool"),  # each worker imports the script
        ("lambda *_: None", False, ""),
        ("signal.SIG_IGN", False, ""),
        ("signal.SIG_IGN", True, ""),
    ],
)
def test_our_processes_outlive_what_the_script_does(handler, at_top, options):
    code = SCRIPT.format(handler=handler, at_top=at_top, options=options, ending="env.close()")
    assert run_script(code) == ("[4.0, 4.0] 2\n", "")
    assert count_closed() == 2


def test_they_still_end_with_the_script_even_in_a_step():
    slow_down = "env.call_on_envs([lambda own: setattr(own, 'pause', 1000)] * 2)"
    ending = f"{slow_down}; env.act([1, 1]); os._exit(3)"
    code = SCRIPT.format(handler="print", at_top=True, options="", ending=ending)
    run_script(code, 3)  # it returns when the workers have let go of its pipes
    assert count_closed() == 2


def test_a_signal_that_the_script_does_not_handle_ends_a_worker():
    with gym3lite.vectorize_gym(1, Counter) as env:
        os.kill(env.callmethod("pid")[0], signal.SIGUSR2)
        with pytest.raises(gym3lite.SubprocError, match="killed by SIGUSR2"):
            eventually(lambda: step(env) and False)


def test_terminate_ends_a_worker_though_the_script_handles_sigterm(request):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    envs = gym3lite.AsyncVectorEnv([Counter])
    (worker,) = envs.processes
    worker.terminate()
    assert eventually(lambda: not is_running(worker.pid))
    envs.close()


def test_a_handler_may_save_and_exit_in_the_middle_of_a_step():
    code = """
        import pickle, signal, sys, envs, gym3lite
        def save(*_):
            pickle.dump(env.get_state(), open("saved", "wb"))
            sys.exit()
        env = gym3lite.vectorize_gym(2, envs.Counter, dict(length=99, pause=1), seed=0)
        signal.signal(signal.SIGALRM, save)
        env.act([1, 2])
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        env.observe()
        signal.pause()
    """
    assert run_script(code) == ("", "")
    with gym3lite.vectorize_gym(2, Counter) as env:
        env.set_state(pickle.loads(Path("saved").read_bytes()))
        assert env.observe()[0].tolist() == [1, 2]


def run_job(start_method, rng=None):
    """Signal all its processes at a random moment, if given `rng`. Return its last line."""
    command = [sys.executable, Path(__file__).with_name("ppo_job.py"), start_method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            if rng:
                for _ in range(rng.randrange(20, 70)):
                    job.stdout.readline()
                time.sleep(rng.uniform(0, 0.02))
                script = psutil.Process(job.pid)
                for number in signal.SIGUSR1, signal.SIGTERM:
                    for process in [script, *script.children(recursive=True)]:
                        with suppress(psutil.NoSuchProcess):
                            process.send_signal(number)
            lines = job.stdout.read().splitlines()
            assert job.wait() == (75 if rng else 0)
        finally:
            job.kill()
    return lines[-1]


@needs("torch")
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("start_method", START_METHODS)
def test_ppo_with_a_curriculum_ends_with_the_same_weights_when_it_is_preempted(start_method):
    undisturbed = run_job(start_method)
    rng = random.Random(start_method)
    for _ in range(3):
        run_job(start_method, rng)
    assert run_job(start_method) == undisturbed
    assert undisturbed.count("from step") == 4
