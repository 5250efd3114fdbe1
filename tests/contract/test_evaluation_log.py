"""An evaluation resumes from its own log, and from no other."""

import json
import os
import plistlib
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import partial, update_wrapper
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from envs import Counter
from helpers import KILLED_CODE, TESTS, assert_same, needs, posix, run_script

from gym3lite import evaluate

pytestmark = pytest.mark.usefixtures("no_leaks")
LOG = Path("log.jsonl")


def weighted(weights, ob, first):
    return (ob[:, 2] * weights[0]).astype(int)


def play(**changes):
    policy = partial(weighted, np.array([9.0]))
    given = {"policy": policy, "env_fn": Counter, "seeds": range(4), "log": LOG}
    return evaluate(**{**given, "num": 1, "use_subproc": False, **changes})


def episodes():
    return [json.loads(line)["episode"] for line in LOG.read_text().splitlines()]


@pytest.mark.slow
def test_a_killed_run_resumes_in_a_new_process():
    code = """
        import os, sys, gym3lite, numpy as np
        from envs import Counter, SIGKILL
        from pathlib import Path

        WEIGHTS = {"gain": np.array([9.0]), "tags": {"a", "b", "c"}}

        def policy(ob, first, memory):
            memory["episodes"] = memory.get("episodes", 0) + first.sum()
            if memory["episodes"] == 4:
                os.kill(os.getpid(), SIGKILL)
            return (ob[:, 2] * WEIGHTS["gain"]).astype(int)

        result = gym3lite.evaluate(policy, Counter, seeds=range(6), num=1, log="log.jsonl")
        print(result.returns.tolist())
    """
    run_script(code, returncode=KILLED_CODE)
    assert episodes() == [0, 1, 2]
    out, _ = run_script(code)
    assert out == f"{play(seeds=range(6), log=None).returns.tolist()}\n"
    assert episodes() == list(range(6))


def test_a_log_that_is_cut_anywhere_gives_the_same_result():
    expected = play()
    whole = LOG.read_bytes()
    first_line = whole.index(b"\n")
    for size in 0, 1, 30, *range(first_line - 1, first_line + 3), len(whole) - 1, len(whole):
        LOG.write_bytes(whole[:size])
        assert_same(play(), expected)
        assert LOG.read_bytes() == whole


def test_a_finished_evaluation_builds_no_env_and_its_log_may_have_been_through_an_editor():
    expected = play(log_key="mine")
    LOG.write_bytes(b"\xef\xbb\xbf" + LOG.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert_same(play(env_fn=pytest.fail, log_key="mine"), expected)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"seeds": range(5)}, "episodes=4, not 5"),
        ({"seeds": [0, 1, 2, 4]}, "episode 3 has the seed 3"),
        ({"chunk": 2}, "chunk=None, not 2"),
        ({"policy": partial(weighted, np.array([8.0]))}, "policy, envs or options"),
        ({"policy": lambda ob, first: [1]}, "policy, envs or options"),
        ({"env_kwargs": {"length": 4}}, "policy, envs or options"),
        ({"options": {"start": 1}}, "policy, envs or options"),
        ({"row_names": "other"}, "policy, envs or options"),
        ({"log_key": "other"}, "policy, envs or options"),
    ],
)
def test_the_log_of_another_evaluation_is_refused_and_left_alone(changes, complaint):
    play()
    with LOG.open("ab") as file:
        file.write(b'{"gym3')
    before = LOG.read_bytes()
    with pytest.raises(ValueError, match=complaint):
        play(**changes)
    assert LOG.read_bytes() == before


def test_the_refusal_tells_how_to_go_on():
    expected = play()
    with pytest.raises(ValueError, match="log_key=") as caught:
        play(policy=pytest.fail)
    assert_same(play(policy=pytest.fail, log_key=str(caught.value).split("'")[-2]), expected)


@needs("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_weights_in_a_torch_module_are_another_policy(dtype):
    import torch

    network = torch.nn.Linear(3, 10, dtype=getattr(torch, dtype)).eval()

    def policy(ob, first):
        return network.eval()(torch.as_tensor(ob).to(network.bias.dtype)).argmax(1)

    assert_same(play(policy=policy), play(policy=policy))
    network.bias.data[0] += 1
    with pytest.raises(ValueError, match="policy"):
        play(policy=policy)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"my notes", "not JSON"),
        (b"\x80\x04", "not JSON"),
        (b'{"loss": 1}\n', "not from evaluate"),
        (b'{"gym3lite_evaluation": 2}\n', "later release"),
        (b'{"gym3lite_evaluation": 1}\n', "damaged"),
        (b'{"gym3lite_evaluation": 1, \n\n', "not JSON"),
    ],
)
def test_other_files_are_refused_and_left_alone(content, complaint):
    LOG.write_bytes(content)
    with pytest.raises(ValueError, match=complaint):
        play()
    assert LOG.read_bytes() == content


