"""gym3lite.AsyncVectorEnv and make_vec, give what gymnasium's give."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import assert_same, needs, slow

import gym3lite
from gym3lite import AsyncVectorEnv
from interop.awkward import BOX, CASES, PAIR, Awkward, make

pytestmark = pytest.mark.usefixtures("two_cores")

GYM_CASES = {
    **CASES,
    "dict": (
        {"action_space": gymnasium.spaces.Dict(steer=BOX, gas=BOX)},
        [dict.fromkeys(["steer", "gas"], np.ones((3, 2), np.float32))],
    ),
    "tuple": ({"action_space": PAIR}, [(np.arange(3), np.ones((3, 1), one)) for one in "fd"]),
}


def run(kind, env_fn, plan, **options):
    """All that the vector env returns, and each call that its envs get."""
    with closing(kind([env_fn] * 3, **options)) as envs:
        envs.set_attr("note", [[1], [2], [3]])
        seen = [envs.metadata, envs.render_mode, envs.action_space, envs.observation_space]
        seen.append(envs.reset(seed=1))
        for step in range(14):
            seen.append(envs.step(plan[step % len(plan)]))
            if step == 6:
                mask = np.array([True, False, True])
                seen += [envs.reset(seed=[4, 5, None], options={"reset_mask": mask}), envs.render()]
        seen.append(envs.reset(options={"a": 1}))
        return [*seen, envs.get_attr("note"), envs.np_random_seed, envs.call("log")]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["box", *(slow(name) for name in GYM_CASES if name != "box")])
def test_equals_the_original(name, mode):
    kwargs, plan = GYM_CASES[name]
    play = partial(run, env_fn=partial(make, **kwargs), plan=plan, autoreset_mode=mode)
    assert_same(play(AsyncVectorEnv), play(gymnasium.vector.AsyncVectorEnv))


@pytest.mark.slow
def test_equals_the_original_on_each_protocol(protocol):
    play = partial(run, env_fn=Awkward, plan=CASES["discrete"][1])
    assert_same(play(AsyncVectorEnv), play(gymnasium.vector.AsyncVectorEnv))


@pytest.mark.slow
def test_vector_rewards():
    env_fn = partial(Awkward, reward_size=2)
    play = partial(run, env_fn=env_fn, plan=[np.arange(3)], autoreset_mode="SameStep")
    assert_same(play(AsyncVectorEnv), play(gymnasium.vector.AsyncVectorEnv))
    for seed in [0, 0, 0], [0, 1, 2]:  # all rows reset in one step, or only some
        with closing(AsyncVectorEnv([env_fn] * 3)) as envs:
            envs.reset(seed=seed)
            assert {envs.step(np.arange(3))[1].shape for _ in range(9)} == {(3, 2)}


def test_make_vec():
    wrappers = [gymnasium.wrappers.NormalizeObservation]
    arguments = {"num_envs": 3, "wrappers": wrappers, "g": 2.0, "max_episode_steps": 4}
    arguments["vector_kwargs"] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    theirs = gymnasium.make_vec("Pendulum-v1", vectorization_mode="async", **arguments)
    ours = gym3lite.make_vec("Pendulum-v1", **arguments)
    again = gym3lite.make_vec(ours.spec)
    assert ours.spec == theirs.spec
    assert repr(ours) == repr(theirs)
    seen = []
    for envs in ours, again, theirs:
        assert isinstance(envs, AsyncVectorEnv) == (envs is not theirs)
        with closing(envs):
            seen.append([envs.reset(seed=0), *(envs.step(np.ones((3, 1)) / 3) for _ in range(9))])
    assert_same(seen[:2], [seen[2]] * 2)


def test_make_vec_leaves_other_modes_and_bad_ids_to_gymnasium():
    for mode in "sync", "vector_entry_point":
        kinds = [type(one.make_vec("CartPole-v1", 2, mode)) for one in (gym3lite, gymnasium)]
        assert kinds[0] is kinds[1]
    with pytest.raises(gymnasium.error.NameNotFound):
        gym3lite.make_vec("CartPol-v1")


@needs("mo_gymnasium")
def test_mo_gymnasiums_episode_statistics():
    import mo_gymnasium
    from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics, MOSyncVectorEnv

    def statistics(kind):
        envs = kind([partial(mo_gymnasium.make, "deep-sea-treasure-v0")] * 2)
        with closing(MORecordEpisodeStatistics(envs, gamma=0.9)) as recorded:
            recorded.reset(seed=0)
            infos = [recorded.step(np.array([1, action]))[4] for action in (3, 1, 1, 1, 1)]
        episodes = [info["episode"] for info in infos if "episode" in info]
        assert episodes
        return envs.reward_space, [(info["r"], info["dr"], info["l"]) for info in episodes]

    assert_same(statistics(AsyncVectorEnv), statistics(MOSyncVectorEnv))


@needs("mo_gymnasium")
def test_there_is_no_reward_space_where_rewards_are_numbers():
    import mo_gymnasium

    def scalarised():
        return mo_gymnasium.wrappers.LinearReward(mo_gymnasium.make("deep-sea-treasure-v0"))

    for env_fn in scalarised, partial(gymnasium.make, "CartPole-v1"):
        with closing(AsyncVectorEnv([env_fn], use_subproc=False)) as envs:
            assert not hasattr(envs, "reward_space")
