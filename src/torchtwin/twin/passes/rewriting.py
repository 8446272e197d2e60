"""What passes change a program with."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike

from torchtwin.ops import Call, Family, Replaced, TensorSpec, family
from torchtwin.twin.builder import Interned, ProgramBuilder
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Mask, OpTable
from torchtwin.twin.model import Step
from torchtwin.twin.program import Content, Program


def rewritten(
    program: Program, call_of: Callable[[Call], Call], content_of: Callable[[Content, TensorSpec], Content]
) -> Program:
    """Once for each distinct call and content. `call_of` must keep a call's operands. What no op uses is dropped."""
    builder, table = ProgramBuilder(like=program), program.table
    ops, operands = table.ops.copy(), table.operands.copy()
    used, which = np.unique(table.column("call"), return_inverse=True)
    numbers = [builder.call(call_of(program.calls[number])) for number in used.tolist()]
    ops[:, OP_COLUMNS.index("call")] = np.array(numbers, np.int64)[which]

    specs, spec_of_row = program.operand_specs()
    pairs, which = np.unique(table.column("content") * len(specs) + spec_of_row, return_inverse=True)
    numbers = []
    for pair in pairs.tolist():
        content, spec = program.contents[pair // len(specs)], specs[pair % len(specs)]
        numbers.append(
            builder.content(content_of(content, spec) if isinstance(spec, TensorSpec) else Content())
        )
    operands[:, OPERAND_COLUMNS.index("content")] = np.array(numbers, np.int64)[which]
    builder.extend(ops, operands)
    return builder.build()


def working_family(call: Call) -> Family:
    """One whose work has gone elsewhere counts as a view."""
    return family(call.runs_as[0]) if call.runs_as else Family.VIEW


class Editor:
    """Changes what a step's ops run as. Each keeps its place, so that its recorded times still line up."""

    def __init__(self, step: Step) -> None:
        self._step, self.program = step, step.program
        self._calls, self._numbers = list(self.program.calls), dict[Hashable, int]()
        self._recorded = self.program.table.column("call")
        self._current, self._sizes = self._recorded.copy(), dict[int, int]()

    def call(self, op: int) -> Call:
        """What an op did before the editing."""
        return self.program.calls[int(self._recorded[op])]

    def ops_named(self, name: str) -> list[int]:
        """Of those that have not been replaced."""
        named = [number for number, call in enumerate(self.program.calls) if call.stem == name]
        return list(np.flatnonzero(np.isin(self._current, named)).tolist()) if named else []

    def in_families(self, families: Collection[Family]) -> Mask:
        return np.array([working_family(call) in families for call in self._calls], bool)[self._current]

    def storages(self, op: int) -> list[int]:
        """Those of its inputs, and then of its outputs."""
        table = self.program.table
        return list(table.column("storage")[table.bounds[op] : table.bounds[op + 1]].tolist())

    def replace(self, op: int, *by: Call, **how: Any) -> None:
        self._current[op] = self._number(int(self._recorded[op]), by, **how)

    def absorb(self, ops: ArrayLike) -> None:
        """Their work is now part of another op's."""
        rows = np.asarray(ops, np.int64)
        numbers, which = np.unique(self._recorded[rows], return_inverse=True)
        self._current[rows] = np.array([self._number(number, ()) for number in numbers.tolist()], np.int64)[
            which
        ]

    def resize(self, storage: int, nbytes: int) -> None:
        self._sizes[storage] = nbytes

    def step(self) -> Step:
        if not self._numbers and not self._sizes:
            return self._step
        table, contents = self.program.table, Interned(self.program.contents)
        edited = OpTable(table.ops.copy(), table.operands.copy(), table.bounds)
        edited.column("call")[:], storage, content = (
            self._current,
            edited.column("storage"),
            edited.column("content"),
        )
        for row in np.flatnonzero(np.isin(storage, list(self._sizes))).tolist() if self._sizes else ():
            resized = structs.replace(contents.values[content[row]], storage_bytes=self._sizes[storage[row]])
            content[row] = contents.number(resized)
        program = replace(
            self.program, calls=tuple(self._calls), contents=tuple(contents.values), stored=edited, repeats=()
        )
        return replace(self._step, program=program)

    def _number(self, recorded: int, by: tuple[Call, ...], **how: Any) -> int:
        number = self._numbers.setdefault((recorded, by, *how.items()), len(self._calls))
        if number == len(self._calls):
            fields = structs.astuple(self._calls[recorded])[: len(Call.__struct_fields__)]
            self._calls.append(Replaced(*fields, by=by, **how))
        return number
