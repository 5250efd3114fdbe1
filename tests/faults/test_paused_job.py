"""A scheduler may stop all of a job's processes for longer than any of our time limits."""

import time
from pathlib import Path

import psutil
import pytest
from envs import Faulty
from helpers import eventually, start_script

import gym3lite

pytestmark = pytest.mark.usefixtures("no_leaks")

JOB = """
import time, pathlib, envs, gym3lite

def work():
    pathlib.Path("working").touch()
    for _ in range(10):
        time.sleep(0.05)

class Working(envs.Counter):
    def {method}(self, *args):
        work()
        print("done")
        return super().{method}(*args)

with gym3lite.vectorize_gym(1, Working, timeout=2, close_timeout=2) as env:
    env.act([3])
    assert env.observe()[0] == [3]
"""


@pytest.mark.parametrize("method", ["step", "close"])
def test_a_pause_is_no_time_out(method):
    with start_script(JOB.format(method=method)) as job:
        assert eventually(Path("working").exists, 30)
        time.sleep(0.15)  # so that the caller has begun to count
        processes = [caller := psutil.Process(job.pid), *caller.children(recursive=True)]
        for process in processes:
            process.suspend()
        time.sleep(2.5)
        for process in processes:
            process.resume()
        assert job.communicate(timeout=60) == ("done\n", "")


def test_a_pool_that_is_seldom_asked_still_finds_a_hung_env():
    kwargs = [{}, {"fault": "hang", "when": "step"}]
    with gym3lite.EnvPool(2, Faulty, kwargs, batch_size=1, num_workers=2, timeout=1) as pool:

        def train():
            for _ in range(20):
                pool.send([0], pool.recv()[0])
                time.sleep(0.15)

        with pytest.raises(gym3lite.SubprocTimeoutError):
            train()
