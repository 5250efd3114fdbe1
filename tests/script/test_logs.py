"""An env's log records reach the caller's handlers, and its prints the caller's streams."""

import contextlib
import io
import logging
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from envs import FAULTS, WINDOWS, Counter, Scripted
from helpers import TERMINATED_CODE, in_worker, needs, run_script, step

from gym3lite import SubprocError, vectorize_gym
from script.notebook import notebook

logger = logging.getLogger("game")


class Chatty(Counter):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        logger.info("built")

    def step(self, action):
        logger.debug("not asked for")
        for line in range(action):
            logger.info("line %d", line)
        if self.fault:
            FAULTS[self.fault]()
        return super().step(action)

    def close(self):
        logger.info("closed")


def test_records_come_in_order_by_the_time_a_call_returns(protocol, caplog):
    caplog.set_level(logging.INFO, "game")
    with vectorize_gym(1, Chatty) as env:
        logger.info("the script's")
        env.act([3])
        env.observe()
        assert caplog.messages == ["built", "the script's", "line 0", "line 1", "line 2"]
        pid = env.callmethod("pid")[0]
    record = caplog.records[-1]
    assert (record.message, record.funcName, record.process) == ("closed", "close", pid)


@pytest.mark.parametrize("fault", ["segfault", "sigkill", "gil"])
def test_records_logged_just_before_a_worker_is_lost_arrive(fault, caplog):
    caplog.set_level(logging.INFO, "game")
    with vectorize_gym(1, Chatty, {"fault": fault}, timeout=1) as env:
        with pytest.raises(SubprocError):
            step(env)
        assert caplog.messages[:2] == ["built", "line 0"]


def test_records_logged_while_a_lost_worker_closes_arrive(caplog, monkeypatch):
    monkeypatch.setattr("gym3lite._process.link.EXIT_SECONDS", 5)
    caplog.set_level(logging.INFO, "game")
    with vectorize_gym(1, Chatty, {"fault": "sys.exit"}) as env, pytest.raises(SubprocError):
        step(env)
    assert caplog.messages == ["built", "line 0", "closed"]


def test_a_restart_is_logged_after_the_lost_workers_records(caplog):
    caplog.set_level(logging.INFO, "game")
    with vectorize_gym(1, Chatty, {"fault": "sigkill"}, max_restarts=1) as env:
        step(env)
    assert [text[:7] for text in caplog.messages] == [
        "built",
        "line 0",
        "restart",
        "built",
        "closed",
    ]


def test_many_workers_log_much_and_it_takes_no_lasting_memory(caplog):
    def flood(row):
        for line in range(200):
            logger.warning("%d %d %s", row, line, "x" * 9000)

    with vectorize_gym(3, Scripted, num_workers=3) as env:
        env.callmethod("run", [flood] * 3, range(3))
        output = env._batch._transport._shared.output
        assert WINDOWS or os.fstat(output.fileno()).st_blocks * 512 < 1.1e6
        output.write(b"\ntorn")
        env.callmethod("run", [logger.error] * 3, ["last"] * 3)
    for row in range(3):
        own = [text.split()[1] for text in caplog.messages if text.startswith(f"{row} ")]
        assert own == list(map(str, range(200)))
    assert caplog.messages[600:] == ["last"] * 3


def test_records_with_exceptions_and_unpicklable_values_arrive(caplog):
    def log():
        lock = threading.Lock()
        try:
            raise KeyError("lost")
        except KeyError:
            logger.exception("with %r", lock, extra={"lock": lock, "speed": np.ones(2)})

    in_worker(log)
    (record,) = caplog.records
    assert "KeyError: 'lost'" in caplog.text
    assert (record.message, record.speed.tolist()) == (f"with {record.lock}", [1, 1])


