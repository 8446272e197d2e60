"""PyTorch's own operators and fused kernels, each with its backward pass and what it saves for that."""

from collections.abc import Sequence
from typing import Literal

from torchtwin.ops import CollectiveKind
from torchtwin.planning.passes.tape import Tape, Tensor, op, transfer

_DUALS: dict[CollectiveKind, CollectiveKind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
}


def fused(
    tape: Tape, inputs: Sequence[Tensor], output: Tensor, saved: Sequence[Tensor] = (), kernels: int = 1
) -> Tensor:
    """What is `saved` and is no input is written too, as a mask is."""
    tape.fuse(inputs, [output, *(each for each in saved if each not in (*inputs, output))], kernels)

    def rule(grad: Tensor) -> list[Tensor | None]:
        grads = [tape.like(each) if each.needs_grad else None for each in inputs]
        tape.fuse([grad, *saved], list(filter(None, grads)), kernels)
        return grads

    tape.record(inputs, [output], rule)
    return output


def cast(tape: Tape, x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    y = tape.run("_to_copy", tape.like(x, dtype), x)
    tape.record([x], [y], lambda grad: [tape.run("_to_copy", tape.like(x), grad)])
    return y


def unary(
    tape: Tape, name: str, x: Tensor, saves: Literal["input", "output", None] = None, steps: int = 1
) -> Tensor:
    """Its backward pass has `steps` kernels, of which the last reads what was saved."""
    y = tape.run(name, tape.like(x), x, *[2] * (name == "pow"))

    def rule(grad: Tensor) -> list[Tensor]:
        factor = {"input": [x], "output": [y], None: []}[saves]
        for _ in range(steps - 1):
            factor = [tape.run("mul", tape.like(x), *factor)]
        return [
            tape.run(f"{name}_backward" if name in ("silu", "gelu") else "mul", tape.like(x), grad, *factor)
        ]

    tape.record([x], [y], rule)
    return y


def multiply(tape: Tape, x: Tensor, factor: Tensor) -> Tensor:
    """The factor may be broadcast."""
    y = tape.run("mul", tape.like(x), x, factor)

    def rule(grad: Tensor) -> list[Tensor | None]:
        other = tape.run("mul", tape.like(x), grad, x) if factor.needs_grad else None
        if other and factor.shape != x.shape:
            other = tape.run("sum", tape.like(factor), other)
        return [tape.run("mul", tape.like(x), grad, factor) if x.needs_grad else None, other]

    tape.record([x, factor], [y], rule)
    return y


def add(tape: Tape, x: Tensor, other: Tensor) -> Tensor:
    y = tape.run("add", tape.like(x), x, other)
    tape.record([x, other], [y], lambda grad: [grad, grad])
    return y


def row_means(tape: Tape, x: Tensor) -> Tensor:
    y = tape.run("mean", tape.new((x.rows, 1), x.dtype), x)
    tape.record([x], [y], lambda grad: [tape.run("div", tape.like(x), grad)])
    return y


def reshape(tape: Tape, x: Tensor, width: int) -> Tensor:
    y = x.view(x.spec.numel // width, width)
    tape.record([x], [y], lambda grad: [grad])
    return y


def split(tape: Tape, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Into views, whose gradients have to be joined."""
    if len(widths) == 1:
        return [x]
    parts = [x.view(x.rows, width) for width in widths]
    tape.record([x], parts, lambda *grads: [tape.run("cat", tape.like(x), tuple(filter(None, grads)), -1)])
    return parts


def copy(tape: Tape, x: Tensor) -> Tensor:
    """Into a storage of its own. Its gradient is handed on as it is."""
    y = tape.run("clone", tape.like(x), x)
    tape.record([x], [y], lambda grad: [grad])
    return y


def dropout(tape: Tape, x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    y, mask = tape.like(x), tape.like(x, "bool")
    tape.add(op("native_dropout", (x, rate, True), [y, mask]))
    tape.record([x], [y], lambda grad: [tape.run("_masked_scale", tape.like(x), grad, mask)])
    return y


def moved(tape: Tape, kind: CollectiveKind, group: int, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A blocking collective, outside autograd."""
    with tape.statement("" if kind == "all_gather" else "transfer"):
        y = tape.empty(shape, x.dtype)
        tape.add(transfer(kind, group, x, y))
    return y


def exchange(tape: Tape, kind: CollectiveKind, group: int, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    y = moved(tape, kind, group, x, shape)
    tape.record([x], [y], lambda grad: [moved(tape, _DUALS.get(kind, kind), group, grad, x.shape)])
    return y
