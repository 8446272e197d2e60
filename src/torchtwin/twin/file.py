"""The `.twin` file: a signature, a version, and compressed MessagePack. See docs/file-format.md."""

import struct
from pathlib import Path

import msgspec
import zstandard

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, atomic_file
from torchtwin.twin.document import Document, from_document, to_document
from torchtwin.twin.model import Twin

SIGNATURE = b"\x89TWIN\r\n\x1a"
VERSION = 1
MAX_UNPACKED_BYTES = 4 << 30

_HEADER = struct.Struct("<8sI")
# Small, because a chunk can unpack to some 30,000 times its size before the limit is checked.
_CHUNK_BYTES = 1 << 12


def save(twin: Twin, path: PathLike, *, force: bool = False) -> None:
    with atomic_file(path, force=force) as stream:
        stream.write(encode(twin))


def load(path: PathLike) -> Twin:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise TorchtwinError(f"cannot read {path}: {error.strerror}.") from error
    return decode(data, str(path))


def encode(twin: Twin) -> bytes:
    body = msgspec.msgpack.encode(to_document(twin))
    return _HEADER.pack(SIGNATURE, VERSION) + zstandard.ZstdCompressor(9, write_checksum=True).compress(body)


def decode(data: bytes, name: str) -> Twin:
    if len(data) < _HEADER.size or not data.startswith(SIGNATURE):
        raise TorchtwinError(f"{name} is not a twin. Make one with `torchtwin capture`.")
    _, version = _HEADER.unpack_from(data)
    if version != VERSION:
        raise TorchtwinError(
            f"{name} is in version {version} of the twin format, and this torchtwin reads version {VERSION}. "
            "Upgrade torchtwin."
        )
    try:
        body = _unpack(memoryview(data)[_HEADER.size :], name)
        return from_document(msgspec.msgpack.decode(body, type=Document))
    except (zstandard.ZstdError, msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise TorchtwinError(f"{name} is damaged: {error}. Copy or capture it again.") from error


def _unpack(packed: memoryview, name: str) -> bytearray:
    unpacker, body = zstandard.ZstdDecompressor().decompressobj(), bytearray()
    for start in range(0, len(packed), _CHUNK_BYTES):
        body += unpacker.decompress(packed[start : start + _CHUNK_BYTES])
        if len(body) > MAX_UNPACKED_BYTES:
            raise TorchtwinError(f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
    if not unpacker.eof:
        raise ValueError("it is cut short")
    return body
