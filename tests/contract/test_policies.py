"""What a policy is given, and what becomes of all that it holds, in a Collector."""

import pickle
import random
import textwrap
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest
from envs import Counter, Echo
from gymnasium import spaces
from helpers import CARTPOLE, TESTS, assert_same, needs, run_script

from gym3lite import Collector, SubprocError

pytestmark = pytest.mark.usefixtures("no_leaks")
HERE = {"use_subproc": False}
PLACES = pytest.mark.parametrize("options", [HERE, {"num_workers": 2}], ids=["here", "workers"])
ECHO = {"env_fn": Echo, "env_kwargs": {"space": spaces.Box(0, 1, (), float)}}


def ones(ob, first):
    return np.ones(len(first), int)


def twice(policy, seed=0, **options):
    with Collector(2, **ECHO, seed=seed, **options) as collector:
        return np.concatenate([collector.collect(policy, 3).ac for _ in range(2)])


def drawing(ob, first, rng):
    return rng.random(len(first))


@PLACES
def test_rng_follows_from_the_seed_goes_on_and_differs_between_workers(options):
    found = []
    for seed in 0, 1, None, None:
        np.random.random()  # with no seed, it follows from the caller's generator
        found.append(twice(drawing, seed, **options))
    assert len(np.unique(found)) == np.size(found)
    assert_same(twice(drawing, **options), found[0])


def holding_generators():
    """Each column of the action comes from another kind of generator."""
    modern, legacy, standard = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    seeded, unseeded = spaces.Box(0, 1, (), float, seed=0), spaces.Box(0, 1, (), float)
    draws = [modern.random, legacy.rand, standard.random, seeded.sample, unseeded.sample]
    draws.append(np.random.rand)
    return lambda ob, first: [[draw() for draw in draws] for _ in first]


@PLACES
def test_generators_that_a_policy_holds_get_streams_of_their_own(options):
    def collect():
        kwargs = {"space": spaces.Box(0, 1, (6,), float)}
        with Collector(2, Echo, kwargs, seed=0, **options) as collector:
            return np.concatenate([collector.collect(policy, 3).ac for _ in range(2)])

    policy = holding_generators()
    found = collect()
    assert len(np.unique(found)) == found.size
    assert_same(collect(), found)


@needs("torch")
def test_a_torch_generator_too():
    import torch

    generator = torch.Generator().manual_seed(0)
    found = twice(lambda ob, first: torch.rand(len(first), generator=generator), **HERE)
    assert len(np.unique(found)) == found.size


class Recurrent:
    def __init__(self, from_step=0):
        self.total, self.from_step = 0, from_step

    def __call__(self, ob, first):
        self.total += int(ob[0, 0] >= self.from_step)
        return ones(ob, first)


TOTALS = np.zeros(1)


def recurrent_in_a_global(ob, first):
    TOTALS[:] += 1
    return TOTALS


def test_a_modules_global_that_the_caller_has_not_changed_is_the_workers_own():
    with Collector(1, Counter) as collector:
        actions = [collector.collect(recurrent_in_a_global, 2).ac.tolist() for _ in range(2)]
    assert actions == [[[1], [2]], [[3], [4]]]


def recurrent_in_a_closure():
    seen = []
    return lambda ob, first: seen.append(ob) or ones(ob, first)


@pytest.mark.parametrize(
    ("policy", "options"),
    [(Recurrent(), HERE), (Recurrent(), {})]
    + [(recurrent_in_a_closure(), options) for options in (HERE, {})],
)
def test_a_policy_that_changes_itself_is_refused_before_any_env_moves(policy, options):
    with Collector(1, Counter, **options) as collector:
        with pytest.raises(ValueError, match=r"changes itself.*`memory`"):
            collector.collect(policy, 3)
        assert collector.collect(ones, 1).ob[0, 0, 0] == 0


