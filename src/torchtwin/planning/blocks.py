"""Stretches of ops that can be placed at any depth of the model, and for any micro-batch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from torchtwin.ops import Call, collective_call
from torchtwin.twin import (
    NONE,
    OP_COLUMNS,
    OPERAND_COLUMNS,
    Content,
    Interned,
    Ints,
    OpTable,
    Phase,
    Program,
    Role,
    Scope,
    bounds_of,
)

# A buffer's number is that of its name, plus these for each level of depth and for each micro-batch.
_DEPTH, _MICRO_BATCH = 1 << 20, 1 << 40


class Buffer(NamedTuple):
    """A storage or a handle, as a block names it."""

    name: Hashable
    nbytes: int | None
    """None for a handle."""
    depth: int | None = 0
    """That of the piece that it belongs to, from the block's own. None if the whole stage has only one."""
    per_micro_batch: bool = True
    role: Role | None = None


class Line(NamedTuple):
    """An op, with a buffer for each of the call's operands."""

    call: Call
    buffers: tuple[Buffer, ...] = ()
    phase: Phase = Phase.FORWARD
    module: str = ""
    stream: int = 0


def moved_to(depth: int, line: Line) -> Line:
    moved = (each if each.depth is None else each._replace(depth=each.depth + depth) for each in line.buffers)
    return line._replace(buffers=tuple(moved))


def coalesced(lines: Iterable[Line]) -> Iterator[Line]:
    """Ops on lists of tensors, and blocking collectives of one kind in one group, become one call each, in the place
    of the last of them."""
    keyed, alike = [(line, _kind(line.call)) for line in lines], defaultdict[Hashable, list[Line]](list)
    for line, kind in keyed:
        alike[kind].append(line)
    for line, kind in keyed:
        if kind is None:
            yield line
        elif line is alike[kind][-1]:
            yield _joined(alike[kind])


def _kind(call: Call) -> Hashable:
    if call.collective:
        return (call.collective.kind, call.collective.group) if call.collective.blocking else None
    if call.name.startswith(("aten::_foreach_", "aten::_fused_")):
        return call.name, tuple((spec.dtype, spec.device) for spec in call.input_tensors)
    return None


def _joined(lines: list[Line]) -> Line:
    """Each has one tensor in each of its lists."""
    last = lines[-1]
    lists = list(zip(*(line.call.input_tensors for line in lines), strict=True))
    buffers = [line.buffers[at] for at in range(len(lists)) for line in lines]
    if not last.call.collective:
        return last._replace(call=replace(last.call, args=tuple(lists)), buffers=tuple(buffers))
    sent, received = (sum(spec.nbytes for spec in side) for side in lists[:2])
    call = collective_call(replace(last.call.collective, input_bytes=sent, output_bytes=received), *lists[:2])
    return last._replace(call=call, buffers=(*buffers[: 2 * len(lines)], last.buffers[-1]))


@dataclass(frozen=True, eq=False)
class Block:
    table: OpTable
    moves: Ints
    """For each operand, how its number changes with the depth and with the micro-batch."""


Placed = tuple[Block, int, int]
"""With a depth and a micro-batch."""


def join(placed: Sequence[Placed]) -> Block:
    distinct = Interned[Block]([_EMPTY])
    rows = np.array([(distinct.number(block), depth, number) for block, depth, number in placed], np.int64)
    which, depths, numbers = rows.reshape(-1, 3).T
    tables = [block.table for block in distinct.values]
    pool = OpTable(
        np.concatenate([table.ops for table in tables]),
        np.concatenate([table.operands for table in tables]),
        bounds_of(np.concatenate([np.diff(table.bounds) for table in tables])),
    )
    starts = bounds_of(np.array(list(map(len, tables))))
    lengths = np.diff(starts)[which]
    ops = np.repeat(starts[which] - bounds_of(lengths)[:-1], lengths) + np.arange(lengths.sum())
    widths, operands = np.diff(pool.bounds)[ops], pool.operand_rows(ops)
    owner = np.repeat(np.repeat(np.arange(len(which)), lengths), widths)
    moves, moved = (
        np.concatenate([block.moves for block in distinct.values])[operands],
        pool.operands[operands],
    )
    shift = moves[:, 0] * depths[owner] + moves[:, 1] * numbers[owner]
    moved[:, 1] += shift * (moved[:, 1] != NONE)
    moved[:, 0] += shift
    return Block(OpTable(pool.ops[ops], moved, bounds_of(widths)), moves)


def _block(
    ops: Sequence[object], operands: Sequence[object], widths: Sequence[int], moves: Sequence[object]
) -> Block:
    table = OpTable(
        np.array(ops, np.int64).reshape(-1, len(OP_COLUMNS)),
        np.array(operands, np.int64).reshape(-1, len(OPERAND_COLUMNS)),
        bounds_of(np.array(widths, np.int64)),
    )
    return Block(table, np.array(moves, np.int64).reshape(-1, 2))


_EMPTY = _block([], [], [], [])


class Library:
    """The calls, names and scopes that its blocks refer to by number."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        """The first with each call."""
        self._call_numbers = Interned[bytes]()
        self._names, self._contents = Interned[Hashable](), Interned[tuple[int, Role | None]]()
        self._scopes = Interned[tuple[str, int]]()

    def block(self, label: str, lines: Iterable[Line]) -> Block:
        ops, operands, widths, moves = [], [], [], []
        outer = self._scopes.number((label, NONE))
        for line in lines:
            if (number := self._call_numbers.number(msgspec.msgpack.encode(line.call))) == len(self.lines):
                self.lines.append(line)
            scope = self._scopes.number((line.module, outer)) if line.module else outer
            ops.append((number, scope, NONE, 0, line.stream, line.phase))
            widths.append(len(line.buffers))
            for name, nbytes, depth, per_micro_batch, role in line.buffers:
                own = self._names.number(name) + (depth or 0) * _DEPTH
                operands.append(
                    (own, NONE if nbytes is None else own, 0, self._contents.number((nbytes or 0, role)), 0)
                )
                moves.append((_DEPTH * (depth is not None), _MICRO_BATCH * per_micro_batch))
        return _block(ops, operands, widths, moves) if ops else _EMPTY

    def program(self, block: Block) -> Program:
        ops = block.table.ops.copy()
        calls, ops[:, 0] = np.unique(ops[:, 0], return_inverse=True)
        return Program(
            calls=tuple(self.lines[number].call for number in calls.tolist()),
            scopes=tuple(
                Scope("label" if parent == NONE else "module", name, parent)
                for name, parent in self._scopes.values
            ),
            sources=(),
            contents=tuple(Content(*each) for each in self._contents.values),
            stored=OpTable(ops, block.table.operands, block.table.bounds),
        )
