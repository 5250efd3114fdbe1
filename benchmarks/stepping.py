"""Lockstep speed against the limit and the peers."""

from contextlib import ExitStack

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import gym3lite
from benchmarks import common, workloads
from benchmarks.common import limit, print_table, shares, stepping
from gym3lite._cli.measure import compete, lockstep, ratio, sample_actions, timed

# envpool's Atari is set to do the same work as ALE/Pong-v5, though it still resizes each frame.
RAW_PONG = {
    "img_height": 210,
    "img_width": 160,
    "gray_scale": False,
    "stack_num": 1,
    "noop_max": 1,
    "repeat_action_probability": 0.25,
}
WORKLOADS = {
    "CartPole-v1 x 8": (workloads.cartpole, 8, ("CartPole-v1", {})),
    "CartPole-v1 x 64": (workloads.cartpole, 64, ("CartPole-v1", {})),
    "Ant-v5 x 16": (workloads.ant, 16, ("Ant-v5", {})),
    "ALE/Pong-v5 x 8": (workloads.pong, 8, ("Pong-v5", RAW_PONG)),
    "Airstriker x 4": (workloads.airstriker, 4, None),
}
COLUMNS = ["gym3lite", "SyncVectorEnv", "AsyncVectorEnv", "SubprocVecEnv", "envpool"]


def with_infos(env):
    def step(ac):
        env.act(ac)
        env.observe()
        env.get_info()

    return timed(step, sample_actions(env.ac_space, (env.num,)), env.num)


def peers(stack, env_fn, num, native):
    import envpool
    from stable_baselines3.common.vec_env import SubprocVecEnv

    found = {
        "AsyncVectorEnv": stepping(stack, AsyncVectorEnv([env_fn] * num, context="fork")),
        "SubprocVecEnv": stepping(stack, SubprocVecEnv([env_fn] * num, start_method="fork")),
    }
    if native:
        found["envpool"] = stepping(
            stack, envpool.make_gymnasium(native[0], num_envs=num, **native[1])
        )
    return found


def lockstep_speed(options):
    table, extras = [], []
    for name, (env_fn, num, native) in WORKLOADS.items():
        if options.only not in name:
            continue
        with ExitStack() as stack:
            contestants = {} if options.no_peers else peers(stack, env_fn, num, native)
            ours, asked = (stack.enter_context(gym3lite.vectorize_gym(num, env_fn)) for _ in "12")
            shares_a_process = env_fn is not workloads.airstriker
            contestants |= {
                "gym3lite": lockstep(ours),
                "limit": limit(stack, env_fn, common.CORES if shares_a_process else num),
                "with infos": with_infos(asked),
            }
            if shares_a_process:
                local = gym3lite.vectorize_gym(num, env_fn, use_subproc=False)
                contestants["in process"] = lockstep(stack.enter_context(local))
                contestants["SyncVectorEnv"] = stepping(stack, SyncVectorEnv([env_fn] * num))
            rates = compete(contestants, options.rounds)
        found = shares(rates)
        row = {key: found[key] for key in COLUMNS if key in found}
        table.append(
            {"Workload": name, "Limit (steps/s)": common.per_second(rates["limit"]), **row}
        )
        extra = {"With get_info() / without": ratio(rates["with infos"], rates["gym3lite"])}
        if shares_a_process:
            extra["In process / SyncVectorEnv"] = ratio(rates["in process"], rates["SyncVectorEnv"])
        extras.append({"Workload": name, **extra})
    print_table(table)
    print_table(extras)


def original_gym3_cartpole():
    """gym3's own adapter cannot take a gymnasium env."""
    import gym3

    class CartPole(gym3.Env):
        def __init__(self):
            ob_space = gym3.types.TensorType(gym3.types.Real(), (4,))
            super().__init__(ob_space, gym3.types.discrete_scalar(2), 1)
            self.env = workloads.cartpole()
            self.shown = 0.0, self.env.reset()[0], True

        def observe(self):
            rew, ob, first = self.shown
            return np.array([rew], "f"), ob[None], np.array([first])

        def act(self, ac):
            ob, rew, terminated, truncated, _ = self.env.step(ac[0])
            first = terminated or truncated
            self.shown = rew, self.env.reset()[0] if first else ob, first

    return CartPole()


def adapters(options):
    import gym3

    with ExitStack() as stack:
        makers = [workloads.cartpole] * 64
        adapted = gym3lite.ToGymVectorEnv(gym3lite.vectorize_gym(64, workloads.cartpole))
        members = [
            gym3lite.SubprocEnv(lambda: gym3lite.FromGymEnv(gymnasium.make("CartPole-v1")))
            for _ in range(8)
        ]
        concat = stack.enter_context(gym3lite.ConcatEnv(members))
        original = gym3.ConcatEnv([gym3.SubprocEnv(original_gym3_cartpole) for _ in range(8)])
        for member in original.envs:
            stack.callback(member.close)
        contestants = {
            "async": stepping(stack, AsyncVectorEnv(makers, context="fork")),
            "adapted": stepping(stack, adapted),
            "sync": stepping(stack, SyncVectorEnv(makers)),
            "concat": lockstep(concat),
            "gym3": timed(
                lambda ac: original.act(ac) or original.observe(),
                sample_actions(concat.ac_space, (8,)),
                8,
            ),
        }
        rates = compete(contestants, options.rounds)
    pairs = {
        "ToGymVectorEnv / AsyncVectorEnv, CartPole x 64": ("adapted", "async"),
        "ToGymVectorEnv / SyncVectorEnv, CartPole x 64": ("adapted", "sync"),
        "ConcatEnv of SubprocEnvs / gym3's, CartPole x 8": ("concat", "gym3"),
    }
    common.print_ratios(rates, pairs)
