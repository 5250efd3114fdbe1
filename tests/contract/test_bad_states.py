"""A state whose checksum is right and whose body is not raises ValueError, and changes no row."""

import pickle
import struct
import zlib

import numpy as np
import pytest
from envs import Counter
from helpers import assert_same, case, play

import gym3lite
from gym3lite._snapshots import envelope


def with_body(state, body, codec=envelope.RAW):
    """As docs/checkpoints.md has the format."""
    (length,) = struct.unpack_from("<H", state, 7)
    content = state[:6] + bytes([codec]) + state[7 : 9 + length] + body
    return content + struct.pack("<I", zlib.crc32(content)) + b"."


def pickled(value):
    return b" " * 16 + pickle.dumps(value)


def bomb(mebibytes):
    stream = zlib.compressobj(9)
    first, other = (
        stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + other * (mebibytes - 1)


def assert_refused(env, body, codec, complaint):
    states = env.get_state()
    env.act([1, 2])
    now = env.get_state()
    with pytest.raises(ValueError, match=f"env 1: the state .*{complaint}"):
        env.set_state([states[0], with_body(states[1], body, codec)])
    after_refusal = play(env, [[3, 4]])
    env.set_state(now)
    assert_same(after_refusal, play(env, [[3, 4]]))


LAYER = {"attributes": {}, "kept": [], "space_generators": {}}
SHOWN = {"ob": [0.0] * 3, "rew": 0.0, "first": False, "info": None, "ended": False}
BODIES = [
    case(b"not zlib", envelope.ZLIB, name="zlib"),
    case(zlib.compress(bytes(999))[:-6], envelope.ZLIB, name="half of zlib"),
    case(b"\x10\0\0\0not LZ4", envelope.LZ4, modules=["lz4"], name="LZ4"),
    case(b"", 9, name="codec"),
    case(b"", envelope.RAW, name="empty"),
    case(b"\xff" * 99, envelope.RAW, name="no text"),
    case(b" " * 16 + b"no pickle", envelope.RAW, name="no pickle"),
    case(b" " * 16 + b"cnowhere\nThing\n.", envelope.RAW, name="no module"),
    case(pickled(7), envelope.RAW, name="no dict"),
    case(pickled({"layers": [], "shown": SHOWN}), envelope.RAW, name="no layer"),
    case(pickled({"layers": [{}], "shown": SHOWN}), envelope.RAW, name="empty layer"),
    case(pickled({"layers": [LAYER], "shown": {}}), envelope.RAW, name="nothing shown"),
    case(pickled({"layers": [LAYER], "shown": SHOWN | {"rew": "x"}}), envelope.RAW, name="reward"),
]


@pytest.mark.parametrize(("body", "codec"), BODIES)
def test_a_bad_body(body, codec):
    assert_refused(gym3lite.vectorize_gym(2, Counter, use_subproc=False), body, codec, "corrupt")


def test_a_bad_body_in_a_worker():
    with gym3lite.vectorize_gym(2, Counter) as env:
        assert_refused(env, b"not zlib", envelope.ZLIB, "corrupt")


def test_a_bad_body_of_episode_stats():
    env = gym3lite.EpisodeStatsWrapper(gym3lite.vectorize_gym(2, Counter, use_subproc=False))
    assert_refused(env, b"short", envelope.RAW, "corrupt")


@pytest.mark.parametrize(
    ("body", "codec"),
    [
        case(bomb(2000), envelope.ZLIB, name="zlib"),
        case(struct.pack("<I", 2000 << 20) + bytes(9), envelope.LZ4, modules=["lz4"], name="LZ4"),
    ],
)
@pytest.mark.slow
def test_a_body_that_expands_past_the_limit(body, codec):
    env = gym3lite.vectorize_gym(2, Counter, use_subproc=False)
    assert_refused(env, body, codec, "past the limit of 1024 MiB")


@pytest.mark.parametrize("size", [90_000, 110_000])
def test_a_state_of_any_size_that_was_saved_can_be_loaded(size, monkeypatch):
    monkeypatch.setattr(envelope, "_LARGEST_COMPRESSED", 100_000)
    built = Counter()
    built.ballast = bytes(size)
    env = gym3lite.FromGymEnv(built)
    states, built.ballast = env.get_state(), None
    env.set_state(states)
    assert built.ballast == bytes(size)


def test_states_survive_an_array_which_strips_trailing_zeros():
    env = gym3lite.FromGymEnv(Counter(), seed=0)
    states = []
    for _ in range(300):
        env.act([1])
        states += env.get_state()
    assert not any(state.endswith(b"\0") for state in states)
    for steps, state in enumerate(np.array(states), 1):
        env.set_state([state])
        assert env.observe()[1][0, 1] == steps


def test_a_state_of_version_1_survives_such_an_array_too():
    def version_1(body):
        content = struct.pack("<4sHBH", b"G3LS", 1, envelope.RAW, 4) + b"kind" + body
        return content + struct.pack("<I", zlib.crc32(content))

    bodies = [str(number).encode() for number in range(1500)]
    states = list(map(version_1, bodies))
    assert any(state.endswith(b"\0") for state in states)
    assert [envelope.unseal(state, "kind") for state in np.array(states)] == bodies
