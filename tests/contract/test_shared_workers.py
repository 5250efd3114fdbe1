"""Envs that change the process that they share are noticed."""

import os
import random
import warnings

import numpy as np
import pytest
from envs import Counter
from helpers import case, step

import gym3lite
from gym3lite import vectorize_gym

pytestmark = pytest.mark.usefixtures("no_leaks")


def draw_from_torch():
    import torch

    torch.rand(1)


def set_variable():
    os.environ["TASK"] = os.environ.get("TASK", "") + "x"


def change_folder():
    os.mkdir("deeper")
    os.chdir("deeper")


class Meddling(Counter):
    def __init__(self, meddle, when):
        super().__init__(length=99)
        self.meddle, self.when = meddle, when
        self._meddle("build")

    def _meddle(self, when):
        if when == self.when:
            self.meddle()

    def reset(self, **kwargs):
        self._meddle("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self._meddle("late step" if self.steps == 20 else "step")
        return super().step(action)


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(one.message) for one in caught]


def run_lockstep(env_fn, kwargs, **options):
    with vectorize_gym(2, env_fn, kwargs, **{"num_workers": 1, **options}) as env:
        for _ in range(70):
            step(env)


def run_pool(env_fn, kwargs):
    with gym3lite.EnvPool(2, env_fn, kwargs, num_workers=1) as pool:
        for _ in range(70):
            pool.send([0, 0], pool.recv()[0])


def draw_from_numpy():
    np.random.rand()


def draw_from_random():
    random.random()


@pytest.mark.parametrize(
    ("meddle", "when", "name"),
    [
        (draw_from_numpy, "late step", "numpy's global generator"),
        (draw_from_random, "reset", "the global generator of `random`"),
        case(draw_from_torch, "step", "torch's global generator", modules=["torch"], name="torch"),
        (set_variable, "build", "os.environ"),
        (change_folder, "reset", "the working directory"),
    ],
)
@pytest.mark.slow
def test_one_warning_names_the_state_and_the_remedy(meddle, when, name):
    (text,) = warnings_of(lambda: run_lockstep(Meddling, {"meddle": meddle, "when": when}))
    assert text.startswith(f"envs 0 to 1 share a process, and with it {name}, so")
    assert "num_workers=2" in text


def test_a_pool_warns_too():
    (text,) = warnings_of(lambda: run_pool(Meddling, {"meddle": draw_from_numpy, "when": "step"}))
    assert "numpy's global generator" in text


class Declared(Meddling):
    metadata = {"shares_process": True}  # noqa: RUF012


@pytest.mark.parametrize(
    ("env_fn", "when", "options"),
    [
        (Meddling, "build", {}),
        (Declared, "step", {}),
        (Meddling, "step", {"num_workers": 2}),
        (Meddling, "step", {"use_subproc": False}),
    ],
)
@pytest.mark.slow
def test_no_warning_where_no_harm_is_done(env_fn, when, options):
    kwargs = {"meddle": draw_from_numpy, "when": when}
    assert warnings_of(lambda: run_lockstep(env_fn, kwargs, **options)) == []
