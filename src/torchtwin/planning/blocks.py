"""Stretches of ops that can be placed at any depth of the model, for any micro-batch, and repeated."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from torchtwin.ops import Call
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
    Repeat,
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
    held: int = 0
    role: Role | None = None


class Line(NamedTuple):
    """An op, with a buffer for each of the call's operands."""

    call: Call
    buffers: tuple[Buffer, ...] = ()
    phase: Phase = Phase.FORWARD


@dataclass(frozen=True, eq=False)
class Block:
    ops: Ints
    operands: Ints
    widths: Ints
    moves: Ints
    """For each operand, how its row changes with the depth and with the micro-batch."""
    repeats: tuple[Repeat, ...] = ()

    def at(self, depth: int = 0, micro_batch: int = 0) -> "Block":
        return replace(self, operands=self.operands + self._steps(depth, micro_batch))

    def repeated(self, count: int, depth: int = 0, micro_batch: int = 0) -> "Block":
        """Each pass lies that much further on than the one before."""
        if count <= 1 or not len(self.ops):
            return self if count > 0 else join([])
        whole = Repeat(0, len(self.ops), count, np.zeros_like(self.ops), self._steps(depth, micro_batch))
        return replace(self, repeats=(whole, *self.repeats))

    def _steps(self, depth: int, micro_batch: int) -> Ints:
        return np.asarray(self.moves[:, 0] * depth + self.moves[:, 1] * micro_batch)


def join(blocks: Sequence[Block]) -> Block:
    starts = bounds_of(np.array([len(block.ops) for block in blocks], np.int64)).tolist()

    def joined(name: str, *shape: int) -> Ints:
        return np.concatenate([np.zeros((0, *shape), np.int64), *(getattr(block, name) for block in blocks)])

    return Block(
        joined("ops", len(OP_COLUMNS)),
        joined("operands", len(OPERAND_COLUMNS)),
        joined("widths"),
        joined("moves", 2, len(OPERAND_COLUMNS)),
        tuple(
            replace(repeat, start=repeat.start + start, stop=repeat.stop + start)
            for block, start in zip(blocks, starts, strict=False)
            for repeat in block.repeats
        ),
    )


class Library:
    """The calls, names and labels that its blocks refer to by number."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._call_numbers = Interned[bytes]()
        self._names, self._contents, self._labels = Interned[Hashable](), Interned[Content](), Interned[str]()

    def block(self, label: str, lines: Iterable[Line]) -> Block:
        ops, operands, widths, moves = [], [], [], []
        for call, buffers, phase in lines:
            if (number := self._call_numbers.number(msgspec.msgpack.encode(call))) == len(self._calls):
                self._calls.append(call)
            ops.append((number, self._labels.number(label), NONE, 0, 0, phase))
            widths.append(len(buffers))
            for name, nbytes, depth, per_micro_batch, held, role in buffers:
                own, stored = self._names.number(name) + (depth or 0) * _DEPTH, nbytes is not None
                operands.append(
                    (own, own if stored else NONE, 0, self._contents.number(Content(nbytes or 0, role)), held)
                )
                steps = _DEPTH * (depth is not None), _MICRO_BATCH * per_micro_batch
                moves.append([(step, step * stored, 0, 0, 0) for step in steps])
        return Block(
            np.array(ops, np.int64).reshape(-1, len(OP_COLUMNS)),
            np.array(operands, np.int64).reshape(-1, len(OPERAND_COLUMNS)),
            np.array(widths, np.int64),
            np.array(moves, np.int64).reshape(-1, 2, len(OPERAND_COLUMNS)),
        )

    def program(self, block: Block) -> Program:
        ops, operands, content = block.ops.copy(), block.operands.copy(), OPERAND_COLUMNS.index("content")
        calls, ops[:, 0] = np.unique(ops[:, 0], return_inverse=True)
        sizes, operands[:, content] = np.unique(operands[:, content], return_inverse=True)
        return Program(
            calls=tuple(self._calls[number] for number in calls.tolist()),
            scopes=tuple(Scope("label", label) for label in self._labels.values),
            sources=(),
            contents=tuple(self._contents.values[number] for number in sizes.tolist()),
            stored=OpTable(ops, operands, bounds_of(block.widths)),
            repeats=block.repeats,
        )
