"""This checkout's speed over that of an earlier commit: `python -m benchmarks.versions REV`.

Each workload runs in one program per version, and those take turns. The programs run this file,
so it uses only public names, and imports nothing from the other benchmarks.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import gym3lite

ROOT = Path(__file__).parent.parent
SLICE_SECONDS = 0.1


def retro():
    import stable_retro

    return stable_retro.make("Airstriker-Genesis-v0", render_mode=None)


def walker():
    from dm_control import suite

    return suite.load("walker", "walk")


def nested():
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Dict(a=gymnasium.spaces.Tuple([env.observation_space] * 2))
    return gymnasium.wrappers.TransformObservation(env, lambda ob: {"a": (ob, ob)}, space)


def batch(env, num, **options):
    env_fn = partial(gymnasium.make, env) if isinstance(env, str) else env
    return gym3lite.vectorize_gym(num, env_fn, seed=0, **options)


def cartpoles(num, **options):
    return batch("CartPole-v1", num, **options)


def plan(env, *bshape):
    rng = np.random.default_rng(0)
    return itertools.cycle(
        [gym3lite.types_np.sample(env.ac_space, bshape, rng) for _ in range(211)]
    )


def native(env, *, infos=False):
    actions = plan(env, env.num)
    return env, lambda: (env.act(next(actions)), env.observe(), infos and env.get_info())


def adapted(adapter, env, *args):
    actions, env = plan(env, env.num), adapter(env, *args)
    env.reset()
    return env, lambda: env.step(next(actions))


def single(env):
    actions, env = plan(env), gym3lite.ToGymEnv(env)
    env.reset()
    return env, lambda: any(env.step(next(actions))[2:4]) and env.reset()


def pool(env_id, num):
    env = gym3lite.EnvPool(num, env_kwargs={"id": env_id}, batch_size=num // 2, seed=0)
    actions = plan(env, num // 2)
    return env, lambda: env.send(next(actions), env.recv()[0])


def manager():
    env = gym3lite.EnvManager(8, env_kwargs={"id": "CartPole-v1"}, seed=0)
    return env, lambda: env.step(dict.fromkeys(env.ready_obs, 0))


def collector():
    env = gym3lite.Collector(16, env_kwargs={"id": "CartPole-v1"}, seed=0)
    return env, lambda: env.collect(lambda ob, first: (ob[:, 0] > 0).astype(int), 64)


def planner(env_fn, *bshape):
    env = gym3lite.BatchSimulator(env_fn)
    env.reset(seed=0)
    actions = plan(env, *bshape)
    return env, lambda: (env.step_batch if len(bshape) == 1 else env.rollout)(next(actions))


def subproc_envs():
    def one():
        return gym3lite.FromGymEnv(gymnasium.make("CartPole-v1"))

    return native(gym3lite.ConcatEnv([gym3lite.SubprocEnv(one) for _ in range(8)]))


def drop_in(env_id, num, mode="SameStep"):
    env = gym3lite.AsyncVectorEnv([partial(gymnasium.make, env_id)] * num, autoreset_mode=mode)
    return trainers(env, env.single_action_space, num)


def sb3_drop_in(env_id, num):
    env = gym3lite.SubprocVecEnv([partial(gymnasium.make, env_id)] * num)
    return trainers(env, env.action_space, num)


def trainers(env, space, num):
    env.reset()
    space.seed(0)
    actions = itertools.cycle([np.array([space.sample() for _ in range(num)]) for _ in range(211)])
    return env, lambda: env.step(next(actions))


def random_agent(env):
    """The loop of `gym3lite run`."""
    rng, sample = np.random.default_rng(0), gym3lite.types_np.sample
    return env, lambda: (env.act(sample(env.ac_space, (env.num,), rng)), env.observe())


def start_and_close():
    return ExitStack(), lambda: cartpoles(64).close()


vector = partial(adapted, gym3lite.ToGymVectorEnv)
WORKLOADS = {
    "CartPole x 8": lambda: native(cartpoles(8)),
    "CartPole x 64": lambda: native(cartpoles(64)),
    "CartPole x 8, with infos": lambda: native(cartpoles(8), infos=True),
    "CartPole x 64, in process": lambda: native(cartpoles(64, use_subproc=False)),
    "CartPole x 64, restartable": lambda: native(cartpoles(64, max_restarts=1)),
    "Ant x 16": lambda: native(batch("Ant-v5", 16)),
    "Pong x 8": lambda: native(batch("ale_py:ALE/Pong-v5", 8)),
    "Airstriker x 4": lambda: native(batch(retro, 4)),
    "Blackjack x 16 (a tuple)": lambda: native(batch("Blackjack-v1", 16)),
    "CartPole x 16, nested": lambda: native(batch(nested, 16, num_workers=2)),
    "MiniGrid x 16 (a dict with text)": lambda: native(batch("minigrid:MiniGrid-Empty-8x8-v0", 16)),
    "Random agent, CartPole x 64": lambda: random_agent(cartpoles(64)),
    "AsyncVectorEnv, CartPole x 16": lambda: drop_in("CartPole-v1", 16),
    "AsyncVectorEnv, CartPole x 64": lambda: drop_in("CartPole-v1", 64),
    "AsyncVectorEnv, CartPole x 16, next step": lambda: drop_in("CartPole-v1", 16, "NextStep"),
    "AsyncVectorEnv, FrozenLake x 64": lambda: drop_in("FrozenLake-v1", 64),
    "AsyncVectorEnv, Hopper x 16": lambda: drop_in("Hopper-v5", 16),
    "SubprocVecEnv, CartPole x 16": lambda: sb3_drop_in("CartPole-v1", 16),
    "SubprocVecEnv, Hopper x 16": lambda: sb3_drop_in("Hopper-v5", 16),
    "ToGymVectorEnv, next step": lambda: vector(cartpoles(64)),
    "ToGymVectorEnv, next step, x 8": lambda: vector(cartpoles(8)),
    "ToGymVectorEnv, same step": lambda: vector(cartpoles(64), "SameStep"),
    "ToGymVectorEnv, with statistics": lambda: vector(gym3lite.EpisodeStatsWrapper(cartpoles(64))),
    "ToBaselinesVecEnv": lambda: adapted(gym3lite.ToBaselinesVecEnv, cartpoles(16)),
    "ToGymEnv": lambda: single(cartpoles(1, use_subproc=False)),
    "ConcatEnv of 8 SubprocEnvs": subproc_envs,
    "EnvPool, CartPole x 64": lambda: pool("CartPole-v1", 64),
    "EnvPool, Ant x 16": lambda: pool("Ant-v5", 16),
    "EnvManager": manager,
    "Collector, CartPole x 16": collector,
    "step_batch, walker": lambda: planner(walker, 64),
    "rollout, CartPole": lambda: planner(partial(gymnasium.make, "CartPole-v1"), 32, 10),
    "Start and close 64 CartPoles": start_and_close,
}


def serve(name):
    """Run a slice for each line of input, and answer with its rate."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # simulators print
    env, step = WORKLOADS[name]()
    with closing(env):
        for _ in sys.stdin:
            started, steps = time.perf_counter(), 0
            while time.perf_counter() < started + SLICE_SECONDS:
                step()
                steps += 1
            rate = steps / (time.perf_counter() - started)
            time.sleep(0.01)  # lets a pool's steps end, and workers stop polling
            print(rate, file=answers, flush=True)


