"""The drop-ins against the limit and their namesakes, on envs as trainers wrap them."""

from contextlib import ExitStack, closing

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import gym3lite
from benchmarks import common, workloads
from benchmarks.common import SAME_STEP, actions_for, limit, print_table, shares, stepping
from gym3lite._cli.measure import compete, timed

WORKLOADS = {
    "Own CartPole x 16": (workloads.own_cartpole, 16),
    "Own Hopper stack x 16": (workloads.own_hopper_stack, 16),
    "Own Breakout stack x 8": (workloads.own_breakout_stack, 8),
    "CartPole x 16": (workloads.cartpole, 16),
    "Hopper stack x 16": (workloads.hopper_stack, 16),
    "MiniGrid x 32": (workloads.door_key, 32),
    "dm_control x 16": (workloads.walker, 16),
    "Airstriker x 4": (workloads.airstriker, 4),
}
CHARTED = ["gym3lite", "SyncVectorEnv", "AsyncVectorEnv", "SubprocVecEnv", "ParallelEnv"]


def torchrl_peer(stack, env_fn, num):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    actions = list(map(torch.from_numpy, actions_for(env_fn, num)))
    env = ParallelEnv(
        num, lambda: GymWrapper(env_fn(), categorical_action_encoding=True), mp_start_method="fork"
    )
    latest = stack.enter_context(closing(env)).reset()

    def step(action):
        nonlocal latest
        _, latest = env.step_and_maybe_reset(latest.set("action", action))

    return timed(step, actions, num)


def peers(stack, env_fn, num):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    env_fns = [env_fn] * num
    has_text = env_fn is workloads.door_key  # which their shared memory cannot hold
    found = {
        "AsyncVectorEnv": stepping(
            stack, AsyncVectorEnv(env_fns, not has_text, context="fork", **SAME_STEP)
        ),
        "SubprocVecEnv": stepping(stack, SubprocVecEnv(env_fns, start_method="fork")),
    }
    if env_fn is not workloads.airstriker:  # both of these build one in this process
        found["SyncVectorEnv"] = stepping(stack, SyncVectorEnv(env_fns, **SAME_STEP))
        if not has_text:
            found["ParallelEnv"] = torchrl_peer(stack, env_fn, num)
    return found


def drop_in_speed(options):
    table = []
    for name, (env_fn, num) in WORKLOADS.items():
        if options.only not in name:
            continue
        with ExitStack() as stack:
            contestants = {} if options.no_peers else peers(stack, env_fn, num)
            ours = gym3lite.AsyncVectorEnv([env_fn] * num, **SAME_STEP)
            contestants["gym3lite"] = stepping(stack, ours)
            processes = num if env_fn is workloads.airstriker else common.CORES
            contestants["limit"] = limit(stack, env_fn, processes)
            rates = compete(contestants, options.rounds)
        found = shares(rates)
        row = {key: found[key] for key in CHARTED if key in found}
        table.append(
            {"Workload": name, "Limit (steps/s)": common.per_second(rates["limit"]), **row}
        )
    print_table(table)
    if not options.only and not options.no_peers:
        draw_chart(table, options.chart)


def draw_chart(table, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#0b62d6", "#444444", "#777777", "#aaaaaa", "#d5d5d5"]
    for index, (name, colour) in enumerate(zip(CHARTED, colours, strict=True)):
        heights = [row.get(name, np.nan) for row in table]
        places = np.arange(len(table)) + 0.18 * (index - 2)
        axes.bar_label(
            axes.bar(places, heights, 0.17, label=name, color=colour), fmt="%.2f", size=7
        )
    axes.set_xticks(range(len(table)), [row["Workload"].replace(" x ", "\nx ") for row in table])
    axes.set(ylim=(0, 1.05), ylabel=f"share of the limit on {common.CORES} cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=5, loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=110)
