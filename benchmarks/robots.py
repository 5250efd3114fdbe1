"""`evaluate` on Metaworld, against the limit and the usual loop over gymnasium's vector env."""

import itertools
import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np

import gym3lite
from benchmarks.common import CORES, print_table
from gym3lite.testing import TimingEnv

TASK, EPISODES, MOST_STEPS, POLICY_SECONDS = "pick-place-v3", 960, 150, 0.005
GOALS, ROWS, BATCH_SIZE = 50, 20 * CORES, 5 * CORES
SECONDS_BETWEEN_SLICES, EPISODES_PER_SLICE = 3, 3


class Task(gymnasium.Wrapper):
    """The seed picks the goal, and an episode ends when that is reached."""

    def __init__(self, goals):
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        super().__init__(gymnasium.wrappers.TimeLimit(ALL_V3_ENVIRONMENTS[TASK](), MOST_STEPS))
        self.goals = goals
        self.unwrapped.set_task(goals[0])

    def reset(self, *, seed=None, options=None):
        self.unwrapped.set_task(self.goals[(seed or 0) % len(self.goals)])
        return super().reset(seed=seed)

    def step(self, action):
        ob, rew, _, truncated, info = super().step(action)
        return ob, rew, bool(info["success"]), truncated, info


def scripted(ob):
    """Fetch the puck and carry it to the goal. It misses those on the far left."""
    hand, grip, puck, goal = ob[:, :3], ob[:, 3:4], ob[:, 4:7], ob[:, -3:]
    offset = puck - hand
    is_above = np.hypot(offset[:, :1], offset[:, 1:2]) < 0.02
    is_near = is_above & (abs(offset[:, 2:]) < 0.05) & (goal[:, :1] > -0.06)
    target = np.where(is_above, puck + np.array([-0.005, 0, 0.03]), puck + np.array([0, 0, 0.1]))
    target = np.where(is_near & (grip < 0.73), goal, target)
    return np.hstack([10 * (target - hand), is_near]).clip(-1, 1).astype(np.float32)


class SlowPolicy:
    """Waits as for a GPU. Now and then it stops the clock, and times the bare loops."""

    def __init__(self, loops):
        self.loops = loops
        self.bare_steps = self.bare_seconds = self.paused = 0
        self.started = self.last_slice = time.perf_counter()
        self.first_call = None

    def __call__(self, ob, first):
        self.first_call = self.first_call or time.perf_counter()
        if time.perf_counter() > self.last_slice + SECONDS_BETWEEN_SLICES:
            time.sleep(0.03)  # for the steps under way. It counts against the contestant.
            started = time.perf_counter()
            steps, seconds = np.sum(self.loops.callmethod("replay"), axis=0)
            self.bare_steps += steps
            self.bare_seconds += seconds
            self.last_slice = time.perf_counter()
            self.paused += self.last_slice - started
        time.sleep(POLICY_SECONDS)
        return scripted(ob)


class BareEpisodes(TimingEnv):
    """Replays episodes in a plain loop, with no policy, in a process that is already running."""

    def __init__(self, make):
        super().__init__(gym3lite.types.discrete_scalar(1))
        self.task = make()
        plans = []
        for seed in range(GOALS):
            ob, _ = self.task.reset(seed=seed)
            plan, is_over = [], False
            while not is_over:
                plan.append(scripted(ob[None])[0])
                ob, _, terminated, truncated, _ = self.task.step(plan[-1])
                is_over = terminated or truncated
            plans.append((seed, plan))
        self.plans = itertools.cycle(plans)

    def replay(self):
        steps, started = 0, time.perf_counter()
        for seed, plan in itertools.islice(self.plans, EPISODES_PER_SLICE):
            self.task.reset(seed=seed)
            for action in plan:
                self.task.step(action)
            steps += len(plan)
        return [(steps, time.perf_counter() - started)]


def usual_loop(make, num, policy):
    """Plays `num` episodes at a time, until all of those have ended."""
    returns, steps = [], 0
    with closing(gymnasium.vector.AsyncVectorEnv([make] * num, context="fork")) as envs:
        for start in range(0, EPISODES, num):
            ob, _ = envs.reset(seed=list(range(start, start + num)))
            totals, is_over = np.zeros(num), np.zeros(num, bool)
            while not is_over.all():
                ob, rew, terminated, truncated, _ = envs.step(policy(ob, None))
                steps += (~is_over).sum()
                totals += rew * ~is_over
                is_over |= terminated | truncated
            returns += totals.tolist()
    return returns, steps


def evaluating(make, policy, **options):
    result = gym3lite.evaluate(policy, make, seeds=range(EPISODES), **options)
    return result.returns.tolist(), result.lengths.sum()


def robots(options):
    import metaworld

    make = partial(Task, metaworld.MT1(TASK, seed=0).train_tasks)
    tuned = {"reuse_envs": True, "num_workers": CORES, "num": ROWS}
    contestants = {
        "evaluate, batch_size": partial(evaluating, make, batch_size=BATCH_SIZE, **tuned),
        "evaluate, no batch_size": partial(evaluating, make, **tuned),
        "evaluate, all defaults": partial(evaluating, make),
        "AsyncVectorEnv x 16": partial(usual_loop, make, 16),
        "AsyncVectorEnv x 40": partial(usual_loop, make, 40),
    }
    table, scores = [], set()
    with gym3lite.vectorize_gym(CORES, BareEpisodes, {"make": make}, num_workers=CORES) as loops:
        for name in (name for name in contestants if options.only in name):
            policy = SlowPolicy(loops)
            returns, steps = contestants[name](policy)
            seconds = time.perf_counter() - policy.started - policy.paused
            least = steps / CORES * policy.bare_seconds / policy.bare_steps
            start_up = policy.first_call - policy.started
            table.append(
                {
                    "Contestant": name,
                    "Seconds": round(seconds),
                    "/ the limit": least / seconds,
                    "Without start-up": least / (seconds - start_up),
                }
            )
            scores.add(tuple(returns))
    print_table(table)
    assert len(scores) == 1, "the scores differ"
