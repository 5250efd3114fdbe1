"""The outer format of a state. docs/checkpoints.md specifies it; users keep these bytes on disk."""

import struct
import zlib

from gym3lite._snapshots import records
from gym3lite.util import require

VERSION = 3
# Codecs
RAW = 0
ZLIB = 1
LZ4 = 2

_MAGIC = b"G3LS"
_HEADER = struct.Struct("<4sHBH")  # magic, version, codec, length of the kind
_CHECKSUM = struct.Struct("<I")
_END = b"."  # since version 2, because np.array(states) strips trailing zero bytes
WORTH_COMPRESSING = 12_000
_LARGEST_COMPRESSED = 1 << 30  # a larger body is stored as it is
_PIECE = 1 << 14  # zlib makes at most 17 MB of this


def seal(kind: str, body: bytes, codec: int = ZLIB, least: int = WORTH_COMPRESSING) -> bytes:
    """Wrap a body in a header and a checksum.

    :param least: the size below which a body is not compressed
    """
    if not least <= len(body) <= _LARGEST_COMPRESSED:
        codec = RAW
    elif codec == LZ4:
        body = require("lz4.block", extra="retro").compress(body)
    elif codec == ZLIB:
        body = zlib.compress(body, 1)
    name = kind.encode()
    content = _HEADER.pack(_MAGIC, VERSION, codec, len(name)) + name + body
    return content + _CHECKSUM.pack(zlib.crc32(content)) + _END


def is_ours(state: bytes) -> bool:
    """If not, it is in the format of a user's Env."""
    return state.startswith(_MAGIC)


def version_of(state: bytes) -> int:
    """The format version of a state that `check` has passed."""
    version: int = _HEADER.unpack_from(state)[1]
    return version


def check(state: bytes, kind: str) -> tuple[int, bytes]:
    """Return the codec and the stored body, or raise ValueError."""
    state = records.without_any(state)
    if len(state) < _HEADER.size + _CHECKSUM.size or not is_ours(state):
        raise ValueError("the state is truncated, or is not a gym3lite state")
    _, version, codec, length = _HEADER.unpack_from(state)
    if version > VERSION:
        raise ValueError(
            f"the state has format version {version}, newer than {VERSION}: upgrade gym3lite"
        )
    content = _checked_content(state, version)
    stored_kind = content[_HEADER.size : _HEADER.size + length].decode(errors="replace")
    if stored_kind != kind:
        raise ValueError(f"the state is from another kind of env: {stored_kind}, not {kind}")
    return codec, content[_HEADER.size + length :]


def _checked_content(state: bytes, version: int) -> bytes:
    if version > 1:
        candidates = [state[: -len(_END)]] if state.endswith(_END) else []
    else:  # numpy may have stripped zeros from the checksum
        candidates = [state + bytes(stripped) for stripped in range(_CHECKSUM.size)]
    for candidate in candidates:
        content = candidate[: -_CHECKSUM.size]
        if candidate.endswith(_CHECKSUM.pack(zlib.crc32(content))):
            return content
    raise ValueError("the state is truncated or corrupt: its checksum does not match")


def unseal(state: bytes, kind: str) -> bytes:
    codec, body = check(state, kind)
    if codec == RAW:
        return body
    if codec == LZ4:
        return _expand_lz4(body)
    if codec == ZLIB:
        return _expand_zlib(body)
    raise corrupt(f"its codec {codec} is unknown")


def corrupt(cause: object) -> ValueError:
    return ValueError(f"the state is corrupt: {cause}")


def _expand_lz4(body: bytes) -> bytes:
    block = require("lz4.block", extra="retro")
    _check_size(int.from_bytes(body[:4], "little"))
    try:
        return bytes(block.decompress(body))
    except (block.LZ4BlockError, ValueError) as error:
        raise corrupt(error) from None


def _expand_zlib(body: bytes) -> bytes:
    try:
        if len(body) * 1032 > _LARGEST_COMPRESSED:  # zlib's best ratio
            # Its size is stored nowhere, so it is measured first, without taking the memory.
            stream = zlib.decompressobj()
            size = 0
            for start in range(0, len(body), _PIECE):
                size += len(stream.decompress(body[start : start + _PIECE]))
                _check_size(size)
                if stream.eof:
                    break
        return zlib.decompress(body)
    except zlib.error as error:
        raise corrupt(error) from None


def _check_size(size: int) -> None:
    if size > _LARGEST_COMPRESSED:
        raise ValueError(f"the state expands past the limit of {_LARGEST_COMPRESSED >> 20} MiB")


def unseal_rows(states: list[bytes], kind: str) -> list[bytes]:
    bodies = []
    for row, state in enumerate(states):
        try:
            bodies.append(unseal(state, kind))
        except ValueError as error:
            raise ValueError(f"env {row}: {error}") from None
    return bodies
