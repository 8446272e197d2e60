"""What a batch's ops are written with. Each reads the result of the one before."""

import math
from collections.abc import Container
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from torchtwin.models import Model
from torchtwin.ops import FUSED, PACKED_LINEAR, CollectiveKind, item_bytes
from torchtwin.ops.dtypes import values_in
from torchtwin.planning.blocks import Line
from torchtwin.planning.passes.tape import Tensor, op, transfer
from torchtwin.planning.serving.formats import Format, Formats
from torchtwin.planning.serving.layout import Layout
from torchtwin.twin import Role

TENSOR, DATA, PIPELINE = range(3)
"""A rank's process groups."""


class Batch(NamedTuple):
    """What one data-parallel rank runs at once."""

    decodes: int = 0
    context: float = 0
    """The mean of the tokens that those requests have in the KV cache."""
    chunks: int = 0
    """Of prompts."""
    chunk: float = 0
    """Their mean length."""
    earlier: float = 0
    """The tokens before each, as a mean that gives their attention as many scores."""

    @property
    def tokens(self) -> int:
        return self.decodes + round(self.chunks * self.chunk)

    @property
    def requests(self) -> int:
        return self.decodes + self.chunks

    def later(self, rounds: float) -> "Batch":
        return self._replace(context=self.context + rounds, earlier=self.earlier + rounds * self.chunk)


class Work(IntEnum):
    """A batch's ops, by the sizes that they depend on."""

    TOKENS = 0
    EXPERTS = 1
    """On the tokens of all ranks that step together."""
    DECODE = 2
    PREFILL = 3
    HEAD = 4


class Writer:
    """It leaves out all but the `wanted` work."""

    def __init__(
        self, model: Model, layout: Layout, formats: Formats, batch: Batch, wanted: Container[Work]
    ) -> None:
        self.model, self.layout, self.formats, self.batch = model, layout, formats, batch
        self.tuning, self.dtype = layout.kernels, formats.wide.operands
        self.lines: list[Line] = []
        self.parameters = self.weight_bytes = 0.0
        """Those of one GPU."""
        self._wanted, self._names, self._module = wanted, count(), ""
        self._last = Tensor.named("hidden", (batch.tokens, model.hidden), self.dtype, depth=None)
        tokens = batch.tokens
        self._rows = tokens, tokens * layout.dp, batch.decodes, tokens - batch.decodes, batch.requests
        self.rows, self._writes = 0, False

    def begin(self, work: Work, module: str) -> bool:
        """Whether what follows is written."""
        self.rows, self._module = self._rows[work], module
        self._writes = work in self._wanted and self.rows > 0
        return self._writes

    def read(self, *shape: int, dtype: str = "") -> Tensor:
        """The last result, or if that is too small, an earlier one."""
        view = self._last.view(*shape, dtype=dtype or self.dtype)
        fits = view.spec.nbytes <= (view.buffer.nbytes or 0)
        return view if fits else Tensor.named(("earlier", shape, view.dtype), shape, view.dtype, depth=None)

    def new(self, *shape: int, dtype: str = "") -> Tensor:
        return Tensor.named(next(self._names), shape, dtype or self.dtype)

    def lasting(self, *shape: int, dtype: str = "", role: Role = "buffer") -> Tensor:
        return Tensor.named(next(self._names), shape, dtype or self.dtype, per_micro_batch=False, role=role)

    def run(self, name: str, result: Tensor, *args: object) -> None:
        self.lines.append(op(name, args, [result])._replace(module=self._module))
        self._last = result

    def stream(self, read: float, written: float, kernels: int = 1) -> None:
        """Kernels that read and write so many wide values for each row, between them."""
        if self._writes and kernels:
            source, result = (max(round(self.rows * each), 1) for each in (read, written))
            self.run(FUSED, self.new(result), (self.read(source),), kernels)

    def hold(self, parameters: float, bits: float = 16) -> None:
        if self._writes:
            self.parameters += parameters
            self.weight_bytes += parameters * bits / 8

    def linear(self, depth: int, width: int, form: Format, *, quantizes: bool = True) -> None:
        """A narrow GEMM first `quantizes` its input, unless the kernel before has done so."""
        if not self._writes:
            return
        self.hold(depth * width, form.bits)
        if form is self.formats.wide:
            weight = self.lasting(depth, width, role="parameter")
            self.run("mm", self.new(self.rows, width), self.read(self.rows, depth), weight)
            return
        self.stream(depth, depth * form.bits / 16, kernels=quantizes and form.operands != self.dtype)
        self.packed(self.rows, depth, width, form)

    def packed(self, rows: int, depth: int, width: int, form: Format, groups: float = 1) -> None:
        source = self.read(rows, -(-depth // values_in(form.operands)), dtype=form.operands)
        weight = self.lasting(
            math.ceil(groups * depth * width * form.bits / 8), dtype="uint8", role="parameter"
        )
        factors = map(float, (form.slowdown, form.memory_slowdown, form.activity))
        self.run(PACKED_LINEAR, self.new(rows, width), source, weight, max(round(groups), 1), *factors)

    def exchange(self, kind: CollectiveKind, group: int, sent: float, received: float) -> None:
        """So many wide values for each row."""
        if self._writes and (self.layout.tp, self.layout.dp)[group] > 1:
            source = self.read(max(round(self.rows * sent), 1))
            result = source
            if kind != "all_reduce":
                self.run("empty", result := self.new(max(round(self.rows * received), 1)))
            self.lines.append(transfer(kind, group, source, result)._replace(module=self._module))

    def add_up(self) -> None:
        """Over the tensor-parallel ranks."""
        self.exchange("all_reduce", TENSOR, self.model.hidden, self.model.hidden)

    def values_of(self, dtype: str) -> float:
        """How many wide values take the room of one of these."""
        return item_bytes(dtype) / item_bytes(self.dtype)
