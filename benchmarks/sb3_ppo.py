"""stable-baselines3's PPO with its default settings, from building the envs to closing them."""

import statistics
import time
from contextlib import closing
from functools import partial

import gymnasium

import gym3lite
from benchmarks import workloads
from benchmarks.common import print_table
from gym3lite._cli.measure import ratio

NUM_ENVS = 16
STEPS = 32_768  # one rollout of the default length, and the learning from it


def own_hopper():
    return workloads.HalfReward(gymnasium.make("Hopper-v5"))


def whole_run(make_envs):
    from stable_baselines3 import PPO

    started = time.perf_counter()
    with closing(make_envs([own_hopper] * NUM_ENVS)) as envs:
        built = time.perf_counter()
        model = PPO("MlpPolicy", envs, seed=0, device="cpu")
        learn, learning = model.train, []

        def timed_learn():
            learning.append(time.perf_counter())
            learn()
            learning.append(time.perf_counter())

        model.train = timed_learn
        model.learn(STEPS)
    return {
        "Whole run (s)": time.perf_counter() - started,
        "Starting (s)": built - started,
        "Rollout (s)": learning[0] - built,
        "Learning (s)": learning[1] - learning[0],
    }


def ppo_run(options):
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    makers = {
        "gym3lite.SubprocVecEnv": gym3lite.SubprocVecEnv,
        "SubprocVecEnv": SubprocVecEnv,
        "SubprocVecEnv, by fork": partial(SubprocVecEnv, start_method="fork"),
        "DummyVecEnv": DummyVecEnv,
    }
    runs = {name: [] for name in makers}
    for turn in range(max(1, options.rounds // 10)):
        for name in list(makers)[:: -1 if turn % 2 else 1]:
            runs[name].append(whole_run(makers[name]))
    totals = {name: [run["Whole run (s)"] for run in runs[name]] for name in runs}
    print_table(
        [
            {
                "Envs": name,
                **{part: statistics.median(run[part] for run in own) for part in own[0]},
                "Against gym3lite": ratio(totals[name], totals["gym3lite.SubprocVecEnv"]),
            }
            for name, own in runs.items()
        ]
    )
