"""Linear attention and state-space layers, as the chunked kernels of their authors run them.

No measurement of those is at hand. Each product of the algorithm is priced as a batched GEMM.
"""

from collections.abc import Sequence

from torchtwin.models import DeltaNet, Mamba, Mamba2
from torchtwin.planning.passes.attention_kernels import by_heads, by_positions
from torchtwin.planning.passes.linear import columns, linear
from torchtwin.planning.passes.operators import cast, fused, multiply, split, unary
from torchtwin.planning.passes.pointwise import norm
from torchtwin.planning.passes.tape import Tensor
from torchtwin.planning.passes.writer import Writer

DELTA_CHUNK = 64

Product = tuple[int, int, int, int]
"""How many there are in a chunk, and m, n and k."""


def delta_products(layer: DeltaNet, heads: int) -> list[Product]:
    """Keys with keys and queries, the triangular solve, and then the state's reads and its update."""
    chunk, dk, dv = DELTA_CHUNK, layer.key_size, layer.value_size
    sizes = [
        *[(chunk, chunk, dk)] * 2,
        (chunk, dk + dv, chunk // 2),
        *[(chunk, dv, dk)] * 2,
        (chunk, dv, chunk),
        (dk, dv, chunk),
    ]
    return [(heads, *each) for each in sizes]


def mamba2_products(layer: Mamba2, heads: int, groups: int) -> list[Product]:
    chunk, size, state = layer.chunk, layer.head_size, layer.state
    return [
        (groups, chunk, chunk, state),
        (heads, chunk, size, chunk),
        (heads, size, state, chunk),
        (heads, chunk, size, state),
    ]


def delta_net(writer: Writer, layer: DeltaNet, x: Tensor) -> Tensor:
    tp, chunk, (dk, dv) = writer.layout.tp, DELTA_CHUNK, (layer.key_size, layer.value_size)
    heads, key_heads = layer.heads // tp, layer.key_heads // tp
    widths = [2 * key_heads * dk + heads * dv, heads * dv, 2 * heads]
    mixed, z, decays = columns(writer, x, widths, packed=writer.trainer.packs_qkv)
    writer.vector(2 * heads)
    mixed = _convolve(writer, mixed, layer.taps, bias=False)
    saved = 9 * dk + 3 * dv + 5 * chunk + dk * dv // chunk if _is_plain(writer) else 2 * dk + chunk
    y = _scan(writer, [mixed, decays], z.width, chunk, delta_products(layer, heads), heads * saved)
    return linear(writer, _gated_norm(writer, y, z, dv), writer.model.hidden, "rows")


def mamba2(writer: Writer, layer: Mamba2, x: Tensor) -> Tensor:
    tp, chunk, size, state = writer.layout.tp, layer.chunk, layer.head_size, layer.state
    heads, groups = layer.heads // tp, max(layer.groups // tp, 1)
    widths = [heads * size, heads * size + 2 * groups * state, heads]
    z, mixed, steps = columns(writer, x, widths, packed=True, bias=layer.bias)
    writer.vector(3 * heads)
    mixed = _convolve(writer, mixed, layer.taps, bias=layer.convolution_bias)
    is_plain = _is_plain(writer)
    products = mamba2_products(layer, heads, heads if is_plain else groups)
    saved = 6 * size + 3 * chunk + 5 * state + 2 * size * state // chunk if is_plain else 1
    y = _scan(writer, [mixed, steps], z.width, chunk, products, heads * saved)
    return linear(writer, _gated_norm(writer, y, z, z.width), writer.model.hidden, "rows", bias=layer.bias)


def mamba(writer: Writer, layer: Mamba, x: Tensor) -> Tensor:
    tape, width = writer.tape, layer.width // writer.layout.tp
    mixed, z = columns(writer, x, [width, width], packed=True, bias=layer.bias)
    mixed = _convolve(writer, mixed, layer.taps, bias=layer.convolution_bias)
    sizes = [layer.step_rank, layer.state, layer.state]
    parts = split(tape, linear(writer, mixed, sum(sizes), plain=True), sizes)
    parts = [norm(writer, each) for each in parts] if layer.inner_norms else parts
    inputs = [mixed, z, linear(writer, parts[0], width, bias=True, plain=True), *parts[1:]]
    writer.vector(width * (layer.state + 1))
    # Its scan multiplies no matrices: each channel takes an exponential for each entry of its state.
    states = mixed.view(mixed.rows, width, layer.state, strides=(width, 1, 0))
    y = tape.run("exp", tape.like(mixed), states)
    kept = [tape.new((mixed.rows, 7 * width * (layer.state + 1) // 2), "float32")] * _is_plain(writer)
    if kept:  # A loop over the positions, with five kernels for each.
        tape.fuse(inputs, kept, kernels=5 * writer.length)

    def rule(grad: Tensor) -> list[Tensor]:
        for _ in range(2):
            tape.run("exp", tape.like(mixed), states)
        tape.fuse([grad, y, *inputs, *kept], grads := [tape.like(each) for each in inputs])
        return grads

    tape.record(inputs, [y], rule)
    return linear(writer, y, writer.model.hidden, "rows", bias=layer.bias)


def _is_plain(writer: Writer) -> bool:
    """Without their authors' kernels, these layers run as PyTorch's operators in float32, which save every step."""
    return writer.layout.attention == "eager"


def _convolve(writer: Writer, x: Tensor, taps: int, *, bias: bool) -> Tensor:
    tape = writer.tape
    writer.vector(x.width * (taps + bias))
    if _is_plain(writer):
        return unary(tape, "silu", fused(tape, [x], tape.like(x), [x]), "input")
    return fused(tape, [x], tape.like(x), [x])


def _gated_norm(writer: Writer, x: Tensor, z: Tensor, width: int) -> Tensor:
    tape = writer.tape
    if _is_plain(writer) and writer.is_eager:
        normed = cast(tape, norm(writer, x, width, "rms"), "float32")
        return cast(
            tape, multiply(tape, normed, unary(tape, "silu", cast(tape, z, "float32"), "input")), x.dtype
        )
    writer.vector(width)
    return fused(tape, [x, z], tape.like(x), [x, z])


def _scan(
    writer: Writer,
    inputs: Sequence[Tensor],
    width: int,
    chunk: int,
    products: Sequence[Product],
    saved: int,
) -> Tensor:
    """`saved` is the width of what it keeps beside its inputs. In 16 bits, backward computes the states again."""
    tape, cp = writer.tape, writer.layout.cp
    dtype = "float32" if (is_plain := _is_plain(writer)) else writer.dtype
    chunks = writer.layout.micro_batch * -(-writer.length // chunk)
    writer.flops += sum(6 * chunks * count * m * n * k for count, m, n, k in products)
    if cp > 1:
        inputs = [by_heads(writer, each, -(-each.width // cp)) for each in inputs]

    def multiply_all() -> None:
        for count, m, n, k in products:
            operands = (tape.empty((chunks * count, *each), dtype) for each in ((m, k), (k, n)))
            tape.run("bmm", tape.new((chunks * count, m, n), dtype), *operands)

    rows = inputs[0].rows
    y, kept = tape.new((rows, width // cp), writer.dtype), tape.new((rows, -(-saved // cp)), dtype)
    with tape.statement():
        multiply_all()
        tape.fuse(inputs, [y, kept])

    def rule(grad: Tensor) -> list[Tensor]:
        for _ in range(2 if is_plain else 3):
            multiply_all()
        tape.fuse([grad, kept, *([] if is_plain else inputs)], grads := [tape.like(each) for each in inputs])
        return grads

    tape.record(inputs, [y], rule)
    return by_positions(writer, y) if cp > 1 else y
