"""What polling costs everyone else."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import gym3lite
from benchmarks import workloads
from benchmarks.common import CORES, print_table
from benchmarks.footprint import pids_of, processes_of
from gym3lite._cli.measure import FreeRunner, Limit, compete, lockstep, ratio, sample_actions, timed
from gym3lite._process.transport import ProcessTransport


def build(stack, polls, num=16, **options):
    with mock.patch.object(ProcessTransport, "polls", polls):
        return stack.enter_context(gym3lite.vectorize_gym(num, workloads.cartpole, **options))


def with_policy(env, think):
    def step(ac):
        think()
        env.act(ac)
        env.observe()

    return timed(step, sample_actions(env.ac_space, (env.num,)), env.num)


def in_turn(one, other):
    return with_policy(one, lambda ac=[0] * other.num: other.act(ac) or other.observe())


def beside_hogs(contestant):
    def run(seconds):
        hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(CORES)]
        try:
            return contestant(seconds)
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()

    return run


class Program(FreeRunner):
    """A whole second program with a batch of its own, as in a run of several MPI ranks."""

    def __init__(self, polls):
        super().__init__()
        self.stack = ExitStack()
        self.contestant = lockstep(build(self.stack, polls))

    def work_until(self, deadline):
        seconds = deadline - time.perf_counter()
        return self.contestant(seconds) * seconds

    def close(self):
        self.stack.close()


def manners(options):
    import torch

    torch.set_num_threads(CORES)
    small, large = torch.ones(200, 200), torch.ones(500, 500)
    situations = {
        "A Python policy of about 0.3 ms": lambda polls: with_policy(
            build(stack, polls), lambda: sum(range(20_000))
        ),
        "A Python policy of about 3 ms": lambda polls: with_policy(
            build(stack, polls), lambda: sum(range(200_000))
        ),
        "A torch policy on all cores, small": lambda polls: with_policy(
            build(stack, polls), lambda: small @ small
        ),
        "A torch policy on all cores, large": lambda polls: with_policy(
            build(stack, polls), lambda: large @ large
        ),
        "4 workers per core": lambda polls: lockstep(
            build(stack, polls, 8 * CORES, num_workers=4 * CORES)
        ),
        "A busy process on every core": lambda polls: beside_hogs(lockstep(build(stack, polls))),
        "Two batches in turn": lambda polls: in_turn(build(stack, polls), build(stack, polls)),
        "Two programs at once": lambda polls: stack.enter_context(Limit(2, Program, polls=polls)),
    }
    rows = []
    for name, make in situations.items():
        with ExitStack() as stack:
            rates = compete({polls: make(polls) for polls in (True, False)}, options.rounds)
        rows.append({"Situation": name, "Polling / blocking": ratio(rates[True], rates[False])})
    print_table(rows)

    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        envs = [build(stack, True) for _ in range(2)]
        both = [lockstep(env) for env in envs]
        pairs = [list(threads.map(lambda run: run(0.1), both)) for _ in range(options.rounds)]
        time.sleep(0.1)
        before = [sum(one.cpu_times()[:2]) for one in processes_of(pids_of(envs[0]))]
        time.sleep(5)
        after = [sum(one.cpu_times()[:2]) for one in processes_of(pids_of(envs[0]))]
    row = {
        "Two batches on two threads, slower / faster": ratio(map(min, pairs), map(max, pairs)),
        "Idle workers (% of a core)": 100 * (sum(after) - sum(before)) / 5,
    }
    print_table([row])
