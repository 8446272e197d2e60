"""TOML files that people type, with errors that name the line."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torchtwin.errors import InputError, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.files.text import plain_key, read_text, shown, suggestion, unpasted
from torchtwin.files.units import parse_count

T = TypeVar("T")

VERSION = 1
"""Of cluster, target and suite files. A file that gives none is of version 1, in every release."""

_HEADER = re.compile(r"\[+([^\[\]]*)\]")
_MOST_DOTS = 128  # tomllib takes time and memory that grow as the square of a dotted key's length
_DEEPEST_KEY = 4
_SAVE_AS = "has characters of an unknown encoding. Save the file as UTF-8."


def read_toml(path: PathLike, what: str, source: str | None = None) -> "Table":
    """`what` says what the file should be, and `source` is what errors call it in place of its path."""
    source, text = source or str(path), read_text(path, what)
    for position, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS and not line.lstrip().startswith("#"):
            raise InputError(f"{source}, line {position}: it has over {_MOST_DOTS} dots. Split the line.")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError):
        text = unpasted(text)
        try:
            values = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise _syntax_error(text, source, str(error)) from None
        except (ValueError, RecursionError):
            raise InputError(
                f"{source} has brackets nested hundreds deep, or a number of thousands of digits. Is it {what}?"
            ) from None
    table = Table(values, source, _key_lines(text))
    if (version := table.get("version", parse_count) or VERSION) > VERSION:
        raise table.error(
            "version",
            f"it is of version {version}, and this torchtwin reads up to {VERSION}. Upgrade torchtwin.",
        )
    return table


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
            if plain_key(key) in self._values:
                raise self.error(plain_key(key), f"{key} is given twice. Keep one.")
            self._values[plain_key(key)] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def allow(self, known: Collection[str]) -> None:
        """Refuse any other key. Call it first, so that a misspelt key is not reported as a missing one."""
        for key in self._values:
            if key not in known and (self._path or key != "version"):
                raise self.error(key, f"unknown key {key[:60]}{self._where}. {suggestion(key, known)}")

    def get(self, key: str, convert: Callable[[Any], T]) -> T | None:
        """`convert` raises TorchtwinError, with a message that starts with the value."""
        if key not in self._values:
            return None
        try:
            return convert(self._values[key])
        except TorchtwinError as error:
            misread = isinstance(value := self._values[key], str) and "\ufffd" in value
            raise self.error(key, f"{key} = {f'{shown(value)} {_SAVE_AS}' if misread else error}") from None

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
        return InputError(f"{self.source}{f', line {self._lines[path]}' if path else ''}: {message}")

    @property
    def _where(self) -> str:
        return f" in [{'.'.join(self._path)}]" if self._path else ""


def text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{shown(value)} is not text. Put it in quotes.")
    if "\0" in value or "\ufffd" in value:
        raise InputError(f"{shown(value)} {_SAVE_AS}")
    return value.strip()


def quoted(value: str) -> str:
    """As a TOML string. What could not be read back, such as a file name's stray bytes, becomes a ?."""
    return json.dumps(
        "".join(c if c.isprintable() and c != "\ufffd" else "?" for c in value), ensure_ascii=False
    )


def beside(folder: Path, name: str) -> str:
    """A file that another file names, which is relative to that one's folder, or else a built-in name."""
    path = str(folder / os.path.expanduser(name))  # noqa: PTH111 (this never raises)
    return path if name.lower().endswith(".toml") or "/" in name or os.path.isfile(path) else name  # noqa: PTH113


def _key_lines(text: str) -> dict[tuple[str, ...], int]:
    lines: dict[tuple[str, ...], int] = {}
    section: tuple[str, ...] = ()
    for position, line in enumerate(text.split("\n"), 1):
        key, equals, _ = line.partition("#")[0].partition("=")
        if header := _HEADER.match(line.lstrip()):
            path = section = tuple(map(plain_key, header[1].split(".")))
        elif equals:
            path = (*section, *map(plain_key, key.split(".")))
        else:
            continue
        for length in range(1, min(len(path), _DEEPEST_KEY) + 1):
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
    elif "\ufffd" in line or "\0" in line:
        return InputError(f"{source}, line {position}: it {_SAVE_AS}")
    elif "\\" in value:
        remedy = "Write a path with / or put it in single quotes."
    elif equals and re.fullmatch(r"\d[\d,. ]*", value):
        remedy = "A number has a point for decimals and nothing for thousands, and a list is in brackets."
    elif equals and value and not re.search(r"[\"'\[{]", value):
        remedy = f'Text and values with units go in quotes: {key} = "{value}"'
    else:
        remedy = f'{cause}. Each line is a [section] or key = "value".'
    return InputError(f"{source}, line {position}: `{line}` is not valid TOML. {remedy}")
