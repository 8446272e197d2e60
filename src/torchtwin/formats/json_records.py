"""Reading the one long array of a JSON trace a piece at a time, through the faults that traces have."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from torchtwin.errors import InputError, Notice, TorchtwinError
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.json_repair import repairs
from torchtwin.formats.limits import MAX_FAULTS, MAX_RECORD_BYTES

T = TypeVar("T")

# Where one record may end and the next begin. The attributes of an execution trace's node do not count.
_BETWEEN = re.compile(rb'\}([\s,]*)\{(?!\s*"name"\s*:\s*"[^"]*"\s*,\s*"type")')
_CLOSING = re.compile(rb"\}([\s,]*)\]")
_MOST_INNER_OBJECTS = 256
_SEARCHED_BYTES = 1 << 13


class JsonRecords(Generic[T]):
    """The objects of the array under `key`, or of a file that is only an array."""

    def __init__(self, file: InputFile, key: str, record: type[T], noun: str, why_cut: str) -> None:
        self._file, self._key, self._noun, self._why_cut = file, key, noun, why_cut
        self._many = msgspec.json.Decoder(list[record], strict=False)  # type: ignore[valid-type]
        self._one = msgspec.json.Decoder(record, strict=False)
        self._opening = rb'"%s"\s*:\s*\[' % key.encode()
        self._around = b""
        self._closed = False
        self._count = 0
        self._faults = 0

    def batches(self) -> Iterator[list[T]]:
        chunks = self._file.text_chunks()
        rest = b""
        more: bytes | None = self._open(chunks)
        try:
            while more is not None and not self._closed:
                batch, rest = self._decode(rest + more)
                if len(rest) > MAX_RECORD_BYTES:
                    raise self._error(f"is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB")
                yield batch
                # Text that gave no record is looked at again only when it has doubled.
                more = _at_least(len(rest), chunks)
            if not self._closed:
                yield self._one_by_one(rest, last=True)[0]
            self._finish((more or b"") + (_at_least(MAX_RECORD_BYTES, chunks) or b""), chunks)
        except RecursionError:
            raise self._error("nests deeper than Python's recursion limit") from None

    def field(self, name: str) -> Any:
        """A value from outside the array, or None. Each is read alone: a bad one spoils no other."""
        return json_field(self._around, name)

    def _open(self, chunks: Iterator[bytes]) -> bytes:
        opening, text = re.compile(rb"\A\s*\[|" + self._opening), b""
        while len(text) <= MAX_RECORD_BYTES and (more := _at_least(len(text), chunks)) is not None:
            text += more
            if match := opening.search(text):
                self._around = text[: match.start()]
                return text[match.end() :]
        raise InputError(f'{self._file} has no "{self._key}" list. {self._why_cut} Record it again.')

    def _finish(self, tail: bytes, chunks: Iterator[bytes]) -> None:
        self._around += tail
        if re.search(self._opening, self._around):
            raise InputError(f"{self._file} holds several traces, one after another. Give a file for each.")
        if any(chunks):
            raise InputError(
                f"{self._file} goes on after its last {self._noun} for more than the limit of "
                f"{MAX_RECORD_BYTES >> 20} MiB. Record it again."
            )
        if self._faults:
            self._file.note(
                Notice(
                    "salvaged",
                    f"{self._file} is damaged in {self._faults:,} place(s); whole {self._noun}s were read.",
                )
            )

    def _decode(self, text: bytes) -> tuple[list[T], bytes]:
        """The records that are whole, and the text after them."""
        cuts = list(_BETWEEN.finditer(text, max(0, len(text) - _SEARCHED_BYTES))) or list(
            _BETWEEN.finditer(text)
        )
        if not cuts:
            return [], text
        if cuts[-1][1].count(b",") == 1:
            try:
                # If this is valid, the cut did lie between two records.
                batch: list[T] = self._many.decode(
                    b"".join((b"[", memoryview(text)[: cuts[-1].start() + 1], b"]"))
                )
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
            else:
                self._count += len(batch)
                return batch, text[cuts[-1].end() - 1 :]
        return self._one_by_one(text, last=False)

    def _one_by_one(self, text: bytes, *, last: bool) -> tuple[list[T], bytes]:
        batch: list[T] = []
        start = len(text) - len(text.lstrip(b" \t\r\n,"))
        if b"," in text[:start]:
            self._damaged("has a stray comma before it")
        if text[start : start + 1] == b"]":
            self._closed, self._around = True, self._around + text[start:]
            return batch, b""
        cuts = list(_BETWEEN.finditer(text, start))
        at = 0
        while at < len(cuts) or last:
            # A record may hold lists of objects, so its end may be a later cut, or the end of the array.
            ends = cuts[at : at + _MOST_INNER_OBJECTS]
            end = self._take(text, start, ends[:1], batch)
            if end is None:
                stop = ends[-1].start() if len(ends) == _MOST_INNER_OBJECTS else len(text)
                closings = list(islice(_CLOSING.finditer(text, start, stop), _MOST_INNER_OBJECTS))
                end = self._take(text, start, sorted(ends[1:] + closings, key=re.Match.start), batch)
            if end is None:
                if not last and len(ends) < _MOST_INNER_OBJECTS:
                    break
                if not ends:
                    self._cut_short(text[start:], batch)
                    break
                self._damaged("is not valid JSON")
                end = ends[0]
            elif end[1].count(b",") != (end.re is _BETWEEN):
                self._damaged("has a stray or missing comma before it")
            if end.re is _CLOSING:
                self._closed, self._around = True, self._around + text[end.end() :]
                return batch, b""
            start = end.end() - 1
            while at < len(cuts) and cuts[at].start() < start:
                at += 1
        return batch, text[start:]

    def _take(
        self, text: bytes, start: int, ends: list[re.Match[bytes]], batch: list[T]
    ) -> re.Match[bytes] | None:
        """Read the record at `start`, and return the first of `ends` at which it is whole."""
        for end in ends:
            if self._add(text[start : end.start() + 1], batch, mend=False):
                return end
        for end in ends[:4]:
            if self._add(text[start : end.start() + 1], batch, mend=True):
                return end
        return None

    def _add(self, record: bytes, batch: list[T], *, mend: bool) -> bool:
        for fault, version in repairs(record) if mend else [("", record)]:
            try:
                batch.append(self._one.decode(version))
            except msgspec.ValidationError as error:
                if not _is_json(version):
                    continue
                self._damaged(f"is not as PyTorch writes it ({error})")
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            if fault:
                self._file.note(
                    Notice(
                        "json-repaired",
                        f"{self._file} is not valid JSON, because of {fault}. It was read in full.",
                    )
                )
            self._count += 1
            return True
        return False

    def _cut_short(self, rest: bytes, batch: list[T]) -> None:
        rest = rest.rstrip(b" \t\r\n,\0")
        whole = not rest or self._add(rest, batch, mend=False) or self._add(rest, batch, mend=True)
        place = (
            f"after {self._noun} {self._count:,}"
            if whole
            else f"in the middle of {self._noun} {self._count + 1:,}"
        )
        if not self._count:
            raise InputError(f"{self._file} ends before its first {self._noun}.\n{self._why_cut}")
        if not self._file.salvage:
            raise InputError(
                f"{self._file} ends {place}.\n"
                f"{self._why_cut} Use --salvage to read the {self._count:,} whole {self._noun}s."
            )
        self._file.note(Notice("salvaged", f"{self._file} ends {place}, so the step may be incomplete."))

    def _damaged(self, problem: str) -> None:
        if not self._file.salvage:
            raise self._error(problem, f"Use --salvage to read the whole {self._noun}s.")
        self._faults += 1
        if self._faults > MAX_FAULTS:
            raise InputError(
                f"{self._file} is damaged in more than the limit of {MAX_FAULTS:,} places. Copy it again."
            )

    def _error(self, problem: str, remedy: str = "Record it again.") -> TorchtwinError:
        return InputError(f"{self._file}: {self._noun} {self._count + 1:,} {problem}. {remedy}")


def json_field(text: bytes, name: str) -> Any:
    """The value of the first key of that name in a piece of JSON, or None."""
    match = re.search(rb'"%s"\s*:\s*' % re.escape(name.encode()), text)
    if match is None:
        return None
    try:
        return json.JSONDecoder(strict=False).raw_decode(text[match.end() :].decode(errors="replace"))[0]
    except (ValueError, RecursionError):
        return None


def _at_least(size: int, chunks: Iterator[bytes]) -> bytes | None:
    """One chunk or more. None at the end."""
    pieces = []
    for chunk in chunks:
        pieces.append(chunk)
        if (size := size - len(chunk)) <= 0:
            break
    return b"".join(pieces) if pieces else None


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True
