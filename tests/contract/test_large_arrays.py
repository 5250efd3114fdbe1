"""A large array reaches the workers once, and each env has its own copy of it in effect."""

import contextlib
import gc
import os
import pickle
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import protocols
import pytest
from envs import SIGKILL, WINDOWS
from helpers import (
    eventually,
    in_worker,
    is_running,
    posix,
    run_script,
)

import gym3lite
from contract.worker_envs import Holder
from gym3lite import AsyncVectorEnv, vectorize_gym
from gym3lite._process import system

pytestmark = pytest.mark.usefixtures("no_leaks")

MB = 1 << 20


def held_bytes():
    """In the unnamed files that this process has open."""
    if WINDOWS:
        files = [one for one in gc.get_objects() if type(one) is system.File and not one.closed]
        return sum(map(system.size_of, files))
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(
        path.stat().st_blocks * 512 for path in paths if "memfd:gym3lite" in os.readlink(path)
    )


@pytest.fixture(scope="module")
def shared_holders(share):
    return share(vectorize_gym, 4, Holder, num_workers=2)


@pytest.fixture
def holders(shared_holders, no_leaks):
    yield shared_holders
    shared_holders.callmethod("hold", [None] * 4)  # Windows keeps the file of a mapped array


def test_a_drop_ins_call_gives_each_env_its_own_array():
    with contextlib.closing(gym3lite.AsyncVectorEnv([Holder] * 2, num_workers=1)) as envs:
        envs.call("hold", np.ones(MB))
        assert envs.call("mark", 1) == ([2, 1], [2, 1])
        assert len(set(envs.call("source"))) == 1


def check_each_env_has_its_own(env, data):
    data[1] = 9  # too late to be seen
    marks = [lambda env, row=row: env.mark(row) for row in range(4)]
    assert env.call_on_envs(marks) == [[1 + row, 1] for row in range(4)]
    assert data[0] == 1
    if len(data) == MB:
        ((inode, access),) = set(env.call_on_envs([Holder.source] * 4))
        assert (inode > 0, access) == (True, "rw-p")


def test_an_array_in_a_closure_or_in_kwargs_is_each_envs_own_and_is_kept_only_once():
    enclosed, passed = ([np.ones(2), np.ones(MB)] for _ in range(2))
    env_fns = [lambda arrays, ballast, row=row: Holder(kept=enclosed + arrays) for row in range(4)]
    ballast, before = b"x" * 2 * MB, held_bytes()
    kwargs = [{"arrays": [data[:] for data in passed], "ballast": ballast} for _ in range(4)]
    with vectorize_gym(4, env_fns, kwargs, num_workers=2) as env:
        assert held_bytes() - before < 17 * MB  # the two large ones, for set_state after a swap
        for index, data in enumerate(enclosed + passed):
            env.call_on_envs([lambda env, index=index: env.hold(env.kept[index])] * 4)
            check_each_env_has_its_own(env, data)


@pytest.mark.parametrize(
    "give",
    [
        lambda env, data: env.callmethod("hold", [data] * 4),
        lambda env, data: env.call_on_envs([lambda env: env.hold(data)] * 4),
    ],
    ids=["callmethod", "call_on_envs"],
)
@pytest.mark.parametrize("size", [2, MB])
def test_an_array_in_a_call_is_each_envs_own(holders, give, size):
    data, before = np.ones(size), held_bytes()
    give(holders, data)
    check_each_env_has_its_own(holders, data)
    assert held_bytes() - before < MB


@posix
def test_a_python_built_without_memfd_create_still_keeps_its_files_in_memory():
    code = """
        import os
        vars(os).pop("memfd_create", None)
        from gym3lite._process import system
        with system.anonymous_file() as file:
            print(os.readlink(f"/proc/self/fd/{file.fileno()}"), os.get_inheritable(file.fileno()))
    """
    assert run_script(code)[0] == "/memfd:gym3lite (deleted) False\n"


def test_a_drop_ins_recipes_are_kept_until_the_last_restart():
    data, before = np.ones(MB), held_bytes()
    env_fns = [lambda row=row: Holder(data) for row in range(4)]
    with closing(AsyncVectorEnv(env_fns, context="spawn", num_workers=1, max_restarts=2)) as env:
        for _ in range(2):
            assert 8 * MB <= held_bytes() - before < 9 * MB
            os.kill(pid := env.call("pid")[0], SIGKILL)
            assert eventually(lambda pid=pid: not is_running(pid))
            assert env.call("mark", 1) == ([2, 1],) * 4
        assert held_bytes() - before < MB


def run_in_first_env(env, function, *args):
    return env.call_on_envs([lambda _: function(*args), *[None] * (env.num - 1)])[0]


def test_large_messages_leave_no_space_in_use(holders):
    before, ballast = held_bytes(), b"x" * 8 * MB
    assert run_in_first_env(holders, bytes, ballast) == ballast
    assert held_bytes() - before < MB


@posix
def test_a_worker_frees_the_arrays_that_its_env_has_dropped(holders):
    def held():
        return Path("/proc/self/maps").read_text().count("rw-p"), len(os.listdir("/proc/self/fd"))

    holders.callmethod("hold", [np.ones(MB // 8)] * 4)
    before = run_in_first_env(holders, held)
    for _ in range(20):
        holders.callmethod("hold", [np.ones(MB // 8)] * 4)
    mappings, descriptors = run_in_first_env(holders, held)
    assert (mappings - before[0] < 10, descriptors) == (True, before[1])


@pytest.mark.parametrize("force", [protocols.fast_steps, protocols.portable])
def test_every_kind_of_array_arrives_as_it_would_by_pickle(force, holders, monkeypatch):
    force(monkeypatch)
    grid = np.arange(MB, dtype=">i4").reshape(256, -1)
    np.save("grid.npy", grid)
    frozen = grid.view()
    frozen.flags.writeable = False
    arrays = [grid, frozen, grid.T, grid[::-2], grid[1:], grid.view("<i4")]
    arrays += [grid.view("M8[s]"), grid.view("i2,u2"), np.broadcast_to(7, MB)]
    arrays += [np.load("grid.npy", "r"), np.full(MB // 8, None), np.ma.masked_less(grid, 5)]

    def describe(array):
        native = array.astype(array.dtype.newbyteorder("="))  # pickle may swap the bytes
        content = b"" if array.dtype == object else native.tobytes()
        order = array.flags.c_contiguous, array.flags.writeable
        return (
            type(array),
            array.shape,
            array.dtype.itemsize,
            order,
            zlib.crc32(content),
            array.dtype.kind,
        )

    run = in_worker if force is protocols.portable else partial(run_in_first_env, holders)
    found = run(lambda: list(map(describe, arrays)))
    assert found == [describe(pickle.loads(pickle.dumps(one, 5))) for one in arrays]
