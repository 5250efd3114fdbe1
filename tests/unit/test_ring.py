"""A message ring, with both of its ends in this process."""

import contextlib

import pytest

from gym3lite._process import control, system
from gym3lite._process.system.bells import PipeBell

LARGE = 20 << 20


@contextlib.contextmanager
def both_ends():
    memory = memoryview(bytearray(control.RING_BYTES))
    reading, writing = system.open_pipe()
    with system.anonymous_file() as spill, reading, writing:
        yield [control.MessageRing(memory, spill, PipeBell(end)) for end in (writing, reading)]


@pytest.mark.parametrize("consumed", [0, 1])
def test_spill_space_is_given_back_only_when_the_reader_is_done(consumed):
    with both_ends() as (writer, reader):
        writer.put(1, 0, 0, b"a" * LARGE, 0)
        writer.put(2, 0, 0, b"b" * 9000, consumed)
        assert reader.get(2)[2] == b"b" * 9000
        if consumed:
            assert system.size_of(writer.spill) < LARGE / 100
        else:
            assert reader.get(1)[2].count(b"a") == LARGE
