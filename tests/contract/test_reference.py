"""docs/api.md and the code agree, in both directions.

The page defines a name in a `py` block or in the first column of a table. The table's first heading
tells whose names they are, as in "Member of `Env`", "In `types`" or "Field of `Step`".
"""

import builtins
import inspect
import re
from operator import attrgetter
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TESTS

import gym3lite
from gym3lite import types, types_np

PAGE = (TESTS.parent / "docs/api.md").read_text(encoding="utf-8")
PROSE = re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL)
BATCHES = (TESTS.parent / "docs/batches.md").read_text(
    encoding="utf-8"
)  # has the keys of an ending
MODULES = [gym3lite, types, types_np, gym3lite.types_th, gym3lite.testing, gym3lite.wrappers]
# What a default value on the page may refer to.
DEFAULTS = {**vars(types), "NEXT_STEP": gymnasium.vector.AutoresetMode.NEXT_STEP}


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def tables(*kinds):
    """The first heading and the rows of each table whose first heading starts with one of these."""
    for table in re.findall(r"(?:^\|.*\n)+", PROSE + BATCHES, re.MULTILINE):
        heading, _, *rows = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
            for line in table.splitlines()
        )
        if heading[0].startswith(kinds):
            yield heading[0], rows


def first_column(rows):
    return [span for row in rows for span in spans(row[0])]


class Entry(NamedTuple):
    path: str  # from `gym3lite`, such as "Env.act"
    arguments: str | None  # as the page has them, or None if it has no parentheses


def entries():
    found = []
    for block in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL):
        found += re.sub(r"\n +", " ", block).splitlines()
    for heading, rows in tables("Name", "In `", "Member of"):
        prefixes = [f"{owner}." for owner in spans(heading)] or [""]
        found += [prefix + span for prefix in prefixes for span in first_column(rows)]
    return [Entry(*re.fullmatch(r"([\w.]+)(?:\((.*)\))?", text).groups()) for text in found]


ENTRIES = entries()
PATHS = {entry.path for entry in ENTRIES}
RESULTS = {
    spans(heading)[0]: rows
    for heading, rows in tables("Field of", "Result of", "Key in", "Attribute of")
}
WORKER_OPTIONS = [span for _, rows in tables("Worker option") for span in first_column(rows)]
PUBLIC = {
    f"{module.__name__}.{name}".removeprefix("gym3lite."): getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}

# No two sizes are equal, so that a wrong axis cannot pass for the right one.
SIZES = {"num": 3, "steps": 5, "episodes": 6, "ready": 2, "size": 7, "horizon": 8, "failed": 1}
SEEDS = range(9)
OB_SPACE = spaces.Dict(image=spaces.Box(0, 255, (10, 11), np.uint8), cell=spaces.Discrete(4))
AC_SPACE = spaces.Box(-1, 1, (12,), np.float16)
REWARD_SHAPES = [(), (13,)]


class TwoSteps(gymnasium.Env):
    observation_space, action_space = OB_SPACE, AC_SPACE

    def __init__(self, rew_shape=()):
        self.rew_shape, self.time = rew_shape, 0
        if rew_shape:
            self.reward_space = spaces.Box(0, 1, rew_shape)

    def ob(self):
        return {"image": np.zeros((10, 11), np.uint8), "cell": self.time}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.ob(), {}

    def step(self, action):
        self.time += 1
        rew = np.ones(self.rew_shape) if self.rew_shape else 1
        return self.ob(), rew, self.time == 2, False, {"truncated": "the env's own"}


def actions(*bshape):
    return np.zeros((*bshape, *AC_SPACE.shape))


def policy(ob, first):
    return actions(len(first))


def build(kind, *args, rew_shape=(), **options):
    return kind(*args, TwoSteps, {"rew_shape": rew_shape}, use_subproc=False, **options)


