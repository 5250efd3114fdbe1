"""A scheduler signals every process of a job. What the script outlives, ours do too."""

import os
import signal

import pytest
from envs import Counter, count_closed
from helpers import START_METHODS, eventually, is_running, posix, run_script, step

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
