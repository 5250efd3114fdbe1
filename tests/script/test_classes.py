"""The script's classes keep their identity, and nothing that a worker sends changes one."""

import pytest
from helpers import START_METHODS, run_script

CLASSES = """
import dataclasses, enum, functools, envs, gym3lite
BONUS = 1

def define():
    class Event:
        level = 1
        kinds = {}
        def __init_subclass__(cls): Event.kinds[cls.__name__] = cls
        def bonus(self): return BONUS
    class Goal(Event): pass
    return Event, Goal
Event, LocalGoal = define()

class Goal(Event):
    level = 1
    def bonus(self): return BONUS

class Crash(Exception):
    level = 1

class Mode(enum.Enum):
    EASY = 1

class Game(envs.Scripted):
    def step(self, action):
        Goal.level = Event.level = Crash.level = 99
        *result, _ = super().step(action)
        return *result, {"goals": (Goal(), LocalGoal(), Mode.EASY), "function": lambda: 0}

    def crash(self):
        raise Crash

    def is_easy(self, mode, goal):
        return mode is Mode.EASY and isinstance(goal, LocalGoal)
"""
USE = """
    with gym3lite.vectorize_gym(1, Game, start_method=METHOD) as env:
        Goal.level = Event.level = Crash.level = BONUS = 2
        env.act([0])
        goal, local_goal, mode = env.get_info()[0]["goals"]
        assert (type(goal), type(local_goal), mode) == (Goal, LocalGoal, Mode.EASY)
        try:
            env.callmethod("crash")
        except gym3lite.SubprocError as error:
            assert error.remote_type is Crash
        assert env.callmethod("is_easy", [Mode.EASY], [LocalGoal()]) == [True]
    BONUS = 3
    print(Goal.level, Event.level, Crash.level, goal.bonus(), local_goal.bonus())
    print(Event.kinds["Goal"] is Goal, len(Event.__subclasses__()))
"""


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("guard", ["if True:", "if __name__ == '__main__':"])
def test_what_a_worker_sends_leaves_the_scripts_classes_alone(guard, method):
    assert run_script(f"{CLASSES}\nMETHOD = {method!r}\n{guard}{USE}") == (
        "2 2 2 3 3\nTrue 2\n",
        "",
    )


def test_a_calls_argument_changes_only_what_the_script_has_changed_in_an_envs_class():
    code = """
        import envs, gym3lite
        steps = 0

        class Game(envs.Scripted):
            level, episodes = 1, 0

            def play(self, *arguments):
                global steps
                steps += 1
                Game.episodes += 1
                return Game.level, Game.episodes, steps

        with gym3lite.vectorize_gym(1, Game) as env:
            print(*env.callmethod("play", [Game]), *env.callmethod("play", [Game]))
            Game.level = 2
            print(*env.callmethod("play", [Game]))
    """
    assert run_script(code) == ("(1, 1, 1) (1, 2, 2)\n(2, 3, 3)\n", "")


def test_the_scripts_cached_functions_and_properties_work():
    code = """
        import functools, envs, gym3lite

        @functools.lru_cache(maxsize=7)
        def fibonacci(number):
            return START if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

        class Game(envs.Scripted):
            @functools.cached_property
            def size(self):
                return fibonacci(5), fibonacci.cache_info().maxsize

        START = 10
        with gym3lite.vectorize_gym(1, Game) as env:
            print(*env.call_on_envs([lambda env: env.size]))
    """
    assert run_script(code) == ("(80, 7)\n", "")
