"""Linear layers: split over tensor-parallel ranks, in 8 or 4 bits, frozen beside an adapter, or one for each expert."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Literal, NamedTuple, TypeVar

from torchtwin.ops import CollectiveKind, item_bytes
from torchtwin.ops.dtypes import values_in
from torchtwin.planning.blocks import Buffer
from torchtwin.planning.groups import On
from torchtwin.planning.layout import NARROW_DTYPES
from torchtwin.planning.passes import operators
from torchtwin.planning.passes.operators import moved
from torchtwin.planning.passes.tape import Tensor, hold, transfer, wait
from torchtwin.planning.passes.writer import UnitKey, Weight, Writer

T = TypeVar("T")
Split = Literal["columns", "rows", None]


def linear(
    writer: Writer, x: Tensor, width: int, split: Split = None, *, bias: bool = False, plain: bool = False
) -> Tensor:
    """`width` is a rank's own. A `plain` one is never narrowed, quantized or adapted."""
    return Linear(writer, x, [width], split, bias=bias, plain=plain).forward()[0]


def columns(
    writer: Writer, x: Tensor, widths: Sequence[int], *, packed: bool, bias: bool = False
) -> list[Tensor]:
    """Several that read one input, as one GEMM if they are `packed`."""
    outputs = Linear(writer, x, [sum(widths)] if packed else widths, "columns", bias=bias).forward()
    return operators.split(writer.tape, outputs[0], widths) if packed else outputs


class _Operand(NamedTuple):
    """A matrix, as the GEMMs along its rows and along its columns read it."""

    by_rows: Tensor
    by_columns: Tensor


class _Adapter(NamedTuple):
    down: Weight
    up: Weight


