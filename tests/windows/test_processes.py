"""Workers as Windows processes: their crashes, their consoles, their handles and their venv."""

import ctypes
import faulthandler
import gc
import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from envs import Counter, Faulty, Scripted, count_closed
from helpers import (
    count_descriptors,
    eventually,
    in_worker,
    python_environment,
    run_script,
    start_script,
    step,
)

from gym3lite import SubprocError, vectorize_gym
from gym3lite._process import system

pytestmark = pytest.mark.usefixtures("no_leaks")

MORE_THAN_ONE_WAIT_TAKES = 66


@pytest.mark.parametrize(
    ("crash", "code", "text"),
    [
        (faulthandler._read_null, 0xC0000005, r"crashed with 0xC0000005 \(access violation\)"),
        (lambda: os._exit(0xC00000FD - 2**32), 0xC00000FD, r"0xC00000FD \(stack overflow\)"),
        (lambda: os._exit(-2), 0xFFFFFFFE, r"exit code 4294967294 \(0xFFFFFFFE\)"),
        (os.abort, 3, "(?s)exit code 3.*Aborted"),
    ],
    ids=["bad read", "named code", "other code", "abort"],
)
@pytest.mark.windows
def test_a_crash_is_named(crash, code, text):
    with pytest.raises(SubprocError, match=text) as caught:
        in_worker(crash)
    assert caught.value.exitcode == code


def test_a_crash_would_show_no_dialog():
    no_crash_dialog = 2
    before = ctypes.windll.kernel32.SetErrorMode(0)
    try:
        assert in_worker(lambda: ctypes.windll.kernel32.GetErrorMode()) & no_crash_dialog
    finally:
        ctypes.windll.kernel32.SetErrorMode(before)


def test_faults_that_native_code_handles_leave_replies_alone():
    def survive_bad_reads():
        for _ in range(300):  # each adds a stack to the file
            with pytest.raises(OSError, match="access violation"):
                ctypes.string_at(0)

    with vectorize_gym(1, Scripted, {"result": lambda: {"info": {"text": "x" * 10**6}}}) as env:
        step(env)
        env.callmethod("run", [survive_bad_reads])
        assert env.get_info() == [{"text": "x" * 10**6}]
        (link,) = env._batch._transport.links
        assert b"access violation" not in system.read_at(link.replies.spill, 0, 10**7)


@pytest.mark.windows
@pytest.mark.parametrize(("fault", "closed"), [("hang", 1), ("gil", 0)])
def test_a_stuck_worker_and_its_child_end_when_the_caller_is_killed(fault, closed, no_leaks):
    code = f"""
        import time, envs, gym3lite
        kwargs = dict(fault="{fault}", when="step", child="session")
        env = gym3lite.vectorize_gym(1, envs.Faulty, kwargs)
        env.act([0])
        time.sleep(1000)
    """
    with start_script(code) as caller:
        assert eventually(Path("suffering").exists, 60)
        caller.kill()
    assert eventually(lambda: not no_leaks.processes())
    assert count_closed() == closed


def test_a_worker_ignores_ctrl_break():
    """Wine cannot send it through a console."""
    assert in_worker(lambda: signal.raise_signal(signal.SIGBREAK) or "alive") == "alive"


def test_ctrl_c_reaches_only_the_caller():
    code = """
        import ctypes, os, signal, time, envs, gym3lite

        class Listening(envs.Faulty):
            def listen(self):
                self.heard = []
                signal.signal(signal.SIGINT, lambda *_: self.heard.append("Ctrl-C"))

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a background job ignores it
        with gym3lite.vectorize_gym(1, Listening, dict(pause=2)) as env:
            env.callmethod("listen")
            env.act([3])
            try:
                os.kill(0, signal.CTRL_C_EVENT)  # all of this console
                env.observe()
            except KeyboardInterrupt:
                print(env.observe()[0], env.call_on_envs([lambda env: env.heard]))
    """
    assert run_script(code, creationflags=subprocess.CREATE_NO_WINDOW) == ("[3.] [[]]\n", "")