def test_odd_infos_and_names_stay_data():
    class Odd(Counter):
        def step(self, action):
            info = {"nan": np.nan, 3: (np.int8(1), None), "empty": np.zeros((0, 2)), "kind": os}
            return *super().step(action)[:4], info

    given = {"env_fn": Odd, "row_names": 'a\n"é\u2028', "log_key": "odd"}
    names = play(**given).names
    found = play(**given)
    assert found.names == names and np.isnan(found.infos[0].pop("nan"))
    assert_same(found.infos[0], {"3": [1, None], "empty": np.zeros((0, 2)), "kind": repr(os)})


def test_a_stored_log_still_opens():
    """It holds the first two of four episodes."""
    shutil.copy(TESTS / "fixtures" / "evaluation-v1.jsonl", LOG)
    assert_same(play(log_key="fixture"), play(log=None))
    assert LOG.read_bytes().startswith((TESTS / "fixtures" / "evaluation-v1.jsonl").read_bytes())
    assert episodes() == [0, 1, 2, 3]


def is_refused(first, second):
    """Whether the log of the first arguments is refused for the second."""
    LOG.unlink(missing_ok=True)
    play(**first)
    try:
        play(**second)
    except ValueError as error:
        return "policy, envs or options" in str(error)
    return False


def with_unset_cell(gain):
    def policy(ob, first):
        return [gain if len(ob) else unset]

    return policy
    unset = 0


@pytest.mark.parametrize(
    "policy_for",
    [with_unset_cell, lambda gain: update_wrapper(partial(weighted, [gain]), weighted)],
)
def test_weights_are_found_wherever_they_are(policy_for):
    assert is_refused({"policy": policy_for(1)}, {"policy": policy_for(2)})
    assert not is_refused({"policy": policy_for(1)}, {"policy": policy_for(1)})


@posix
def test_weights_in_a_mapped_file():
    np.save("weights", [1.0])
    policy = partial(weighted, np.load("weights.npy", mmap_mode="r"))
    play(policy=policy)
    np.load("weights.npy", mmap_mode="r+")[0] = 2
    with pytest.raises(ValueError, match="policy"):
        play(policy=policy)


def test_an_id_stands_for_its_spec_and_a_class_for_its_module(monkeypatch):
    def register(steps):
        spec = gymnasium.envs.registration.EnvSpec("Limited-v0", Counter, max_episode_steps=steps)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    register(2)
    play(env_fn=None, env_kwargs={"id": "Limited-v0"})
    register(3)
    with pytest.raises(ValueError, match="envs"):
        play(env_fn=None, env_kwargs={"id": "Limited-v0"})
    namesakes = [partial(lambda function: Counter(), module.dumps) for module in (json, plistlib)]
    assert is_refused(*({"env_fn": make} for make in namesakes))


def test_a_module_that_the_policy_imports_counts_before_its_first_import(monkeypatch):
    def policy(ob, first):
        from late_helper import ACTION

        return [ACTION]

    monkeypatch.syspath_prepend(Path.cwd())
    Path("late_helper.py").write_text("ACTION = 1")
    try:
        assert not is_refused({"policy": policy}, {"policy": policy})
        del sys.modules["late_helper"]
        Path("late_helper.py").write_text("ACTION = 2  # another size, so it is compiled anew")
        with pytest.raises(ValueError, match="policy"):
            play(policy=policy)
    finally:
        del sys.modules["late_helper"]


def test_what_cannot_be_looked_into_needs_a_key():
    with closing(sqlite3.connect(":memory:")) as database:

        def policy(ob, first):
            return database.execute("select 1").fetchone()

        with pytest.raises(ValueError, match=r"cannot see into the Connection.*log_key"):
            play(policy=policy)
        assert play(policy=policy, log_key="one").returns.tolist() == [5] * 4


@needs("stable_baselines3")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_scripts_modes_distributions_and_sb3_models():
    import torch
    from stable_baselines3 import PPO

    def holding(value):
        return {"policy": partial(lambda value, ob, first: [1], value)}

    def traced(seed):
        torch.manual_seed(seed)
        return holding(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)))

    def model(seed):
        return holding(PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu"))

    for make in traced, model:
        assert is_refused(make(0), make(1)) and not is_refused(make(0), make(0))
    used = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    used.predict(np.zeros(4))
    assert not is_refused(model(0), holding(used))
    assert is_refused(holding(torch.nn.Dropout()), holding(torch.nn.Dropout().eval()))
    assert is_refused(*(holding(torch.distributions.Bernoulli(chance)) for chance in (0.1, 0.9)))
