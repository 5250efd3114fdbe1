"""Run by test_ray.py, inside a network namespace."""

import asyncio
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import ray
from contract.test_collector import LENGTHS, assert_equals_lockstep, by_rule
from contract.test_conformance import check_complete_contract, local_batch
from contract.test_evaluate import cartpole, lean, plain_loop
from contract.test_leases import Shell, episode
from contract.test_pool import assert_pool_equals_lockstep
from contract.test_replace import SWAP, Old, Small, trace
from contract.test_simulator import check_order_repeats_and_endings
from envs import Counter, Faulty, Saving, Scripted, Unknown, count_closed, make_retro
from helpers import (
    actions,
    assert_same,
    ctrl_c,
    eventually,
    in_worker,
    is_running,
    needs,
    play,
    step,
    within,
)
from isolated_ray import add_node, two_nodes
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from script.test_worker_options import check_set_up_survives_a_restart

import gym3lite
from gym3lite import SubprocError, vectorize_gym
from gym3lite._engine.ray_placement import NodeChooser
from interop.awkward import CASES, Awkward
from interop.heavy import Heavy
from interop.slow_install import PLUGINS
from interop.test_like_gymnasium import run as run_vector_env
from interop.test_pettingzoo import arena, assert_equals_bare_games


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_RUNTIME_ENV_PLUGINS", PLUGINS)
        with two_nodes() as running:
            yield running


def node_id():
    import ray

    return ray.get_runtime_context().get_node_id()


def places(env):
    return env.callmethod("run", [node_id] * env.num)


def one_for_each_cpu():
    cpus = {one["NodeID"]: one["Resources"].get("CPU", 0) for one in ray.nodes() if one["Alive"]}
    return sorted(node for node, count in cpus.items() for _ in range(int(count)))


def test_the_contract_and_no_actor_is_left():
    with vectorize_gym(3, Counter, seed=0, backend="ray") as env:
        pids = set(env.callmethod("pid"))
        check_complete_contract(env)
    assert len(pids) == 2
    assert eventually(lambda: not any(map(is_running, pids)))


def test_padding_and_replacing():
    with vectorize_gym(2, Old, seed=0, pad=True, backend="ray") as env:
        env.replace(1, Small)
        assert trace(env, 4) == SWAP


def test_recycling_and_exceptions_give_what_they_do_in_processes():
    def run(**options):
        options |= {"restart_on": (KeyError,), "max_restarts": 1, "recycle_after": 1}
        kwargs = [{"length": 2}, {"length": 9, "fault": "raise", "when": "step", "at_step": 3}]
        with vectorize_gym(2, Faulty, kwargs, seed=0, **options) as env:
            pids = env.callmethod("pid")
            steps = [step[:3] for step in play(env, [[1, 2]] * 3)]
            return steps, env.get_info()[1]["restarted"], env.callmethod("pid")[0] != pids[0]

    found = run(backend="ray", ray_options={"num_cpus": 0.25})
    assert_same(found, run())
    assert found[2]


@needs("pettingzoo")
def test_games():
    with vectorize_gym(3, arena, seed=4, backend="ray") as env:
        assert assert_equals_bare_games(env, arena, 12, seed=4)


def test_evaluate():
    found = gym3lite.evaluate(lean, cartpole, seeds=range(5), num=2, backend="ray")
    assert_same(found[:3], plain_loop(lean, [cartpole] * 5, range(5)))


def test_trajectories_equal_local_ones():
    kwargs = {"id": "Blackjack-v1"}
    with vectorize_gym(5, None, kwargs, seed=1, backend="ray") as env:
        plan = actions(env, 40)
        assert_same(play(env, plan), play(vectorize_gym(5, None, kwargs, False, seed=1), plan))


def test_a_drop_in_equals_a_local_one():
    on_ray = partial(gym3lite.AsyncVectorEnv, backend="ray")
    found, expected = (
        run_vector_env(kind, Awkward, CASES["discrete"][1])
        for kind in (on_ray, gym3lite.AsyncVectorEnv)
    )
    assert_same(found, expected)


