"""Each protocol that the other tests force is the one that runs."""

from unittest import mock

import protocols
from envs import Counter
from helpers import step

from gym3lite import vectorize_gym
from gym3lite._engine.process import ring
from gym3lite._engine.protocol import RECALL, STEP

STEPS = 21


def test_the_forced_protocol_is_used(protocol):
    with (
        vectorize_gym(1, Counter, seed=0) as env,
        mock.patch.object(
            ring.MessageRing, "put", autospec=True, side_effect=ring.MessageRing.put
        ) as put,
    ):
        for _ in range(STEPS):
            step(env)
        assert env.observe()[1][0, 1] == STEPS
    codes = [call.args[2] for call in put.call_args_list]
    if protocol is protocols.switching:
        assert 0 < codes.count(STEP) < STEPS
    elif protocol is protocols.only_fast_steps:
        assert codes == []
    else:
        assert codes == [RECALL if protocol is protocols.recalled_steps else STEP] * STEPS
