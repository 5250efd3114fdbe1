"""Ids and integrations that the script has registered are found in its workers."""

import shutil
from pathlib import Path

import gymnasium
import pytest
from envs import Counter
from helpers import in_worker, needs, run_script

from gym3lite import SubprocError, vectorize_gym


def test_an_entry_point_may_name_the_script():
    code = """
        import gymnasium, envs, gym3lite
        class Mine(envs.Counter): pass
        gymnasium.register("Mine-v0", "__main__:Mine", kwargs=dict(length=3))
        for given in [None, dict(id="Mine-v0")], [lambda: gymnasium.make("Mine-v0")]:
            with gym3lite.vectorize_gym(1, *given) as env:
                print(env.call_on_envs([lambda env: env.unwrapped.length]))
    """
    assert run_script(code)[0] == "[3]\n[3]\n"


def test_a_registered_older_version_of_a_known_id_reaches_workers(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Acrobot-v0", Counter)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with vectorize_gym(1, lambda: gymnasium.make("Acrobot-v0")) as env:
        assert env.callmethod("add", [1]) == [1]
    with pytest.raises(SubprocError, match="NameNotFound"):
        vectorize_gym(1, lambda: gymnasium.make("Nowhere-v0"))


@needs("ale_py")
def test_ids_that_an_import_registered_are_not_said_to_be_overridden():
    code = """
        import ale_py, gymnasium, gym3lite
        gym3lite.vectorize_gym(1, lambda: gymnasium.make("ALE/Pong-v5")).close()
    """
    assert "Overriding" not in run_script(code)[1]


def test_gymnasiums_log_level_reaches_workers(monkeypatch):
    monkeypatch.setattr(gymnasium.logger, "min_level", 40)
    assert in_worker(lambda: gymnasium.logger.min_level) == 40


@needs("gym")
def test_old_gyms_registry_reaches_workers():
    code = """
        import gym, gym3lite

        class Mine(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(9)
            def __init__(self, start):
                self.start = start
            def reset(self):
                return self.start

        def make(name):
            import gym
            return gym.make(name)

        gym.register("Mine-v0", entry_point=Mine, kwargs=dict(start=4))
        gym.register("CartPole-v1", entry_point=Mine, kwargs=dict(start=7))
        kwargs = [dict(name="Mine-v0"), dict(name="CartPole-v1")]
        with gym3lite.vectorize_gym(2, make, kwargs, num_workers=2) as env:
            print(env.observe()[1])
    """
    assert run_script(code)[0] == "[4 7]\n"


@needs("stable_retro")
@pytest.mark.parametrize(
    ("add", "kind"),
    [
        ("Integrations.add_custom_path", "stable_retro.data.Integrations.ALL"),
        ("add_custom_integration", "stable_retro.data.Integrations.DEFAULT"),
    ],
)
def test_a_custom_retro_integration_reaches_workers(add, kind):
    import stable_retro

    shutil.copytree(
        Path(stable_retro.data.path(), "stable/Airstriker-Genesis-v0"), "own/Mine-Genesis"
    )
    code = f"""
        import os, stable_retro, gym3lite, helpers

        def make():
            import stable_retro
            kind = {kind}
            return stable_retro.make("Mine-Genesis", inttype=kind, render_mode=None)

        stable_retro.data.{add}(os.path.abspath("own"))
        with gym3lite.vectorize_gym(2, make) as env:
            print(env.observe()[1].shape)
        print(helpers.in_worker(lambda: "stable_retro" in __import__("sys").modules))
    """
    assert run_script(code)[0] == "(2, 224, 320, 3)\nFalse\n"
