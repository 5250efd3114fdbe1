"""Each protocol that the other tests force is the one that runs."""

from unittest import mock

import gymnasium
import protocols
import pytest
from envs import Counter
from helpers import step

from gym3lite import vectorize_gym
from gym3lite._engine.protocol import RECALL, STEP, WITH_INFOS
from gym3lite._process import control, fast_stepper

STEPS = 21


def with_text():
    """An env_fn that a worker can load without importing this file, and so pytest."""
    space = gymnasium.spaces.Tuple([Counter.observation_space, gymnasium.spaces.Text(9)])
    wrapper = gymnasium.wrappers.TransformObservation
    return lambda: wrapper(Counter(), lambda ob: (ob, str(ob[1])), space)


@pytest.mark.parametrize(
    ("protocol", "env_fn", "max_restarts"),
    [
        (protocols.only_fast_steps, Counter, 0),
        *((force, with_text(), 1) for force in protocols.ALL),
    ],
    indirect=["protocol"],
)
def test_the_forced_protocol_is_used(protocol, env_fn, max_restarts, monkeypatch):
    monkeypatch.setattr(fast_stepper, "_REPORT_SECONDS", 30)
    with (
        vectorize_gym(1, env_fn, seed=0, max_restarts=max_restarts) as env,
        mock.patch.object(
            control.MessageRing, "put", autospec=True, side_effect=control.MessageRing.put
        ) as put,
    ):
        for _ in range(STEPS):
            step(env)
        ob = env.observe()[1]
    assert float(ob[0, 1] if env_fn is Counter else ob[1][0]) == STEPS
    codes = [call.args[2] & ~WITH_INFOS for call in put.call_args_list]
    expected = {protocols.recalled_steps: [RECALL], protocols.messages: [STEP]}
    assert codes == expected.get(protocol, []) * STEPS
