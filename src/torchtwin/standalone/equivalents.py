"""Operators that only one kind of device or library has, each with a stand-in that runs anywhere."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Equivalent(NamedTuple):
    function: Callable[..., Any]
    runs_as: str
    native_on: str | None


def find_equivalent(name: str) -> Equivalent | None:
    return None


def portable(name: str, overload: str = "") -> Callable[..., Any]:
    raise LookupError(name)


def equivalent(name: str) -> Callable[..., Any]:
    raise LookupError(name)
