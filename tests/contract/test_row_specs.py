"""Each row is described once, and its name and masks follow from that."""

import pytest
from envs import Counter, Echo, Tally
from gymnasium import spaces
from helpers import needs

import gym3lite
from gym3lite import ConcatEnv, RowSpec, space_to_type, vectorize_gym

SMALL, LARGE = spaces.MultiDiscrete([2]), spaces.MultiDiscrete([3, 3])
SPECS = [
    RowSpec(name, space_to_type(space), space_to_type(space), index, None)
    for index, (name, space) in enumerate([("small", SMALL), ("large", LARGE)])
]


def padded(front=vectorize_gym, **options):
    kwargs = [{"space": SMALL}, {"space": LARGE}]
    options = {"use_subproc": False, **options}
    return front(2, Echo, kwargs, pad=True, row_names=["small", "large"], **options)


STACKS = {
    "in process": padded,
    "in workers": lambda: padded(use_subproc=True),
    "EnvPool": lambda: padded(gym3lite.EnvPool),
    "EnvManager": lambda: padded(gym3lite.EnvManager),
    "Collector": lambda: padded(gym3lite.Collector),
    "wrappers": lambda: gym3lite.AsynchronousWrapper(gym3lite.EpisodeStatsWrapper(padded())),
    "ConcatEnv": lambda: ConcatEnv(
        [gym3lite.FromGymEnv(Echo(space)) for space in (SMALL, LARGE)],
        pad=True,
        row_names=["small", "large"],
    ),
    "nested": lambda: vectorize_gym(1, padded, use_subproc=False),
    "adapter": lambda: gym3lite.ToGymVectorEnv(padded()),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_row_has_its_own_spaces(stack):
    env = STACKS[stack]()
    assert env.row_specs == SPECS
    assert env.row_names == ["small", "large"]
    assert env.ob_mask.tolist() == [[True, False], [True, True]]
    env.close()


def test_a_replacement_changes_the_spec():
    with padded() as env:
        env.replace(1, Echo, {"space": SMALL}, name="new")
        env.reset()
        assert env.row_specs[1] == SPECS[0]._replace(name="new", env_index=1)


def test_an_assigned_name_shows_in_the_specs():
    for env in Tally(2), gym3lite.Wrapper(Tally(2)), padded():
        env.row_names = ["a", "b"]
        assert [spec.name for spec in ConcatEnv([env]).row_specs] == ["a", "b"]


def test_names_and_masks_follow_from_assigned_specs():
    env = Tally(2)
    env.row_specs = [
        RowSpec(name, env.ob_space, gym3lite.types.discrete_scalar(choices), index)
        for index, (name, choices) in enumerate([("few", 2), ("all", 10)])
    ]
    with vectorize_gym(1, lambda: gym3lite.Wrapper(env), use_subproc=False) as batch:
        assert (batch.row_names, batch.ac_mask.sum(1).tolist()) == (["few", "all"], [2, 10])


def test_our_observation_wrappers_map_each_rows_space():
    pictures = [spaces.Dict(rgb=spaces.Box(0, 1, (size, size, 3))) for size in (4, 5)]
    env = ConcatEnv([gym3lite.FromGymEnv(Echo(space)) for space in pictures], pad=True)
    env = gym3lite.ChannelsFirstWrapper(gym3lite.ExtractDictObWrapper(env, "rgb"))
    assert [spec.ob_space.shape for spec in env.row_specs] == [(3, 4, 4), (3, 5, 5)]


@needs("pettingzoo")
def test_the_agents_of_a_game_have_one_env_index():
    from games import Arena

    with vectorize_gym(3, [Arena, Counter, Arena], pad=True, use_subproc=False) as games:
        env = ConcatEnv([gym3lite.FromGymEnv(Counter()), games], pad=True)
        assert [spec.env_index for spec in env.row_specs] == [0, 1, 1, 1, 2, 3, 3, 3]
        assert [spec.agent for spec in env.row_specs] == [None, *"abc", None, *"abc"]
