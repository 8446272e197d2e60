"""The one place where a typed or pasted file becomes text, and the words for errors about it."""

import codecs
import difflib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from torchtwin.errors import InputError
from torchtwin.files import PathLike
from torchtwin.files.ledger import note_input

# What word processors and web pages put in place of the plain characters.
_PASTED = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ", "\ufeff\u200b")
_MOST_OFFERED = 40
_LONGEST_SHOWN = 60


def read_text(path: PathLike, what: str, most_mib: int = 1) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with plain line ends. Other bytes become U+FFFD.

    `what` says what it should be, as in "a cluster file".
    """
    note_input(path)
    try:
        with Path(path).open("rb") as stream:
            data = stream.read(most_mib * 2**20 + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if len(data) > most_mib * 2**20:
        raise InputError(f"{path} is larger than {most_mib} MiB, the limit for {what}. Is it the right file?")
    return b"".join(as_utf8([data])).decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Every file of text is read through this, whole or a piece at a time. It drops a byte order mark."""
    rest = iter(chunks)
    first = next(rest, b"")
    encoding, whole = json.detect_encoding(first), chain([first], rest)
    return whole if encoding == "utf-8" else map(str.encode, codecs.iterdecode(whole, encoding, "replace"))


def unpasted(text: str) -> str:
    """With plain quotes and spaces, and empty lines in place of Markdown's code fences."""
    lines = text.translate(_PASTED).split("\n")
    return "\n".join("" if line.lstrip().startswith("```") else line for line in lines)


def plain_key(key: str) -> str:
    """The form in which keys and names are compared: in lower case, with _ for spaces and hyphens."""
    return re.sub(r"[-\s]+", "_", key.strip().strip("\"'").strip().lower())


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    try:
        text = value if isinstance(value, str) else reprlib.repr(value)
    except ValueError:  # Python refuses to spell a whole number of thousands of digits
        text = "…"
    text = text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 1]}…"
    return f'"{text}"' if isinstance(value, str) else text


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest name, or else the first of them."""
    names = list(known)
    near = difflib.get_close_matches(word[:_LONGEST_SHOWN].lower(), names, n=1)
    more = f" and {len(names) - _MOST_OFFERED} more" * (len(names) > _MOST_OFFERED)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(names[:_MOST_OFFERED])}{more}."
