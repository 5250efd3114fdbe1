"""Each program in docs/recipes.md gives the results that it gives without gym3lite.

CI lacks some of the libraries. `tests/recipes` installs them all.
"""

import os
import pickle
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import TESTS, assert_same, needs, run_script

PAGE = (TESTS.parent / "docs/recipes.md").read_text(encoding="utf-8")
PROGRAMS = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))

COUNT_BATCHES = """
import gym3lite._engine.launch

batches = []
start = gym3lite._engine.launch.Envs.start
gym3lite._engine.launch.Envs.start = lambda *args: batches.append(None) or start(*args)
"""
SAVE = """
import pickle

with open("result.pickle", "wb") as file:
    pickle.dump((len(batches), result), file)
"""


class Recipe(NamedTuple):
    """How to test a program.

    :param original: the changes to its text that take gym3lite out
    :param check: sets `result`. It runs before the envs are closed, or else at the end.
    """

    modules: list[str]
    original: dict[str, str]
    check: str
    setup: str = ""
    is_in_ci: bool = True


GYMNASIUM_MAKE_VEC = {"gym3lite.make_vec": "gymnasium.make_vec"}
RECIPES = {
    "CleanRL's style": Recipe(
        [],
        {"gym3lite.AsyncVectorEnv": "gymnasium.vector.SyncVectorEnv"},
        """
        assert len(returns) > 20
        result = returns, obs
        """,
    ),
    "Stable-baselines3": Recipe(
        ["stable_baselines3"],
        {"gym3lite.SubprocVecEnv": "None"},
        "result = model.policy.parameters_to_vector()",
    ),
    "rl_zoo3": Recipe(
        ["rl_zoo3"],
        {"gym3lite.patch(num_workers=2)": "", '"subproc"': '"dummy"'},
        """
        from stable_baselines3 import PPO

        model = PPO.load(max(Path("logs").glob("ppo/*/CartPole-v1.zip")))
        result = model.policy.parameters_to_vector()
        """,
        """
        import sys
        from pathlib import Path

        sys.argv += ["--vec-env", "subproc", "--algo", "ppo", "--env", "CartPole-v1"]
        sys.argv += "-n 1024 --seed 0 --eval-freq 512 --eval-episodes 2".split()
        """,
        is_in_ci=False,
    ),
    "torchrl": Recipe(
        ["torchrl"],
        {"with gym3lite.patch():": "if True:"},
        """
        assert rollout["next", "truncated"].sum() == 4
        result = {str(key): value.numpy() for key, value in rollout.items(True, True)}
        """,
        is_in_ci=False,  # it takes a minute
    ),
    "tianshou": Recipe(
        ["tianshou"],
        {
            'TianshouEnvs(gym3lite.EnvManager(4, env_kwargs={"id": "CartPole-v1"}, seed=0))': (
                "DummyVectorEnv([seeded_env_fn(seed) for seed in range(4)])"
            )
        },
        """
        from tianshou.algorithm import DQN
        from tianshou.algorithm.optim import AdamOptimizerFactory
        from tianshou.trainer import OffPolicyTrainerParams

        assert collector.collect(n_episode=7).n_collected_episodes == 7
        params = OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=400,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=0.1,
            test_in_training=False,
        )
        first_steps, _ = collector.buffer.sample(0)
        DQN(policy=policy, optim=AdamOptimizerFactory()).run_training(params)
        keys = "obs", "act", "rew", "terminated", "truncated", "obs_next"
        weights = [weight.detach().numpy() for weight in net.parameters()]
        result = [first_steps[key] for key in keys], weights
        """,
        """
        import numpy as np
        import torch
        from tianshou.env import DummyVectorEnv

        np.random.seed(0)
        torch.manual_seed(0)

        def seeded_env_fn(seed):
            def make():
                env = gymnasium.make("CartPole-v1")
                env.np_random = gymnasium.utils.seeding.np_random(seed)[0]
                return env

            return make
        """,
        is_in_ci=False,
    ),
    "skrl": Recipe(
        ["skrl"],
        GYMNASIUM_MAKE_VEC,
        """
        from skrl.agents.torch.ppo import PPO
        from skrl.memories.torch import RandomMemory
        from skrl.trainers.torch import SequentialTrainer
        from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        layers = [{"name": "net", "input": "OBSERVATIONS", "layers": [16], "activations": "tanh"}]
        models = {
            "policy": gaussian_model(**spaces, network=layers, output="ACTIONS"),
            "value": deterministic_model(**spaces, network=layers, output="ONE"),
        }
        for role, model in models.items():
            model.init_state_dict(role=role)
        memory = RandomMemory(memory_size=64, num_envs=env.num_envs)
        agent = PPO(models=models, memory=memory, cfg={"rollouts": 64}, **spaces)
        options = {"timesteps": 256, "headless": True, "close_environment_at_exit": False}
        SequentialTrainer(env=env, agents=agent, cfg=options).train()
        result = [weight.detach().numpy() for weight in models["policy"].parameters()]
        """,
        """
        from skrl.utils import set_seed

        set_seed(0)
        """,
        is_in_ci=False,
    ),
    "JAX": Recipe(
        ["jax"], {**GYMNASIUM_MAKE_VEC, '"async"': '"sync"'}, "result = obs, rewards, terminated"
    ),
    "Metaworld": Recipe(
        ["metaworld"],
        {**GYMNASIUM_MAKE_VEC, ", num_workers=2": ""},
        "result = obs, rewards, infos['success']",
        is_in_ci=False,
    ),
}


def program_with_check(name):
    recipe = RECIPES[name]
    program = PROGRAMS[name]
    closing = re.search(r"^( *)envs?\.close\(\)\n\Z", program, re.MULTILINE)
    indent, end = (closing[1], closing.start()) if closing else ("    ", len(program))
    check = textwrap.indent(textwrap.dedent(recipe.check) + SAVE, indent)
    setup = "import gymnasium\n" + COUNT_BATCHES + textwrap.dedent(recipe.setup)
    return f"{setup}\n{program[:end]}{check}{program[end:]}"


def run(program):
    """The number of gym3lite's batches that it started, and its result."""
    run_script(program)
    return pickle.loads(Path("result.pickle").read_bytes())


def test_every_program_on_the_page_is_tested():
    assert list(PROGRAMS) == list(RECIPES)
    assert PAGE.count("```py") == len(RECIPES)


def recipe_case(name):
    recipe = RECIPES[name]
    is_wanted = recipe.is_in_ci or os.environ.get("ALL_RECIPES")
    mark = needs(*recipe.modules) if is_wanted else pytest.mark.skip("run tests/recipes")
    return pytest.param(name, marks=mark)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", [recipe_case(name) for name in RECIPES])
def test_recipe(name):
    program = original = program_with_check(name)
    for ours, theirs in RECIPES[name].original.items():
        assert ours in original
        original = original.replace(ours, theirs)
    batches, found = run(program)
    batches_of_original, expected = run(original)
    assert batches > batches_of_original == 0
    assert_same(found, expected)
