"""Fusion: several ops become one kernel, which stores no intermediates."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, groupby
from typing import Any

import numpy as np

from torchtwin.errors import Notice
from torchtwin.ops import FUSED, IDLE_FAMILIES, Call, Family, Replaced, TensorSpec, family
from torchtwin.twin.builder import Interned
from torchtwin.twin.columns import OPERAND_COLUMNS, OpTable, bounds_of
from torchtwin.twin.liveness import lifetimes
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.passes.rewriting import Editor
from torchtwin.twin.program import NONE, Phase, Program

POINTWISE_FAMILIES = (Family.ELEMENTWISE, Family.COPY, Family.FILL)
_ROW_WISE = (Family.REDUCTION, Family.NORMALIZATION, Family.SOFTMAX)
_FUSED_AWAY = Replaced("torchtwin::fused_away", by=())


def fuse_compiled(twin: Twin) -> Twin:
    """For compiled regions that were recorded as eager ops, a guess at what is made of those between two GEMMs."""
    notes = []

    def compiled(step: Step) -> Step:
        if not step.program.was_left_eager:
            return step
        editor, region = Editor(step), step.program.enclosing("compiled", outermost=True)
        generated = step.program.of_each_op(lambda call: call.name.startswith("triton_"))
        fusible = (region != NONE) & editor.in_families(POINTWISE_FAMILIES + _ROW_WISE) & ~generated
        # A run of fusible ops ends at any other work, and at the edge of its region.
        keys = np.where(fusible, region * len(Phase) + step.program.table.column("phase"), NONE).tolist()
        working = np.flatnonzero(~editor.in_families(IDLE_FAMILIES)).tolist()
        if not (runs := [list(run) for key, run in groupby(working, keys.__getitem__) if key != NONE]):
            return step
        row_wise = editor.in_families(_ROW_WISE)
        kernels = [max(int(row_wise[run].sum()), 1) for run in runs]
        editor.absorb(
            np.flatnonzero((region != NONE) & editor.in_families([Family.VIEW, Family.BOOKKEEPING]))
        )
        notes.append(
            Notice(
                "fusion-guessed",
                f"{sum(map(len, runs)):,} operators under torch.compile are priced as {sum(kernels):,} fused kernels. "
                "This is approximate: the compiler may fuse and recompute differently.",
            )
        )
        return fuse(editor.step(), runs, kernels)

    return twin.map_steps(compiled).noting(*notes[:1])


def fuse(step: Step, runs: Sequence[Sequence[int]], kernels: Sequence[int]) -> Step:
    """The first op of each run does all its work, in so many kernels. The others keep their places, empty."""
    program, table, flow = step.program, step.program.table, _DataFlow(step.program)
    calls, ops, operands = Interned[Call](), table.ops.copy(), table.operands.copy()
    kept, owner = np.ones(len(operands), bool), table.operand_owners()
    away = len(program.calls) + calls.number(_FUSED_AWAY)
    place, private = np.arange(len(operands)), list[int]()
    for run, count in zip(runs, kernels, strict=True):
        rows = table.operand_rows(np.array(run))
        read, written = flow.boundary(rows.tolist(), run[0])
        inside = Counter(flow.storage[row] for row in rows.tolist())
        stored = [row for storage, row in written.items() if flow.is_needed_outside(storage, inside[storage])]
        private += written.keys() - {flow.storage[row] for row in stored}
        inputs, outputs = (tuple(flow.spec[row] for row in side) for side in (read, stored))
        ops[run, 0] = away
        ops[run[0], 0] = len(program.calls) + calls.number(Call(FUSED, "", (inputs, count), outputs))
        outer = read + stored
        kept[rows], kept[outer] = False, True
        owner[outer], place[outer] = run[0], range(len(outer))
        operands[outer, OPERAND_COLUMNS.index("held")] = [flow.held_after(row, run) for row in outer]
    order = np.lexsort((place, owner))
    order = order[kept[order]]
    fused = OpTable(ops, operands[order], bounds_of(np.bincount(owner[order], minlength=len(ops))))
    editor = Editor(
        replace(
            step, program=replace(program, calls=(*program.calls, *calls.values), stored=fused, repeats=())
        )
    )
    for storage in private:  # A view or an allocation may still name it.
        editor.resize(storage, 0)
    return editor.step()


class _DataFlow:
    """Lists have an entry for each operand of the program."""

    def __init__(self, program: Program) -> None:
        table, lives, (specs, which) = program.table, lifetimes(program), program.operand_specs()
        self.storage: list[int] = table.column("storage").tolist()
        self.spec: list[Any] = [specs[number] for number in which.tolist()]
        self._is_output = program.output_mask().tolist()
        # Allocations and views say nothing of who needs a tensor.
        works = program.of_each_op(lambda call: family(call) not in IDLE_FAMILIES)[table.operand_owners()]
        self._uses = Counter(compress(self.storage, works))
        self._held = dict(zip(self.storage, table.column("held").tolist(), strict=True))
        facts = zip(*(column.tolist() for column in (lives.born, lives.freed, lives.nbytes)), strict=True)
        self._lives = dict(zip(lives.storage.tolist(), facts, strict=True))

    def boundary(self, rows: list[int], first_op: int) -> tuple[list[int], dict[int, int]]:
        """The operands that are read from outside, and for each storage that is written, the largest."""
        views, written = defaultdict[int, dict[TensorSpec, int]](dict), dict[int, int]()
        for row in (row for row in rows if self.storage[row] != NONE):
            storage = self.storage[row]
            if self._is_output[row]:
                written[storage] = max(row, written.get(storage, row), key=self._nbytes)
            elif storage not in written and self._lives[storage][0] < first_op:
                views[storage][self.spec[row]] = row
        read: list[int] = []
        for storage, found in views.items():
            overlap = sum(spec.nbytes for spec in found) > self._lives[storage][2]
            read += [max(found.values(), key=self._nbytes)] if overlap else found.values()
        return read, written

    def is_needed_outside(self, storage: int, uses_inside: int) -> bool:
        """A result that nothing reads must be wanted outside the step."""
        outlives = self._lives[storage][0] == NONE or self._held[storage] < 0
        return self._uses[storage] > uses_inside or uses_inside == 1 or outlives

    def held_after(self, row: int, run: Sequence[int]) -> int:
        held, (born, freed, _) = self._held[self.storage[row]], self._lives[self.storage[row]]
        if held < 0 or (born == NONE and not held):
            return int(held)
        return int(freed - run[0]) if freed > run[-1] or born == NONE else 0

    def _nbytes(self, row: int) -> int:
        return int(self.spec[row].nbytes)