@pytest.fixture(scope="module")
def instances():
    """Of the classes that set documented attributes in their constructors."""
    kinds = gym3lite.Collector, gym3lite.EnvPool, gym3lite.EnvManager
    built = {kind.__name__: build(kind, 1) for kind in kinds}
    built["BatchSimulator"] = build(gym3lite.BatchSimulator)
    built["Env"] = gym3lite.Env(types.discrete_scalar(2), types.discrete_scalar(2), 1)
    yield built
    for instance in built.values():
        instance.close()


def test_every_public_name_is_in_the_reference():
    assert set(PUBLIC) - PATHS - set(RESULTS) == set()


def test_every_public_function_and_constructor_has_its_arguments():
    never_called = {"types.ValType", "types.ScalarType", "NotSupportedError", "SubprocTimeoutError"}
    results = {name for name, value in PUBLIC.items() if hasattr(value, "_fields")}
    with_arguments = {entry.path for entry in ENTRIES if entry.arguments is not None}
    assert set(PUBLIC) - never_called - results - with_arguments == set()


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("Env", object),
        ("Collector", object),
        ("EnvPool", object),
        ("EnvManager", object),
        ("BatchSimulator", object),
        ("Interactive", object),
        ("CachedEnvWrapper", gymnasium.Env),
        ("ObservationWrapper", gym3lite.Env),
        ("StepWatcher", gym3lite.Env),
    ],
)
def test_every_public_member_is_in_the_reference(name, base):
    members = set(dir(PUBLIC[name])) - set(dir(base))
    assert {f"{name}.{member}" for member in members if member[0] != "_"} - PATHS == set()


def test_every_name_that_the_reference_defines_is_public(instances):
    def exists(path):
        owner, _, member = path.rpartition(".")
        return path in PUBLIC or (
            owner in PUBLIC and hasattr(instances.get(owner, PUBLIC[owner]), member)
        )

    assert [path for path in sorted({*PATHS, *RESULTS}) if not exists(path)] == []


def test_the_prose_mentions_only_classes_and_calls_that_exist():
    known = {path.rpartition(".")[2] for path in {*PATHS, *PUBLIC}} | {*dir(builtins), "NEXT_STEP"}
    known |= {"policy", "env_fn", "make_env"}  # the caller's own functions
    mentions = (re.match(r"[A-Z]\w+$|\w+(?=\()", span) for span in spans(PROSE))
    assert {mention[0] for mention in mentions if mention} - known == set()


