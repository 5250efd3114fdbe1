from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import make_dm
from helpers import actions, assert_same, needs, play

from gym3lite import FromDmEnv, FromGymEnv, NotSupportedError

pytestmark = needs("mujoco")


def assert_restores_equal_a_run_never_saved(make, steps=90):
    """:param make: builds an Env from a seed"""
    untouched, saved, restored = map(make, (0, 0, 1))
    plan = actions(saved, steps)
    expected, states = play(untouched, plan), {}
    for step in range(0, steps, 3):
        states[step] = saved.get_state()
        assert_same(play(saved, plan[step : step + 3]), expected[step : step + 4])
    for step in np.random.default_rng(0).permutation(list(states)):
        restored.set_state(states[step])
        assert_same(play(restored, plan[step : step + 12]), expected[step : step + 13])
    return expected


class Reads(gymnasium.Wrapper):
    """Shows in the info what `read(wrapper)` gave before the step."""

    def __init__(self, env, read, **kept):
        super().__init__(env)
        self.read = read
        vars(self).update(kept)

    def step(self, action):
        before = np.array(self.read(self))
        *result, info = self.env.step(action)
        return *result, {**info, "before": before}


def gym(name, **kwargs):
    return gymnasium.make(f"{name}-v5", max_episode_steps=40, **kwargs)


def test_views_of_mujocos_memory_stay_views():
    def make(seed):
        env = gym("Hopper")
        model, data = env.unwrapped.model, env.unwrapped.data
        views = [data.qvel, data.qpos[::-2], data.body("foot").xpos, model.opt.gravity]
        views += [memoryview(data.qacc), data.solver_niter]
        return FromGymEnv(
            Reads(env, lambda self: np.concatenate(self.views), views=views), seed=seed
        )

    assert_restores_equal_a_run_never_saved(make)


@pytest.mark.parametrize(
    "view", [lambda array: array.view(np.recarray), lambda array: memoryview(array)[1:]]
)
def test_a_view_that_would_come_back_as_a_copy_is_refused(view):
    env = gym("Hopper")
    with pytest.raises(NotSupportedError, match=r"`speed`.*plain numpy array"):
        FromGymEnv(Reads(env, id, speed=view(env.unwrapped.data.qvel))).get_state()


class DmReads:
    def __init__(self, env):
        self._env, self.data = env, env.physics.data
        self.speed, self.height = self.data.qvel, env.physics.named.data.xpos["torso"]
        self.named, self.named_speed = env.physics.named.data, env.physics.named.data.qvel
        self.observation_spec, self.action_spec = env.observation_spec, env.action_spec

    task = property(lambda self: self._env.task)

    def reset(self):
        return self._env.reset()

    def step(self, action):
        before = self.speed[0] + self.height[2] + self.data.qacc[0] + self.data.cfrc_ext.sum()
        before += self.named.qpos["rootx"][0] + self.named_speed["rooty"][0]
        return self._env.step(action)._replace(reward=before + self.data.contact.dist.sum())


@needs("dm_control")
def test_a_dm_control_wrapper_that_keeps_views_and_reads_before_it_steps():
    assert_restores_equal_a_run_never_saved(
        lambda seed: FromDmEnv(DmReads(make_dm("walker", "walk", time_limit=1)), seed=seed)
    )


def contacts_and_derived_fields(wrapper):
    import mujoco

    model, data = wrapper.unwrapped.model, wrapper.unwrapped.data
    forces = np.zeros((data.ncon, 6))
    for index, force in enumerate(forces):
        mujoco.mj_contactForce(model, data, index, force)
    parts = forces, data.contact.pos, data.contact.geom2, data.qacc, data.xanchor, data.qfrc_bias
    return np.concatenate([[data.ncon], *map(np.ravel, parts)])


@pytest.mark.parametrize("name", ["Ant", "Humanoid"])
def test_contacts_and_derived_fields_are_those_of_the_save(name):
    shown = assert_restores_equal_a_run_never_saved(
        lambda seed: FromGymEnv(Reads(gym(name), contacts_and_derived_fields), seed=seed)
    )
    assert len({infos[0]["before"][0] for *_, infos in shown if "before" in infos[0]}) > 1


class RandomisesIntegers(gymnasium.Wrapper):
    def reset(self, **kwargs):
        result, model = super().reset(**kwargs), self.unwrapped.model
        model.geom_condim[:] = self.np_random.choice([1, 3, 4])
        model.opt.iterations = self.np_random.integers(1, 9)
        model.opt.impratio = self.np_random.uniform(1, 5)
        return result


class Rebuilds(gymnasium.Wrapper):
    def reset(self, **kwargs):
        env = self.unwrapped
        env.model, env.data = env._initialize_simulation()
        return super().reset(**kwargs)


@pytest.mark.parametrize("wrapper", [RandomisesIntegers, Rebuilds])
def test_a_model_that_a_reset_changes(wrapper):
    assert_restores_equal_a_run_never_saved(
        lambda seed: FromGymEnv(wrapper(gym("Walker2d")), seed=seed)
    )


def test_bodies_that_sleep():
    model = Path(gym("Hopper").unwrapped.fullpath).read_text()
    box = '<body pos="0 2 .11"><freejoint/><geom type="box" size=".1 .1 .1" contype="1"/></body>'
    option = '<option sleep_tolerance=".1"><flag sleep="enable"/></option>'
    model = model.replace("</worldbody>", f"{box}</worldbody>{option}").replace("RK4", "Euler")
    Path("sleepy.xml").write_text(model)

    def make(seed):
        env = gym("Hopper", xml_file="./sleepy.xml", terminate_when_unhealthy=False)
        return FromGymEnv(Reads(env, lambda self: self.unwrapped.data.tree_asleep), seed=seed)

    shown = assert_restores_equal_a_run_never_saved(make)
    asleep = {infos[0]["before"][1] >= 0 for *_, infos in shown if "before" in infos[0]}
    assert asleep == {False, True}
