"""A program under revision. Every op keeps its place, and only what it does changes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from torchtwin.twin.calls import Call
from torchtwin.twin.columns import Ints
from torchtwin.twin.operators.arguments import stem
from torchtwin.twin.operators.families import Family, family
from torchtwin.twin.program import NONE, Program


class Draft:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.items: list[tuple[Call, ...]] = [(call,) for call in program.calls]
        """What ops do. The program's own calls come first, under their own numbers."""
        self.families = [family(call) for call in program.calls]
        """That of the first call of each item."""
        self.item: Ints = program.table.column("call").copy()
        """For each op. NONE if its work is now part of another's."""
        self.resized: dict[int, int] = {}
        """The storages whose bytes change."""
        self.scratch: list[tuple[int, int]] = []
        """Memory that was not recorded, as the first op that it lives through and its bytes."""
        self.notes: list[str] = []
        self._numbers: dict[tuple[Call, ...], int] = {}

    def number(self, *calls: Call) -> int:
        number = self._numbers.setdefault(calls, len(self.items))
        if number == len(self.items):
            self.items.append(calls)
            self.families.append(family(calls[0]))
        return number

    def call(self, op: int) -> Call:
        """What an op did when it was recorded."""
        return self.program.calls[int(self.program.table.ops[op, 0])]

    def ops_named(self, name: str) -> list[int]:
        named = [number for number, call in enumerate(self.program.calls) if stem(call) == name]
        return list(np.flatnonzero(np.isin(self.item, named)).tolist()) if named else []

    def in_families(self, families: Iterable[Family]) -> NDArray[np.bool_]:
        """For each op. One whose work has gone elsewhere counts as a view."""
        wanted = set(families)
        return np.array([kind in wanted for kind in [*self.families, Family.VIEW]], bool)[self.item]

    def storages(self, op: int) -> list[int]:
        """Those of its inputs, and then of its outputs."""
        table = self.program.table
        return list(table.column("storage")[table.bounds[op] : table.bounds[op + 1]].tolist())

    def replace(self, first: int, last: int, call: Call) -> None:
        self.item[first : last + 1] = NONE
        self.item[last] = self.number(call)