def test_a_worker_shares_the_callers_console():
    def processes_of_console():
        found = (ctypes.c_uint32 * 99)()
        return found[: ctypes.windll.kernel32.GetConsoleProcessList(found, len(found))]

    assert os.getpid() in in_worker(processes_of_console)


@pytest.mark.parametrize("python", ["python.exe", "pythonw.exe"])
@pytest.mark.windows
def test_a_caller_with_no_console_gets_no_window_and_its_envs_may_print(python):
    Path("script.py").write_text(
        "import ctypes, pathlib, helpers\n"
        "window = lambda: print('to nobody') or ctypes.windll.kernel32.GetConsoleWindow()\n"
        "pathlib.Path('window').write_text(str(helpers.in_worker(window)))\n"
    )
    command = [Path(sys.executable).with_name(python), "script.py"]
    flags = subprocess.DETACHED_PROCESS
    subprocess.run(command, env=python_environment(), creationflags=flags, check=True)
    assert Path("window").read_text() == "0"


def test_a_venv_whose_path_has_spaces(no_leaks, monkeypatch):
    folder = Path("my vénv").absolute()
    venv.create(folder, system_site_packages=True)
    monkeypatch.setattr(sys, "executable", str(folder / "Scripts/python.exe"))
    code = """
        import json, os, sys, time, envs, gym3lite
        env = gym3lite.vectorize_gym(1, envs.Faulty, dict(child="spawn"), seed=0, max_restarts=1)
        describe = lambda env: [sys.prefix, sys.executable, os.getpid()]
        (seen,) = env.call_on_envs([describe])
        os.kill(seen[-1], 7)
        env.act([0])
        print(json.dumps([*seen, env.get_info()[0]["restarted"]]), flush=True)
        time.sleep(1000)
    """
    with start_script(code) as launcher:
        try:
            prefix, executable, pid, cause = json.loads(launcher.stdout.readline())
        finally:
            launcher.kill()
    assert (prefix, executable) == (str(folder), sys.executable)
    assert f"worker {pid} exited with exit code 7" in cause
    assert eventually(lambda: not no_leaks.processes())
    assert count_closed() == 1


def test_no_handle_is_left_open():
    def use_a_batch():
        with vectorize_gym(1, Faulty, {"fault": "os._exit", "when": "step"}, max_restarts=1) as env:
            step(env)
        del env
        gc.collect()  # each of Python's locks has a handle

    use_a_batch()  # Windows opens some for itself
    before = count_descriptors()
    use_a_batch()
    assert count_descriptors() == before


def test_a_child_of_an_env_inherits_no_handle_of_ours():
    def which_are_inheritable():
        ours = [value for value in gc.get_objects() if isinstance(value, system.File | system.Pipe)]
        return {os.get_handle_inheritable(handle) for file in ours for handle in file.handles}

    assert in_worker(which_are_inheritable) == {False}


def test_a_watcher_takes_any_number_of_pipes():
    pipes = [system.open_pipe()]
    pipes += [system.open_pipe(pipes[0][0]) for _ in range(MORE_THAN_ONE_WAIT_TAKES)]
    watcher = system.PipeWatcher(reader for reader, _ in pipes)
    for reader, writer in pipes:
        writer.write(b"x")
        assert watcher.wait(100) == [reader]
        assert reader.read() == b"x"
        reader.close()
        writer.close()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_more_workers_than_one_wait_takes():
    num = MORE_THAN_ONE_WAIT_TAKES
    with vectorize_gym(num, Counter, {"pause": 0.01}, num_workers=num, timeout=600) as env:
        assert step(env)[0].tolist() == [1] * num
        os.kill(env.callmethod("pid")[-1], 7)
        with pytest.raises(SubprocError, match=f"^env {num - 1} died.*exit code 7"):
            step(env)
