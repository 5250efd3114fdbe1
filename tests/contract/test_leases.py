"""Coroutines borrow a pool's envs, and whatever goes wrong ends only their own lease."""

import asyncio
import gc
import os
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import psutil
import pytest
from envs import FAULTS, SIGKILL, Counter, Tally
from helpers import CARTPOLE, assert_same, eventually, is_running, needs, posix

from gym3lite import EnvPool, NotSupportedError, SubprocError, SubprocTimeoutError

# On Windows an event loop needs a loopback socket, and Wine runs with no network.
pytestmark = [pytest.mark.usefixtures("no_leaks"), posix]


class Shell(gymnasium.Env):
    """It echoes its prompt and a command, unless that names a fault or is "wait"."""

    observation_space = action_space = gymnasium.spaces.Text(99)

    def __init__(self, name="a"):
        if Path(f"{name}.broken").exists():
            raise OSError(f"{name} is broken")
        while Path("slow build").exists():
            Path(f"building in {os.getpid()}").touch()
            time.sleep(0.005)
        self.name, self.commands = name, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prompt = (options or {}).get("prompt", "$")
        return self.prompt, {"draw": self.np_random.random()}

    def step(self, action):
        self.commands += 1
        Path(f"began {action}").touch()
        FAULTS.get(action, int)()
        while action == "wait" and not Path("go").exists():
            time.sleep(0.005)
        return f"{self.prompt} {action}", 0.1, action == "exit now", False, {}

    def pid(self):
        return os.getpid()

    def add(self, first, *, second):
        return [first + second]

    def close(self):
        while Path("slow close").exists():
            time.sleep(0.005)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), 60))


async def episode(pool, *commands):
    async with pool.lease() as env:
        await env.reset()
        return [(await env.step(command))[0] for command in commands], await env.call("commands")


async def until(path):
    while not Path(path).exists():  # noqa: ASYNC110, ASYNC240, RUF100
        await asyncio.sleep(0.005)


def test_many_episodes_share_a_few_envs():
    async def play(number):
        async with pool.lease() as env:
            ob, _ = await env.reset(options={"prompt": str(number)})
            steps = [await env.step(command) for command in ("look", "exit now")]
            return ob, steps, await env.call("add", number, second=1), await env.call("pid")

    async def main():
        return await asyncio.gather(*map(play, range(20)))

    with EnvPool(3, Shell) as pool:
        found = run(main)
        assert run(lambda: episode(pool, "again"))[0] == ["$ again"]  # in another event loop
    for number, (ob, steps, added, _) in enumerate(found):
        assert (ob, added) == (str(number), [number + 1])
        assert steps == [
            (f"{ob} look", 0.1, False, False, {}),
            (f"{ob} exit now", 0.1, True, False, {}),
        ]
    assert len({pid for *_, pid in found}) == 3


def test_a_lease_gives_what_the_env_does_with_no_autoreset():
    async def main():
        async with pool.lease() as env:
            return [await env.reset(seed=3)] + [await env.step(1) for _ in range(12)]

    plain = gymnasium.make(**CARTPOLE)
    with pytest.warns(UserWarning, match="already returned terminated"):
        expected = [plain.reset(seed=3)] + [plain.step(1) for _ in range(12)]
    with EnvPool(4, None, CARTPOLE, seed=0) as pool:
        assert_same(run(main), expected)


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        ("raise", SubprocError, r"raised in step\(\): KeyError"),
        ("sys.exit", SubprocError, r"exited in step\(\)"),
        ("sigkill", SubprocError, r"died in step\(\)"),
        ("hang", SubprocTimeoutError, r"timed out in step\(\)"),
    ],
)
def test_a_failure_ends_only_its_lease_and_the_env_is_rebuilt(fault, kind, complaint):
    async def main():
        async with pool.lease() as bystander:
            await bystander.reset(options={"prompt": ">"})
            async with pool.lease() as env:
                await env.reset()
                with pytest.raises(kind, match=complaint):
                    await env.step(fault)
                with pytest.raises(RuntimeError, match=f"lease has ended.*{complaint}"):
                    await env.reset()
            assert await episode(pool, "look") == (["$ look"], 1)
            assert (await bystander.step("on"))[0] == "> on"

    with EnvPool(2, Shell, timeout=3 if fault == "hang" else None) as pool:
        run(main)