def test_a_subproc_env_of_several_rows():
    with gym3lite.SubprocEnv(local_batch, backend="ray") as env:
        check_complete_contract(env)


def test_pool_and_simulator():
    with gym3lite.EnvPool(5, Counter, batch_size=2, seed=1, backend="ray") as pool:
        assert_pool_equals_lockstep(pool)
    with gym3lite.BatchSimulator(Counter, backend="ray") as sim:
        sim.reset(seed=0)
        check_order_repeats_and_endings(sim)


def test_leases_outlive_a_crash():
    async def main():
        with pytest.raises(SubprocError, match="died in step"):
            await episode(pool, "sigkill")
        return await asyncio.gather(episode(pool, "look"), episode(pool, "look"))

    with gym3lite.EnvPool(1, Shell, backend="ray") as pool:
        assert asyncio.run(main()) == [(["$ look"], 1), (["$ look"], 2)]


def test_evaluate_in_chunks():
    options = {"seeds": range(5), "num": 3, "batch_size": 2, "chunk": 2, "backend": "ray"}
    found = gym3lite.evaluate(lambda ob, first: ob[:, :2].clip(1, 2), Counter, LENGTHS, **options)
    assert found.returns.tolist() == [2, 2, 4, 4, 12]


def test_a_collector_of_two_kinds_equals_lockstep():
    collector = gym3lite.Collector(5, Counter, LENGTHS, seed=3, backend="ray")
    assert_equals_lockstep(collector, Counter, LENGTHS, by_rule)


def test_the_timeout_of_a_rollout_is_per_step():
    kwargs = {"length": 99, "pause": 0.2}
    with gym3lite.BatchSimulator(Counter, kwargs, num_workers=1, backend="ray", timeout=3) as sim:
        assert sim.rollout([[1] * 20]).rew.sum() == 20


def test_actors_spread_and_take_resources(monkeypatch):
    options = {"backend": "ray", "ray_options": {"resources": {"seat": 1}}}
    with vectorize_gym(2, Scripted, **options) as env:
        assert len(set(env.callmethod("run", [node_id] * 2))) == 2
        assert eventually(lambda: ray.available_resources().get("seat") == 2)
        with pytest.raises(ValueError, match="room for 4 actors"):
            vectorize_gym(5, Scripted, num_workers=5, **options)
        monkeypatch.setattr("gym3lite._engine.ray._PLACEMENT_SECONDS", 3)
        with pytest.raises(SubprocError, match="no room"):  # the first batch has two of the seats
            vectorize_gym(3, Scripted, num_workers=3, **options)


def test_a_slow_install_counts_against_no_limit(monkeypatch):
    monkeypatch.setattr("gym3lite._engine.ray._PLACEMENT_SECONDS", 16)
    monkeypatch.setattr("gym3lite._engine.remote.IMPORT_SECONDS", 1)
    # Each limit is below the install's time, yet leaves a busy machine enough to start an actor.
    options = {"runtime_env": {"install_seconds": 17}}
    with vectorize_gym(1, Counter, backend="ray", ray_options=options, timeout=14) as env:
        step(env)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"runtime_env": {"install_seconds": 999}, "label_selector": {"a": "b"}}, "no room"),
        ({"runtime_env": {"install_seconds": 0.1}, "resources": {"seat": 1}}, "no room"),
        (
            {"runtime_env": {"install_seconds": 999, "config": {"setup_timeout_seconds": 1}}},
            "did not install its runtime_env in 1 s",
        ),
    ],
    ids=["no such node", "full nodes", "endless install"],
)
def test_the_wait_for_an_actor_with_a_runtime_env_ends(options, complaint, monkeypatch):
    monkeypatch.setattr("gym3lite._engine.ray._PLACEMENT_SECONDS", 0.4)
    all_seats = ray.util.placement_group([{"seat": 2}] * 2)
    assert all_seats.wait(30)
    with within(30), pytest.raises(SubprocError, match=complaint):
        vectorize_gym(1, Counter, backend="ray", ray_options=options)
    ray.util.remove_placement_group(all_seats)


