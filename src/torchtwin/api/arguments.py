"""Holding a function's arguments to what its command line accepts."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar, overload

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike

T = TypeVar("T")


@overload
def listed(given: str | Iterable[str] | None) -> list[str]: ...
@overload
def listed(given: PathLike | Iterable[PathLike] | None) -> list[PathLike]: ...
@overload
def listed(given: T | Iterable[T] | None) -> list[T]: ...
def listed(given: object) -> list[Any]:
    """One item stands for a list of one. A string or a path is one item."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | os.PathLike):
        return list(given)
    return [given]


def at_least(least: int, /, **counts: int | None) -> None:
    """None passes, since it stands for a default."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, Integral) or count < least):
            raise TorchtwinError(f"{name} cannot be {count!r}. Give a whole number of {least} or more.")


def target_names(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    """Commas separate targets, unless they are part of a file's name."""
    paths: list[PathLike] = listed(given)
    texts = [os.fspath(path) for path in paths]
    lists = ([text] if os.path.isfile(text) else map(str.strip, text.split(",")) for text in texts)  # noqa: PTH113
    return list(dict.fromkeys(name for names in lists for name in names if name))
