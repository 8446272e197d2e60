"""The ops of a program as NumPy columns, and the blocks in which they repeat."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchtwin.twin.room import check_room

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

OP_COLUMNS = ("call", "scope", "source", "thread", "stream", "phase")
OPERAND_COLUMNS = ("tensor", "storage", "offset", "content", "held")

_WORKING_COPIES = 4
"""A command's peak memory, in tables of the step that it reads: see benchmarks/scale."""


@dataclass(frozen=True, eq=False)
class OpTable:
    """`Op` and `Operand` in `program.py` say what each column means."""

    ops: Ints
    """A row for each op, with OP_COLUMNS."""
    operands: Ints
    """A row for each operand, with OPERAND_COLUMNS: every op's inputs and then its outputs."""
    bounds: Ints
    """Op i owns `operands[bounds[i]:bounds[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.ops)

    def column(self, name: str) -> Ints:
        if name in OP_COLUMNS:
            return self.ops[:, OP_COLUMNS.index(name)]
        return self.operands[:, OPERAND_COLUMNS.index(name)]

    def operand_owners(self) -> Ints:
        """For each operand, the index of its op."""
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))

    def operand_rows(self, rows: Ints) -> Ints:
        """The operands of some ops, in the order of `rows`."""
        widths = self.bounds[rows + 1] - self.bounds[rows]
        return np.repeat(self.bounds[rows] - bounds_of(widths)[:-1], widths) + np.arange(widths.sum())

    def take(self, rows: Ints) -> "OpTable":
        widths = self.bounds[rows + 1] - self.bounds[rows]
        return OpTable(self.ops[rows], self.operands[self.operand_rows(rows)], bounds_of(widths))

    def equals(self, other: "OpTable") -> bool:
        return np.array_equal(self.ops, other.ops) and np.array_equal(self.operands, other.operands)


@dataclass(frozen=True, eq=False)
class Repeat:
    """The stored ops `start:stop` run `count` times in a row.

    Pass i adds i times the steps to their rows. That is how each layer gets its own weights and scope, and
    how backward pass i finds what forward pass `count - 1 - i` saved. Repeats nest, but do not overlap.
    """

    start: int
    stop: int
    count: int
    op_steps: Ints
    """Shaped like the block's rows of `ops`. The call never changes."""
    operand_steps: Ints
    """Shaped like the block's rows of `operands`."""


def bounds_of(widths: Ints) -> Ints:
    return np.concatenate(([0], np.cumsum(widths))).astype(np.int64)


def run_counts(stored: OpTable, repeats: tuple[Repeat, ...]) -> Ints:
    """How often each stored op runs."""
    counts = np.ones(len(stored), np.int64)
    for repeat in repeats:
        counts[repeat.start : repeat.stop] *= repeat.count
    return counts


def unroll(stored: OpTable, repeats: tuple[Repeat, ...]) -> OpTable:
    """Spell out every op in the order in which it runs."""
    if not repeats:
        return stored
    counts = run_counts(stored, repeats)
    numbers = counts @ (len(OP_COLUMNS) + 1 + len(OPERAND_COLUMNS) * np.diff(stored.bounds))
    check_room(int(numbers) * 8 * _WORKING_COPIES, f"a step of {counts.sum():,} operators")
    # Outer blocks first, and from the end, so that each block is popped just before those inside it.
    pending = sorted(repeats, key=lambda repeat: (repeat.start, -repeat.stop))[::-1]
    return _unroll_range(stored, 0, len(stored), pending)[0]


def _unroll_range(stored: OpTable, start: int, stop: int, pending: list[Repeat]) -> tuple[OpTable, Ints]:
    """The ops that `start:stop` runs, and the stored row of each."""
    pieces = []
    while start < stop:
        if pending and pending[-1].start == start:
            repeat = pending.pop()
            pieces.append(_unroll_repeat(stored, repeat, pending))
            start = repeat.stop
        else:
            rows = np.arange(start, min(stop, pending[-1].start) if pending else stop)
            pieces.append((stored.take(rows), rows))
            start += len(rows)
    table = OpTable(
        np.concatenate([piece.ops for piece, _ in pieces]),
        np.concatenate([piece.operands for piece, _ in pieces]),
        bounds_of(np.concatenate([np.diff(piece.bounds) for piece, _ in pieces])),
    )
    return table, np.concatenate([rows for _, rows in pieces])


def _unroll_repeat(stored: OpTable, repeat: Repeat, pending: list[Repeat]) -> tuple[OpTable, Ints]:
    body, rows = _unroll_range(stored, repeat.start, repeat.stop, pending)
    passes = np.arange(repeat.count)[:, None, None]
    op_steps = repeat.op_steps[rows - repeat.start]
    operand_steps = repeat.operand_steps[stored.operand_rows(rows) - stored.bounds[repeat.start]]
    table = OpTable(
        (body.ops + passes * op_steps).reshape(-1, len(OP_COLUMNS)),
        (body.operands + passes * operand_steps).reshape(-1, len(OPERAND_COLUMNS)),
        bounds_of(np.tile(np.diff(body.bounds), repeat.count)),
    )
    return table, np.tile(rows, repeat.count)
