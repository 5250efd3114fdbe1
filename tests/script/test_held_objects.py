"""What env_fn holds reaches a spawned worker as it is, or is refused."""

import gymnasium
import numpy as np
import pytest
from envs import Scripted
from helpers import CARTPOLE, case, needs

from gym3lite import SubprocError, vectorize_gym


@pytest.mark.parametrize(
    "view", [lambda table: table, lambda table: table[::-2, 1:], lambda table: np.asarray(table).T]
)
def test_writes_to_a_memmap_reach_its_file(view):
    table = np.memmap("table", np.int32, "w+", offset=12, shape=(4, 3))
    table[:] = np.arange(12).reshape(4, 3)
    part = view(table)
    expected = (part + 101).tolist()

    def add(env):
        env.result += 1
        return type(env.result), getattr(env.result, "filename", None)

    with vectorize_gym(1, Scripted, {"result": part}) as env:
        table += 100
        assert env.call_on_envs([add]) == [(type(part), getattr(part, "filename", None))]
    assert part.tolist() == expected


@pytest.mark.parametrize(("mode", "is_writeable"), [("r", False), ("c", True)])
def test_a_memmap_that_never_writes_keeps_its_mode_and_its_content(mode, is_writeable):
    np.arange(3.0).tofile("table")
    table = np.memmap("table", float, mode)
    if is_writeable:
        table[0] = 7
    with vectorize_gym(1, Scripted, {"result": table}) as env:
        found = env.call_on_envs([lambda env: (env.result.tolist(), env.result.flags.writeable)])
    assert found == [(table.tolist(), is_writeable)]


@pytest.mark.parametrize(
    "name",
    [
        case("Hopper-v5", modules=["mujoco"]),
        case("ale_py:ALE/Pong-v5", modules=["ale_py"]),
        case("BipedalWalker-v3", modules=["Box2D"]),
    ],
)
def test_a_built_env_that_is_unchanged_is_built_again(name):
    built = gymnasium.make(name)
    built.action_space.sample()
    with vectorize_gym(1, lambda: built) as env:
        assert env.call_on_envs([lambda env: env.unwrapped.spec.id]) == [built.spec.id]


@pytest.mark.parametrize(
    ("name", "change", "attribute"),
    [
        case("Hopper-v5", "env.model.opt.gravity[2] = -1", "model", modules=["mujoco"]),
        case("Ant-v5", "env.frame_skip = 1", "frame_skip", modules=["mujoco"]),
        case("Swimmer-v5", "env.reset(seed=1)", "_np_random", modules=["mujoco"]),
        case("ale_py:ALE/Pong-v5", "env.reset(seed=0)", "_np_random_seed", modules=["ale_py"]),
        case("BipedalWalker-v3", "env.world.gravity = 0, -1", "world", modules=["Box2D"]),
    ],
)
def test_a_built_env_whose_changes_would_be_lost_is_refused(name, change, attribute):
    built = gymnasium.make(name)
    exec(change, {"env": built.unwrapped})
    with pytest.raises(SubprocError, match=f'changed since: .*{attribute}.*start_method="fork"'):
        vectorize_gym(1, lambda: built)


@needs("mujoco")
def test_a_replacement_is_refused_too():
    built = gymnasium.make("Hopper-v5")
    built.unwrapped.frame_skip = 1
    with vectorize_gym(1, env_kwargs=CARTPOLE) as env, pytest.raises(SubprocError, match="frame_"):
        env.replace(0, lambda: built)
