"""The values of a Hugging Face config, by the several names that each goes by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import plain_key, shown
from torchtwin.files.units import parse_count, parse_number, within

T = TypeVar("T")

_LARGEST_WIDTH = 2**22
_SWITCH = {"true": True, "false": False, "1": True, "0": False}


class UnknownWordError(TorchtwinError):
    """A value that may be right for a model that is not covered."""


class ConfigKeys:
    """Each value is taken from the first of its names that the config has. A null is as good as no key."""

    def __init__(self, values: Mapping[str, Any], source: str, remedy: str = "") -> None:
        """`remedy` is for a value that is not understood."""
        self.values = {plain_key(key): value for key, value in values.items() if value is not None}
        self.source, self._remedy = source, remedy
        self.asked: set[str] = set()

    def has(self, *names: str) -> bool:
        return any(name in self.values for name in names)

    def count(self, *names: str, default: int | None = None, most: int = _LARGEST_WIDTH) -> int:
        """Only what defaults to 0 may be 0."""
        found = self.read(names, partial(parse_count, least=int(default != 0), most=most))
        if (found := default if found is None else found) is None:
            return self.lacks(names)
        return found

    def lacks(self, names: tuple[str, ...]) -> int:
        raise TorchtwinError(f"{self.source} has no {' or '.join(names[:2])}. Add it.")

    def amount(self, *names: str, default: float, most: str = "1") -> float:
        found = self.read(names, within(parse_number, "0", most))
        return default if found is None else found

    def choice(self, names: str, meanings: Mapping[str, T], default: object) -> T:
        found = self.read(tuple(names.split()), partial(meaning_of, meanings))
        return meaning_of(meanings, default) if found is None else found

    def switch(self, names: str, *, default: bool = False) -> bool:
        return self.choice(names, _SWITCH, default)

    def each(self, names: str, parse: Callable[[object], T]) -> list[T] | None:
        def items(value: object) -> list[T]:
            if not isinstance(value, list):
                raise TorchtwinError(f"{shown(value)} is not a list.")
            return list(map(parse, value))

        return self.read(tuple(names.split()), items)

    def read(self, names: tuple[str, ...], parse: Callable[[Any], T]) -> T | None:
        self.asked.update(names)
        name = next((name for name in names if name in self.values), None)
        try:
            return None if name is None else parse(self.values[name])
        except TorchtwinError as error:
            remedy = self._remedy * isinstance(error, UnknownWordError)
            raise TorchtwinError(f"{self.source}: {name} = {error} {remedy}".rstrip()) from None


def meaning_of(meanings: Mapping[str, T], value: object) -> T:
    if (word := shown(value).strip('"').strip().lower()) not in meanings:
        raise UnknownWordError(f"{shown(value)} is none of {', '.join(meanings)}.")
    return meanings[word]
