"""Ray beside the process transport, on a two-node cluster inside a network namespace."""

import os
import statistics
import sys
from contextlib import ExitStack

import gym3lite
from benchmarks import common
from gym3lite import types
from gym3lite._cli.measure import compete, lockstep, ratio
from tests.isolated_ray import can_isolate, run_isolated, two_nodes


def idle(size):
    frame = types.TensorType(types.Discrete(256, "uint8"), (size,))
    return lambda: gym3lite.testing.TimingEnv(frame)


WORKLOADS = {
    "An idle env x 2, 1 byte each": (idle(1), 2),
    "An idle env x 2, 1 MB each": (idle(10**6), 2),
    "CartPole-v1 x 64": (common.cartpole, 64),
    "Ant-v5 x 16": (common.ant, 16),
    "Ant-v5 x 128": (common.ant, 128),
    "ALE/Pong-v5 x 8": (common.pong, 8),
}


def ray_costs(options):
    if not can_isolate():
        print("Left out: a loopback-only network namespace cannot be made here.")
        return
    command = [sys.executable, "-m", "benchmarks.cluster", str(options.rounds)]
    if run_isolated(command, 900, {**os.environ, "PYTHONPATH": str(common.ROOT)}):
        sys.exit("the Ray benchmark failed")


def measure(env_fn, num, rounds):
    with ExitStack() as stack:
        envs = {
            backend: gym3lite.vectorize_gym(num, env_fn, num_workers=2, backend=backend)
            for backend in ("process", "ray")
        }
        rates = compete(
            {key: lockstep(stack.enter_context(env)) for key, env in envs.items()}, rounds
        )
    row = {
        f"{key} (ms per step)": 1000 * num / statistics.median(own) for key, own in rates.items()
    }
    return {**row, "Speed, ray / process": ratio(rates["ray"], rates["process"])}


if __name__ == "__main__":
    with two_nodes():
        rows = [
            {"Workload": key, **measure(*one, int(sys.argv[1]))} for key, one in WORKLOADS.items()
        ]
    common.print_table(rows)
