"""Putting a program together, one op at a time."""

import gc
from array import array
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import msgspec
import numpy as np

from torchtwin.ops import Call
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Ints, OpTable, bounds_of
from torchtwin.twin.program import NONE, Content, Op, Program, Scope, ScopeKind, Source

T = TypeVar("T", bound=Hashable)


class Interned(Generic[T]):
    """Numbers distinct values in the order in which they are first seen."""

    def __init__(self, values: Iterable[T] = ()) -> None:
        self.values = list(values)
        self._numbers = {value: number for number, value in enumerate(self.values)}

    def number(self, value: T) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number


def as_text(name: str) -> str:
    """A path or a word of a command may hold bytes that are not UTF-8, which a twin cannot store."""
    return name if name.isascii() else name.encode(errors="replace").decode()


class ProgramBuilder:
    def __init__(self, like: Program | None = None) -> None:
        """With `like`, that program's scope and source numbers stay valid, so its ops can be added as is."""
        self._scopes = Interned[Scope](like.scopes if like is not None else ())
        self._sources = Interned[Source](like.sources if like is not None else ())
        self._contents = Interned[Content]()
        self._calls: list[Call] = []
        self._call_numbers: dict[bytes, int] = {}
        self._widths: list[tuple[int, int]] = []
        self._encode = msgspec.msgpack.Encoder().encode
        self._ops = array("q")
        self._operands = array("q")

    def __len__(self) -> int:
        return len(self._ops) // len(OP_COLUMNS)

    def scope(self, kind: ScopeKind, name: str, parent: int = NONE, type: str = "") -> int:
        return self._scopes.number(Scope(kind, name, parent, type))

    def source(self, file: str, line: int) -> int:
        return self._sources.number(Source(as_text(file), line))

    def content(self, content: Content) -> int:
        return self._contents.number(content)

    def extend(self, ops: Ints, operands: Ints) -> None:
        """Append many ops at once, as the rows of an `OpTable` with this builder's numbers in them."""
        self._ops.frombytes(ops.ravel().view(np.uint8).data)
        self._operands.frombytes(operands.ravel().view(np.uint8).data)

    def add(self, op: Op) -> int:
        """Append an op, and return its index."""
        call = self.call(op.call)
        if (len(op.inputs), len(op.outputs)) != self._widths[call]:
            raise ValueError(
                f"{op.call.name} has {self._widths[call]} input and output operands, "
                f"but the op names {len(op.inputs)} and {len(op.outputs)}"
            )
        self._ops.extend((call, op.scope, op.source, op.thread, op.stream, op.phase))
        content_number = self._contents.number
        for tensor, storage, offset, content, held in op.inputs + op.outputs:
            self._operands.extend((tensor, storage, offset, content_number(content), held))
        return len(self) - 1

    def build(self) -> Program:
        ops = np.array(self._ops, np.int64).reshape(-1, len(OP_COLUMNS))
        operands = np.array(self._operands, np.int64).reshape(-1, len(OPERAND_COLUMNS))
        widths = np.array([sum(pair) for pair in self._widths], np.int64)
        return Program(
            tuple(self._calls),
            tuple(self._scopes.values),
            tuple(self._sources.values),
            tuple(self._contents.values),
            OpTable(ops, operands, bounds_of(widths[ops[:, 0]])),
        )

    def call(self, call: Call) -> int:
        # Keyed by its encoding, because Python finds 1, 1.0 and True equal and operators do not.
        number = self._call_numbers.setdefault(self._encode(call), len(self._calls))
        if number == len(self._calls):
            self._calls.append(call)
            self._widths.append((len(call.input_operands), len(call.output_operands)))
        return number


@contextmanager
def without_collector() -> Iterator[None]:
    """Building or pricing a program makes many objects and few cycles, which the collector would walk over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
