"""What the script has changed in the user's own modules reaches spawned workers, or is refused."""

import importlib
import random
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from envs import Scripted
from helpers import run_script

from gym3lite import SubprocError, vectorize_gym

CONFIG = """
import dataclasses, functools, os, random, tempfile, threading, uuid
from os import environ
import numpy as np, envs

@dataclasses.dataclass
class Level:
    speed: int

EASY, HARD, MISSING = Level(1), Level(2), object()
REWARD, LEVEL, ITEMS, TABLE = 1, EASY, [MISSING], np.zeros(3)
DOUBLE = int(REWARD * 2)
OPTIONS = {"reward": 1, "level": EASY, "shape": lambda: REWARD}
LOCK, WRITER, GUARDED = threading.Lock(), None, {"lock": threading.Lock(), "reward": 1}
def own_id():
    return uuid.uuid4().hex
ID, PID, SEED = own_id(), os.getpid(), random.randrange(10**9)
RNG, RANDOM = np.random.default_rng(), random.Random()
DEVICE, DEVICES = os.environ.get("DEVICE"), [environ.get("DEVICE")]

def scaled(size=1):
    return size

def bonus(options=OPTIONS):
    return options["reward"]

class Env(envs.Scripted):
    length = 1
    class Physics:
        gravity = 10
    def score(self):
        return 1
    def evaluate(self, expression):
        return eval(expression)
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())

    def load(name, text):
        Path(f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return importlib.import_module(name)

    return load


@pytest.fixture
def config(load):
    return load("config", CONFIG)


def in_workers(config, expression, num=2, **options):
    with vectorize_gym(num, config.Env, num_workers=num, **options) as env:
        return env.callmethod("evaluate", [expression] * num)


CHANGES = {
    "REWARD = 5": "REWARD, DOUBLE",
    "NEW = 5": "NEW",
    "scaled.__defaults__ = (5,); scaled.factor = 5": "scaled(), scaled.factor",
    "Env.length = 5; Env.Physics.gravity = 5": "Env.length, Env.Physics.gravity",
    "Env.score = lambda self: REWARD": "Env().score()",
    "OPTIONS['reward'] = 5; OPTIONS['level'] = HARD": "bonus(), OPTIONS['level'] is HARD",
    "LEVEL = HARD; EASY.speed = 5": "LEVEL is HARD, EASY, HARD",
    "ITEMS.append(5); TABLE[1] = 5": "ITEMS[0] is MISSING, ITEMS[1], TABLE.tolist()",
    "LARGE = np.arange(10**6)": "int(LARGE.sum())",
    "old = own_id; own_id = functools.wraps(old)(lambda: len(old()))": "own_id()",
    "RNG = np.random.default_rng(5)": "RNG.random()",
}


def test_changes_arrive(config):
    for change in CHANGES:
        exec(change, vars(config))
    everything = f"[{', '.join(f'({expression})' for expression in CHANGES.values())}]"
    assert in_workers(config, everything) == [config.Env().evaluate(everything)] * 2


def test_a_function_in_changed_data_still_has_its_modules_globals(config):
    config.OPTIONS["reward"] = 5
    assert in_workers(config, "globals().update(REWARD=7) or OPTIONS['shape']()") == [7, 7]


def test_what_a_module_makes_for_its_process_stays_each_workers_own(config):
    expression = "ID, PID, RNG.random(), RANDOM.random()"
    columns = zip(config.Env().evaluate(expression), *in_workers(config, expression), strict=True)
    assert [len(set(column)) for column in columns] == [3] * 4


def test_such_a_value_arrives_if_the_script_assigns_it(config):
    config.SEED = 3
    config.RANDOM.seed(4_000_000_000)
    assert in_workers(config, "SEED, RANDOM.random()") == [(3, config.RANDOM.random())] * 2


def test_an_unseeded_generator_in_changed_data_gives_each_worker_its_own_stream(config):
    config.OPTIONS["noise"] = np.random.default_rng(), np.random.RandomState(), random.Random()
    assert len(np.unique(in_workers(config, "[rng.random() for rng in OPTIONS['noise']]"))) == 6


def test_worker_env_and_worker_init_have_the_last_word(config):
    def set_reward(index):
        importlib.import_module("config").REWARD += index

    config.REWARD = 5
    options = {"worker_env": lambda index: {"DEVICE": index}, "worker_init": set_reward}
    found = in_workers(config, "REWARD, DEVICE, DEVICES, environ is os.environ", **options)
    assert found == [(5, "0", ["0"], True), (6, "1", ["1"], True)]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("WRITER = threading.Lock()", "config.WRITER"),
        ("GUARDED['reward'] = 5", "config.GUARDED"),
        ("Env.length = np.frombuffer(__import__('mmap').mmap(-1, 8))", "config.Env.length"),
        ("TABLE = np.zeros(40_000_000)", "config.TABLE"),
    ],
)
def test_a_change_that_cannot_be_sent_is_refused_by_name(change, name, config):
    exec(change, vars(config))
    with pytest.raises(SubprocError, match=f'{name} is not as .*start_method="fork"'):
        vectorize_gym(1, config.Env)


def test_a_module_that_is_imported_late_is_updated_then_and_refuses_only_a_use(config):
    def read(name):
        return bool(getattr(importlib.import_module("config"), name))

    config.REWARD, config.WRITER = 0, threading.Lock()
    with vectorize_gym(1, Scripted) as env:
        assert env.callmethod("run", [lambda: "config" in sys.modules]) == [False]
        assert env.callmethod("run", [read], ["REWARD"]) == [False]
        with pytest.raises(SubprocError, match=r"config\.WRITER is not as"):
            env.callmethod("run", [read], ["WRITER"])


def test_a_registry_is_filled_once(load):
    registry = load("registry", "import envs\nNAMES = []\nclass Env(envs.Scripted): pass")
    load(
        "plugin", "import registry\nregistry.NAMES.append('plugin')\nclass Env(registry.Env): pass"
    )
    for env_fn in registry.Env, sys.modules["plugin"].Env:
        with vectorize_gym(1, env_fn) as env:
            assert env.callmethod("run", [lambda: registry.NAMES]) == [["plugin"]]


@pytest.mark.parametrize("num", [1, 2])
@pytest.mark.parametrize("guard", ["if True:", "if __name__ == '__main__':"])
def test_a_change_at_the_top_of_the_script_is_made_once(guard, num):
    Path("config.py").write_text(CONFIG)
    code = f"""
        import config, gym3lite
        config.REWARD += 1
        config.Env.length += 1
        {guard}
            config.Env.length += 1
            with gym3lite.vectorize_gym({num}, config.Env) as env:
                print(*set(env.callmethod("evaluate", ["REWARD, Env.length"] * {num})))
    """
    assert run_script(code) == ("(2, 3)\n", "")


def test_large_data_is_read_only_if_some_code_names_its_module(load):
    text = """
        class Table(list):
            def __reduce_ex__(self, protocol):
                open(__name__ + ".read", "w").close()
                return list, (self[:],)
        ROWS = [bytes(100_000), Table()]
    """
    for name in "levels", "replay":
        load(name, text)
    game = load("game", "import envs\ndef make():\n    import levels\n    return envs.Counter()")
    vectorize_gym(1, game.make).close()
    assert [path.stem for path in Path().glob("*.read")] == ["levels"]
