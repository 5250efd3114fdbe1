import copy
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from envs import Traceable
from gymnasium.vector import AutoresetMode
from helpers import assert_same, needs, slow
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import gym3lite
from contract.model import stacks
from contract.model.plain_loop import column, reset_rows, seeded_rows
from contract.model.stacks import GYM3_STYLE, NUM, STACKS

pytestmark = pytest.mark.usefixtures("no_leaks")
each_stack = pytest.mark.parametrize(
    "name", ["in process", "wrappers", *map(slow, ["workers", "ConcatEnv"])]
)


def info_of_row(batched, index):
    return {
        key: info_of_row(values, index) if isinstance(values, dict) else values[index]
        for key, values in batched.items()
        if not key.startswith("_") and batched[f"_{key}"][index]
    }


class Adapted(RuleBasedStateMachine):
    def __init__(self, env, stack, num=NUM):
        super().__init__()
        self.env, self.stack, self.rows = env, stack, seeded_rows(num, stack.scale)
        self.reset(0, None)
        self.saved = []

    def step_info(self, row):
        return {**row.info, **(self.stack.stats(row) if row.ended else {})}


class Checkpointed(Adapted):
    @precondition(lambda self: self.stack is not GYM3_STYLE)  # its wrapper hides how episodes end
    @rule()
    def get_state(self):
        self.saved.append((self.env.get_state(), copy.deepcopy(self.rows)))

    @precondition(lambda self: self.saved)
    @rule(pick=st.integers(0, 99), underneath=st.booleans())
    def set_state(self, pick, underneath):
        states, rows = self.saved[pick % len(self.saved)]
        self.rows = copy.deepcopy(rows)
        if underneath and hasattr(self.env, "env"):
            self.env.env.set_state(states)
        else:
            assert_same(self.env.set_state(states), column(self.rows, "ob"))


class GymVector(Checkpointed):
    @rule(seed=stacks.seeds, options=stacks.options, mask=stacks.masks)
    def reset(self, seed, options, mask=None):
        given = options if mask is None else {**(options or {}), "reset_mask": np.array(mask)}
        ob, infos = self.env.reset(seed=seed, options=given)
        reset_rows(self.rows, seed, options, mask)
        assert_same(ob, column(self.rows, "ob"))
        for index, row in enumerate(self.rows):
            assert info_of_row(infos, index) == (row.info if mask is None or mask[index] else {})

    @rule(plan=st.lists(stacks.actions, min_size=1, max_size=6))
    def play(self, plan):
        for ac in plan:
            ended = [row.ended for row in self.rows]
            if self.env.autoreset_mode is AutoresetMode.DISABLED and any(ended):
                with pytest.raises(ValueError, match="reset_mask"):
                    self.env.step(ac)
                self.reset(None, None, ended)
            self.step(ac)

    def step(self, ac):
        ob, rew, terminated, truncated, infos = self.env.step(ac)
        for index, row in enumerate(self.rows):
            if self.env.autoreset_mode is AutoresetMode.SAME_STEP:
                row.step_and_autoreset(ac[index])
            elif row.ended and self.env.autoreset_mode is AutoresetMode.NEXT_STEP:
                row.reset()
            else:
                row.step(ac[index])
            info, last = self.step_info(row), row.last_step
            if last:
                info.update(final_obs=last.ob, final_info=self.step_info(last))
            assert_same(info_of_row(infos, index), info)
        assert_same((ob, rew), (column(self.rows, "ob"), column(self.rows, "rew")))
        stepped = [row.last_step or row for row in self.rows]
        assert_same(terminated, column(stepped, "terminated"))
        assert_same(truncated, column(stepped, "truncated"))

    @rule(bonus=stacks.action)
    def call(self, bonus):
        assert self.env.call("set_bonus", bonus) == tuple(
            row.env.set_bonus(bonus) for row in self.rows
        )

    @rule(bonuses=stacks.actions)
    def attributes(self, bonuses):
        self.env.set_attr("bonus", bonuses)
        for row, bonus in zip(self.rows, bonuses, strict=True):
            row.env.bonus = bonus
        assert self.env.get_attr("episode") == tuple(row.env.episode for row in self.rows)