def parameters(function):
    """Those that may be given by position, in their order, and then the others by name."""
    found = [
        (one.name, one.kind, one.default)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    by_name = [one for one in found if one[1] is inspect.Parameter.KEYWORD_ONLY]
    return [one for one in found if one not in by_name], sorted(by_name)


@pytest.mark.parametrize(
    "entry", [entry for entry in ENTRIES if entry.arguments is not None], ids=attrgetter("path")
)
def test_signature(entry):
    unnamed = [option for option in WORKER_OPTIONS if option not in entry.arguments]
    options = ", ".join(unnamed if "*," in entry.arguments else ["*", *unnamed])
    arguments = entry.arguments.replace("**worker_options", options)
    documented = eval(f"lambda {arguments}: None", dict(DEFAULTS))
    assert parameters(documented) == parameters(attrgetter(entry.path)(gym3lite))


def test_the_shared_arguments_are_those_of_vectorize_gym():
    ((_, rows),) = tables("Argument")
    documented = {"num", *first_column(rows), *(one.partition("=")[0] for one in WORKER_OPTIONS)}
    assert documented == set(inspect.signature(gym3lite.vectorize_gym).parameters)


class LastStep(gym3lite.StepWatcher):
    def on_step(self, step):
        self.step = step


def real_results(rew_shape):
    """One of each result, by the name that its table has."""
    num, found = SIZES["num"], {}
    with LastStep(build(gym3lite.vectorize_gym, num, rew_shape=rew_shape)) as watcher:
        env = gym3lite.EpisodeStatsWrapper(watcher)
        env.act(actions(num))
        env.act(actions(num))
        found["Env.observe"], found["Step"] = env.observe(), watcher.step
        found["RowSpec"] = env.row_specs[0]
        found["Env.get_info"] = ending = watcher.get_info()[0]
        found["EpisodeStatsWrapper.get_info"] = {
            key: value for key, value in env.get_info()[0].items() if key not in ending
        }
    with build(gym3lite.Collector, num, rew_shape=rew_shape) as collector:
        found["Experience"] = collector.collect(policy, SIZES["steps"])
    with build(gym3lite.EnvPool, num, rew_shape=rew_shape, batch_size=SIZES["ready"]) as pool:
        found["EnvPool.recv"] = pool.recv()
    with build(gym3lite.EnvManager, num, rew_shape=rew_shape) as manager:
        found["Timestep"] = manager.step({0: actions()})[0]
    found["Evaluation"] = build(gym3lite.evaluate, policy, rew_shape=rew_shape, seeds=SEEDS)
    with build(gym3lite.BatchSimulator) as simulator:  # which takes no vector rewards
        found["BatchSimulator.reset"] = simulator.reset(seed=0)
        found["BatchStep"] = simulator.step_batch(actions(SIZES["size"]))
        found["Rollout"] = simulator.rollout(actions(SIZES["size"], SIZES["horizon"]), keep=["ob"])
        found["BatchSimulator.step"] = simulator.step(actions())
    # A real one needs a worker, which this file does not start.
    found["SubprocError"] = vars(gym3lite.SubprocError("died", (2,), 1, "Traceback", KeyError))
    return found


@pytest.fixture(scope="module", params=REWARD_SHAPES, ids=["scalar rewards", "vector rewards"])
def results(request):
    return request.param, real_results(request.param)


def test_every_result_has_a_table(results):
    named_tuples = {name for name, value in PUBLIC.items() if hasattr(value, "_fields")}
    assert set(RESULTS) == set(results[1]) | named_tuples


def fields_of(result, documented_names):
    if isinstance(result, dict):
        return result
    if hasattr(result, "_fields"):
        return result._asdict()
    return dict(zip(documented_names, result, strict=True))


def assert_fits(value, shape, kind, sizes):
    """`shape` and `kind` are as the page writes them."""
    if kind == "ob_dtype":
        assert set(value) == set(OB_SPACE)
        for key, leaf in OB_SPACE.items():
            assert_fits(value[key], shape, leaf.dtype.name, {**sizes, "ob_shape": leaf.shape})
    elif kind.startswith("list"):
        assert (type(value), (len(value),)) == (list, eval(shape, sizes))
        assert {f"list[{type(item).__name__}]" for item in value} == {kind}
    else:
        dtype = AC_SPACE.dtype.name if kind == "ac_dtype" else kind
        assert (value.shape, value.dtype.name) == (eval(shape, sizes), dtype)


@pytest.mark.parametrize("name", RESULTS)
def test_result(name, results):
    rew_shape, found = results
    sizes = {**SIZES, "seeds": SEEDS, "ac_shape": AC_SPACE.shape, "rew_shape": rew_shape}
    rows = RESULTS[name]
    names = first_column(rows)
    fields = fields_of(found[name], names)
    order = sorted if isinstance(found[name], dict) else list
    assert order(names) == order(fields)
    for field, (_, shape, kind, *meaning) in zip(names, rows, strict=True):
        value, meaning = fields[field], "".join(meaning)
        if rew_shape and "For vector rewards it is a float64 array" in meaning:
            assert_fits(value, "rew_shape", "float64", sizes)
        elif shape:
            assert_fits(value, *spans(shape), *spans(kind), sizes)
        else:
            assert type(value).__name__.replace("NoneType", "None") in spans(kind), field
