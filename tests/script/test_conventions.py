"""Workers have the names, the variables and the order that the original vectorizers give theirs."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest
from envs import Counter, Scripted
from helpers import START_METHODS, needs

import gym3lite
from gym3lite import AsyncVectorEnv, vectorize_gym

VARIABLES = ["HYDRA_FULL_ERROR", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]


class Unknown(Scripted):
    metadata = {}  # noqa: RUF012


def run_in_each(front, function, num=1, **options):
    if front == "native":
        with vectorize_gym(num, Unknown, **options) as env:
            return env.callmethod("run", [function] * num)
    vector_class = AsyncVectorEnv if front == "gymnasium" else gym3lite.SubprocVecEnv
    envs = vector_class([Unknown] * num, **options)
    try:
        return list((envs.call if front == "gymnasium" else envs.env_method)("run", function))
    finally:
        envs.close()


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize(
    ("front", "passed"),
    [("native", 1), ("gymnasium", 2), pytest.param("sb3", 4, marks=needs("stable_baselines3"))],
)
def test_only_mpis_variables_are_dropped(front, passed, method, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, "1")
    (found,) = run_in_each(front, lambda: dict(os.environ), start_method=method)
    assert [name for name in VARIABLES if name in found] == VARIABLES[:passed]
    assert set(VARIABLES) <= set(os.environ)


def identity():
    process = multiprocessing.current_process()
    return process.name, process._identity, multiprocessing.parent_process().pid


@pytest.mark.parametrize("method", START_METHODS)
def test_each_worker_is_a_child_of_multiprocessing_with_a_name_of_its_own(method, two_cores):
    found = [
        *run_in_each("native", identity, 2, start_method=method),
        *run_in_each("native", identity, 1, start_method=method),
        *run_in_each("gymnasium", identity, 4, start_method=method),
    ]
    names, numbers, parents = zip(*found, strict=True)
    assert names[0] == f"{method.title()}Process-{numbers[0][-1]}"
    assert names[3:] == tuple(f"Worker<AsyncVectorEnv>-{row}" for row in range(4))
    assert (len(set(names)), len(set(numbers)), set(parents)) == (7, 7, {os.getpid()})


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("env_class", [Counter, Unknown])
def test_async_vector_env_finishes_its_first_env_before_it_begins_another(
    env_class, method, two_cores
):
    def make(row):
        if row == 0:
            time.sleep(0.3)
            Path("unpacked").touch()
        assert Path("unpacked").exists()
        with open("built", "a") as file:
            file.write(str(row))
        return env_class()

    AsyncVectorEnv([lambda row=row: make(row) for row in range(4)], context=method).close()
    assert sorted(Path("built").read_text()) == list("0123")
