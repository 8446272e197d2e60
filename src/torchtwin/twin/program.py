"""A program: the work of one step on one rank, with no timings. Like ranks and like steps share one."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from operator import add
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from torchtwin.ops import Call, Handle, TensorSpec
from torchtwin.twin.columns import Ints, Mask, OpTable, Repeat, bounds_of, run_counts, unroll
from torchtwin.twin.summaries import Summary

NONE = -1
"""In a column: no scope, no source, no storage or no op."""

KEPT = -1
"""For `Operand.held`: the script never let go of it."""
HANDED_ON = -2
"""For `Operand.held`: it is an input of the next step, as a KV cache is."""


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    OPTIMIZER = 2
    LOADING = 3


ScopeKind = Literal["module", "label", "autograd", "operator", "compiled", "cuda_graph"]
Role = Literal["parameter", "buffer", "gradient", "optimizer_state"]


class Scope(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What an op ran inside: a module, a `record_function` label, an autograd node, a composite operator
    such as aten::linear, a region under `torch.compile`, or the replay of a CUDA graph."""

    kind: ScopeKind
    name: str
    """A module goes by its dotted path from the outermost one: "GPT2Model.h.0.attn"."""
    parent: int = NONE
    type: str = ""
    """A module's class."""


class Source(Struct, frozen=True):
    file: str
    line: int


class Content(Struct, frozen=True, omit_defaults=True):
    """What is known of an operand beyond its shape."""

    storage_bytes: int = 0
    role: Role | None = None
    values: Summary | None = None
    """Kept where the step first reads a tensor that it did not make, and where values steer an operator."""


class Operand(NamedTuple):
    """Which tensor or handle an op took or gave."""

    tensor: int
    """One view of one storage. An in-place result keeps its number; numbers are never reused."""
    storage: int = NONE
    """Tensors that alias each other share it. The op that first names it among its outputs allocates it;
    one that is first named among inputs existed before the step. NONE for a handle."""
    offset: int = 0
    """Into the storage, in elements."""
    content: Content = Content()
    held: int = 0
    """On a storage's last use: for how many more ops the script held it, counting on into the next step if
    need be; or KEPT, or HANDED_ON. For a storage that existed before the step, 0 means KEPT."""