@PLACES
def test_so_is_one_that_does_so_later(options):
    with Collector(2, Counter, **options) as collector:
        with pytest.raises(ValueError, match="changes itself"):
            collector.collect(Recurrent(from_step=2), 3)
        assert collector.collect(ones, 2).episode_returns.tolist() == [5, 5]


@needs("stable_baselines3")
def test_the_scratch_values_of_an_sb3_policy_are_no_change():
    from stable_baselines3 import PPO

    network = PPO("MlpPolicy", CARTPOLE["id"], device="cpu").policy
    with Collector(2, None, CARTPOLE, **HERE) as collector:
        assert collector.collect(lambda ob, first: network.predict(ob)[0], 3).rew.sum() == 6


@needs("torch")
def test_nor_are_other_known_caches():
    import torch

    class Cached:
        def __init__(self):
            self.distribution = None
            self.table = defaultdict(lambda: np.zeros(2))
            self.sign = np.vectorize(abs, otypes=[int])

        @cached_property
        def logits(self):
            return torch.zeros(1, 3)

        def __call__(self, ob, first):
            self.distribution = torch.distributions.Categorical(logits=self.logits)
            self.table[ob[0, 0]][0] += self.learns
            return self.sign(self.distribution.sample().numpy())

    policy = Cached()
    with Collector(1, Counter, **HERE) as collector:
        policy.learns = 0
        assert len(collector.collect(policy, 3).ac) == 3
        policy.learns = 1
        with pytest.raises(ValueError, match="changes itself"):
            collector.collect(policy, 3)


def counting(ob, first, rng, memory, extras):
    memory["calls"] = memory.get("calls", 0) + 1
    extras["calls"] = np.full(len(first), memory["calls"])
    return rng.integers(10, size=len(first))


@PLACES
def test_memory_and_rng_last_and_are_in_a_checkpoint(options):
    with Collector(2, Counter, seed=0, **options) as collector:
        collector.collect(counting, 2)
        states = collector.get_state()
        expected = collector.collect(counting, 7)
    assert expected.extras["calls"].T.tolist() == [list(range(3, 10))] * 2
    with Collector(2, Counter, **options) as collector:
        collector.set_state(pickle.loads(pickle.dumps(states)))
        collector.set_state(collector.get_state())  # before any policy has opened it
        assert_same(collector.collect(counting, 7), expected)


def test_memory_is_refused_by_workers_with_other_rows():
    with Collector(2, Counter, seed=0, num_workers=2) as collector:
        collector.collect(ones, 1)
        without_memory = collector.get_state()
        collector.collect(counting, 2)
        states = collector.get_state()
    with Collector(2, Counter, **HERE) as collector:
        collector.set_state(without_memory)
        with pytest.raises(ValueError, match="num_workers=2"):
            collector.set_state(states)
        assert collector.collect(ones, 1).ob[0, :, 0].tolist() == [1, 1]


def test_a_memory_that_cannot_be_saved_is_named():
    def policy(ob, first, memory):
        memory["steps"] = (step for step in ())
        return [1]

    with Collector(1, Counter, **HERE) as collector:
        collector.collect(policy, 1)
        with pytest.raises(TypeError, match="the policy's memory cannot be pickled"):
            collector.get_state()


@PLACES
def test_rows_and_names_follow_a_replacement(options):
    def policy(ob, first, rows, names, extras):
        extras.update(rows=rows.copy(), names=list(names))
        rows[:], names[:] = -1, []  # they are its own
        return ones(ob, first)

    with Collector(3, Counter, {"length": 2}, seed=0, row_names=[*"abc"], **options) as collector:
        collector.replace(2, Counter, name="longer")
        extras = collector.collect(policy, 3).extras
    assert extras["rows"].tolist() == [[0, 1, 2]] * 3
    assert extras["names"].tolist() == [[*"abc"], [*"abc"], ["a", "b", "longer"]]