def pretend_memory(size):
    """A worker_init, after which gym3lite takes the actor's node to have this many bytes."""

    def pretend(index):
        from gym3lite._engine import limits
        from gym3lite._process import system

        system.physical_memory = lambda: size
        limits.LEAST_BYTES_PER_WORKER = 0  # less than that is never checked

    return pretend


def test_a_node_needs_memory_only_for_its_own_envs():
    kwargs = {"ob_bytes": 2**16, "ballast": 2**17}  # 32 MiB of each, with final observations
    shrink = pretend_memory(26 << 20)
    with vectorize_gym(256, Heavy, kwargs, backend="ray", worker_init=shrink) as env:
        assert env.observe()[1].nbytes == 16 << 20
        # An actor's arrays hold only its own rows, but errors still count from the batch's first.
        with pytest.raises(gym3lite.NotSupportedError, match=r"^env 255"):
            env.reset(options=[None] * 255 + [{"refuse": True}])


def test_all_envs_on_a_node_count_against_its_memory(cluster):
    node = cluster.head_node.node_id
    one_node = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
    options = {"backend": "ray", "ray_options": one_node, "worker_init": pretend_memory(80 << 20)}
    with pytest.raises(MemoryError, match=f"node {node}: 256 envs would need"):
        vectorize_gym(256, Heavy, {"ob_bytes": 1, "ballast": 2**19}, **options)


def test_more_actors_than_the_cluster_can_hold_are_refused():
    with within(30), pytest.raises(MemoryError, match=r"20000 Ray actors would need.*num_workers"):
        vectorize_gym(20_000, Unknown, backend="ray")


def test_an_absurd_num_is_refused_at_once():
    with within(10), pytest.raises(MemoryError, match="the limit here is"):
        vectorize_gym(10**12, Counter, backend="ray")


def test_an_env_must_fit_its_node_even_after_a_restart_but_not_the_caller(tmp_path, monkeypatch):
    def shrink_once_started(index):
        if (tmp_path / "started").exists():
            shrink(index)

    shrink = pretend_memory(1500)
    monkeypatch.setattr("gym3lite._process.system.physical_memory", lambda: 1500)
    options = {"backend": "ray", "worker_init": shrink_once_started, "max_restarts": 1}
    with vectorize_gym(1, Counter, **options) as env:
        step(env)
        (tmp_path / "started").touch()
        os.kill(env.callmethod("pid")[0], signal.SIGKILL)
        with pytest.raises(MemoryError, match="on Ray node"):
            step(env)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("raise", "^env 1 raised.*KeyError"), ("os._exit", "actor was lost"), ("hang", "timed out")],
)
def test_failures(fault, complaint):
    kwargs = [{}, {"fault": fault, "when": "step"}]
    with vectorize_gym(2, Faulty, kwargs, backend="ray", timeout=3) as env:
        env.act([0, 0])
        for _ in range(2):
            with pytest.raises(SubprocError, match=complaint) as caught:
                env.observe()
            assert caught.value.env_indices == [1]


def test_close_from_another_thread_ends_a_wait_and_the_hung_actor():
    env = vectorize_gym(
        1, Faulty, {"fault": "hang", "when": "step"}, backend="ray", close_timeout=1
    )
    (pid,), links = env.callmethod("pid"), env._batch._transport.links  # they hold the actor
    with ThreadPoolExecutor(1) as threads:
        closing = threads.submit(lambda: (time.sleep(0.5), env.close()))
        with pytest.raises(RuntimeError, match="closed"):
            step(env)
    assert "did not finish close()" in str(closing.exception())
    assert links
    assert eventually(lambda: not is_running(pid))


