"""One module for each slow pattern. Each has a `RULE`, and is found automatically."""

import ast
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Literal

from torchtwin.diagnosis.protocol import Profile
from torchtwin.diagnosis.source.edits import Edit
from torchtwin.diagnosis.source.facts import Facts


@dataclass(frozen=True)
class HostCost:
    """Where in the host's profile a pattern's time lies."""

    nodes: Sequence[ast.expr | ast.stmt]
    share: float
    """How much of that time goes away with the pattern."""
    reach: Literal["call", "lines", "callees", "loader"] = "lines"
    """Just the call's own line; all the nodes' lines; those and what they call; or the loader made there."""
    weight: float = 1.0
    """Against others of its rule on the same line."""
    reads: float | None = None
    """If given, it costs no more than this many reads of an element."""


@dataclass(frozen=True)
class Match:
    node: ast.expr | ast.stmt
    evidence: str
    rewrite: Callable[[], list[Edit]] | None = None
    """Raises UnsafeError where the pattern has to stay."""
    cost: HostCost | None = None
    least_share: float = 0.0
    """Of the step. Below it, a run shows the code to be ordinary and not a finding."""
    also: Sequence[ast.expr] = field(default_factory=tuple)
    """Other expressions that it accounts for, which later rules then leave out."""
    adds_workers: bool = False
    measured: Callable[[Profile], float] | None = None
    """Its share of the step, where that lies on no line of its own."""


@dataclass(frozen=True)
class Rule:
    name: str
    advice: str
    find: Callable[[Facts], Iterable[Match]]
    order: int
    """Where two rules see the same expression or the same time, the lower has it."""
    device: Literal["waits", "uploads"] | None = None
    """What it costs on a GPU, beyond any time on the host."""
    keeps_copies: bool = False
    """Its remedy takes away the waiting, but not the copying."""
    saves_memory: bool = False
    """So its rewrite is worth having though the step is no shorter."""


@cache
def all_rules() -> dict[str, Rule]:
    rules = (import_module(f"{__name__}.{module.name}").RULE for module in pkgutil.iter_modules(__path__))
    return {rule.name: rule for rule in sorted(rules, key=lambda rule: rule.order)}


def times(count: float | None) -> str:
    """For evidence: " 64 times a step", or nothing where there was no run."""
    if not count:
        return ""
    return " once a step" if round(count) <= 1 else f" {round(count):,} times a step"