class Linear:
    def __init__(
        self,
        writer: Writer,
        x: Tensor,
        widths: Sequence[int],
        split: Split = None,
        *,
        bias: bool = False,
        plain: bool = False,
        experts: int = 0,
        weight: Weight | None = None,
    ) -> None:
        """With `experts`, each has as many of the rows."""
        layout, holds = writer.layout, "experts" if experts else "layer"
        self._writer, self._tape, self._x, self._widths, self._bias = writer, writer.tape, x, widths, bias
        self._groups, self._holds = experts or 1, holds
        self._split = split if layout.tp > 1 else None
        self._narrow = None if plain else NARROW_DTYPES.get(layout.dtype)
        self._rows = x.rows * (layout.tp if split == "columns" and layout.splits_sequence else 1)
        self._overlaps = layout.overlap == "all" and layout.splits_sequence and not plain
        self._weights = [
            weight or writer.weight(self._groups * x.width, width, holds=holds, quantizable=not plain)
            for width in widths
        ]
        self._adapters = [
            _Adapter(writer.weight(x.width, rank, adapter=True), writer.weight(rank, width, adapter=True))
            for width in widths
            if (rank := layout.lora * (not plain and not experts))
        ]
        self._reduced: list[Tensor] = []
        for width in widths if bias else ():
            writer.vector(self._groups * width, holds)
        self._trains = self._weights[0].gradient is not None
        adapted = sum(layout.lora * (x.width + width) for width in widths[: len(self._adapters)])
        writer.flops += (
            2 * self._rows * ((1 + x.needs_grad + self._trains) * x.width * sum(widths) + 3 * adapted)
        )
        if self._narrow and writer.trainer.accumulates:
            copies = 1 + self._keeps_two
            nbytes = self._groups * x.width * sum(widths) * copies // values_in(self._narrow)
            writer.units[UnitKey(holds, not self._trains)].narrow_bytes += nbytes

    def forward(self) -> list[Tensor]:
        x, tape = self._narrowed(self._x), self._tape
        if self._split == "rows":
            whole, outputs = x.by_columns, [self._summed(lambda into: self._products(x.by_rows, into)[0])]
        elif self._split == "columns":
            whole, outputs = self._gathered(x.by_rows, lambda whole: (whole, self._products(whole)))
            whole = x.by_columns if self._writer.trainer.regathers or whole is x.by_rows else whole
        else:
            whole, outputs = x.by_columns, self._products(x.by_rows)
        tape.record(
            [self._x],
            outputs,
            lambda *grads: [self._backward(whole, grads)],
            self._trains or bool(self._adapters),
        )
        return outputs

    def _products(self, x: Tensor, into: Tensor | None = None) -> list[Tensor]:
        tape, k, outputs = self._tape, self._x.width, []
        for number, (weight, width) in enumerate(zip(self._weights, self._widths, strict=True)):
            y = into or tape.new((self._rows, width), self._writer.dtype)
            self._gemm(self._rows, width, k, x, self._usable(weight), y)
            if self._bias and self._holds == "experts":  # No grouped GEMM adds one.
                y = tape.run("add", tape.like(y), y)
            for down, up in self._adapters[number : number + 1]:
                self._reduced.append(self._wide_gemm(self._rows, down.value.width, k, x, down.value))
                update = self._wide_gemm(self._rows, width, down.value.width, self._reduced[-1], up.value)
                update = tape.run("mul", tape.like(y), update) if self._writer.is_eager else update
                y = tape.run("add", into or tape.like(y), y, update)
            outputs.append(y)
        return outputs

    def _backward(self, saved: Tensor, wide_grads: Sequence[Tensor]) -> Tensor | None:
        writer, tape, layout = self._writer, self._tape, self._writer.layout
        for grad in wide_grads if self._bias and self._trains else ():
            tape.run("sum", tape.new((grad.width,), grad.dtype), grad)
        narrowed = list(map(self._narrowed, wide_grads))
        grads, for_weights = [each.by_rows for each in narrowed], [each.by_columns for each in narrowed]
        defers = layout.schedule == "zero-bubble"
        regathers = saved.rows < self._rows and (self._trains or bool(self._adapters))
        handles: list[Buffer] = []
        if regathers and not defers:
            saved = self._start("all_gather", saved, self._rows, handles)
        if self._split == "rows":
            whole, result = self._gathered(grads[0], lambda whole: (whole, self._input_gradient([whole])))
            for_weights = for_weights if whole is grads[0] else [whole]
        elif self._split == "columns" and not writer.trainer.regathers:
            result = self._summed(lambda into: self._input_gradient(grads, into), self._x.width)
        else:
            result = self._input_gradient(grads)
        for handle in handles:
            tape.add(wait(handle))
        handles = []
        if self._split == "columns" and writer.trainer.regathers:
            kind: CollectiveKind = "reduce_scatter" if layout.splits_sequence else "all_reduce"
            result = self._start(kind, result, self._x.rows, handles)
        with tape.writing_to(tape.deferred) if defers else nullcontext():
            if regathers and defers:
                saved = moved(tape, "all_gather", On.TENSOR, saved, (self._rows, saved.width))
            self._weight_gradients(saved, for_weights)
        for handle in handles:
            tape.add(wait(handle))
        return result

    def _input_gradient(self, grads: Sequence[Tensor], into: Tensor | None = None) -> Tensor:
        tape, k, parts = self._tape, self._x.width, []
        self._reduced_grads = []
        for number, (weight, width, grad) in enumerate(zip(self._weights, self._widths, grads, strict=True)):
            is_only = into and len(grads) == 1 and not self._adapters
            parts.append(into if into and is_only else tape.new((self._rows, k), self._writer.dtype))
            self._gemm(self._rows, k, width, grad, self._usable(weight), parts[-1])
            for down, up in self._adapters[number : number + 1]:
                scaled = tape.run("mul", tape.like(grad), grad) if self._writer.is_eager else grad
                self._reduced_grads.append(
                    self._wide_gemm(self._rows, down.value.width, width, scaled, up.value)
                )
                parts.append(
                    self._wide_gemm(self._rows, k, down.value.width, self._reduced_grads[-1], down.value)
                )
            while len(parts) > 1:
                parts = [tape.run("add", into or tape.like(parts[0]), *parts[:2]), *parts[2:]]
        return parts[0]

    def _weight_gradients(self, x: Tensor, grads: Sequence[Tensor]) -> None:
        k, rows = self._x.width, self._rows
        for weight, width, grad in zip(self._weights, self._widths, grads, strict=True):
            if weight.gradient:
                self._gemm(k, width, rows, x, grad, weight.gradient, of_weights=True)
                self._hand_to_autograd(k, width)
        for (down, up), grad, reduced, reduced_grad in zip(
            self._adapters, grads, self._reduced, self._reduced_grads, strict=False
        ):
            assert down.gradient and up.gradient
            self._wide_gemm(k, reduced.width, rows, x, reduced_grad, down.gradient)
            self._wide_gemm(reduced.width, up.value.width, rows, reduced, grad, up.gradient)

    def _hand_to_autograd(self, k: int, width: int) -> None:
        """Transformer Engine gives it a stand-in for the gradient, and keeps one of each shape."""
        if self._writer.trainer.accumulates and self._writer.layout.attention == "flash":
            self._tape.add(hold(self._writer.constant("stand-in", (k, width), self._writer.dtype)))

    def _gemm(
        self, m: int, n: int, k: int, left: Tensor, right: Tensor, out: Tensor, of_weights: bool = False
    ) -> None:
        groups, dtype = self._groups, self._narrow or self._writer.dtype
        m, k = (m, -(-k // groups)) if of_weights else (-(-m // groups), k)
        k, batch = -(-k // values_in(dtype)), (groups,) * (groups > 1)
        strides = (*(m * k,) * len(batch), 1, m) if of_weights else None
        operands = (
            left.view(*batch, m, k, dtype=dtype, strides=strides),
            right.view(*batch, k, n, dtype=dtype),
        )
        result = out.view(*batch, m, n)
        # Only under CUDA graphs has Transformer Engine one kernel for all the experts.
        loops = batch and self._writer.trainer.kernels == "fused" and not self._writer.layout.cuda_graphs
        name = "torchtwin::gemm_loop" if loops else "bmm" if batch else "mm"
        if of_weights and self._writer.trainer.accumulates:
            self._tape.run(
                {"bmm": "baddbmm_", "mm": "addmm_"}.get(name, f"{name}_"), result, result, *operands
            )
        else:
            self._tape.run(name, result, *operands, mark="gemm")

    def _wide_gemm(
        self, m: int, n: int, k: int, left: Tensor, right: Tensor, out: Tensor | None = None
    ) -> Tensor:
        dtype = self._writer.dtype
        result = out or self._tape.new((m, n), dtype)
        return self._tape.run(
            "mm", result, left.view(m, k, dtype=dtype), right.view(k, n, dtype=dtype), mark="gemm"
        )

    def _usable(self, weight: Weight) -> Tensor:
        tape, value = self._tape, weight.value
        if weight.bits:
            stored = value.view(math.ceil(value.spec.numel * weight.bits / 8), dtype="uint8")
            tape.fuse([stored], [value := tape.like(value)])
        if self._narrow and not self._writer.trainer.accumulates:
            tape.fuse([self._scaled(value, widens=False)], [value := self._narrow_like(value)])
        return value

    @property
    def _keeps_two(self) -> bool:
        """Scales for blocks run along one direction, so the other needs a copy of its own."""
        return self._writer.site.transposes_fp8 or self._writer.layout.dtype != "fp8"

    def _narrow_like(self, x: Tensor) -> Tensor:
        assert self._narrow
        return self._tape.new(
            (x.rows, -(-x.width * item_bytes(self._narrow) // values_in(self._narrow))), self._narrow
        )

    def _narrowed(self, x: Tensor) -> _Operand:
        if not self._narrow:
            return _Operand(x, x)
        copies = [self._narrow_like(x) for _ in range(1 + (self._keeps_two and self._trains))]
        self._tape.fuse([self._scaled(x)], copies)
        return _Operand(copies[0], copies[-1])

    def _scaled(self, x: Tensor, widens: bool = True) -> Tensor:
        """torchao first finds a tensor's largest value, where Inductor leaves an activation in float32. Megatron takes
        that of the steps before."""
        if self._writer.layout.dtype != "fp8" or self._writer.trainer.accumulates:
            return x
        wide = [self._tape.like(x, "float32")] * widens
        self._tape.fuse([x], [*wide, self._tape.new((1,), "float32")], kernels=2)
        return next(iter(wide), x)

    def _reordered(self, x: Tensor) -> Tensor:
        """torchtitan has the batch outermost, so the ranks' parts of several sequences are not laid end to end."""
        layout = self._writer.layout
        is_mixed = layout.trainer.kernels == "compiled" and layout.splits_sequence and layout.micro_batch > 1
        return self._tape.run("clone", self._tape.like(x), x) if is_mixed else x

    def _start(self, kind: CollectiveKind, x: Tensor, rows: int, handles: list[Buffer]) -> Tensor:
        tape = self._tape
        y = x if kind == "all_reduce" else tape.empty((rows, x.width), x.dtype)
        if self._writer.layout.overlap != "none":
            handles.append(tape.handle())
        tape.add(transfer(kind, On.TENSOR, x, y, next(reversed(handles), None)))
        return y

    def _gathered(self, x: Tensor, use: Callable[[Tensor], T]) -> T:
        """A GEMM that overlaps it begins with the rank's own part."""
        tape, handles = self._tape, list[Buffer]()
        if not self._writer.layout.splits_sequence:
            return use(x)
        if not self._overlaps:
            return use(self._reordered(moved(tape, "all_gather", On.TENSOR, x, (self._rows, x.width))))
        with tape.statement("gemm"):
            found = use(self._start("all_gather", x, self._rows, handles))
            tape.add(wait(handles[0]))
        return found

    def _summed(self, make: Callable[[Tensor | None], Tensor], width: int = 0) -> Tensor:
        """Over the ranks. Where the GEMM overlaps that, its last part is still sent after it."""
        writer, tape, tp = self._writer, self._tape, self._writer.layout.tp
        shape = (writer.own_tokens, width or self._widths[0])
        if not self._overlaps:
            kind: CollectiveKind = "reduce_scatter" if writer.layout.splits_sequence else "all_reduce"
            return moved(tape, kind, On.TENSOR, self._reordered(make(None)), shape)
        with tape.statement("transfer"):
            partial, total = tape.empty((self._rows, shape[1]), writer.dtype), tape.empty(shape, writer.dtype)
            last, handle = self._rows // tp, tape.handle()
            tape.add(
                transfer(
                    "reduce_scatter", On.TENSOR, partial.view(self._rows - last, shape[1]), total, handle
                )
            )
            make(partial)
            tape.add(wait(handle))
            tape.add(transfer("reduce_scatter", On.TENSOR, partial.view(last, shape[1]), total))
        return total
