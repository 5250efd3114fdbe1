"""Start-up time and memory, and how speed holds up with many envs."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil

import gym3lite
from benchmarks import common
from benchmarks.common import CORES, limit, print_table
from gym3lite._cli.measure import compete, lockstep, ratio

BARE = f"""
import gymnasium
envs = [gymnasium.make("CartPole-v1") for _ in range(64 // {CORES})]
for env in envs:
    env.reset()
print(flush=True)
"""


def workers_of(env):
    workers = map(psutil.Process, set(env.call_on_envs([lambda _: os.getpid()] * env.num)))
    return [one for worker in workers for one in (worker, *worker.children())]


def megabytes(env):
    return round(sum(one.memory_full_info().pss for one in workers_of(env)) / 1e6)


def time_bare_start():
    started = time.perf_counter()
    with ExitStack() as stack:
        command = [sys.executable, "-c", BARE]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(CORES)]
        for process in processes:
            stack.enter_context(process).stdout.readline()
        return time.perf_counter() - started


def startup(options):
    ours, bare = [], []
    for _ in range(max(1, options.rounds // 2)):
        bare.append(time_bare_start())
        started = time.perf_counter()
        with gym3lite.vectorize_gym(64, env_kwargs={"id": "CartPole-v1"}) as env:
            env.observe()
            ours.append(time.perf_counter() - started)
            memory = megabytes(env)
    row = {
        "64 CartPoles ready (s)": statistics.median(ours),
        "Bare interpreters (s)": statistics.median(bare),
        "Ratio": ratio(ours, bare),
        "Worker PSS (MB)": memory,
    }
    print_table([row])


def scaling(options):
    with ExitStack() as stack:
        sizes = 64, 640, 6400
        envs = {
            num: stack.enter_context(gym3lite.vectorize_gym(num, common.cartpole)) for num in sizes
        }
        contestants = {"limit": limit(stack, common.cartpole)}
        for num, env in envs.items():
            contestants[num] = lockstep(env)
            contestants[num, "bare"] = limit(stack, common.cartpole, count=num // CORES)
            for _ in range(3):  # gymnasium checks each env's first steps
                contestants[num](0.2), contestants[num, "bare"](0.5)
        rates = compete(contestants, options.rounds)
        rows = [
            {
                "CartPoles": num,
                "Share of the limit": ratio(rates[num], rates["limit"]),
                "Share of bare loops over as many envs": ratio(rates[num], rates[num, "bare"]),
                "Worker PSS (MB)": megabytes(env),
            }
            for num, env in envs.items()
        ]
    print_table(rows)