def test_a_cancelled_call_ends_its_worker_and_a_slow_close_holds_up_nobody():
    async def main():
        async with pool.lease() as bystander:
            await bystander.reset()
            async with pool.lease() as env:
                await env.reset()
                pid = await env.call("pid")
                Path("slow close").touch()
                call = asyncio.create_task(env.step("wait"))
                await until("began wait")
                call.cancel()
                await asyncio.wait([call])
                with pytest.raises(RuntimeError, match="cancelled"):
                    await env.step("look")
            waiter = asyncio.create_task(episode(pool, "look"))
            for _ in range(20):
                await bystander.step("on")
            Path("slow close").unlink()
            assert await waiter == (["$ look"], 1)
            assert not is_running(pid)

    with EnvPool(2, Shell, close_timeout=99) as pool:
        run(main)


def test_a_waiter_that_is_cancelled_takes_no_env():
    async def main():
        for delay in range(30):
            async with pool.lease():
                waiter = asyncio.create_task(episode(pool))
                await asyncio.sleep(0)
            await asyncio.sleep(delay * 2e-5)
            waiter.cancel()
            await asyncio.wait([waiter])
        return await episode(pool, "look")

    with EnvPool(1, Shell) as pool:
        assert run(main)[0] == ["$ look"]


def test_an_env_is_kept_after_the_users_own_error_and_after_a_refused_argument():
    async def main():
        with pytest.raises(ZeroDivisionError):
            async with pool.lease() as env:
                with pytest.raises(RuntimeError, match=r"reset\(\) first"):
                    await env.step("look")
                await env.reset()
                with pytest.raises(TypeError, match="cannot be pickled"):
                    await env.step(threading.Lock())
                await env.step("look")
                raise ZeroDivisionError
        with pytest.raises(RuntimeError, match="its `async with` block"):
            await env.step("look")
        assert await episode(pool) == ([], 1)

    with EnvPool(1, Shell) as pool:
        run(main)


@pytest.mark.parametrize("fault", ["raise", "sigkill"])
def test_an_env_that_cannot_be_rebuilt_raises_its_error_until_it_can(fault):
    async def main():
        Path("a.broken").touch()
        episodes = [episode(pool, fault), *(episode(pool) for _ in range(3))]
        _, *errors = await asyncio.gather(*episodes, return_exceptions=True)
        assert all(
            isinstance(error, SubprocError) and "a is broken" in str(error) for error in errors
        )
        Path("a.broken").unlink()
        assert await episode(pool, "look") == (["$ look"], 1)

    with EnvPool(1, Shell) as pool:
        run(main)


def test_a_rebuild_goes_on_when_its_waiter_gives_up():
    async def main():
        async with pool.lease() as env:
            pid = await env.call("pid")
            with pytest.raises(SubprocError):
                await env.call("missing")
        Path("slow build").touch()
        waiter = asyncio.create_task(episode(pool))
        await until(f"building in {pid}")
        waiter.cancel()
        await asyncio.sleep(0.1)
        Path("slow build").unlink()
        async with pool.lease() as env:
            assert await env.call("pid") == pid

    with EnvPool(1, Shell) as pool:
        run(main)


def test_one_broken_env_does_not_fail_the_whole_queue():
    async def main():
        async with pool.lease() as env:
            Path(f"{await env.call('name')}.broken").touch()
            with pytest.raises(SubprocError):
                await env.call("missing")
        episodes = [episode(pool, "look") for _ in range(40)]
        results = await asyncio.gather(*episodes, return_exceptions=True)
        assert 0 < sum(isinstance(result, SubprocError) for result in results) < 20

    with EnvPool(2, Shell, [{"name": "a"}, {"name": "b"}]) as pool:
        run(main)


def test_a_worker_that_dies_between_leases_fails_none():
    async def pid():
        async with pool.lease() as env:
            return await env.call("pid"), (await env.reset())[1]["draw"]

    with EnvPool(1, Shell, seed=0) as pool:
        first, draw = run(pid)
        os.kill(first, SIGKILL)
        assert eventually(lambda: not is_running(first))
        time.sleep(0.1)
        second, other_draw = run(pid)
    assert second != first and other_draw != draw


