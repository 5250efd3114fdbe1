import argparse
import os

from benchmarks import (
    barrier,
    cluster,
    collecting,
    common,
    drop_ins,
    footprint,
    leasing,
    manners,
    multi_agent,
    multi_task,
    paths,
    planning,
    profiles,
    robots,
    sb3_ppo,
    stepping,
    waiting,
)

SECTIONS = {
    "drop-ins": drop_ins.drop_in_speed,
    "ppo": sb3_ppo.ppo_run,
    "yardstick": barrier.against_the_yardstick,
    "lockstep": stepping.lockstep_speed,
    "paths": paths.paths,
    "collector": collecting.collector_speed,
    "multi-task": multi_task.multi_task,
    "robots": robots.robots,
    "multi-agent": multi_agent.multi_agent,
    "profile": profiles.step_profile,
    "caller": profiles.caller_time,
    "adapters": stepping.adapters,
    "scaling": footprint.scaling,
    "startup": footprint.startup,
    "start-methods": footprint.start_methods,
    "heavy": footprint.heavy_startup,
    "many": footprint.many_processes,
    "manners": manners.manners,
    "pool": waiting.pool,
    "leases": leasing.leasing,
    "cached": waiting.cached,
    "planning": planning.planning,
    "ray": cluster.ray_costs,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", default="", help="the workloads that contain this")
    parser.add_argument("--no-peers", action="store_true", help="leave the peers out")
    parser.add_argument("--chart", default=common.ROOT / "docs/images/speed.png")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {sorted(unknown)}")
    os.environ.setdefault("MUJOCO_GL", "disable")
    for name in options.sections or [name for name in SECTIONS if name != "robots"]:
        print(f"\n## {name}\n", flush=True)
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
