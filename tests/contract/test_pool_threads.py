"""In an EnvPool, no call waits for an env that it does not concern."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import pytest
from envs import Counter
from helpers import eventually

from gym3lite import EnvPool, SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


class Gated(Counter):
    """The action 9, and a reset with the seed 9 or while `closed` exists, wait for `open`."""

    def wait(self):
        Path("waiting").touch()
        while not Path("open").exists():
            time.sleep(0.005)

    def step(self, action):
        if action == 9:
            self.wait()
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        if seed == 9 or Path("closed").exists():
            self.wait()
        return super().reset(seed=seed)


@pytest.fixture
def pool():
    with EnvPool(2, Gated, batch_size=1, seed=0, num_workers=2, timeout=20) as pool:
        pool.recv(), pool.recv()
        yield pool
        Path("open").touch()


def test_a_recv_that_times_out_loses_nothing(pool):
    pool.batch_size = 2
    pool.send([1, 9], [0, 1])
    for timeout in 0, 0.2:
        with pytest.raises(TimeoutError, match=f"2 envs were ready in {timeout} s") as caught:
            pool.recv(timeout=timeout)
        assert not isinstance(caught.value, SubprocError)
    Path("open").touch()
    ids, rew, *_ = pool.recv(timeout=30)
    assert dict(zip(ids, rew, strict=True)) == {0: 1, 1: 9}


def test_the_timeout_covers_the_first_reset():
    Path("closed").touch()
    with EnvPool(1, Gated, timeout=20) as pool:
        for _ in range(2):
            with pytest.raises(TimeoutError, match="were ready"):
                pool.recv(timeout=0.1)
        Path("open").touch()
        assert pool.recv(timeout=30)[3].tolist() == [True]


@pytest.mark.parametrize("timeout", [-1, "1", float("nan")])
def test_a_bad_timeout(timeout):
    with EnvPool(1, Counter, use_subproc=False) as pool:
        with pytest.raises((TypeError, ValueError), match="timeout must be"):
            pool.recv(timeout=timeout)
        assert pool.recv(timeout=0)[0].tolist() == [0]


def test_send_does_not_wait_for_another_threads_recv(pool):
    pool.send([9], [0])
    with ThreadPoolExecutor(1) as thread:
        for action in range(1, 9):
            received = thread.submit(pool.recv)
            time.sleep(0.02)
            assert len(pool.get_info([1])) == 1
            pool.send([action], [1])
            assert [part.tolist() for part in received.result()[:2]] == [[1], [action]]


def test_a_reset_does_not_wait_for_the_steps_of_other_rows(pool):
    pool.send([9, 1], [0, 1])
    pool.reset(mask=[False, True])
    ids, rew, _, first = pool.recv()
    assert (ids.tolist(), rew.tolist(), first.tolist()) == ([1], [0], [True])
    Path("open").touch()
    assert pool.recv()[1].tolist() == [9]


def test_other_rows_go_on_during_another_threads_reset(pool):
    with ThreadPoolExecutor(1) as thread:
        reset = thread.submit(pool.reset, seed=9, mask=[True, False])
        assert eventually(Path("waiting").exists)
        pool.send([2], [1])
        assert pool.recv()[1].tolist() == [2]
        Path("open").touch()
        reset.result()
    assert pool.recv()[0].tolist() == [0]


class Asynchronous(Counter):
    async def step(self, action):
        return super().step(action)


@pytest.mark.parametrize("make", [Asynchronous, lambda: gymnasium.Wrapper(Asynchronous())])
def test_an_async_step_is_refused(make):
    with pytest.raises(TypeError, match=r"Asynchronous.step is `async def`.*asyncio.run"):
        vectorize_gym(1, make, use_subproc=False)


def test_a_recv_times_out_behind_another_threads_wait(pool):
    pool.send([9], [0])
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(pool.recv)
        time.sleep(0.05)
        with pytest.raises(TimeoutError, match="were ready"):
            pool.recv(timeout=0.05)
        pool.reset(mask=[False, True])
        assert received.result()[0].tolist() == [1]


def test_a_recv_times_out_during_another_threads_reset_of_all_rows(pool):
    with ThreadPoolExecutor(1) as thread:
        reset = thread.submit(pool.reset, seed=[9, 9])
        assert eventually(Path("waiting").exists)
        with pytest.raises(TimeoutError, match="were ready"):
            pool.recv(timeout=0.05)
        Path("open").touch()
        reset.result()