@each_stack
@pytest.mark.parametrize("mode", AutoresetMode)
def test_to_gym_vector_env(name, mode):
    with closing(gym3lite.ToGymVectorEnv(STACKS[name].build(), mode)) as env:
        stacks.run(GymVector, env, STACKS[name])
    if name == "wrappers":
        stacks.check_recorded_episodes()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_to_gym_vector_env_over_a_gym3_wrapper(mode):
    with closing(gym3lite.ToGymVectorEnv(GYM3_STYLE.build(), mode)) as env:
        stacks.run(GymVector, env, GYM3_STYLE)


class GymDropIn(GymVector):
    """It refuses an empty mask, and in disabled mode steps an env that has ended."""

    @rule(seed=stacks.seeds, options=stacks.options, mask=stacks.masks)
    def reset(self, seed, options, mask=None):
        super().reset(seed, options, mask if mask and any(mask) else None)

    @rule(
        plan=st.lists(stacks.actions, min_size=1, max_size=6),
        form=st.sampled_from([list, np.array]),
    )
    def play(self, plan, form):
        for ac in plan:
            self.step(form(ac))


def drop_in(kind, **options):
    return closing(kind([partial(Traceable, row) for row in range(NUM)], num_workers=2, **options))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.slow
def test_async_vector_env(mode):
    with drop_in(gym3lite.AsyncVectorEnv, autoreset_mode=mode) as env:
        stacks.run(GymDropIn, env, STACKS["workers"])


class Baselines(Checkpointed):
    REW_DTYPE = np.float32

    @rule(seed=stacks.seed, options=stacks.options)
    def reset(self, seed, options):
        if seed is not None:
            self.env.seed(seed)
        self.env.set_options(options)
        reset_rows(self.rows, seed, options)
        assert_same(self.env.reset(), column(self.rows, "ob"))
        assert self.env.reset_infos == [row.info for row in self.rows]

    @rule(plan=st.lists(stacks.actions, min_size=1, max_size=6))
    def play(self, plan):
        for ac in plan:
            ob, rew, done, infos = self.env.step(np.array(ac))
            for index, row in enumerate(self.rows):
                row.step_and_autoreset(ac[index])
                step = row.last_step or row
                info = self.step_info(step)
                info["TimeLimit.truncated"] = step.truncated and not step.terminated
                if step.ended:
                    info["terminal_observation"] = step.ob
                    assert self.env.reset_infos[index] == row.info
                assert_same(infos[index], info)
            assert_same((ob, done), (column(self.rows, "ob"), column(self.rows, "first")))
            assert_same(rew, column(self.rows, "rew", self.REW_DTYPE))

    @rule(bonus=stacks.action, indices=st.lists(st.integers(0, NUM - 1), unique=True))
    def env_method(self, bonus, indices):
        expected = [self.rows[index].env.set_bonus(bonus) for index in indices]
        assert self.env.env_method("set_bonus", bonus, indices=indices) == expected


@needs("stable_baselines3")
@each_stack
def test_to_baselines_vec_env(name):
    with closing(gym3lite.ToBaselinesVecEnv(STACKS[name].build())) as env:
        stacks.run(Baselines, env, STACKS[name])


class BaselinesDropIn(Baselines):
    REW_DTYPE = np.float64


@needs("stable_baselines3")
def test_subproc_vec_env():
    with drop_in(gym3lite.SubprocVecEnv) as env:
        stacks.run(BaselinesDropIn, env, STACKS["workers"])


class Gym(Adapted):
    @rule(seed=stacks.seed, options=stacks.options)
    def reset(self, seed, options):
        (row,) = self.rows
        row.reset(seed, options)
        assert_same(self.env.reset(seed=seed, options=options), (row.ob, row.info))

    @rule(plan=st.lists(stacks.action, min_size=1, max_size=6))
    def play(self, plan):
        (row,) = self.rows
        for action in plan:
            if row.ended:
                self.reset(None, None)
            row.step(action)
            expected = row.ob, row.rew, row.terminated, row.truncated, self.step_info(row)
            assert_same(self.env.step(action), expected)

    @precondition(lambda self: self.rows[0].ended)
    @rule()
    def step_past_the_end(self):
        with pytest.raises(gymnasium.error.ResetNeeded):
            self.env.step(0)


@each_stack
def test_to_gym_env(name):
    with gym3lite.ToGymEnv(STACKS[name].build(1)) as env:
        stacks.run(Gym, env, STACKS[name], 1)
    if name == "wrappers":
        stacks.check_recorded_episodes()


def test_to_gym_env_over_a_gym3_wrapper():
    with gym3lite.ToGymEnv(GYM3_STYLE.build(1)) as env:
        stacks.run(Gym, env, GYM3_STYLE, 1)
