"""Leases on many slow text envs, and what one call costs beside `asyncio.to_thread`."""

import asyncio
import random
import statistics
import time

import gymnasium
import psutil

import gym3lite
from benchmarks.common import print_table
from gym3lite._cli.measure import compete, ratio

ENVS, STEPS_PER_EPISODE, SECONDS = 256, 10, 30


class Sleeping(gymnasium.Env):
    """Sleeps for as long as its action says, and answers with a kilobyte."""

    observation_space = action_space = gymnasium.spaces.Text(2000)

    def reset(self, *, seed=None, options=None):
        return "ready", {}

    def step(self, action):
        if seconds := float(action):
            time.sleep(seconds)
        return "text " * 200, 0.0, False, False, {}


async def share_of_ideal(pool):
    """The time that envs spend in steps. Twice as many coroutines as envs ask for them."""
    rng = random.Random(0)
    slept = 0
    end = time.perf_counter() + SECONDS

    async def agent():
        nonlocal slept
        while time.perf_counter() < end:
            async with pool.lease() as env:
                await env.reset()
                for _ in range(STEPS_PER_EPISODE):
                    if time.perf_counter() < end:
                        seconds = rng.uniform(0.2, 1)
                        await env.step(str(seconds))
                        slept += max(0, seconds - max(0, time.perf_counter() - end))

    await asyncio.gather(*(agent() for _ in range(2 * ENVS)))
    return slept / (SECONDS * ENVS)


async def seconds_per_call(step, seconds):
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        await step("0")
        calls += 1
    return elapsed / calls


def overhead(pool, rounds):
    async def leased(seconds):
        async with pool.lease() as env:
            await env.reset()
            return await seconds_per_call(env.step, seconds)

    def in_a_thread(action, env=Sleeping()):  # noqa: B008
        return asyncio.to_thread(env.step, action)

    contestants = {
        "lease": lambda seconds: asyncio.run(leased(seconds)),
        "thread": lambda seconds: asyncio.run(seconds_per_call(in_a_thread, seconds)),
    }
    ours, theirs = compete(contestants, rounds).values()
    return {
        "Envs in the pool": pool.num,
        "A lease's step (µs)": round(1e6 * statistics.median(ours)),
        "asyncio.to_thread (µs)": round(1e6 * statistics.median(theirs)),
        "Ratio": ratio(ours, theirs),
    }


def leasing(options):
    with gym3lite.EnvPool(1, Sleeping) as pool:
        alone = overhead(pool, options.rounds)
    with gym3lite.EnvPool(ENVS, Sleeping) as pool:
        used = time.process_time()
        share = asyncio.run(share_of_ideal(pool))
        cores = (time.process_time() - used) / SECONDS
        workers = psutil.Process().children(recursive=True)
        private = sum(worker.memory_full_info().uss for worker in workers) / ENVS / 1e6
        row = {"Of the ideal rate": share, "MB per env": private, "Caller's cores": cores}
        print_table([row])
        print_table([alone, overhead(pool, options.rounds)])
