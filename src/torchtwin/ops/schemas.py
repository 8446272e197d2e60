"""Operators' schemas, without PyTorch.

Each argument and result is one letter, with "?" after it if it may be None:

    T tensor   A tensor that a result aliases   W tensor written in place
    L tensors  B tensors that alias an argument M tensors written in place   N optional tensors
    d dtype    y layout   m memory format   q qscheme   v device
    s Scalar   i int      f float   e float named eps   b bool   z string
    I ints     F any other list     o any other object

`schemas.tsv` holds them for the aten operators, and `tools/operator_schemas.py` writes it.
"""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("schemas.tsv")
TENSOR_KINDS, TENSOR_LIST_KINDS = "TAW", "LBMN"

_DECLARED: dict[str, tuple[str, ...]] = {}
_PLAIN_KINDS = {
    "ScalarType": "d",
    "Layout": "y",
    "MemoryFormat": "m",
    "QScheme": "q",
    "Device": "v",
    "Scalar": "s",
    "int": "i",
    "SymInt": "i",
    "DeviceIndex": "i",
    "float": "f",
    "bool": "b",
    "SymBool": "b",
    "str": "z",
}
# Older releases print these enums as plain ints.
_ENUMS_BY_NAME = {"dtype": "d", "input_dtype": "d", "layout": "y", "memory_format": "m"}
_SCHEMA = re.compile(r"[^.(]+(?:\.(\w+))?\((.*?)\) -> (.*)", re.DOTALL)
_PARAMETER = re.compile(r"([\w.]+)(\([^)]*\))?(\??)(\[\d*\])?(\([^)]*\))?(\??)\s*(\w*)")


class Schema(NamedTuple):
    overload: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    composite: bool = False
    """It is only ever run as other operators."""
    pointwise: bool = False
    names: tuple[str, ...] = ()

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(position for position, kind in enumerate(self.arguments) if kind[0] in "WM")

    def __str__(self) -> str:
        flags = "c" * self.composite + "p" * self.pointwise
        return f"{self.overload},{''.join(self.arguments)},{''.join(self.results)},{flags},{'/'.join(self.names)}"


@lru_cache(maxsize=4096)
def parse_schema(text: str) -> Schema | None:
    match = _SCHEMA.fullmatch(text.strip())
    if match is None:
        return None
    results = match[3][1:-1] if match[3].startswith("(") and match[3].endswith(")") else match[3]
    arguments, names = _parameters(match[2])
    return Schema(match[1] or "", arguments, _parameters(results)[0], names=names)


@lru_cache(maxsize=4096)
def overloads(name: str) -> tuple[Schema, ...]:
    """Those of an aten operator, and none for any other name."""
    schemas = []
    for entry in _table().get(name.removeprefix("aten::"), "").split() if name.startswith("aten::") else ():
        overload, arguments, results, flags, names = entry.split(",")
        kinds = (tuple(re.findall(r"\w\??", letters)) for letters in (arguments, results))
        named = tuple(names.split("/")) if names else ()
        schemas.append(Schema(overload, next(kinds), next(kinds), "c" in flags, "p" in flags, named))
    return tuple(schemas)


def declare(name: str, arguments: str) -> None:
    """Name the arguments of an operator that is not ATen's, or no longer."""
    _DECLARED[name] = tuple(arguments.split())


@lru_cache(maxsize=4096)
def positions(name: str, overload: str | None) -> dict[str, int]:
    """Where each argument stands. "self" always names the main tensor, whatever the schema calls it."""
    base = name.rpartition("::")[2]
    schemas = overloads(f"aten::{base}") or overloads(f"aten::{base.removesuffix('_')}")
    # A trace need not say which overload ran.
    lists = [each.names for each in schemas if each.overload == overload] or [each.names for each in schemas]
    if declared := _DECLARED.get(name) or _DECLARED.get(base):
        lists = [declared]
    found = {each: position for names in reversed(lists) for position, each in enumerate(names)}
    return {"self": found.get("input", 0), **found}


def split_outside_brackets(text: str) -> list[str]:
    """The items of a list that commas separate."""
    items, depth, start = [], 0, 0
    for match in re.finditer(r'"[^"]*"|[(\[\]),]', text):
        if match[0] == "," and not depth:
            items.append(text[start : match.start()].strip())
            start = match.end()
        depth += (match[0] in "([") - (match[0] in ")]")
    return [*items, text[start:].strip()] if text.strip() else []


@cache
def _table() -> dict[str, str]:
    return dict(line.split("\t") for line in TABLE.read_text().splitlines() if not line.startswith("#"))


def _parameters(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Their kinds, and their names."""
    found = [_PARAMETER.match(item) for item in split_outside_brackets(text) if item not in ("*", "...")]
    return tuple(_kind(each) if each else "o" for each in found), tuple(
        each[7] if each else "" for each in found
    )


def _kind(match: re.Match[str]) -> str:
    base, alias, optional, is_list, list_alias, optional_list, name = match.groups("")
    alias += list_alias
    if base == "Tensor":
        single, many = (
            ("W", "M") if "!" in alias else ("A", "B") if alias else ("T", "N" if optional else "L")
        )
        kind = many if is_list else single
    elif is_list:
        kind = "I" if _PLAIN_KINDS.get(base) == "i" else "F"
    elif base == "int":
        kind = _ENUMS_BY_NAME.get(name, "i")
    else:
        kind = "e" if base == "float" and name in ("eps", "epsilon") else _PLAIN_KINDS.get(base, "o")
    return kind + (optional_list if is_list else optional)
