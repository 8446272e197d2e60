"""A replay before it is written as Python: statements, the variables they use, and the inputs to make.

Nothing here is text from a twin. Names are numbered, and strings are written with `repr`.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchtwin.errors import Notice
from torchtwin.twin import NONE


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    storage: int = NONE
    """The twin's number for the memory that it keeps alive."""
    is_input: bool = False


class Expression(NamedTuple):
    """A call of a function that we name: a recipe, an operator or a method of the workspace."""

    function: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - never changed


class Name(NamedTuple):
    """A name of ours, written as it stands."""

    text: str


_SEQUENCES, _CONTAINERS = (tuple, list), (tuple, list, dict)

WORKSPACE = "w"
DEVICE = Name(f"{WORKSPACE}.device")
CAN_PIN = Name(f"{WORKSPACE}.can_pin")

Targets = Variable | tuple["Targets", ...] | None


class Statement(NamedTuple):
    op: int
    expression: Expression
    targets: Targets = None


@dataclass
class Script:
    inputs: dict[Variable, Expression] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    functions: dict[str, Expression] = field(default_factory=dict)
    """How to get each operator that the statements call."""
    replayed: dict[int, str] = field(default_factory=dict)
    """The name of the operator that each op runs as."""
    skipped: dict[int, str] = field(default_factory=dict)
    """Why each op that does not run is left out."""
    substituted: dict[int, str] = field(default_factory=dict)
    work_s: float = 0.0
    """About how long its operators take on a CPU."""
    warnings: list[Notice] = field(default_factory=list)


def variables_in(value: Any) -> list[Variable]:
    if type(value) is Variable:
        return [value]
    found: list[Variable] = []
    if type(value) is Expression:
        value = (*value.args, *value.kwargs.values()) if value.kwargs else value.args
    for item in value.values() if type(value) is dict else value if isinstance(value, _SEQUENCES) else ():
        if type(item) is Variable:
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += variables_in(item)
    return found


def source_of(value: Any, names: dict[Variable, str]) -> str:
    """Python for a value. Only these few types can be written, which keeps a twin's text out of the code."""
    if value is None or type(value) in (bool, int, str):
        return ascii(value)
    if isinstance(value, Variable):
        return names[value]
    if isinstance(value, Expression):
        words = [names[item] if type(item) is Variable else source_of(item, names) for item in value.args]
        for key, item in value.kwargs.items():
            words.append(f"{_identifier(key)}={source_of(item, names)}")
        return f"{value.function}({', '.join(words)})"
    if isinstance(value, Name):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(source_of(item, names) for item in value)}]"
    if isinstance(value, tuple):
        return f"({', '.join(source_of(item, names) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!a}: {source_of(item, names)}' for key, item in value.items())}}}"
    if isinstance(value, complex):
        return f"complex({source_of(value.real, names)}, {source_of(value.imag, names)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) is float:
        return ascii(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.qscheme):
        return str(value)
    raise TypeError(f"cannot write a {type(value).__name__} as code")


def _identifier(name: str) -> str:
    if not name.isidentifier():
        raise TypeError(f"cannot write {name!r} as the name of an argument")
    return name
