"""Envs can use what the script made with `multiprocessing`, or are told what to use instead."""

import mmap
import multiprocessing
import tempfile
import uuid
from multiprocessing.managers import SyncManager
from pathlib import Path

import numpy as np
import pytest
from envs import WINDOWS, Counter, Scripted
from helpers import in_worker, needs, posix, run_script

from gym3lite import vectorize_gym

CONTEXT = multiprocessing.get_context("spawn" if WINDOWS else "fork")


def test_a_block_that_envs_attach_to_outlives_the_batch():
    Path("child.py").write_text("def mark(block):\n    block.buf[2] = 3")
    code = """
        import multiprocessing, child, envs, gym3lite, helpers
        from multiprocessing.shared_memory import SharedMemory

        def mark(name, place):
            block = SharedMemory(name)
            block.buf[place] = place + 1
            return block

        def mark_in_a_child(block):
            process = multiprocessing.get_context("spawn").Process(target=child.mark, args=[block])
            process.start()
            process.join()

        first = gym3lite.vectorize_gym(1, envs.Scripted)  # from before there is any block
        block = SharedMemory(create=True, size=3)
        with first, gym3lite.vectorize_gym(1, envs.Scripted) as second:
            first.callmethod("run", [lambda: mark(block.name, 0).close()])
            second.callmethod("run", [lambda: mark(block.name, 1).close()])
            second.callmethod("run", [mark_in_a_child], [block])
            for env in first, second:
                env.callmethod("run", [helpers.end_own_resource_tracker])
        again = SharedMemory(block.name)
        print(list(again.buf[:3]))
        block.unlink()
    """
    assert run_script(code) == ("[1, 2, 3]\n", "")


@posix
def test_a_block_of_another_program_outlives_the_script():
    block = Path("/dev/shm", f"test-{uuid.uuid4().hex}")
    block.write_bytes(b"data")
    code = f"""
        import helpers
        def read():
            from multiprocessing.shared_memory import SharedMemory
            block = SharedMemory({block.name!r})
            helpers.end_own_resource_tracker()
            return bytes(block.buf)
        print(helpers.in_worker(read))
    """
    try:
        assert (run_script(code), block.exists()) == (("b'data'\n", ""), True)
    finally:
        block.unlink(missing_ok=True)


def test_an_env_may_make_and_remove_a_block():
    code = """
        import helpers
        from multiprocessing.shared_memory import SharedMemory
        def use():
            block = SharedMemory(create=True, size=1)
            SharedMemory(block.name).unlink()
            return block.name
        print(helpers.in_worker(use))
    """
    out, err = run_script(code)
    assert (Path("/dev/shm", out.strip()).exists(), err) == (False, "")


@pytest.mark.parametrize("authkey", [None, b"its own"])
def test_envs_can_use_a_managers_proxies(authkey):
    with SyncManager(authkey=authkey, ctx=CONTEXT) as manager:
        queue = manager.Queue()
        levels = manager.dict(level=3)

        def make():
            queue.put(levels["level"])
            return Scripted()

        with vectorize_gym(2, make) as env:
            env.callmethod("run", [lambda queue: queue.put(4)] * 2, [queue] * 2)
        assert [queue.get_nowait() for _ in range(4)] == [3, 3, 4, 4]


def test_envs_can_use_a_proxy_inside_a_proxy():
    with CONTEXT.Manager() as manager:
        outer = manager.list([inner := manager.list()])
        in_worker(lambda: outer[0].append(1))
        assert list(inner) == [1]


@pytest.mark.parametrize(
    "make",
    [
        CONTEXT.Queue,
        CONTEXT.SimpleQueue,
        CONTEXT.Lock,
        CONTEXT.Event,
        CONTEXT.Pipe,
        lambda: CONTEXT.Value("i"),
        lambda: CONTEXT.RawValue("i"),
        lambda: CONTEXT.RawArray("d", 3),
    ],
)
def test_what_only_a_child_can_inherit_is_refused(make):
    shared = make()
    with pytest.raises(TypeError, match=r"multiprocessing\.Manager\(\)"):
        vectorize_gym(1, lambda: shared and Counter())


def shared_tensor():
    import torch

    return torch.ones(2).share_memory_()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.frombuffer(CONTEXT.RawArray("d", 4))[1:],
        lambda: np.ndarray(2, buffer=memoryview(mmap.mmap(-1, 16))),
        lambda: np.memmap(tempfile.TemporaryFile(), mode="w+", shape=2),  # noqa: SIM115
        pytest.param(shared_tensor, marks=needs("torch")),
        pytest.param(lambda: shared_tensor().numpy(), marks=needs("torch")),
    ],
)
def test_shared_memory_is_refused_and_not_copied(make):
    shared = make()
    with pytest.raises(TypeError, match=r'shared memory .* start_method="fork"'):
        vectorize_gym(1, lambda: Counter(len(shared)))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_an_env_passes_the_scripts_functions_to_its_own_processes(method):
    code = f"""
        import dataclasses, multiprocessing, helpers
        print("the script runs once")
        SCALE, offset = 10, None

        @dataclasses.dataclass
        class Result:
            value: int

        def set_offset(value):
            global offset
            offset = value

        def work(number):
            return Result(SCALE * number + offset)

        def fan_out():
            with multiprocessing.get_context({method!r}).Pool(1, set_offset, [5]) as pool:
                return pool.map(work, [1, 2], chunksize=1) == [Result(15), Result(25)]

        print(helpers.in_worker(fan_out, timeout=20))
    """
    assert run_script(code) == ("the script runs once\nTrue\n", "")


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_lasting_pool_gets_each_new_copy_of_a_function(method):
    code = f"""
        import gc, multiprocessing, envs, gym3lite

        class Pooled(envs.Counter):
            def score(self, function):
                if not hasattr(self, "pool"):
                    self.pool = multiprocessing.get_context({method!r}).Pool(1)
                gc.collect()
                return self.pool.apply(function)

            def close(self):
                self.pool.terminate()

        def score():
            return level

        with gym3lite.vectorize_gym(1, Pooled, timeout=20) as env:
            for level in range(30):
                assert env.callmethod("score", [score]) == [level]
    """
    assert run_script(code) == ("", "")


@posix
def test_a_script_that_chooses_fork_chooses_it_for_its_envs():
    """Before Python 3.14 it was Linux's default."""
    code = """
        import multiprocessing, helpers

        def choose_again():
            multiprocessing.set_start_method("spawn")
            return multiprocessing.get_start_method()

        multiprocessing.set_start_method("fork")
        print(helpers.in_worker(lambda: multiprocessing.get_start_method()))
        print(helpers.in_worker(choose_again))
    """
    assert run_script(code) == ("fork\nspawn\n", "")


@posix
def test_the_caller_gets_its_own_classes_back_and_its_multiprocessing_is_unchanged():
    code = """
        import dataclasses, multiprocessing, helpers
        from multiprocessing.reduction import ForkingPickler

        @dataclasses.dataclass
        class Report:
            score: int

        with multiprocessing.get_context("fork").Manager() as manager:
            queue, method = manager.Queue(), Report.__init__
            helpers.in_worker(lambda: queue.put(Report(3)))
            print(queue.get() == Report(3), Report.__init__ is method)
        print("reducer_override" in vars(ForkingPickler))
    """
    assert run_script(code) == ("True True\nFalse\n", "")
