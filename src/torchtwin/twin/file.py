"""The `.twin` file: a signature, a version, and compressed MessagePack. document.py describes what it holds."""

import re
import struct
from pathlib import Path

import msgspec
import zstandard

from torchtwin.errors import InputError
from torchtwin.files import PathLike, atomic_file
from torchtwin.twin import limits
from torchtwin.twin.document import Document, Signed, from_document, most_bytes_decoded, to_document
from torchtwin.twin.model import Twin
from torchtwin.twin.redaction import redacted
from torchtwin.twin.room import check_room
from torchtwin.twin.validation import OverLimitError, check_parts, check_twin, require, require_at_most
from torchtwin.version import __version__

SIGNATURE = b"\x89TWIN\r\n\x1a"
VERSION = 2

_HEADER = struct.Struct("<8sI")
_SKIPPABLE_FRAME = struct.Struct("<4sI")
_SKIPPABLE = b"\x50\x2a\x4d\x18"
# Small, because a chunk can unpack to some 30,000 times its size before the limit is checked.
_CHUNK_BYTES = 1 << 10
_SMALL_BYTES = 1 << 20


def save(twin: Twin, path: PathLike, *, force: bool = False) -> None:
    """Refuses a twin that could not be read back."""
    check_twin(twin, f"the twin for {path}")
    with atomic_file(path, force=force) as stream:
        stream.write(encode(twin))


def load(path: PathLike) -> Twin:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    return decode(data, str(path))


def encode(twin: Twin) -> bytes:
    """Without its secrets and personal paths. The same twin gives the same bytes."""
    return pack(msgspec.msgpack.encode(to_document(redacted(twin), __version__), order="deterministic"))


def pack(body: bytes) -> bytes:
    if len(body) > limits.MAX_UNPACKED_BYTES:
        raise OverLimitError(f"it takes over {limits.MAX_UNPACKED_BYTES >> 30} GiB").explained("the twin")
    data = _HEADER.pack(SIGNATURE, VERSION) + zstandard.ZstdCompressor(9, write_checksum=True).compress(body)
    if len(body) <= _allowance(len(data)):
        return data
    padding = len(body) // limits.MAX_PACKING_RATIO - len(data)
    return data + _SKIPPABLE_FRAME.pack(_SKIPPABLE, padding) + bytes(padding)


def decode(data: bytes, name: str) -> Twin:
    _check_header(data, name)
    body = bytearray()
    try:
        body = _unpack(memoryview(data)[_HEADER.size :], _allowance(len(data)), name)
        if len(body) > _SMALL_BYTES:
            check_room(most_bytes_decoded(body), name)
        twin = from_document(msgspec.msgpack.decode(body, type=Document))
        check_parts(twin)
    except (zstandard.ZstdError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        if writer := _later_writer(body):
            raise InputError(
                f"{name} was written by torchtwin {writer}, and {__version__} cannot read it: {error}. "
                "Upgrade torchtwin."
            ) from error
        if isinstance(error, OverLimitError):
            raise error.explained(name) from error
        raise InputError(f"{name} is damaged: {error}. Copy or capture it again.") from error
    except MemoryError as error:
        raise InputError(f"{name} does not fit in this machine's memory. Use a larger one.") from error
    return twin


def _check_header(data: bytes, name: str) -> None:
    if not data.startswith(SIGNATURE[:5]):
        raise InputError(f"{name} is not a twin. Make one with `torchtwin capture`.")
    if len(data) < _HEADER.size:
        raise InputError(f"{name} is damaged: it is cut short. Copy or capture it again.")
    signature, version = _HEADER.unpack_from(data)
    if signature != SIGNATURE:
        raise InputError(
            f"{name} is damaged: its line endings were changed, as a copy in text mode does. Copy it again as "
            "binary; in git, put `*.twin binary` in .gitattributes."
        )
    if version > VERSION:
        raise InputError(
            f"{name} is in version {version} of the twin format, and this torchtwin reads version {VERSION}. "
            "Upgrade torchtwin."
        )
    if version < 1:
        raise InputError(f"{name} is damaged: it has no version. Copy or capture it again.")


def _allowance(file_bytes: int) -> int:
    """How much a file of that size may unpack to."""
    return min(
        max(file_bytes * limits.MAX_PACKING_RATIO, limits.FREELY_UNPACKED_BYTES), limits.MAX_UNPACKED_BYTES
    )


def _unpack(packed: memoryview, allowance: int, name: str) -> bytearray:
    what = "bytes when unpacked" + " (for a file of its size)" * (allowance < limits.MAX_UNPACKED_BYTES)
    declared = zstandard.frame_content_size(packed[:_CHUNK_BYTES])
    require_at_most(declared, allowance, what)
    check_room(2 * (allowance if declared < 0 else declared), name)
    unpacker, body, position = zstandard.ZstdDecompressor().decompressobj(), bytearray(), 0
    while not unpacker.eof:
        require(position < len(packed), "it is cut short")
        chunk = packed[position : position + _CHUNK_BYTES]
        body += unpacker.decompress(chunk)
        position += len(chunk)
        require_at_most(len(body), allowance, what)
    if rest := packed[position - len(unpacker.unused_data) :]:
        padding = _SKIPPABLE_FRAME.pack(_SKIPPABLE, (len(rest) - _SKIPPABLE_FRAME.size) % 2**32)
        require(rest[: len(padding)] == padding, "something follows its end")
    return body


def _later_writer(body: bytearray) -> str | None:
    """The release that wrote it, if that is later than this one."""
    try:
        found = re.match(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}", msgspec.msgpack.decode(body, type=Signed).writer)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return found[0] if found and _numbers(found[0]) > _numbers(__version__) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]
