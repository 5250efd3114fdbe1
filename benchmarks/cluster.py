"""Ray beside the process transport, on a two-node cluster inside a network namespace."""

import os
import statistics
import sys
from contextlib import ExitStack

import gym3lite
from benchmarks import common, workloads
from benchmarks.collecting import collecting
from gym3lite import types
from gym3lite._cli.measure import compete, lockstep, ratio
from tests.isolated_ray import can_isolate, run_isolated, two_nodes


def idle(size):
    frame = types.TensorType(types.Discrete(256, "uint8"), (size,))
    return lambda: gym3lite.testing.TimingEnv(frame)


WORKLOADS = {
    "An idle env x 2, 1 byte each": (idle(1), 2),
    "An idle env x 2, 1 MB each": (idle(10**6), 2),
    "CartPole-v1 x 64": (workloads.cartpole, 64),
    "Ant-v5 x 16": (workloads.ant, 16),
    "Ant-v5 x 128": (workloads.ant, 128),
    "ALE/Pong-v5 x 8": (workloads.pong, 8),
}
COLLECTED = "CartPole-v1 x 64", "Ant-v5 x 16"


def ray_costs(options):
    if not can_isolate():
        print("Left out: a loopback-only network namespace cannot be made here.")
        return
    command = [sys.executable, "-m", "benchmarks.cluster", str(options.rounds)]
    if run_isolated(command, 900, {**os.environ, "PYTHONPATH": str(common.ROOT)}):
        sys.exit("the Ray benchmark failed")


def measure(make, contestant, env_fn, num):
    with ExitStack() as stack:
        contestants = {
            key: contestant(stack.enter_context(make(num, env_fn, num_workers=2, backend=key)))
            for key in ("process", "ray")
        }
        rates = compete(contestants, int(sys.argv[1]))
    row = {
        f"{key} (ms per step)": 1000 * num / statistics.median(own) for key, own in rates.items()
    }
    return {**row, "Speed, ray / process": ratio(rates["ray"], rates["process"])}


if __name__ == "__main__":
    ways = {"": (gym3lite.vectorize_gym, lockstep), ", Collector": (gym3lite.Collector, collecting)}
    with two_nodes():
        rows = [
            {"Workload": name + suffix, **measure(*way, *workload)}
            for suffix, way in ways.items()
            for name, workload in WORKLOADS.items()
            if not suffix or name in COLLECTED
        ]
    common.print_table(rows)