def test_a_parameter_with_a_value_of_its_own_keeps_it():
    def policy(ob, first, rng=None, names="mine", *, rows, memory, **others):
        assert (names, rows, memory, others) == ("mine", None, {}, {})
        return [rng.integers(1, 2)]

    with Collector(1, Counter, **HERE) as collector:
        assert collector.collect(partial(policy, rows=None), 1).rew.sum() == 1


@PLACES
def test_extras_keep_their_shapes_and_lose_nothing_to_a_dtype(options):
    def policy(ob, first, rows, extras):
        extras["ob"] = ob
        extras["late_float"] = [0.5 if step > 1 and rows[-1] else 1 for step in ob[:, 0]]
        return ones(ob, first)

    with Collector(2, Counter, **options) as collector:
        found = collector.collect(policy, 3)
    assert_same(found.extras["ob"], found.ob)
    assert found.extras["late_float"][:, 1].tolist() == [1, 1, 0.5]


@pytest.mark.parametrize(
    ("extras_for", "complaint"),
    [
        (lambda step, rows: {"a": 1.0}, r"extras\['a'\] has shape \(\), but needs an entry"),
        (lambda step, rows: {"a": [[0] * (step + 1)]}, r"extras\['a'\] has entries of shape"),
        (lambda step, rows: {"a": [0]} if step else {}, "the same keys"),
        (lambda step, rows: {"ab"[rows[0]]: [0]}, "the same keys"),
        (lambda step, rows: {"a": [[0] * (rows[0] + 1)]}, r"extras\['a'\] has entries of shape"),
    ],
)
def test_bad_extras(extras_for, complaint):
    def policy(ob, first, rows, extras):
        extras.update(extras_for(int(ob[0, 0]), rows))
        return [1]

    with Collector(2, Counter, num_workers=2) as collector:
        with pytest.raises((ValueError, SubprocError), match=complaint):
            collector.collect(policy, 3)
        assert collector.collect(ones, 1).extras == {}


class Scored(Counter):
    def step(self, action):
        *result, info = super().step(action)
        info = {"score": 100.5 * self.ob[0], "place": np.array([self.steps, 0], np.uint8)}
        return *result, info | ({"winner": "me"} if result[2] or result[3] else {})


@PLACES
def test_chosen_info_keys(options):
    keys = ["score", "place", "winner", "absent"]
    with Collector(2, Scored, [{"length": 2}, {"length": 3}], **options) as collector:
        infos = collector.collect(ones, 3, info_keys=keys).infos
        assert list(collector.collect(ones, 1, info_keys="score").infos) == ["score", "_score"]
    assert infos["score"].T.tolist() == [[100.5, 201, 100.5], [100.5, 201, 301.5]]
    assert (infos["place"].shape, infos["place"].dtype) == ((3, 2, 2), np.uint8)
    assert infos["winner"].T.tolist() == [[None, "me", None], [None, None, "me"]]
    assert [infos[f"_{key}"].sum() for key in keys] == [6, 6, 2, 0]


AGENT = """
    import functools
    import threading
    import numpy as np
    import settings
    from envs import Counter

    WEIGHT = 0
    LOCK = threading.Lock()
    WRITER = None
    rng = np.random.default_rng(0)

    def weight():
        with LOCK:
            return WEIGHT

    def by_global(ob, first):
        return [weight() for _ in first]

    def by_setting(ob, first):
        return [settings.table["weight"]]

    def by_local_import(ob, first):
        from settings import table
        return [table["weight"]]

    def by_default(ob, first, weights=[0]):
        return weights

    def by_attribute(ob, first):
        return [by_attribute.weight]

    class Decorator:
        def __init__(self, function):
            functools.update_wrapper(self, function)
            self.weight = 0

        def __call__(self):
            return [self.weight]

    decorated = Decorator(weight)

    @functools.singledispatch
    def dispatch(value): ...

    dispatch.register(np.ndarray, lambda value: [settings.table["weight"]])

    class Agent:
        weight = 0

        def __call__(self, ob, first):
            return [self.weight]

        def learn(self):
            WRITER.write("unused by the policy")

    def by_writer(ob, first):
        return [WRITER.fileno()]

    def by_generator(ob, first):
        return [rng.integers(10)]

    class Counting(Counter):
        def step(self, action):
            global WEIGHT
            WEIGHT += 1
            return *super().step(action)[:4], {"weight": WEIGHT}
"""