def test_each_env_has_its_own_time_to_close(tmp_path):
    def make(seconds):
        os.chdir(tmp_path)
        return Saving(seconds)

    kwargs = [{"seconds": seconds} for seconds in (1, 1, 1, 1000, 0)]
    with pytest.raises(SubprocError, match=r"^envs 3 to 4 did not finish close"):
        vectorize_gym(5, make, kwargs, num_workers=1, backend="ray", close_timeout=2).close()
    assert count_closed() == 3


@pytest.mark.parametrize(("when", "call"), [("step", "act"), ("close", "close")])
def test_close_raises_what_went_wrong_last(when, call):
    env = vectorize_gym(2, Faulty, [{}, {"fault": "raise", "when": when}], backend="ray")
    env.act([0, 0])
    with pytest.raises(SubprocError, match=f"^env 1 raised in {call}"):
        env.close()


def test_worker_env_and_worker_init():
    check_set_up_survives_a_restart(backend="ray")


def test_the_scripts_set_up_reaches_the_actors(caplog):
    def complain():
        logging.getLogger("game").info("dividing")
        return np.ones(1) / 0

    caplog.set_level(logging.INFO, "game")
    with np.errstate(divide="raise"), pytest.raises(SubprocError, match="FloatingPointError"):
        in_worker(complain, backend="ray")
    assert caplog.messages == ["dividing"]


def test_an_interrupt_after_a_call_was_sent_does_not_repeat_it():
    class Interrupting(dict):
        def __setitem__(self, number, reference):
            if not interrupts:
                interrupts.append(number)
                ctrl_c()
            super().__setitem__(number, reference)

    interrupts = []
    with vectorize_gym(1, Counter, seed=0, backend="ray") as env:
        env._batch._transport.links[0]._references = Interrupting()
        with pytest.raises(KeyboardInterrupt):
            env.act([1])
        assert env.observe()[1][0, 1] == 1


def test_a_killed_actor_is_replaced():
    with vectorize_gym(2, Counter, seed=0, backend="ray", max_restarts=1) as env:
        before = play(env, [[1, 2]])[-1][1]
        os.kill(env.callmethod("pid")[1], signal.SIGKILL)
        _, ob, first, infos = play(env, [[1, 2]])[-1]
        assert (first.tolist(), ob[0, 1]) == ([False, True], 2)
        assert_same(infos[1]["final_ob"], before[1])


@needs("stable_retro")
def test_retro_gets_an_actor_per_env():
    with vectorize_gym(3, make_retro, backend="ray") as env:
        ob = env.observe()[1]
    assert ob.any()
    assert (ob == ob[0]).all()


def test_an_actor_goes_elsewhere_if_its_node_is_gone(monkeypatch):
    living = ray.nodes()
    gone = {**living[0], "NodeID": ray.NodeID.from_random().hex(), "Resources": {"CPU": 10**9}}
    monkeypatch.setattr(ray, "nodes", lambda: [*living, gone])  # as before Ray notices a death
    assert in_worker(node_id, backend="ray") in {node["NodeID"] for node in living}


@pytest.fixture(scope="class")
def uneven(cluster):
    """The ids of two more nodes: one with no CPUs, as a head often is, and one with two."""
    bare = add_node(cluster, num_cpus=0, num_gpus=1, resources={"desk": 1}, labels={"zone": "b"})
    big = add_node(cluster, num_cpus=2, resources={"desk": 2}, labels={"zone": "a"})
    yield bare.node_id, big.node_id
    for node in bare, big:
        cluster.remove_node(node)


