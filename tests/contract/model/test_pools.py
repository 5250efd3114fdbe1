import numpy as np
import pytest
from envs import Traceable
from helpers import assert_same
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

import gym3lite
from contract.model import stacks
from contract.model.plain_loop import column, reset_rows, seeded_rows
from contract.model.stacks import NUM, ROWS

pytestmark = pytest.mark.usefixtures("no_leaks")
each_placement = pytest.mark.parametrize(
    "placement",
    [{"use_subproc": False}, {"num_workers": 2}, {"num_workers": 3, "max_restarts": 1}],
    ids=["in process", "workers", "restartable"],
)
some_ids = st.lists(st.integers(0, NUM - 1), unique=True)


class Pool(RuleBasedStateMachine):
    """Which envs come back first is up to the machine, so no rule's choices depend on it."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.rows, self.received = pool, seeded_rows(NUM), set()
        pool.reset(seed=0)

    @rule()
    def recv(self):
        outstanding = NUM - len(self.received)
        if not outstanding:
            with pytest.raises(RuntimeError, match="outstanding"):
                self.pool.recv()
            return
        ids, *shown = self.pool.recv()
        assert len(set(ids) - self.received) == len(ids) == min(self.pool.batch_size, outstanding)
        self.received.update(ids.tolist())
        rows = [self.rows[index] for index in ids]
        fields = ("rew", np.float32), ("ob", np.float64), ("first", bool)
        assert_same(shown, [column(rows, *field) for field in fields])

    @rule(ids=some_ids, ac=stacks.actions)
    def send(self, ids, ac):
        if not self.received.issuperset(ids):
            with pytest.raises(ValueError, match="busy"):
                self.pool.send(ac[: len(ids)], ids)
        ids = [index for index in ids if index in self.received]
        self.pool.send([ac[index] for index in ids], ids)
        self.received.difference_update(ids)
        for index in ids:
            self.rows[index].step_and_autoreset(ac[index])

    @rule(plan=st.lists(stacks.actions, max_size=6))
    def play(self, plan):
        for ac in plan:
            self.send(sorted(self.received), ac)
            self.recv()

    @rule()
    def get_info(self):
        ids = sorted(self.received)
        assert_same(self.pool.get_info(ids), [self.rows[index].native_info() for index in ids])

    @rule(seed=stacks.seeds, options=stacks.options, mask=stacks.masks)
    def reset(self, seed, options, mask):
        self.pool.reset(seed, options, mask)
        reset_rows(self.rows, seed, options, mask)
        self.received = {index for index in self.received if mask and not mask[index]}


@each_placement
def test_pool(placement):
    with gym3lite.EnvPool(NUM, Traceable, ROWS, batch_size=3, **placement) as pool:
        stacks.run(Pool, pool)


class Manager(RuleBasedStateMachine):
    BUDGET = 3

    def __init__(self, manager):
        super().__init__()
        self.manager, self.rows = manager, seeded_rows(NUM)
        self.reset(0)

    @rule(seed=stacks.seeds)
    def reset(self, seed):
        self.manager.seed(seed)
        self.manager.reset()
        reset_rows(self.rows, seed)
        self.episodes_left = [self.BUDGET] * NUM

    @rule(plan=st.lists(st.dictionaries(st.integers(0, NUM - 1), stacks.action), max_size=12))
    def play(self, plan):
        for wanted in plan:
            allowed = {index: ac for index, ac in wanted.items() if self.episodes_left[index]}
            if allowed != wanted:
                with pytest.raises(ValueError, match="no episodes left"):
                    self.manager.step(wanted)
            expected = {index: self.step_row(index, ac) for index, ac in allowed.items()}
            assert_same(self.manager.step(allowed), expected)

    def step_row(self, index, action):
        row = self.rows[index]
        row.step_and_autoreset(action)
        step, info = row.last_step or row, dict(row.native_info())
        if step.ended:
            self.episodes_left[index] -= 1
            info["eval_episode_return"] = step.episode_return
        return step.ob, step.rew, step.ended, info

    @rule()
    def ready_obs(self):
        ready = {index: self.rows[index].ob for index in range(NUM) if self.episodes_left[index]}
        assert_same(self.manager.ready_obs, ready)
        assert self.manager.done == (not ready)


@each_placement
def test_manager(placement):
    options = {"episode_num": Manager.BUDGET, **placement}
    with gym3lite.EnvManager(NUM, Traceable, ROWS, **options) as manager:
        stacks.run(Manager, manager)
