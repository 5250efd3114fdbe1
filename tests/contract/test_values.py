"""Bad values are refused by name, and sloppy ones work, on every transport."""

from decimal import Decimal
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from envs import Counter, Echo, Scripted, Tally
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same, needs, step

import gym3lite
from gym3lite import SubprocEnv, SubprocError, vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")

SPACE = spaces.Dict(
    move=spaces.Box(-1, 1, (2,)),
    keys=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 300])]),
)


@pytest.fixture(scope="module", params=["SubprocEnv", "workers", "in process", "ConcatEnv"])
def shared_echo(request, share):
    class Keeper(Echo):
        previous = None

        def step(self, action):
            *results, info = super().step(action)
            info["previous"], self.previous = self.previous, action
            return *results, info

    def two():
        return gym3lite.ConcatEnv([gym3lite.FromGymEnv(Keeper(SPACE)) for _ in range(2)])

    makers = {
        "SubprocEnv": lambda: SubprocEnv(two),
        "workers": lambda: vectorize_gym(2, Keeper, {"space": SPACE}),
        "in process": lambda: vectorize_gym(2, Keeper, {"space": SPACE}, use_subproc=False),
        "ConcatEnv": two,
    }
    return share(makers[request.param])


@pytest.fixture
def echo(shared_echo):
    """Its next step ends no episode."""
    if not shared_echo.observe()[2].all():
        shared_echo.act(EXPECTED)
    return shared_echo


def action(move=((0.5, 9), (0, -1)), pick=(1, 3), many=((1, 299), (0, 0))):
    return {"move": move, "keys": (pick, many)}


EXPECTED = action(np.float32([[0.5, 9], [0, -1]]), np.array([1, 3]), np.array([[1, 299], [0, 0]]))


def assert_arrived(env):
    for index, info in enumerate(env.get_info()):
        assert_same(info["action"], gym3lite.types.multimap(lambda x, i=index: x[i], EXPECTED))