class Op(NamedTuple):
    """One run of a call. Ops are made on demand: code that must be quick reads the columns."""

    call: Call
    inputs: tuple[Operand, ...] = ()
    """One for each of `call.input_operands`."""
    outputs: tuple[Operand, ...] = ()
    scope: int = NONE
    source: int = NONE
    thread: int = 0
    """0 is the thread that drives the step."""
    stream: int = 0
    """0 is the default stream."""
    phase: Phase = Phase.FORWARD


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in the order in which the host issued them. Make one with `ProgramBuilder`."""

    calls: tuple[Call, ...]
    scopes: tuple[Scope, ...]
    """A parent comes before its children."""
    sources: tuple[Source, ...]
    contents: tuple[Content, ...]
    stored: OpTable
    """Repeated blocks appear once here. `table` spells them out."""
    repeats: tuple[Repeat, ...] = ()

    @cached_property
    def table(self) -> OpTable:
        return unroll(self.stored, self.repeats)

    @cached_property
    def call_counts(self) -> Ints:
        """How often each of `calls` runs, found without unrolling."""
        counts = np.zeros(len(self.calls), np.int64)
        np.add.at(counts, self.stored.column("call"), run_counts(self.stored, self.repeats))
        return counts

    @cached_property
    def input_counts(self) -> Ints:
        """For each of `calls`, how many of its operands are inputs."""
        return np.array([len(operands) for operands in self._operands[0]], np.int64)

    @cached_property
    def _operands(self) -> tuple[list[list[TensorSpec | Handle]], ...]:
        return [call.input_operands for call in self.calls], [call.output_operands for call in self.calls]

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for programs that are stored alike."""
        digest = hashlib.sha256(
            msgspec.msgpack.encode((self.calls, self.scopes, self.sources, self.contents))
        )
        for block in (self.stored.ops, self.stored.operands):
            digest.update(block.tobytes())
        for repeat in self.repeats:
            digest.update(repr((repeat.start, repeat.stop, repeat.count)).encode())
            digest.update(repeat.op_steps.tobytes() + repeat.operand_steps.tobytes())
        return digest.digest()

    @cached_property
    def _length(self) -> int:
        return int(self.call_counts.sum())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Op:
        table = self.table
        index = range(len(table))[index]
        call, scope, source, thread, stream, phase = table.ops[index].tolist()
        rows = table.operands[table.bounds[index] : table.bounds[index + 1]].tolist()
        operands = tuple(
            Operand(tensor, storage, offset, self.contents[content], held)
            for tensor, storage, offset, content, held in rows
        )
        split = self.input_counts[call]
        return Op(
            self.calls[call], operands[:split], operands[split:], scope, source, thread, stream, Phase(phase)
        )

    def __iter__(self) -> Iterator[Op]:
        """A few thousand at a time, since reading NumPy's rows one by one is slow."""
        table, phases, splits = self.table, list(Phase), self.input_counts.tolist()
        for start in range(0, len(table), 4096):
            bounds = table.bounds[start : start + 4097]
            operands = tuple(
                Operand(tensor, storage, offset, self.contents[content], held)
                for tensor, storage, offset, content, held in table.operands[bounds[0] : bounds[-1]].tolist()
            )
            rows = zip(
                table.ops[start : start + 4096].tolist(), pairwise((bounds - bounds[0]).tolist()), strict=True
            )
            for (call, scope, source, thread, stream, phase), (first, stop) in rows:
                inputs, outputs = (
                    operands[first : first + splits[call]],
                    operands[first + splits[call] : stop],
                )
                yield Op(self.calls[call], inputs, outputs, scope, source, thread, stream, phases[phase])

    def of_each_op(self, question: Callable[[Call], float]) -> np.ndarray:
        """Asked once for each distinct call."""
        return np.array(list(map(question, self.calls)) or [False])[self.table.column("call")]

    @property
    def was_left_eager(self) -> bool:
        """Whether it has code under `torch.compile` that was recorded as its eager operators."""
        return any(scope.kind == "compiled" for scope in self.scopes) and not any(
            call.loops for call in self.calls
        )

    def counted_calls(self) -> list[tuple[Call, int]]:
        """Each call that runs, and how often."""
        return [
            (call, count) for call, count in zip(self.calls, self.call_counts.tolist(), strict=True) if count
        ]

    def scope_chain(self, scope: int) -> list[Scope]:
        """A scope and those around it, outermost first."""
        chain = []
        while scope != NONE:
            chain.append(self.scopes[scope])
            scope = chain[-1].parent
        return chain[::-1]

    def enclosing(self, *kinds: ScopeKind, outermost: bool = False) -> Ints:
        """For each op, the innermost scope of these kinds around it, or NONE."""
        found = [NONE] * (len(self.scopes) + 1)
        for number, scope in enumerate(self.scopes):
            is_taken = scope.kind in kinds and not (outermost and found[scope.parent] != NONE)
            found[number] = number if is_taken else found[scope.parent]
        return np.array(found, np.int64)[self.table.column("scope")]

    def operand_specs(self) -> tuple[list[TensorSpec | Handle], Ints]:
        """The operands of all calls, and which of them each row of `table.operands` is."""
        table, by_call = self.table, list(map(add, *self._operands))
        starts = bounds_of(np.array(list(map(len, by_call)), np.int64))[table.column("call")]
        rows = np.repeat(starts - table.bounds[:-1], np.diff(table.bounds)) + np.arange(len(table.operands))
        return [spec for specs in by_call for spec in specs], rows

    def output_mask(self) -> Mask:
        """Which rows of `table.operands` are outputs."""
        table = self.table
        first_output = table.bounds[:-1] + self.input_counts[table.column("call")]
        return np.arange(len(table.operands)) >= np.repeat(first_output, np.diff(table.bounds))
