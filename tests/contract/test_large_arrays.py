"""A large array reaches the workers once, and each env has its own copy of it in effect."""

import contextlib
import ctypes
import gc
import os
import pickle
import zlib
from pathlib import Path

import numpy as np
import protocols
import pytest
from envs import SIGKILL, WINDOWS, Scripted
from helpers import (
    eventually,
    in_worker,
    is_running,
    posix,
    run_script,
)

import gym3lite
from gym3lite import vectorize_gym
from gym3lite._process import system

pytestmark = pytest.mark.usefixtures("no_leaks")

MB = 1 << 20


class Holder(Scripted):
    def __init__(self, data=None):
        super().__init__()
        self.data = data

    def hold(self, data):
        self.data = data

    def mark(self, value):
        self.data[0] += value
        return self.data[:2].tolist()

    def source(self):
        """The inode that the data is mapped from, and how."""
        if WINDOWS:  # which tells no inode
            return (1, "rw-p") if isinstance(self.data.base, ctypes.Array) else None
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, _, _, inode, *_ = line.split()
            start, stop = (int(edge, 16) for edge in span.split("-"))
            if start <= self.data.ctypes.data < stop:
                return int(inode), access

    def pid(self):
        return os.getpid()


def held_bytes():
    """In the unnamed files that this process has open."""
    if WINDOWS:
        files = [one for one in gc.get_objects() if type(one) is system.File and not one.closed]
        return sum(map(system.size_of, files))
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(
        path.stat().st_blocks * 512 for path in paths if "memfd:gym3lite" in os.readlink(path)
    )


def by_closure(data, **options):
    return vectorize_gym(4, [lambda row=row: Holder(data) for row in range(4)], **options)


def by_kwargs(data, **options):
    return vectorize_gym(4, Holder, [{"data": data[:]} for _ in range(4)], **options)


def by_method(data, **options):
    env = vectorize_gym(4, Holder, **options)
    env.callmethod("hold", [data] * 4)
    return env


def by_visitor(data, **options):
    env = vectorize_gym(4, Holder, **options)
    env.call_on_envs([lambda env: env.hold(data)] * 4)
    return env


def test_a_drop_ins_call():
    with contextlib.closing(gym3lite.AsyncVectorEnv([Holder] * 2, num_workers=1)) as envs:
        envs.call("hold", np.ones(MB))
        assert envs.call("mark", 1) == ([2, 1], [2, 1])
        assert len(set(envs.call("source"))) == 1


@pytest.mark.parametrize("give", [by_closure, by_kwargs, by_method, by_visitor])
@pytest.mark.parametrize("size", [2, MB])
def test_one_array_is_each_envs_own(give, size):
    data, before = np.ones(size), held_bytes()
    with give(data, num_workers=2) as env:
        data[1] = 9  # too late to be seen
        marks = [lambda env, row=row: env.mark(row) for row in range(4)]
        assert env.call_on_envs(marks) == [[1 + row, 1] for row in range(4)]
        assert data[0] == 1
        if size == MB:
            ((inode, access),) = set(env.call_on_envs([Holder.source] * 4))
            assert (inode > 0, access) == (True, "rw-p")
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


def test_recipes_are_kept_until_the_last_restart():
    before = held_bytes()
    with by_closure(np.ones(MB), num_workers=1, max_restarts=2) as env:
        for _ in range(2):
            assert 8 * MB <= held_bytes() - before < 9 * MB
            os.kill(pid := env.callmethod("pid")[0], SIGKILL)
            assert eventually(lambda pid=pid: not is_running(pid))
            assert env.callmethod("mark", [1] * 4) == [[2, 1]] * 4
        assert held_bytes() - before < MB


def test_large_messages_leave_no_space_in_use():
    before, ballast = held_bytes(), b"x" * 2 * MB
    with vectorize_gym(1, Holder, {"data": ballast}) as env:
        assert held_bytes() - before < MB
        assert env.callmethod("run", [bytes], [ballast * 4]) == [ballast * 4]
        assert held_bytes() - before < MB


@posix
def test_a_worker_frees_the_arrays_that_its_env_has_dropped():
    def held():
        return Path("/proc/self/maps").read_text().count("rw-p"), len(os.listdir("/proc/self/fd"))

    with by_method(np.ones(MB // 8), num_workers=1) as env:
        before = env.callmethod("run", [held] * 4)[0]
        for _ in range(20):
            env.callmethod("hold", [np.ones(MB // 8)] * 4)
        mappings, descriptors = env.callmethod("run", [held] * 4)[0]
    assert (mappings - before[0] < 10, descriptors) == (True, before[1])


@pytest.mark.parametrize("force", [protocols.fast_steps, protocols.portable])
def test_every_kind_of_array_arrives_as_it_would_by_pickle(force, monkeypatch):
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

    found = in_worker(lambda: list(map(describe, arrays)))
    assert found == [describe(pickle.loads(pickle.dumps(one, 5))) for one in arrays]
