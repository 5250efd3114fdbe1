"""A message ring, with both of its ends in this process."""

import contextlib

import pytest

from gym3lite._process import control, system

LARGE = 20 << 20


@contextlib.contextmanager
def both_ends(ordered=True):
    memory = memoryview(bytearray(control.RING_BYTES))
    reading, writing = system.open_pipe()
    with system.anonymous_file() as spill, reading, writing:
        yield [
            control.MessageRing(memory, spill, end, ordered=ordered) for end in (writing, reading)
        ]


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


def test_without_ordered_memory_only_the_pipe_is_believed():
    with both_ends(ordered=False) as (writer, reader):
        writer.put(1, 0, 0, b"sent", 0)
        writer.cells[control.LATEST] = 2  # a store that has overtaken its message
        assert reader.latest() == 1
