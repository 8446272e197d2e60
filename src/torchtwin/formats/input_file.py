"""The bytes of an input, whether it is plain or gzipped."""

import codecs
import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from torchtwin.errors import TorchtwinError

MAX_STREAMED_BYTES = 64 << 30
"""JSON traces are read a piece at a time."""
MAX_WHOLE_BYTES = 4 << 30
"""The other formats are held in memory whole."""

_CHUNK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class InputFile:
    def __init__(self, path: Path, *, salvage: bool = False) -> None:
        self.path = path
        self.salvage = salvage
        self.notes: list[str] = []

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, unpacked: enough to tell the format."""
        return next(self._unpacked(), b"")

    @property
    def text_head(self) -> bytes:
        return as_utf8(self.head)

    @property
    def numbers(self) -> list[int]:
        """The numbers in its path, one of which may be its rank."""
        return [int(digits) for digits in re.findall("[0-9]+", str(self))]

    @property
    def pattern(self) -> str:
        """Its path without the numbers, which the files of one run have in common."""
        return re.sub("[0-9]+", "\0", str(self).removesuffix(".gz"))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def whole(self) -> bytes:
        return b"".join(self._limited(MAX_WHOLE_BYTES))

    def text_chunks(self) -> Iterator[bytes]:
        """The content as UTF-8, a piece at a time."""
        chunks = self._limited(MAX_STREAMED_BYTES)
        if self.head.startswith(_UTF16_MARKS):
            yield from (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
        else:
            yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
            yield from chunks

    def _limited(self, limit: int) -> Iterator[bytes]:
        size = 0
        for chunk in self._unpacked():
            size += len(chunk)
            if size > limit:
                raise TorchtwinError(
                    f"{self} unpacks to more than the limit of {limit >> 30} GiB. Record fewer steps."
                )
            yield chunk

    def _unpacked(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as stream:
                if stream.peek(2).startswith(_GZIP):
                    yield from self._gunzipped(iter(lambda: stream.read(_CHUNK_BYTES >> 2), b""))
                else:
                    yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")
        except OSError as error:
            raise TorchtwinError(f"cannot read {self}: {error.strerror or error}.") from error

    def _gunzipped(self, packed: Iterator[bytes]) -> Iterator[bytes]:
        """Unlike the gzip module, this hands over everything that comes before a cut."""
        unpacker, size, ready, problem = zlib.decompressobj(31), 0, b"", "is cut short"
        try:
            for block in packed:
                while block:
                    if unpacker.eof:
                        if not block.strip(b"\0"):
                            break
                        unpacker = zlib.decompressobj(31)
                    ready += unpacker.decompress(block, _CHUNK_BYTES)
                    block = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
                    if len(ready) >= _CHUNK_BYTES:
                        size += len(ready)
                        yield ready
                        ready = b""
            ready += unpacker.flush()
            whole = unpacker.eof
        except zlib.error:
            whole, problem = False, "is damaged"
        if ready:
            yield ready
        if not whole:
            place = f"{self} is a gzip file that {problem} after {size + len(ready):,} unpacked bytes"
            if not self.salvage or not size + len(ready):
                raise TorchtwinError(f"{place}. Copy it again, or use --salvage to read what is whole.")
            self.note(f"{place}.")


def as_utf8(head: bytes) -> bytes:
    """The start of a text file, without its byte order mark."""
    if head.startswith(_UTF16_MARKS):
        return head.decode("utf-16", "replace").encode()
    return head.removeprefix(codecs.BOM_UTF8)
