import os
from pathlib import Path

import pytest
from envs import Faulty

import gym3lite
from gym3lite import SubprocEnv, vectorize_gym
from gym3lite._engine import system


def force_portable_path(monkeypatch):
    """As on an ARM Mac: no memfd, no /proc, no affinity, and no order among stores."""
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(system, "_PROC", Path("/nowhere"))
    monkeypatch.setattr(system, "ORDERED_MEMORY", False)


@pytest.fixture(params=["SubprocEnv", "vectorize_gym", "portable"])
def make(request, monkeypatch):
    """Builds a batch whose last env gets `kwargs`, and shares its worker with another."""
    if request.param == "portable":
        force_portable_path(monkeypatch)

    def build(env_fn=Faulty, kwargs=None, **options):
        if request.param == "SubprocEnv":
            return SubprocEnv(lambda: gym3lite.FromGymEnv(env_fn(**kwargs or {})), **options)
        return vectorize_gym(3, env_fn, [None, None, kwargs], num_workers=2, **options)

    build.last = 0 if request.param == "SubprocEnv" else 2
    return build