def test_in_a_shared_worker_only_a_crash_reaches_the_other_leases():
    async def main():
        async with pool.lease() as bystander:
            await bystander.reset()
            with pytest.raises(SubprocError, match="KeyError"):
                await episode(pool, "raise")
            waiting = asyncio.create_task(episode(pool, "wait"))
            await until("began wait")
            waiting.cancel()
            Path("go").touch()
            await asyncio.wait([waiting])
            assert await episode(pool) == ([], 0)
            await bystander.step("on")
            with pytest.raises(SubprocError, match="died"):
                await episode(pool, "sigkill")
            with pytest.raises(SubprocError, match="died"):
                await bystander.step("on")
        assert await asyncio.gather(episode(pool), episode(pool)) == [([], 0)] * 2

    with EnvPool(2, Shell, num_workers=1) as pool:
        run(main)


def test_recycle_after_counts_the_resets_of_leases():
    async def main():
        return [(await episode(pool, "look"))[1] for _ in range(5)]

    with EnvPool(1, Shell, recycle_after=2) as pool:
        assert run(main) == [1, 2, 1, 2, 1]


def test_closing_fails_the_calls_and_the_waiters():
    async def main():
        tasks = [asyncio.create_task(episode(pool, "wait")) for _ in range(3)]
        await until("began wait")
        pool.close()
        for task in *tasks, episode(pool):
            with pytest.raises(RuntimeError, match="closed"):
                await task

    with EnvPool(1, Shell) as pool:
        run(main)


def test_a_dropped_pool_ends_its_thread_and_its_workers():
    pool = EnvPool(1, Shell)
    assert asyncio.run(episode(pool, "look")) == (["$ look"], 1)
    del pool
    gc.collect()
    assert not any(thread.name == "gym3lite" for thread in threading.enumerate())


def test_an_idle_pool_does_not_wake():
    with EnvPool(2, Shell) as pool:
        run(lambda: episode(pool, "look"))
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "gym3lite")
        time.sleep(0.2)
        switches = psutil.Process(thread.native_id).num_ctx_switches
        before = switches().voluntary
        time.sleep(0.5)
        assert switches().voluntary - before < 3


def test_leases_and_the_plain_calls_do_not_mix():
    with EnvPool(1, Shell) as pool:
        run(lambda: episode(pool))
        for call in pool.recv, pool.reset, pool.get_state, lambda: pool.send(["a"], [0]):
            with pytest.raises(RuntimeError, match="lends its envs"):
                call()
        assert run(lambda: episode(pool, "look"))[0] == ["$ look"]
    with EnvPool(1, Counter) as pool:
        pool.recv()
        with pytest.raises(RuntimeError, match=r"lease\(\) cannot be mixed"):
            run(lambda: episode(pool))
        pool.send([1], [0])


@pytest.mark.parametrize(
    ("make", "options", "complaint"),
    [(Counter, {"use_subproc": False}, "needs workers"), (Tally, {}, "single envs")],
)
def test_what_cannot_be_lent(make, options, complaint):
    with EnvPool(1, make, **options) as pool, pytest.raises(NotSupportedError, match=complaint):
        run(lambda: episode(pool))


class Arena(gymnasium.Env):
    """TextArena's games draw from `random` itself, so threads could not seed them apart."""

    observation_space = action_space = gymnasium.spaces.Text(9999)

    def reset(self, *, seed=None, options=None):
        import textarena

        self.game = textarena.make(options["game"])
        self.game.reset(num_players=1, seed=seed)
        return self.game.get_observation()[1], {}

    def step(self, action):
        done, info = self.game.step(action)
        reward = self.game.close()[0][0] if done else 0
        return self.game.get_observation()[1], reward, done, False, info


@needs("textarena")
def test_textarena_gives_what_a_plain_loop_does():
    async def bisect(reset, step, seed):
        steps = [await reset(seed=seed, options={"game": "GuessTheNumber-v0"})]
        low, high = 1, 20
        while len(steps) == 1 or not steps[-1][2]:
            guess = (low + high) // 2
            steps.append(await step(f"[{guess}]"))
            low, high = (guess + 1, high) if steps[-1][0].endswith("higher.") else (low, guess - 1)
        return steps

    async def leased(seed):
        async with pool.lease() as env:
            return await bisect(env.reset, env.step, seed)

    async def main():
        plain = Arena()
        calls = [partial(asyncio.to_thread, method) for method in (plain.reset, plain.step)]
        expected = [await bisect(*calls, seed) for seed in range(8)]
        assert await asyncio.gather(*map(leased, range(8))) == expected
        assert [steps[-1][1] for steps in expected] == [1] * 8
        assert len({len(steps) for steps in expected}) > 1

    with EnvPool(2, Arena) as pool:
        run(main)