def test_a_record_reaches_the_scripts_and_a_modules_handlers_once_each():
    Path("level.py").write_text(
        "import logging, sys, warnings, envs\n"
        "logging.basicConfig(level='DEBUG')\n"
        "logger = logging.getLogger('level')\n"
        "logger.addHandler(logging.StreamHandler(sys.stdout))\n"
        "logger.setLevel('DEBUG')\n"
        "def make():\n"
        "    logger.debug('silenced by the script')\n"
        "    logger.info('once in each place')\n"
        "    logging.info('by the root')\n"
        "    logging.getLogger('apart').error('not for the root')\n"
        "    warnings.warn('captured')\n"
        "    return envs.Counter()\n"
    )
    code = """
        import logging
        logging.basicConfig(filename="log", level="INFO", format="%(name)s %(message).18s")
        logging.captureWarnings(True)
        import gym3lite, level
        level.logger.setLevel("INFO")
        logging.getLogger("apart").propagate = False
        logging.getLogger("apart").addHandler(logging.FileHandler("apart"))
        gym3lite.vectorize_gym(1, level.make).close()
    """
    assert run_script(code) == ("once in each place\n", "")
    *lines, warning = Path("log").read_text().splitlines()
    assert lines == ["level once in each place", "root by the root"]
    assert warning.startswith("py.warnings")
    assert Path("apart").read_text() == "not for the root\n"


def test_a_script_with_no_handlers_leaves_logging_to_its_envs():
    code = """
        import logging, helpers
        def log():
            logging.getLogger("game").warning("to stderr")
            logging.basicConfig(filename="own", level="INFO")
            logging.info("to the file")
        helpers.in_worker(log)
    """
    assert run_script(code) == ("", "to stderr\n")
    assert Path("own").read_text() == "INFO:root:to the file\n"


@pytest.mark.parametrize("forks", [True, False])
def test_what_a_killed_caller_has_not_read_goes_to_stderr(forks):
    code = f"""
        import logging, os, envs, gym3lite
        gym3lite._process.system.CAN_FORK &= {forks}

        class Complaining(envs.Counter):
            def reset(self, **kwargs):
                logging.error("read")
                return super().reset(**kwargs)

            def close(self):
                logging.error("unread")

        logging.basicConfig(filename="log", format="%(message)s")
        env = gym3lite.vectorize_gym(1, Complaining, seed=0)
        os.kill(os.getpid(), 15)
    """
    assert (run_script(code, TERMINATED_CODE), Path("log").read_text()) == (
        ("", "unread\n"),
        "read\n",
    )


def test_a_script_with_no_handlers_leaves_logging_to_their_modules():
    Path("level.py").write_text(
        "import logging, envs\nlogging.basicConfig(level='INFO')\n"
        "def make():\n    logging.info('built')\n    return envs.Counter()"
    )
    code = """
        import gymnasium, gym3lite
        gymnasium.register("Level-v0", "level:make")
        gym3lite.vectorize_gym(2, env_kwargs=dict(id="Level-v0")).close()
    """
    assert run_script(code) == ("", "INFO:root:built\n" * 2)


@needs("hydra")
def test_records_reach_hydras_log_file():
    code = """
        import logging, hydra, helpers

        @hydra.main(version_base=None)
        def main(config):
            helpers.in_worker(lambda: logging.getLogger("game").info("from the env"))

        main()
    """
    out, _ = run_script(code)
    (log,) = Path().glob("outputs/**/script.log")
    assert out == log.read_text()
    assert out.endswith("[game][INFO] - from the env\n")


def test_prints_follow_a_redirected_stdout():
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        in_worker(lambda: print("größer", end=""))
    assert shown.getvalue() == "größer"


@needs("ipykernel")
def test_a_print_shows_under_its_cell():
    with notebook() as run:
        run("import envs, gym3lite; env = gym3lite.vectorize_gym(1, envs.Scripted)")
        assert run("env.callmethod('run', [print], ['from the env']);") == "from the env\n"
        run("env.close()")
