"""The thread behind leases, with no event loop, so that this also runs under Wine."""

from functools import partial

import pytest
from envs import FAULTS, Scripted

from gym3lite import EnvPool, SubprocError
from gym3lite._engine.lending import Ticket, call_env

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_an_env_is_lent_again_after_a_crash():
    def run(function):
        ticket = Ticket()
        lender.acquire(ticket)
        slot, shard = ticket.granted.result(60)
        call = partial(call_env, index=slot, name="run", args=(function,), kwargs={})
        try:
            request = pool._batch.request(shard, "run", call, is_plain=False)
            return lender.call(ticket, request).result(60)
        finally:
            lender.release(ticket)

    with EnvPool(1, Scripted) as pool:
        lender = pool._batch.lender()
        with pytest.raises(SubprocError, match="died in run"):
            run(FAULTS["sigkill"])
        assert run(lambda: 5) == 5
