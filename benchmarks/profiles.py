"""Where a drop-in's step goes beside the yardstick's, and the caller's part with many workers."""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial

import gym3lite
from benchmarks import barrier, workloads
from benchmarks.common import SAME_STEP, actions_for, print_table
from benchmarks.yardstick import Yardstick
from gym3lite._cli.measure import compete, ratio
from gym3lite._process.fast_step import NUMBER


def parts_of_a_step(stack, env_fn, num, workers):
    """For the drop-in and for the yardstick: how to send a step, wait for it, and read it."""
    actions = actions_for(env_fn, num)
    yardstick = stack.enter_context(closing(Yardstick(env_fn, num, workers, actions[0])))
    env = gym3lite.AsyncVectorEnv([env_fn] * num, num_workers=workers, **SAME_STEP)
    stack.enter_context(closing(env)).reset()
    transport = env._driver._batch._transport
    return (
        actions,
        {
            "Ours": (env.step_async, transport.wait, env.step_wait),
            "Yardstick": (yardstick.step_async, yardstick.wait, yardstick.results),
        },
        transport,
    )


def time_parts(clock, actions, send, wait, read, seconds):
    """A contestant whose result is each part's mean time, in microseconds."""
    totals = [0.0] * 3
    steps = 0
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for index, part in enumerate([partial(send, actions[steps % len(actions)]), wait, read]):
            started = clock()
            part()
            totals[index] += clock() - started
        steps += 1
    return [1e6 * total / steps for total in totals]


def step_profile(options):
    table = []
    for name, workload in barrier.WORKLOADS.items():
        if options.only not in name:
            continue
        with ExitStack() as stack:
            actions, parts, _ = parts_of_a_step(stack, *workload)
            contestants = {
                who: partial(time_parts, time.perf_counter, actions, *parts[who]) for who in parts
            }
            times = compete(contestants, options.rounds)
        row = {"Workload": name}
        for who, slices in times.items():
            stepping = statistics.median(send + wait for send, wait, _ in slices)
            row[f"{who}: stepping"] = f"{stepping:,.0f}"
            row[f"{who}: reading"] = f"{statistics.median(read for _, _, read in slices):,.0f}"
        table.append(row)
    print_table(table)


def wait_for_reports(transport):
    """Unlike the transport's own wait, this leaves taking them in to the part that is counted."""
    for link in transport.links:
        while link.block.report[NUMBER] != transport._step_cell[0]:
            time.sleep(0.0002)


def caller_time(options):
    """The caller's CPU time for a step, but for its waiting, with 8 envs to a worker."""
    table = []
    for name, env_fn in ("CartPole", workloads.cartpole), ("Hopper stack", workloads.hopper_stack):
        for workers in 2, 16, 64:
            with ExitStack() as stack:
                actions, parts, transport = parts_of_a_step(stack, env_fn, 8 * workers, workers)
                send, _, read = parts["Ours"]
                parts["Ours"] = send, partial(wait_for_reports, transport), read
                contestants = {
                    who: partial(time_parts, time.thread_time, actions, *parts[who])
                    for who in parts
                }
                times = compete(contestants, options.rounds)
            own = {who: [send + read for send, _, read in times[who]] for who in times}
            table.append(
                {
                    "Envs": name,
                    "Workers": workers,
                    **{f"{who} (µs)": f"{statistics.median(own[who]):,.0f}" for who in own},
                    "Ratio": ratio(own["Ours"], own["Yardstick"]),
                }
            )
    print_table(table)
