"""Norms, activations, rotary positions and residuals: as one kernel each, or as `transformers` spells them."""

from torchtwin.models import Mlp
from torchtwin.planning.passes.operators import add, cast, dropout, fused, multiply, reshape, row_means, unary
from torchtwin.planning.passes.tape import Tensor, op
from torchtwin.planning.passes.writer import Writer


def norm(writer: Writer, x: Tensor, width: int = 0, kind: str = "", *, weighted: bool = True) -> Tensor:
    """Over each stretch of `width` in a row."""
    tape, kind, width = writer.tape, kind or writer.model.norm, width or x.width
    weight = writer.vector(width) if weighted and kind != "layer_weightless" else None
    if weight and kind == "layer":
        writer.vector(width)
    rows = reshape(tape, x, width)
    if writer.is_eager and kind != "layer":
        y = _norm_by_parts(writer, rows, weight, kind)
    elif writer.trainer.kernels == "compiled":
        y = fused(tape, [rows], tape.like(rows), [rows, tape.new((rows.rows, 1), "float32")])
    else:
        name = "_fused_rms_norm" if kind.startswith("rms") else "native_layer_norm"
        y, spread = tape.like(rows), tape.new((rows.rows, 1), "float32")
        tape.add(op(name, [rows], [y, spread]))
        tape.record(
            [rows],
            [y],
            lambda grad: [tape.run(f"{name}_backward", tape.like(rows), grad, rows, None, spread)],
        )
    return reshape(tape, y, x.width)


def _norm_by_parts(writer: Writer, x: Tensor, weight: Tensor | None, kind: str) -> Tensor:
    tape = writer.tape
    wide = cast(tape, x, "float32")
    if kind == "layer_weightless":
        return cast(tape, fused(tape, [wide], tape.like(wide), [wide]), x.dtype)
    squared = scaled = wide
    if kind == "layer_unbiased":
        squared, scaled = unary(tape, "sub", wide), unary(tape, "sub", wide)
    mean = row_means(tape, unary(tape, "pow", squared, "input", steps=3))
    y = multiply(tape, scaled, unary(tape, "rsqrt", unary(tape, "add", mean), "output", steps=3))
    y = cast(tape, y, x.dtype) if kind == "rms" else y
    return cast(
        tape,
        multiply(tape, y, weight.view(x.width, dtype=y.dtype) if not weight.needs_grad else weight)
        if weight
        else y,
        x.dtype,
    )


def activate(writer: Writer, mlp: Mlp, parts: list[Tensor]) -> Tensor:
    """`parts` are the gate and the value, apart or in one tensor; or the one input of an MLP with no gate."""
    tape, first = writer.tape, parts[0]
    width = sum(each.width for each in parts) // (1 + mlp.gated)
    if not writer.is_eager and writer.trainer.fuses_activation:
        return fused(tape, parts, tape.new((first.rows, width), first.dtype), parts)
    if mlp.gated and len(parts) == 1:
        parts = [first.view(first.rows, width) for _ in range(2)]
        tape.record([first], parts, lambda *grads: [tape.run("cat", tape.like(first), grads, -1)])
    gate, value = parts[0], parts[-1]
    if mlp.activation == "clamped_silu":
        gate, value = (unary(tape, "clamp", each, "input", steps=2) for each in parts)
        gate = multiply(tape, gate, unary(tape, "sigmoid", unary(tape, "mul", gate), "output"))
        value = unary(tape, "add", value)
    elif mlp.activation == "gelu_by_parts":
        inner = add(tape, gate, unary(tape, "mul", unary(tape, "pow", gate, "input", steps=3)))
        inner = unary(tape, "add", unary(tape, "tanh", unary(tape, "mul", inner), "output"))
        gate = multiply(tape, unary(tape, "mul", gate), inner)
    elif mlp.activation.startswith("relu"):
        gate = unary(tape, "relu", gate, "output")
        gate = unary(tape, "pow", gate, "input", steps=3) if mlp.activation == "relu2" else gate
    else:
        gate = unary(tape, mlp.activation, gate, "input")
    return multiply(tape, gate, value) if mlp.gated else gate


def gate(writer: Writer, x: Tensor, logits: Tensor) -> Tensor:
    tape = writer.tape
    if writer.is_eager:
        return multiply(tape, x, unary(tape, "sigmoid", logits, "output"))
    return fused(tape, [x, logits], tape.like(x), [x, logits])


def rotate(writer: Writer, x: Tensor) -> Tensor:
    tape = writer.tape
    if not writer.is_eager:
        return fused(tape, [x], tape.like(x))
    angles = writer.constant("angles", (x.rows, 1), x.dtype)
    # Half of it is negated, and joined to the other. Backward pads each half's gradient with zeros, and adds them.
    half = tape.run("neg", tape.new((x.rows, x.width // 2), x.dtype), x.view(x.rows, x.width // 2))
    turned = tape.run("cat", tape.like(x), (half, half), -1)

    def rule(grad: Tensor) -> list[Tensor]:
        part = tape.run("neg", tape.like(half), grad.view(*half.shape))
        return [
            tape.run("add", tape.like(x), *(tape.run("slice_backward", tape.like(x), part) for _ in range(2)))
        ]

    tape.record([x], [turned], rule)
    return add(tape, multiply(tape, x, angles), multiply(tape, turned, angles))


def residual(writer: Writer, x: Tensor, update: Tensor) -> Tensor:
    tape, rate = writer.tape, writer.model.residual_dropout
    if writer.is_eager or not rate:
        return add(tape, x, dropout(tape, update, rate))
    y, mask = tape.like(x), tape.like(x, "bool")
    tape.fuse([x, update], [y, mask])
    tape.record([x, update], [y], lambda grad: [grad, tape.run("_masked_scale", tape.like(x), grad, mask)])
    return y
