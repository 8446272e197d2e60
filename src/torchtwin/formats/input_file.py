"""The bytes of an input, whether it is plain or gzipped."""

import gzip
import re
import stat
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from torchtwin import progress
from torchtwin.errors import InputError, Notice
from torchtwin.files.text import as_utf8
from torchtwin.formats.limits import MAX_PACKING, MAX_TRACE_BYTES, PACKING_FREE_BYTES

_CHUNK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b"


class InputFile:
    def __init__(self, path: Path, *, salvage: bool = False) -> None:
        self.path = path
        self.salvage = salvage
        self.notes: list[Notice] = []

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, unpacked: enough to tell the format."""
        return next(self._unpacked(None), b"")

    @property
    def text_head(self) -> bytes:
        return b"".join(as_utf8([self.head]))

    @cached_property
    def numbers(self) -> list[int]:
        """The numbers in its path, one of which may be its rank."""
        return [int(digits) for digits in re.findall("[0-9]+", str(self))]

    @property
    def pattern(self) -> str:
        """Its path without the numbers, which the files of one run have in common."""
        return re.sub("[0-9]+", "\0", str(self).removesuffix(".gz"))

    def note(self, text: Notice) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def whole(self, limit: int) -> bytes:
        return b"".join(self._unpacked(limit))

    def text_chunks(self) -> Iterator[bytes]:
        """The content as UTF-8, a piece at a time."""
        return as_utf8(self._unpacked(MAX_TRACE_BYTES))

    def _unpacked(self, limit: int | None) -> Iterator[bytes]:
        try:
            status = self.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{self} is a pipe or a device, not a file. Save it to a file first.")
            self._check_size(status.st_size, status.st_size, limit)
            with self.path.open("rb") as stream:
                size, blocks = 0, iter(lambda: stream.read(_CHUNK_BYTES), b"")
                for chunk in self._gunzipped(stream) if stream.peek(2).startswith(_GZIP) else blocks:
                    size += len(chunk)
                    self._check_size(size, stream.tell(), limit)
                    if limit is not None:
                        progress.report(
                            f"reading {self.path.name}, kB", stream.tell() // 1000, status.st_size // 1000
                        )
                    yield chunk
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self}: {getattr(error, 'strerror', None) or error}.") from error

    def _gunzipped(self, stream: BinaryIO) -> Iterator[bytes]:
        unpacked, ready, problem = gzip.GzipFile(fileobj=stream), bytearray(), ""
        try:
            # Unlike `read`, `read1` hands over all that comes before a cut.
            while piece := unpacked.read1(_CHUNK_BYTES):
                ready += piece
                if len(ready) >= _CHUNK_BYTES:
                    yield bytes(ready)
                    ready.clear()
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = "is cut short" if isinstance(error, EOFError) else "is damaged"
        yield from [bytes(ready)] * bool(ready)
        if problem:
            place = f"{self} is a gzip file that {problem} after {unpacked.tell():,} unpacked bytes"
            if not self.salvage or not unpacked.tell():
                raise InputError(f"{place}. Copy it again, or use --salvage to read what is whole.")
            self.note(Notice("salvaged", f"{place}."))

    def _check_size(self, size: int, stored: int, limit: int | None) -> None:
        if limit is not None and size > limit:
            shown = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
            raise InputError(f"{self} holds more than the limit of {shown}. Record fewer steps.")
        if size > max(PACKING_FREE_BYTES, stored * MAX_PACKING):
            raise InputError(
                f"{self} unpacks to more than the limit of {MAX_PACKING} times its size, which no real trace "
                "does. If you trust it, unpack it with gunzip first."
            )
