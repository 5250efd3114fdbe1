import protocols
import pytest
from envs import Faulty
from helpers import slow

import gym3lite


@pytest.fixture(params=["fast_steps", *map(slow, ["messages", "portable", "SubprocEnv"])])
def make(request, monkeypatch):
    """Builds a batch whose last env gets `kwargs`, and shares its worker with another."""
    alone = request.param == "SubprocEnv"
    if not alone:
        getattr(protocols, request.param)(monkeypatch)

    def build(env_fn=Faulty, kwargs=None, **options):
        if alone:
            return gym3lite.SubprocEnv(
                lambda: gym3lite.FromGymEnv(env_fn(**kwargs or {})), **options
            )
        return gym3lite.vectorize_gym(3, env_fn, [None, None, kwargs], num_workers=2, **options)

    build.last = 0 if alone else 2
    return build
