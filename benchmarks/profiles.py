"""Where a drop-in's step goes, and how the caller's part grows with the workers."""

import statistics
import time
from contextlib import ExitStack, closing

import gymnasium
import numpy as np

import gym3lite
from benchmarks import drop_ins, workloads
from benchmarks.common import CORES, limit, print_table
from gym3lite._cli.measure import SLICE_SECONDS, compete, sample_actions
from gym3lite._process.fast_step import NANOSECONDS


class Timed(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.metadata, self.seconds = {**env.metadata, "shares_process": True}, 0.0

    def step(self, action):
        started, result = time.perf_counter(), self.env.step(action)
        self.seconds += time.perf_counter() - started
        return result

    def reset(self, **kwargs):
        started, result = time.perf_counter(), self.env.reset(**kwargs)
        self.seconds += time.perf_counter() - started
        return result


def plan(env):
    return sample_actions(gym3lite.space_to_type(env.single_action_space), (env.num_envs,))


def keep_steps_fast(transport):
    """Only a fast step reports each worker's time."""
    poller = transport._poller
    poller.resting, poller.count_loss, poller.poll = False, lambda _: None, lambda ready: ready()


def split_a_step(workload, seconds):
    with closing(drop_ins.ours(workload._replace(env_fn=lambda: Timed(workload.env_fn())))) as env:
        env.reset()
        transport, actions = env._driver._batch._transport, plan(env)
        env.set_attr("seconds", 0.0)
        keep_steps_fast(transport)
        steps = in_workers = in_caller = 0
        started = time.perf_counter()
        while time.perf_counter() < started + seconds:
            before = time.thread_time()
            env.step_async(actions[steps % len(actions)])
            sent = time.thread_time()
            transport.wait()
            answered = time.thread_time()
            env.step_wait()
            in_caller += sent - before + time.thread_time() - answered
            in_workers += sum(link.block.report[NANOSECONDS] for link in transport.links) / 1e9
            steps += 1
        total = time.perf_counter() - started
        in_envs = sum(env.get_attr("seconds"))
    return {
        "Step (µs)": f"{1e6 * total / steps:,.0f}",
        "Envs": in_envs / CORES / total,
        "Workers' own work": (in_workers - in_envs) / CORES / total,
        "Caller's own work": in_caller / total,
        "Waiting": 1 - (in_workers / CORES + in_caller) / total,
    }


def evenness(env_fn, rounds):
    """The most that equal shares of work can reach, while one core is slower than another."""
    with ExitStack() as stack:
        bare = limit(stack, env_fn)
        slices = [bare.rates(SLICE_SECONDS) for _ in range(rounds)]
    return statistics.median(min(rates) / statistics.mean(rates) for rates in slices)


def step_profile(options):
    print_table(
        [
            {
                "Workload": name,
                **split_a_step(workload, options.rounds * SLICE_SECONDS),
                "Slower bare loop / mean": evenness(workload.env_fn, options.rounds),
            }
            for name, workload in drop_ins.WORKLOADS.items()
            if "," not in name
            and workload.env_fn is not workloads.airstriker
            and options.only in name
        ]
    )


def own_time(begin, transport, finish, actions):
    """A contestant whose result is the caller's CPU time per step, but for its waiting."""

    def contestant(seconds):
        times, deadline = [], time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            before = time.thread_time()
            begin(actions[len(times) % len(actions)])
            spent = time.thread_time() - before
            while any(link.block.report[0] != transport._step_cell[0] for link in transport.links):
                time.sleep(0)
            before = time.thread_time()
            finish()
            times.append(spent + time.thread_time() - before)
        return statistics.mean(times)

    return contestant


def caller_time(options):
    """With 8 envs to a worker, and a fast step each time, as when each has a core."""
    table = []
    for workers in 2, 16, 64:
        with ExitStack() as stack:
            num = 8 * workers
            native = gym3lite.vectorize_gym(num, workloads.cartpole, num_workers=workers, seed=0)
            stack.enter_context(native)
            actions = sample_actions(native.ac_space, (num,))
            calls = {"CartPole, native": (native.act, native._batch, native.observe, actions)}
            for name, env_fn in (
                ("CartPole", workloads.cartpole),
                ("Hopper stack", workloads.hopper_stack),
            ):
                env = gym3lite.AsyncVectorEnv(
                    [env_fn] * num, num_workers=workers, **drop_ins.SAME_STEP
                )
                stack.enter_context(closing(env)).reset()
                calls[f"{name}, drop-in"] = (
                    env.step_async,
                    env._driver._batch,
                    env.step_wait,
                    plan(env),
                )
            contestants = {}
            for name, (begin, batch, finish, actions) in calls.items():
                keep_steps_fast(batch._transport)
                contestants[name] = own_time(begin, batch._transport, finish, actions)
            times = compete(contestants, options.rounds)
        table.append(
            {
                "Workers": workers,
                **{f"{name} (µs)": f"{1e6 * np.median(own):,.0f}" for name, own in times.items()},
            }
        )
    print_table(table)