def test_bad_actions_move_nothing(echo):
    before = echo.observe()
    for ac, complaint in [
        (action(pick=[1]), r"ac\['keys'\]\[0\] has shape \(1,\), expected \(2,\)"),
        (action(pick=1), r"has shape \(\), expected"),
        (action(pick=[[1], [1]]), r"has shape \(2, 1\)"),
        (action(move=[0, 0]), r"ac\['move'\] has shape"),
        (action(move=[[0, 0], [0]]), r"ac\['move'\] is not an array"),
        (action(move=[[0, 1e300], [0, 0]]), r"ac\['move'\] has 1e\+300"),
        (action(move=np.ones((2, 2), complex)), "complex"),
        (action(pick=[1, 2.7]), r"\[0\] has 2.7"),
        (action(pick=[1, np.nan]), r"\[0\] has nan"),
        (action(pick=[1, 0]), r"has 0 at \[1\], outside 1 to 3"),
        (action(pick=np.array([4, 1])), r"has 4 at \[0\]"),
        (action(pick=np.uint64([1, 2**64 - 1])), "cannot hold"),
        (action(pick=[1, 2**70]), "is not an array"),
        (action(pick=["1", "2"]), "is not an array"),
        (action(pick=[1, None]), "is not an array"),
        (action(many=[[2, 0], [0, 0]]), r"\[1\] has 2 at \[0, 0\], outside 0 to 1"),
        ({"move": EXPECTED["move"]}, "needs keys"),
        ({**EXPECTED, "extra": 1}, "extra"),
        ({**EXPECTED, "keys": ([1, 1],)}, "tuple of 2"),
        (None, "needs keys"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            echo.act(ac)
    assert_same(echo.observe(), before)
    echo.act(EXPECTED)
    assert_same(echo.observe()[1], EXPECTED)


def test_sloppy_actions_work(echo):
    for ac in [
        action(),
        action(pick=np.uint8([1, 3]), move=np.float64(EXPECTED["move"])),
        action(pick=[1.0, 3.0], many=np.float32([[1, 299], [0, 0]])),
        action(pick=np.array([1, 0, 3])[::2], move=np.asfortranarray(EXPECTED["move"])),
        action(pick=np.array([1, 3], ">i4"), many=np.array([[1, 299], [0, 0]], object)),
    ]:
        echo.act(ac)
        assert_arrived(echo)
    mine = gym3lite.types.multimap(np.copy, EXPECTED)
    echo.act(mine)
    gym3lite.types.multimap(lambda leaf: leaf.fill(1), mine)
    assert_arrived(echo)


@needs("torch")
def test_torch_actions_work(echo):
    import torch

    move = torch.tensor(EXPECTED["move"], requires_grad=True)
    for real in move, move.double(), move.bfloat16():
        echo.act(action(move=real, pick=torch.tensor([1, 3], dtype=torch.int16)))
        assert_arrived(echo)


def test_an_env_may_keep_its_action(echo):
    echo.act(EXPECTED)
    echo.act(action(move=[[3, 4], [5, 6]]))
    assert [info["previous"]["move"].tolist() for info in echo.get_info()] == [[0.5, 9], [0, -1]]


BYTES, REALS = spaces.Box(0, 255, (2,), np.uint8), spaces.Box(-1, 1, (2,))
TRANSPORTS = {
    "SubprocEnv": lambda kwargs: SubprocEnv(Scripted, kwargs),
    "workers": lambda kwargs: vectorize_gym(1, Scripted, kwargs),
    "in process": lambda kwargs: vectorize_gym(1, Scripted, kwargs, use_subproc=False),
}


BAD_RESULTS = [
    (REALS, {"ob": np.zeros(1, "f")}, r"ob has shape \(1,\), expected \(2,\)"),
    (spaces.Dict(a=REALS), {"ob": {"a": 0.0}, "done": True}, r"ob\['a'\] has shape \(\)"),
    (spaces.Dict(a=REALS), {"ob": {}}, r"ob needs keys \['a'\]"),
    (BYTES, {"ob": np.array([1, 256])}, "ob has 256, which uint8 cannot hold"),
    (BYTES, {"ob": [0.5, 1]}, "ob has 0.5"),
    (REALS, {"ob": [1e40, 0]}, "float32 cannot hold"),
    (REALS, {"rew": np.ones(2)}, "reward must be one number"),
    (REALS, {"rew": None}, "reward must be one number"),
]


@pytest.mark.parametrize(
    ("transport", "space", "result", "complaint"),
    [
        *(("in process", *bad) for bad in BAD_RESULTS),
        ("workers", *BAD_RESULTS[0]),  # each costs a batch, which it leaves unusable
        ("SubprocEnv", *BAD_RESULTS[-2]),
    ],
)
def test_bad_results_name_env_and_leaf(transport, space, result, complaint):
    kind = ValueError if transport == "in process" else SubprocError
    env = TRANSPORTS[transport]({"space": space, "result": result.copy})
    with env, pytest.raises(kind, match=f"^env 0.*{complaint}"):
        env.act([0])
        env.observe()


@pytest.fixture(scope="module", params=TRANSPORTS)
def scripted(request, share):
    space = spaces.Dict(real=REALS, pair=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]))
    return share(TRANSPORTS[request.param], {"space": space})


def script(env, result):
    env.call_on_envs([lambda env: setattr(env, "result", result)])


def test_sloppy_results_work(scripted):
    results = iter(
        [
            {"ob": {"real": np.float64([0.1, 5]), "pair": [True, 0.0]}, "rew": np.float16(2)},
            {"ob": {"real": [0.1, 5], "pair": np.array([1, 0]), "more": 0}, "rew": np.array([2])},
            {"ob": {"real": (0.1, 5), "pair": (1, 0)}, "rew": np.int8(2), "info": None},
            {"ob": {"real": (0.1, 5), "pair": (1, 0)}, "rew": np.array(2.0), "done": np.True_},
        ]
    )
    expected = {"real": np.float32([0.1, 5]), "pair": (np.int64(1), np.int64(0))}
    script(scripted, lambda: next(results))
    for _ in range(4):
        scripted.act([0])
        (rew,), ob, _ = scripted.observe()
        (info,) = scripted.get_info()
        assert rew == 2
        assert_same(info.get("final_ob") or gym3lite.types.multimap(lambda x: x[0], ob), expected)
    assert info["terminated"] is True


