"""Files that people type or paste: any common encoding, and errors that name the line."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike

T = TypeVar("T")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What word processors and web pages put in place of the plain characters.
_PASTED = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ", "\ufeff\u200b")
_HEADER = re.compile(r"\s*\[+([^\]]*)\]")
_ASSIGNMENT = re.compile(r"\s*([^=#\[]+?)\s*=")


def read_text(path: PathLike) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with plain line ends."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise TorchtwinError(f"cannot read {path}: {error.strerror or error}.") from error
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike) -> "Table":
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, source: str) -> "Table":
    """`source` is what errors call the text."""
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError):
        text = text.translate(_PASTED)
        try:
            values = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise _syntax_error(text, source, str(error)) from None
    return Table(values, source, _key_lines(text))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest name, or else all of them."""
    names = list(known)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(names)}."


class Table:
    """A TOML table whose errors name the file and line. Keys are read in any case, with - or _."""

    def __init__(
        self,
        values: dict[str, Any],
        source: str,
        lines: dict[tuple[str, ...], int],
        path: tuple[str, ...] = (),
    ) -> None:
        self.source, self._lines, self._path = source, lines, path
        self._values: dict[str, Any] = {}
        for key, value in values.items():
            if _plain(key) in self._values:
                raise self.error(_plain(key), f"{key} is given twice. Keep one.")
            self._values[_plain(key)] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def allow(self, known: Collection[str]) -> None:
        """Refuse any other key. Call it first, so that a misspelt key is not reported as a missing one."""
        for key in self._values:
            if key not in known:
                raise self.error(key, f"unknown key {key}{self._where}. {suggestion(key, known)}")

    def get(self, key: str, convert: Callable[[Any], T]) -> T | None:
        """`convert` raises TorchtwinError, with a message that starts with the value."""
        if key not in self._values:
            return None
        try:
            return convert(self._values[key])
        except TorchtwinError as error:
            raise self.error(key, f"{key} = {error}") from None

    def require(self, key: str, convert: Callable[[Any], T], example: str) -> T:
        value = self.get(key, convert)
        if value is None:
            raise self.error(None, f"{key} is missing{self._where}. Add a line such as {key} = {example}")
        return value

    def table(self, key: str) -> "Table | None":
        if key not in self._values:
            return None
        if not isinstance(self._values[key], dict):
            raise self.error(key, f"{key} must be a section: [{'.'.join((*self._path, key))}]")
        return Table(self._values[key], self.source, self._lines, (*self._path, key))

    def error(self, key: str | None, message: str) -> TorchtwinError:
        """An error at a key's line, or at that of the table itself."""
        path = self._path if key is None else (*self._path, key)
        while path and path not in self._lines:
            path = path[:-1]
        return TorchtwinError(f"{self.source}{f', line {self._lines[path]}' if path else ''}: {message}")

    @property
    def _where(self) -> str:
        return f" in [{'.'.join(self._path)}]" if self._path else ""


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TorchtwinError(f"{value!r} is not text. Put it in quotes.")
    return value.strip()


def number(value: object) -> float:
    """Zero or more, in quotes or not."""
    try:
        if isinstance(value, int | float | str) and not isinstance(value, bool) and 0 <= float(value) < 1e30:
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise TorchtwinError(f"{value!r} is not a number of 0 or more.")


def count(value: object) -> int:
    """A whole number of one or more."""
    try:
        if (amount := number(value)) >= 1 and amount.is_integer():
            return int(amount)
    except TorchtwinError:
        pass
    raise TorchtwinError(f"{value!r} is not a whole number of 1 or more.")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:200]
    if head.count(0) > len(head) // 3:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8"


def _plain(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().strip("\"'").strip().lower())


def _key_lines(text: str) -> dict[tuple[str, ...], int]:
    lines: dict[tuple[str, ...], int] = {}
    section: tuple[str, ...] = ()
    for position, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            path = section = tuple(map(_plain, header[1].split(".")))
        elif assignment := _ASSIGNMENT.match(line):
            path = (*section, *map(_plain, assignment[1].split(".")))
        else:
            continue
        for length in range(1, len(path) + 1):
            lines.setdefault(path[:length], position)
    return lines


def _syntax_error(text: str, source: str, message: str) -> TorchtwinError:
    cause, _, place = message.partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+)", place)
    position = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[position - 1].strip()[:80]
    key, equals, value = (part.strip() for part in line.partition("#")[0].partition("="))
    if "overwrite" in cause or "twice" in cause:
        remedy = "It is given twice: keep one."
    elif equals and value and not re.search(r"[\"'\[{]", value):
        remedy = f'Text and values with units go in quotes: {key} = "{value}"'
    else:
        remedy = f'{cause}. Each line is a [section] or key = "value".'
    return TorchtwinError(f"{source}, line {position}: `{line}` is not valid TOML. {remedy}")