@pytest.mark.slow
def test_a_policy_in_a_module_sees_the_data_of_the_caller_and_envs_keep_theirs():
    Path("agent.py").write_text(textwrap.dedent(AGENT))
    Path("package").mkdir()
    Path("package/config.py").write_text("WEIGHT = 0")
    Path("package/act.py").write_text(
        "def policy(ob, first):\n    from .config import WEIGHT\n    return [WEIGHT]"
    )
    Path("settings.py").write_text("table = {'weight': 0}")
    code = """
        import agent, gym3lite, package.act, package.config, settings

        policies = [agent.by_global, agent.by_setting, agent.by_local_import, agent.by_default]
        policies += [agent.Agent(), lambda ob, first: [agent.WEIGHT], package.act.policy]
        policies += [agent.by_attribute, lambda ob, first: agent.decorated()]
        policies += [lambda ob, first: agent.dispatch(ob)]
        with gym3lite.Collector(2, agent.Counting, seed=0) as collector:
            agent.WRITER = open("log", "w")
            for weight in 3, 7:
                agent.WEIGHT = agent.Agent.weight = settings.table["weight"] = weight
                package.config.WEIGHT = agent.by_attribute.weight = agent.decorated.weight = weight
                agent.by_default.__defaults__[0][0] = weight
                print({int(collector.collect(policy, 2).ac.mean()) for policy in policies})
            print(collector.collect(agent.by_global, 1, info_keys=["weight"]).infos["weight"])
            calls = [collector.collect(agent.by_generator, 20).ac.T.tolist() for _ in range(2)]
            print(len({tuple(actions) for call in calls for actions in call}))
            try:
                collector.collect(agent.by_writer, 1)
            except gym3lite.SubprocError as error:
                print("agent.WRITER cannot be sent" in str(error))
    """
    assert run_script(code)[0].splitlines() == ["{3}", "{7}", "[[41 41]]", "4", "True"]


@pytest.mark.slow
def test_no_dead_copies_of_the_weights_stay_in_a_worker():
    code = """
        import gc, gym3lite, numpy as np
        from envs import Counter

        class Weights:
            def __init__(self):
                self.array = np.zeros(1000)

        weights = Weights()

        def network(ob):
            return weights.array[: len(ob)].astype(int)

        def policy(ob, first):
            return network(ob)

        def copies(env):
            return sum(type(found).__name__ == "Weights" for found in gc.get_objects())

        with gym3lite.Collector(1, Counter) as collector:
            for _ in range(30):
                collector.collect(policy, 2)
            print(collector.call_on_envs([copies]))
    """
    assert run_script(code)[0] == "[0]\n"


def test_the_generators_of_the_caller_are_left_alone():
    generator = np.random.default_rng(0)
    before = generator.bit_generator.state
    twice(lambda ob, first: generator.random(2), **HERE)
    assert generator.bit_generator.state == before


@needs("torch")
@pytest.mark.slow
def test_the_ppo_example_resumes_exactly():
    code = f"""
        import runpy, gym3lite
        from pathlib import Path

        ppo = runpy.run_path({str(TESTS.parent / "examples" / "collector_ppo.py")!r})

        def train(path, updates):
            with gym3lite.Collector(ppo["NUM_ENVS"], ppo["Positions"], seed=0) as collector:
                return ppo["train"](collector, path, updates)

        print(train(None, 3), train(Path("saved"), 1), train(Path("saved"), 3))
    """
    whole, early, resumed = run_script(code)[0].split()
    assert early != whole == resumed
