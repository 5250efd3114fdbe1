"""BatchSimulator against bare processes that restore, step and save natively."""

import itertools
import time
from contextlib import ExitStack

import numpy as np

import gym3lite
from benchmarks.common import CORES, per_second, print_table
from benchmarks.workloads import airstriker
from gym3lite._cli.measure import FreeRunner, Limit, compete, ratio, sample_actions, timed

BATCH, HORIZON = 64, 30
RANDOMISED = "geom_pos site_pos body_pos body_quat wrap_prm hfield_data light_pos".split()


def make_walker():
    from dm_control import suite

    return suite.load("walker", "walk")


class Native(FreeRunner):
    """Keeps its states as plain objects: no compression, checksum or copy to a caller."""

    def __init__(self, make, horizon, actions):
        super().__init__()
        self.env, self.horizon, self.actions = make(), horizon, itertools.cycle(actions)
        self.env.reset()
        self.states = []
        for _ in range(BATCH):
            self.env.step(next(self.actions))
            self.states.append(self.save())
        self.turns = itertools.cycle(self.states)

    def work_until(self, deadline):
        done = 0
        while time.perf_counter() < deadline:
            self.restore(next(self.turns))
            for _ in range(self.horizon):
                self.env.step(next(self.actions))
            self.save()
            done += 1
        return done


class NativeRetro(Native):
    def save(self):
        return self.env.em.get_state()

    def restore(self, state):
        self.env.em.set_state(state)
        self.env.data.reset()
        self.env.data.update_ram()


class NativeWalker(Native):
    def save(self):
        import mujoco

        model, data = self.env.physics.model.ptr, self.env.physics.data.ptr
        state = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
        mujoco.mj_getState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        fields = [getattr(model, name).copy() for name in RANDOMISED]
        return state, fields, self.env._step_count, self.env.task.random.get_state()

    def restore(self, saved):
        import mujoco

        model, data = self.env.physics.model.ptr, self.env.physics.data.ptr
        state, fields, self.env._step_count, random = saved
        for name, values in zip(RANDOMISED, fields, strict=True):
            getattr(model, name)[:] = values
        mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        self.env.physics.forward()
        self.env.task.random.set_state(random)


def measure(env_fn, native, rounds):
    with ExitStack() as stack:
        sim = stack.enter_context(gym3lite.BatchSimulator(env_fn))
        actions = sample_actions(sim.ac_space, ())
        states = [sim.step(action)[0] for action in actions[:BATCH]]  # all different
        contestants = {
            "step": timed(
                lambda ac: sim.step_batch(ac, states),
                sample_actions(sim.ac_space, (BATCH,), 9),
                BATCH,
            ),
            "rollout": timed(
                lambda ac: sim.rollout(ac, states[::4]),
                sample_actions(sim.ac_space, (BATCH // 4, HORIZON), 9),
                BATCH // 4,
            ),
        }
        for name, horizon in ("step", 1), ("rollout", HORIZON):
            bare = Limit(CORES, native, make=env_fn, horizon=horizon, actions=actions)
            contestants[f"bare {name}"] = stack.enter_context(bare)
        rates = compete(contestants, rounds)
    return {
        "Bare pairs/s": per_second(rates["bare step"]),
        "step_batch / bare": ratio(rates["step"], rates["bare step"]),
        "rollout / bare": ratio(rates["rollout"], rates["bare rollout"]),
        "State (bytes)": f"{len(states[-1]):,}",
    }


def planning(options):
    workloads = {
        "Airstriker": (airstriker, NativeRetro),
        "walker-walk": (make_walker, NativeWalker),
    }
    print_table([{"Env": name, **measure(*one, options.rounds)} for name, one in workloads.items()])
