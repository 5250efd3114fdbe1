"""Each worker's global generators have streams of their own, which follow from the caller's."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from envs import SIGKILL, Noisy
from helpers import eventually, is_running, needs, run_script

from gym3lite import vectorize_gym

pytestmark = pytest.mark.usefixtures("unseeded_afterwards")


@pytest.fixture
def unseeded_afterwards():
    yield
    random.seed()
    np.random.seed()


def noise_of(env):
    return np.array(env.callmethod("noise"))


def noise(**options):
    with vectorize_gym(3, Noisy, **options) as env:
        return noise_of(env)


def are_all_different(*draws):
    return len(np.unique(draws)) == np.size(draws)


@pytest.mark.parametrize(("column", "generator"), [(0, random), (1, np.random)])
def test_a_seeded_script_repeats_and_its_own_stream_is_untouched(column, generator):
    def run(seed):
        generator.seed(seed)
        return noise()[:, column], generator.random()

    (first, next_draw), (again, _), (other, _) = run(1), run(1), run(2)
    generator.seed(1)
    assert (first.tolist(), next_draw) == (again.tolist(), generator.random())
    assert are_all_different(first, other)


def test_batches_that_are_open_together_draw_different_noise():
    random.seed(0)
    np.random.seed(0)
    with vectorize_gym(3, Noisy) as train:
        assert are_all_different(noise_of(train), noise())


def test_batches_of_an_unseeded_script_draw_different_noise():
    code = """
        import envs, gym3lite
        for _ in range(2):
            with gym3lite.vectorize_gym(1, envs.Noisy) as env:
                print(*env.callmethod("noise")[0])
    """
    assert len(set(run_script(code)[0].split())) == 4


def test_a_restarted_worker_has_new_streams_that_repeat_too():
    def run():
        np.random.seed(0)
        with vectorize_gym(1, Noisy, max_restarts=1) as env:
            before = noise_of(env)[0, 1]
            os.kill(pid := env.call_on_envs([lambda env: os.getpid()])[0], SIGKILL)
            assert eventually(lambda: not is_running(pid))
            return before, noise_of(env)[0, 1]

    first = run()
    assert first == run()
    assert are_all_different(first)


def test_worker_init_and_env_fn_may_seed():
    expected = [np.random.RandomState(seed).random() for seed in range(3)]
    assert noise(num_workers=3, worker_init=np.random.seed)[:, 1].tolist() == expected
    functions = [lambda seed=seed: np.random.seed(seed) or Noisy() for seed in range(3)]
    with vectorize_gym(3, functions) as env:
        assert noise_of(env)[:, 1].tolist() == expected


def test_a_module_that_seeds_as_it_is_imported_gives_no_two_workers_the_same_noise():
    Path("seeding.py").write_text(
        "import random, numpy, envs\n"
        "random.seed(3); numpy.random.seed(3)\n"
        "class Env(envs.Noisy): pass"
    )
    code = """
        import gym3lite, seeding
        with gym3lite.vectorize_gym(3, seeding.Env) as env:
            print(*sum(env.callmethod("noise"), ()))
    """
    out, _ = run_script(code)
    assert len(set(out.split())) == 6
    assert run_script(code)[0] == out


@needs("torch")
def test_torchs_streams_follow_from_the_callers():
    import torch

    def run(seed):
        torch.manual_seed(seed)
        with vectorize_gym(2, Noisy) as env:
            return env.call_on_envs([lambda env: torch.rand(1).item()] * 2)

    first = run(1)
    assert first == run(1)
    assert are_all_different(first, run(2))
