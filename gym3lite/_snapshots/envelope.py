"""The outer format of a state. docs/planning.md specifies it; users keep these bytes on disk."""

import struct
import zlib

from gym3lite._util.extras import require

VERSION = 1
RAW, ZLIB, LZ4 = 0, 1, 2

_MAGIC = b"G3LS"
_HEADER = struct.Struct("<4sHBH")  # magic, version, codec, length of the kind
_CHECKSUM = struct.Struct("<I")
_WORTH_COMPRESSING = 12_000


def seal(kind: str, body: bytes, codec: int = ZLIB) -> bytes:
    if len(body) < _WORTH_COMPRESSING:
        codec = RAW
    elif codec == LZ4:
        body = require("lz4.block", extra="retro").compress(body)
    elif codec == ZLIB:
        body = zlib.compress(body, 1)
    name = kind.encode()
    content = _HEADER.pack(_MAGIC, VERSION, codec, len(name)) + name + body
    return content + _CHECKSUM.pack(zlib.crc32(content))


def check(state: bytes, kind: str) -> tuple[int, bytes]:
    """Return the codec and the stored body, or raise ValueError."""
    if len(state) < _HEADER.size + _CHECKSUM.size or not state.startswith(_MAGIC):
        raise ValueError("the state is truncated, or is not a gym3lite state")
    _, version, codec, length = _HEADER.unpack_from(state)
    if version > VERSION:
        raise ValueError(
            f"the state has format version {version}, newer than {VERSION}: upgrade gym3lite"
        )
    content = state[: -_CHECKSUM.size]
    if not state.endswith(_CHECKSUM.pack(zlib.crc32(content))):
        raise ValueError("the state is truncated or corrupt: its checksum does not match")
    found = content[_HEADER.size : _HEADER.size + length].decode()
    if found != kind:
        raise ValueError(f"the state is from another kind of env: {found}, not {kind}")
    return codec, content[_HEADER.size + length :]


def unseal(state: bytes, kind: str) -> bytes:
    codec, body = check(state, kind)
    if codec == LZ4:
        return bytes(require("lz4.block", extra="retro").decompress(body))
    return zlib.decompress(body) if codec == ZLIB else body


def unseal_rows(states: list[bytes], kind: str) -> list[bytes]:
    bodies = []
    for row, state in enumerate(states):
        try:
            bodies.append(unseal(state, kind))
        except ValueError as error:
            raise ValueError(f"env {row}: {error}") from None
    return bodies