def test_info_values_keep_their_types(scripted):
    frozen = np.arange(3)
    frozen.flags.writeable = False
    info = {
        "scalars": [np.float64(0.1), np.int64(-3), np.float32(2), np.True_, 1, None],
        "arrays": [frozen, np.eye(2).T, np.zeros((0, 2)), np.array(1.5), np.array([1], ">i2")],
        "others": [np.array(["a"]), np.ma.array([1]), np.array([None]), np.zeros(9999)],
    }
    script(scripted, lambda: {"info": info})
    scripted.act([0])
    (found,) = scripted.get_info()
    for key, values in info.items():
        assert list(map(type, found[key])) == list(map(type, values))
        assert all(map(np.array_equal, found[key], values))


def test_envs_that_share_an_info_dict():
    class Sharing(gymnasium.Wrapper):
        shared = {}  # noqa: RUF012

        def step(self, action):
            self.shared["action"] = action
            return *super().step(action)[:4], self.shared

    with vectorize_gym(2, lambda: Sharing(Scripted()), use_subproc=False) as env:
        env.act([0, 1])
        assert env.get_info() == [{"action": 0}, {"action": 1}]


class Zeroing(Counter):
    def zero(self):
        self.ob[:] = 0


@pytest.mark.parametrize("use_subproc", [False, True])
@pytest.mark.parametrize("later", ["step", "reset", "method", "function"])
@pytest.mark.slow
def test_infos_outlive_what_later_happens_to_the_envs_arrays(later, use_subproc):
    length = 1 if later == "reset" else 9
    with vectorize_gym(1, Zeroing, {"length": length}, use_subproc) as env:
        env.act([3])
        if later == "method":
            env.callmethod("zero")
        elif later == "function":
            env.call_on_envs([Zeroing.zero])
        (info,) = env.get_info()
        env.act([3])
        env.observe()
        assert info["seen"][:2].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(3), 2),
        (spaces.Box(-1, 1, (1,)), np.float32([0.5])),
        (spaces.Text(5), "hello"),
        (SPACE, {"move": np.float32([0.5, 1]), "keys": (2, np.array([1, 299]))}),
    ],
)
def test_a_batch_of_one_takes_an_unbatched_action(space, action):
    with gym3lite.ConcatEnv([gym3lite.FromGymEnv(Echo(space))]) as env:
        for one in env, env.envs[0]:
            one.act(action)
            assert_same(one.get_info()[0]["action"], action)


def test_a_manager_takes_a_discrete_action_of_shape_one():
    with gym3lite.EnvManager(2, Counter, use_subproc=False) as manager:
        steps = manager.step({0: np.array([3]), 1: [4]})
        assert [step.reward for step in steps.values()] == [3, 4]
        with pytest.raises(ValueError, match="shape"):
            manager.step({0: [3, 4]})


def test_a_reward_may_be_anything_that_is_a_number():
    rewards = iter([Fraction(1, 2), Decimal("0.25"), np.array([2.0]), np.array(3), np.True_])
    with gym3lite.FromGymEnv(Scripted(result=lambda: {"rew": next(rewards)})) as env:
        assert [step(env)[0][0] for _ in range(5)] == [0.5, 0.25, 2, 3, 1]


@pytest.mark.parametrize("reward", [2**24 + 1, 0.1, 1e300])
def test_a_managers_reward_is_exact(reward):
    result = {"rew": reward, "done": True}
    with gym3lite.EnvManager(1, Scripted, {"result": result.copy}) as manager:
        timestep = manager.step({0: 0})[0]
    assert timestep.reward == timestep.info["eval_episode_return"] == reward


def rewarding(reward):
    return Scripted(result={"rew": reward}.copy)


class Lavish(Tally):
    def observe(self):
        return np.full(1, 1e300 * self.steps), *super().observe()[1:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym3lite.FromGymEnv(rewarding(1e300)),
        lambda: gym3lite.FromGymEnv(rewarding(10**400)),
        lambda: gym3lite.FromGymEnv(rewarding(np.array([-1e300]))),
        lambda: gym3lite.FromGymVectorEnv(SyncVectorEnv([lambda: rewarding(1e300)])),
        lambda: gym3lite.ConcatEnv([Lavish()]),
    ],
    ids=["float", "int", "array", "vector env", "member"],
)
def test_a_finite_reward_never_becomes_infinite(make):
    with make() as env, pytest.raises(ValueError, match="which float32 cannot hold"):
        step(env)


def test_an_infinite_reward_passes():
    assert step(gym3lite.FromGymEnv(rewarding(-np.inf)))[0].tolist() == [-np.inf]