def ratios(name, folders, rounds):
    with ExitStack() as stack:
        programs = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--serve", name],
                    env={"MUJOCO_GL": "disable", **os.environ, "PYTHONPATH": str(folder)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for folder in folders
        ]
        found = []
        for turn in range(rounds + 2):
            rates = {}
            for program in programs[:: -1 if turn % 2 else 1]:
                print(file=program.stdin, flush=True)
                rates[program] = float(program.stdout.readline())
            found.append(rates[programs[0]] / rates[programs[1]])
    return found[2:]  # after warming up


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versions")
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--only", default="", help="the workloads that contain this")
    parser.add_argument("--starts", type=int, default=4, help="speed also varies between programs")
    parser.add_argument("--rounds", type=int, default=12, help="for each start")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(
            ["git", "archive", options.revision, "gym3lite"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        print(f"| Workload | Speed, now / {options.revision} | Range over starts |\n|---|---|---|")
        for name in filter(lambda name: options.only in name, WORKLOADS):
            starts = [ratios(name, [ROOT, earlier], options.rounds) for _ in range(options.starts)]
            overall, each = (
                statistics.median(itertools.chain(*starts)),
                [*map(statistics.median, starts)],
            )
            print(f"| {name} | {overall:.2f} | {min(each):.2f} to {max(each):.2f} |", flush=True)


if __name__ == "__main__":
    main()
