"""The drop-ins against the limit and their namesakes, on envs as trainers wrap them."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import gym3lite
from benchmarks import common, workloads
from benchmarks.common import limit, print_table, shares, stepping
from gym3lite._cli.measure import compete

SAME_STEP = {"autoreset_mode": AutoresetMode.SAME_STEP}


class Workload(NamedTuple):
    env_fn: object
    num: int
    own_processes: bool = False
    as_sb3: bool = False


WORKLOADS = {
    "CartPole x 16": Workload(workloads.cartpole, 16),
    "CartPole x 16, as SubprocVecEnv": Workload(workloads.cartpole, 16, as_sb3=True),
    "CartPole x 64": Workload(workloads.cartpole, 64),
    "Hopper stack x 16": Workload(workloads.hopper_stack, 16),
    "Breakout stack x 8": Workload(workloads.breakout_stack, 8),
    "MiniGrid x 32": Workload(workloads.door_key, 32),
    "dm_control x 16": Workload(workloads.walker, 16),
    "Airstriker x 4": Workload(workloads.airstriker, 4),
    "Hopper stack x 16, a process each": Workload(workloads.hopper_stack, 16, own_processes=True),
}
CHARTED = ["gym3lite", "SyncVectorEnv", "AsyncVectorEnv", "SubprocVecEnv"]


def ours(workload):
    env_fns = [workload.env_fn] * workload.num
    options = {"num_workers": workload.num} if workload.own_processes else {}
    if workload.as_sb3:
        return gym3lite.SubprocVecEnv(env_fns, **options)
    return gym3lite.AsyncVectorEnv(env_fns, **SAME_STEP, **options)


def peers(workload):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    env_fns = [workload.env_fn] * workload.num
    shared_memory = workload.env_fn is not workloads.door_key  # which cannot hold its mission
    yield "AsyncVectorEnv", AsyncVectorEnv(env_fns, shared_memory, context="fork", **SAME_STEP)
    yield "SubprocVecEnv", SubprocVecEnv(env_fns, start_method="fork")
    if workload.env_fn is not workloads.airstriker and not workload.own_processes:
        yield "SyncVectorEnv", SyncVectorEnv(env_fns, **SAME_STEP)


def drop_in_speed(options):
    table = []
    for name, workload in WORKLOADS.items():
        if options.only not in name:
            continue
        with ExitStack() as stack:
            others = () if options.no_peers else peers(workload)
            contestants = {peer: stepping(stack, env) for peer, env in others}
            contestants["gym3lite"] = stepping(stack, ours(workload))
            processes = workload.num if workload.env_fn is workloads.airstriker else common.CORES
            contestants["limit"] = limit(stack, workload.env_fn, processes)
            rates = compete(contestants, options.rounds)
        found = shares(rates)
        row = {key: found[key] for key in CHARTED if key in found}
        table.append(
            {"Workload": name, "Limit (steps/s)": common.per_second(rates["limit"]), **row}
        )
    print_table(table)
    if not options.only and not options.no_peers:
        draw_chart([row for row in table if "," not in row["Workload"]], options.chart)


def draw_chart(table, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#0b62d6", "#555555", "#999999", "#cccccc"]
    for index, (name, colour) in enumerate(zip(CHARTED, colours, strict=True)):
        heights = [row.get(name, np.nan) for row in table]
        places = np.arange(len(table)) + 0.21 * (index - 1.5)
        axes.bar_label(axes.bar(places, heights, 0.2, label=name, color=colour), fmt="%.2f", size=8)
    axes.set_xticks(range(len(table)), [row["Workload"] for row in table])
    axes.set(ylim=(0, 1.05), ylabel=f"share of the limit on {common.CORES} cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=4, loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=110)