class TestUnevenNodes:
    def test_first_added_and_replaced_actors_follow_the_cpus(self, uneven, monkeypatch):
        class Alone(Scripted):
            metadata = {"shares_process": False}  # noqa: RUF012

        expected = one_for_each_cpu()
        monkeypatch.setattr("gym3lite._engine.options.Placement.default_workers", lambda self: 2)
        with vectorize_gym(len(expected), Alone, backend="ray", max_restarts=1) as env:
            before = places(env)
            assert sorted(before) == expected
            os.kill(env.callmethod("run", [os.getpid] * env.num)[0], signal.SIGKILL)
            assert play(env, [[0] * env.num])[-1][2][0]
            assert places(env) == before

    def test_small_batches_go_to_different_nodes(self, uneven):
        together = [NodeChooser(ray, {}).choose() for _ in one_for_each_cpu()]
        assert sorted(claim.node for claim in together) == one_for_each_cpu()
        del together
        in_turn = {NodeChooser(ray, {}).choose().node for _ in range(100)}
        assert in_turn == set(one_for_each_cpu())

    def test_a_replacement_leaves_its_old_node_only_if_another_has_a_cpu_to_spare(self, uneven):
        _, big = uneven
        chooser = NodeChooser(ray, {})
        *first, next_to_last, last = [chooser.choose(suspect=big) for _ in one_for_each_cpu()]
        assert big not in [claim.node for claim in first]
        assert next_to_last.node == last.node == big

    def test_only_nodes_that_meet_the_options_are_chosen(self, uneven):
        def chosen(count, **options):
            chooser = NodeChooser(ray, options)
            return [claim.node for claim in [chooser.choose() for _ in range(count)]]

        bare, big = uneven
        assert chosen(4, resources={"desk": 1}) == [big, big, bare, None]
        assert chosen(1, num_gpus=1) == [bare]
        assert chosen(2, label_selector={"zone": "in(a, b)"}) == [big, big]
        assert chosen(2, label_selector={"zone": "b"}) == [bare, bare]
        assert big not in chosen(4, label_selector={"zone": "!a"})
        assert (
            chosen(1, accelerator_type="T4") == chosen(1, scheduling_strategy="DEFAULT") == [None]
        )

    @pytest.mark.filterwarnings("ignore:placement_group parameter is deprecated")
    def test_the_users_placement_group_wins(self, uneven):
        bare, _ = uneven
        group = ray.util.placement_group([{"GPU": 1}])
        with vectorize_gym(
            1, Scripted, backend="ray", ray_options={"placement_group": group}
        ) as env:
            assert places(env) == [bare]
        ray.util.remove_placement_group(group)

    def test_an_actor_goes_elsewhere_if_others_have_filled_its_node(self, uneven):
        bare, _ = uneven
        group = ray.util.placement_group([{"desk": 2}])
        assert group.wait(30)
        with vectorize_gym(
            1, Scripted, backend="ray", ray_options={"resources": {"desk": 1}}
        ) as env:
            assert places(env) == [bare]
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_a_node_is_removed(cluster, max_restarts):
    options = {"ray_options": {"num_cpus": 0.5}, "num_workers": 2, "max_restarts": max_restarts}
    if not cluster.worker_nodes:
        add_node(cluster)
    assert eventually(lambda: len(one_for_each_cpu()) == 2, 30)  # Ray is slow to notice a death
    assert eventually(lambda: ray.available_resources().get("CPU") == 2, 30)
    with vectorize_gym(2, Scripted, backend="ray", **options) as env:
        (node,) = cluster.worker_nodes
        nodes = places(env)
        lost = {row for row, place in enumerate(nodes) if place == node.node_id}  # one or both
        assert lost
        cluster.remove_node(node, allow_graceful=False)
        with within(40):
            if max_restarts:
                causes = {}
                while len(causes) < len(lost):
                    _, _, first, infos = play(env, [[0, 0]])[-1]
                    causes |= {row: infos[row]["restarted"] for row in np.flatnonzero(first)}
                assert causes.keys() == lost
                assert all("actor was lost" in cause for cause in causes.values())
            else:
                with pytest.raises(SubprocError, match=r"^env . died") as caught:
                    while True:
                        play(env, [[0, 0]])
                assert lost.issuperset(caught.value.env_indices)
