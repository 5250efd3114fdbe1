"""Start-up time and memory, and how speed holds up with many envs."""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

import gymnasium
import numpy as np
import psutil

import gym3lite
from benchmarks import workloads
from benchmarks.common import CORES, actions_for, limit, print_table
from gym3lite._cli.measure import compete, lockstep, ratio, timed

BARE = f"""
import gymnasium
envs = [gymnasium.make("CartPole-v1") for _ in range(64 // {CORES})]
for env in envs:
    env.reset()
print(flush=True)
"""
IMPORT_TORCH = "import torch; print(flush=True)"


def processes_of(pids):
    """These workers, their supervisors and their children."""
    workers = set(map(psutil.Process, pids))
    parents = {worker.parent() for worker in workers} - {psutil.Process()}
    children = {child for worker in workers for child in worker.children()}
    return workers | parents | children


def megabytes(pids):
    return round(sum(one.memory_full_info().pss for one in processes_of(pids)) / 1e6)


def pids_of(env):
    return env.call_on_envs([lambda _: os.getpid()] * env.num)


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
            memory = megabytes(pids_of(env))
    row = {
        "64 CartPoles ready (s)": statistics.median(ours),
        "Bare interpreters (s)": statistics.median(bare),
        "Ratio": ratio(ours, bare),
        "Worker PSS (MB)": memory,
    }
    print_table([row])


def start_methods(options):
    """How soon 16 envs have had their first reset."""
    env_fns = {"CartPole": workloads.cartpole, "Own CartPole": workloads.own_cartpole}
    contestants = {
        "AsyncVectorEnv, by fork": partial(gymnasium.vector.AsyncVectorEnv, context="fork"),
        "gym3lite, by fork": partial(gym3lite.AsyncVectorEnv, context="fork"),
        "gym3lite, by spawn": partial(gym3lite.AsyncVectorEnv, context="spawn"),
    }
    rows = []
    for workload, env_fn in env_fns.items():
        seconds = {name: [] for name in contestants}
        for _ in range(max(1, options.rounds // 2)):
            for name, start in contestants.items():
                started = time.perf_counter()
                with closing(start([env_fn] * 16)) as envs:
                    envs.reset()
                    seconds[name].append(time.perf_counter() - started)
        medians = {f"{name} (s)": statistics.median(times) for name, times in seconds.items()}
        forks = ratio(seconds["gym3lite, by fork"], seconds["AsyncVectorEnv, by fork"])
        rows.append({"16 envs": workload, **medians, "Ratio of the forks": forks})
    print_table(rows)


def heavy_startup(options):
    """16 workers whose envs import torch and read one array of 200 MB."""
    from benchmarks.heavy_env import HeavyEnv

    data = np.ones(25_000_000)
    env_fns = [lambda: HeavyEnv(data) for _ in range(16)]
    contestants = {
        "gym3lite, by fork": lambda: gym3lite.AsyncVectorEnv(env_fns, context="fork"),
        "gym3lite, by spawn": lambda: gym3lite.AsyncVectorEnv(env_fns, context="spawn"),
        "AsyncVectorEnv, by fork": lambda: gymnasium.vector.AsyncVectorEnv(env_fns, context="fork"),
    }
    bare, seconds, memory = [], {name: [] for name in contestants}, {}
    closings = {}
    for _ in range(max(1, options.rounds // 5)):
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", IMPORT_TORCH], stdout=-1) as process:
            process.stdout.readline()
            bare.append(time.perf_counter() - started)
        for name, start in contestants.items():
            started = time.perf_counter()
            with closing(start()) as envs:
                envs.reset()
                seconds[name].append(time.perf_counter() - started)
                pids = [process.pid for process in envs.processes]
                memory[name] = megabytes(pids)
                closings[name] = peak_while(envs.close, pids)
    rows = [
        {
            "16 workers": name,
            "Ready (s)": statistics.median(seconds[name]),
            "Against one bare `import torch`": ratio(seconds[name], bare),
            "Worker PSS (MB)": memory[name],
            "Close (s)": closings[name][0],
            "Peak while closing (MB)": closings[name][1],
        }
        for name in contestants
    ]
    print_table(rows)


def peak_while(action, pids):
    """How long the action takes, and the most megabytes that these workers hold meanwhile."""
    processes = processes_of(pids)
    peak = sum(process.memory_full_info().pss for process in processes)
    with ThreadPoolExecutor(1) as threads:
        started = time.perf_counter()
        running = threads.submit(lambda: (action(), time.perf_counter() - started)[1])
        while not running.done():
            total = 0
            for process in processes:
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss
            peak = max(peak, total)
    return running.result(), round(peak / 1e6)


def many_processes(options):
    rows = []
    for num in 64, 256, 1024:
        before = psutil.Process().num_fds()
        started = time.perf_counter()
        with closing(gym3lite.AsyncVectorEnv([workloads.own_cartpole] * num)) as envs:
            envs.reset()
            ready = time.perf_counter() - started
            contestant = timed(envs.step, actions_for(workloads.cartpole, num), num)
            contestant(2)  # gymnasium checks each env's first steps
            row = {
                "Own CartPoles": num,
                "Start (ms)": round(1e3 * ready / num),
                "Step (µs)": round(1e6 / contestant(2)),
                "PSS (MB)": megabytes(process.pid for process in envs.processes) / num,
                "Descriptors": (psutil.Process().num_fds() - before) / num,
            }
            started = time.perf_counter()
        rows.append({**row, "Close (ms)": round(1e3 * (time.perf_counter() - started) / num)})
    print_table(rows)


def scaling(options):
    with ExitStack() as stack:
        sizes = 64, 640, 6400
        envs = {
            num: stack.enter_context(gym3lite.vectorize_gym(num, workloads.cartpole))
            for num in sizes
        }
        contestants = {"limit": limit(stack, workloads.cartpole)}
        for num, env in envs.items():
            contestants[num] = lockstep(env)
            contestants[num, "bare"] = limit(stack, workloads.cartpole, count=num // CORES)
            for _ in range(3):  # gymnasium checks each env's first steps
                contestants[num](0.2), contestants[num, "bare"](0.5)
        rates = compete(contestants, options.rounds)
        rows = [
            {
                "CartPoles": num,
                "Share of the limit": ratio(rates[num], rates["limit"]),
                "Share of bare loops over as many envs": ratio(rates[num], rates[num, "bare"]),
                "Worker PSS (MB)": megabytes(pids_of(env)),
            }
            for num, env in envs.items()
        ]
    print_table(rows)
