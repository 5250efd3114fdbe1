import copy

import numpy as np
import pytest
from helpers import assert_same, slow
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from contract.model import stacks
from contract.model.plain_loop import column, reset_rows, seeded_rows
from contract.model.stacks import NUM, STACKS

pytestmark = pytest.mark.usefixtures("no_leaks")
QUICK = "in process", "workers", "ConcatEnv", "wrappers"


class Lockstep(RuleBasedStateMachine):
    """Reading is a rule like any other, so that calls also follow each other unobserved."""

    def __init__(self, env, stack):
        super().__init__()
        self.env, self.stack, self.rows = env, stack, seeded_rows(NUM, stack.scale)
        env.reset(seed=0)
        self.saved = []
        self.get_state()

    @rule(ac=stacks.actions)
    def act(self, ac):
        self.env.act(ac)
        for row, action in zip(self.rows, ac, strict=True):
            row.step_and_autoreset(action)

    @rule(plan=st.lists(stacks.actions, max_size=6))
    def play(self, plan):
        for ac in plan:
            self.act(ac)
            self.observe()

    @rule()
    def observe(self):
        fields = ("rew", np.float32), ("ob", np.float64), ("first", bool)
        found = self.env.observe()
        assert_same(found, [column(self.rows, *field) for field in fields])
        found[1][:] = np.nan  # it is ours to change

    @rule()
    def get_info(self):
        expected = [
            {**row.native_info(), **(self.stack.stats(row.last_step) if row.last_step else {})}
            for row in self.rows
        ]
        found = self.env.get_info()
        assert_same(found, expected)
        for info in found:
            info.clear()

    @rule(bonuses=stacks.actions)
    def callmethod(self, bonuses):
        expected = [row.env.set_bonus(one) for row, one in zip(self.rows, bonuses, strict=True)]
        assert self.env.callmethod("set_bonus", bonuses) == expected

    @rule(seed=stacks.seeds, options=stacks.options, mask=stacks.masks)
    def reset(self, seed, options, mask):
        self.env.reset(seed, options, mask)
        reset_rows(self.rows, seed, options, mask)

    @rule()
    def get_state(self):
        self.saved += zip(self.env.get_state(), copy.deepcopy(self.rows), strict=True)

    @rule(picks=st.lists(st.integers(0, 99), min_size=NUM, max_size=NUM))
    def set_state(self, picks):
        states, rows = zip(*(self.saved[pick % len(self.saved)] for pick in picks), strict=True)
        self.env.set_state(states)
        for row, saved in zip(self.rows, rows, strict=True):
            vars(row).update(copy.deepcopy(vars(saved)))

    @rule(row=st.integers(0, NUM - 1))
    def refused_calls(self, row):
        states, ac = [state for state, _ in self.saved[:NUM]], [0] * NUM
        states[row], ac[row] = states[row][:-1], 10
        with pytest.raises(ValueError, match="corrupt"):
            self.env.set_state(states)
        with pytest.raises(ValueError, match="outside"):
            self.env.act(ac)

    def teardown(self):
        self.observe()
        self.get_info()
        self.env.set_state([state for state, _ in self.saved[:NUM]])  # each env in its own row


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in STACKS])
def test_lockstep(name):
    with STACKS[name].build() as env:
        stacks.run(Lockstep, env, STACKS[name])
    if name == "wrappers":
        stacks.check_recorded_episodes()


@pytest.mark.slow
def test_lockstep_on_each_protocol(protocol):
    with stacks.workers() as env:
        stacks.run(Lockstep, env, STACKS["workers"])
