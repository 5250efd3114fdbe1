"""Not waiting for slow steps and slow resets."""

import statistics
import time
from contextlib import ExitStack

import gymnasium

import gym3lite
from benchmarks import common, workloads
from benchmarks.common import limit, print_table
from gym3lite._cli.measure import compete, lockstep, sample_actions, timed


class Blank(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


class Straggler(Blank):
    def step(self, action):
        time.sleep(0.03 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)


def first_ready(pool, think=lambda ids: None):
    def step(ac):
        ids = pool.recv()[0]
        think(ids)
        pool.send(ac, ids)

    run = timed(step, sample_actions(pool.ac_space, (pool.batch_size,)), pool.batch_size)

    def contestant(seconds):
        run(0.3 * seconds)  # uses up the steps that finished while others had their turn
        rate = run(seconds)
        pool._batch.wait()  # and leaves the cores to the next contestant
        return rate

    return contestant


def pool(options):
    with ExitStack() as stack:
        keep = stack.enter_context
        contestants = {
            "lockstep": lockstep(keep(gym3lite.vectorize_gym(16, Straggler, num_workers=16))),
            "stragglers": first_ready(
                keep(gym3lite.EnvPool(16, Straggler, batch_size=8, num_workers=16))
            ),
            "limit": limit(stack, workloads.ant),
            "ant": first_ready(
                keep(gym3lite.EnvPool(16, workloads.ant, batch_size=8)),
                lambda ids: time.sleep(0.001),
            ),
            "policy": timed(time.sleep, [0.001], 8),
        }
        rates = compete(contestants, options.rounds)
    pairs = {
        "16 straggling envs on 16 workers in batches of 8 / lockstep": ("stragglers", "lockstep"),
        "Ant-v5 x 16 in batches of 8, with a 1 ms policy / the limit": ("ant", "limit"),
        "That policy with no env at all / the limit": ("policy", "limit"),
    }
    common.print_ratios(rates, pairs)


def burn(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


class SlowReset(Blank):
    """A reset takes 50 ms, and an episode 10 steps of 10 ms."""

    def __init__(self, spend):
        self.spend = spend

    def reset(self, **kwargs):
        self.spend(0.05)
        return super().reset(**kwargs)

    def step(self, action):
        self.spend(0.01)
        return super().step(action)


def time_episode(env):
    started = time.perf_counter()
    env.reset()
    reset_seconds = time.perf_counter() - started
    for _ in range(10):
        env.step(0)
    return time.perf_counter() - started, reset_seconds


def cached(options):
    rows = []
    for name, spend in ("Sleeping, threads", time.sleep), ("CPU-bound, processes", burn):
        if spend is burn:
            wrapper = gym3lite.CachedEnvWrapper.in_processes(SlowReset, 2, {"spend": spend})
        else:
            wrapper = gym3lite.CachedEnvWrapper([SlowReset(spend), SlowReset(spend)])
        with wrapper:
            hidden = []
            for _ in range(options.rounds):
                plain, reset_seconds = time_episode(SlowReset(spend))
                time_episode(wrapper)  # so that a background reset runs during the timed episode
                hidden.append((plain - time_episode(wrapper)[0]) / reset_seconds)
        rows.append({"Reset": name, "Share of its time hidden": statistics.median(hidden)})
    print_table(rows)
