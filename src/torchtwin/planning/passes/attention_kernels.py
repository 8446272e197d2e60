"""Attention from its queries, keys and values on: fused or eager, and across context-parallel ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchtwin.planning.groups import On
from torchtwin.planning.passes.operators import cast, dropout, exchange, fused, reshape, unary
from torchtwin.planning.passes.tape import Tensor, op, transfer, wait
from torchtwin.planning.passes.writer import Writer

_BLOCK = 128
"""Of flex_attention's masks."""
_SOFTCAP_OPS = 6


class Heads(NamedTuple):
    """A rank's own."""

    q_count: int
    kv_count: int
    window: int = 0
    chunked: bool = False
    softcap: bool = False
    dropout: float = 0.0
    float32_softmax: bool = True


def attend(writer: Writer, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    layout, tape = writer.layout, writer.tape
    reach, sizes = (
        min(heads.window or layout.seq, layout.seq),
        q.width + v.width * heads.q_count // heads.kv_count,
    )
    writer.flops += 6 * writer.tokens * reach * sizes
    if layout.cp > 1 and layout.cp_mode == "all-to-all":
        cp, kv_count = layout.cp, max(heads.kv_count // layout.cp, 1)
        widths = (q.width // cp, *(each.width // heads.kv_count * kv_count for each in (k, v)))
        q, k, v = (by_heads(writer, each, width) for each, width in zip((q, k, v), widths, strict=True))
        return by_positions(
            writer, _core(writer, heads._replace(q_count=heads.q_count // cp, kv_count=kv_count), q, k, v)
        )
    if layout.cp > 1 and (layout.attention == "eager" or writer.trainer.kernels == "compiled"):
        k, v = (
            exchange(tape, "all_gather", On.CONTEXT, each, (each.rows * layout.cp, each.width))
            for each in (k, v)
        )
    elif layout.cp > 1:
        return _ring(writer, heads, q, k, v)
    return _core(writer, heads, q, k, v)


def by_heads(writer: Writer, x: Tensor, width: int) -> Tensor:
    """From all heads of a rank's positions, to all positions of its heads."""
    tape, shape = writer.tape, (x.rows * writer.layout.cp, width)
    received = exchange(tape, "all_to_all", On.CONTEXT, fused(tape, [x], tape.new(shape, x.dtype)), shape)
    return fused(tape, [received], tape.like(received))


def by_positions(writer: Writer, x: Tensor) -> Tensor:
    tape, cp = writer.tape, writer.layout.cp
    received = exchange(tape, "all_to_all", On.CONTEXT, fused(tape, [x], tape.like(x)), x.shape)
    return fused(tape, [received], tape.new((x.rows // cp, x.width * cp), x.dtype))


def _core(writer: Writer, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tape, kernel = writer.tape, _eager if writer.layout.attention == "eager" else _flash
    if writer.layout.recompute != "selective" or writer.trainer.kernels == "compiled":
        return kernel(writer, heads, q, k, v)
    y = kernel(writer, heads, *(each.view(*each.shape) for each in (q, k, v)))

    def rule(grad: Tensor) -> list[Tensor | None]:
        nodes, again = tape.nodes, [Tensor(each.spec, each.buffer, needs_grad=True) for each in (q, k, v)]
        with tape.recomputing():
            kernel(writer, heads, *again).grad = grad
        tape.unwind(nodes)
        return [each.grad for each in again]

    tape.record([q, k, v], [y], rule)
    return y


def _flash(writer: Writer, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tape, batch = writer.tape, writer.layout.micro_batch
    y = tape.new((q.rows, v.width * heads.q_count // heads.kv_count), q.dtype)
    sums = tape.new((q.rows, heads.q_count), "float32")
    launch = _launcher(writer, heads, q.rows // batch, k.rows // batch, causal=True)
    launch([q, k, v], [y, sums])

    def rule(grad: Tensor) -> list[Tensor]:
        grads = [tape.like(each) for each in (q, k, v)]
        launch([grad, q, k, v, y, sums], grads)
        return grads

    tape.record([q, k, v], [y], rule)
    return y


def _launcher(
    writer: Writer, heads: Heads, queries: int, keys: int, *, causal: bool
) -> Callable[[Sequence[Tensor], Sequence[Tensor]], None]:
    """It takes three inputs for the forward kernel, and six for the backward one."""
    batch, window = writer.layout.micro_batch, heads.window * (heads.window < keys)
    if heads.chunked and window and queries == keys and keys % window == 0:
        batch, queries, keys, window = batch * keys // window, window, window, 0
    is_flex = writer.trainer.kernels == "compiled"

    def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        is_backward = len(inputs) > 3
        of_keys = inputs[2:4] if is_backward else inputs[1:]

        def shaped(x: Tensor, is_key: bool) -> Tensor:
            length, count = (keys, heads.kv_count) if is_key else (queries, heads.q_count)
            return x.view(batch, *((count, length) if is_flex else (length, count)), x.width // count)

        args: list[object] = [shaped(each, each in of_keys) for each in inputs]
        results = [shaped(each, is_backward and at > 0) for at, each in enumerate(outputs)]
        name, score_ops = "_backward" * is_backward, _SOFTCAP_OPS * heads.softcap
        if is_flex:
            rows, columns = -(-queries // _BLOCK), -(-keys // _BLOCK)
            reach = min(-(-window // _BLOCK) + 1, columns) if window else columns
            blocks = rows * (reach * columns - reach * (reach - 1) // 2) // columns
            counts, edges = (
                writer.constant("blocks", (rows,), "int32"),
                min(rows * (1 + bool(window)), blocks),
            )
            lengths = ((len(args), (edges,)), (len(args) + 1, (blocks - edges,)))
            args += [counts, counts, _BLOCK, score_ops, 4]
            line = op(f"torchtwin::flex_attention{name}", args, results, lengths=lengths)
        else:
            args += [None] * (3 * is_backward + 3)
            args += [
                0,
                0,
                heads.dropout,
                causal,
                window - 1 if window else -1,
                0,
                score_ops,
                _version(writer, heads),
            ]
            line = op(f"torchtwin::flash_attention{name}", args, results)
        writer.tape.add(line, "attention")

    return launch


def _version(writer: Writer, heads: Heads) -> int:
    """3 stands for any kernel that is written for the chip. `transformers` has windows and caps only from version 2."""
    is_plain = not (writer.is_eager and (heads.window or heads.softcap))
    return 3 if writer.trainer.native_attention and is_plain else 2


def _ring(writer: Writer, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each rank has an early and a late part of a sequence, so every other rank's keys give it half the work of a
    full block. Its hops move what one all-gather does, beside those kernels."""
    tape, cp, length = writer.tape, writer.layout.cp, writer.length
    hops = min(-(-2 * heads.window // length), cp - 1) if heads.window else cp - 1
    others = min(length // 2, heads.window or length)
    launches = [_launcher(writer, heads, length, length, causal=True)]
    launches += [
        _launcher(
            writer, heads._replace(window=0), others, length if not heads.window else others, causal=False
        )
    ] * hops
    packed = tape.new((k.rows, k.width + v.width), k.dtype)
    y = tape.new((q.rows, v.width * heads.q_count // heads.kv_count), q.dtype)
    sums = tape.new((q.rows, heads.q_count), "float32")

    def around(inputs: list[Tensor], outputs: list[Tensor], returned: Tensor | None) -> None:
        everyone, handles = (
            tape.empty((k.rows * (hops + 1), packed.width), k.dtype),
            [tape.handle(), tape.handle()],
        )
        tape.add(transfer("all_gather", On.CONTEXT, packed, everyone, handles[0]))
        if returned:
            tape.add(transfer("reduce_scatter", On.CONTEXT, everyone, returned, handles[1]))
        for number, launch in enumerate(launches):
            parts = [tape.like(each) for each in outputs]
            launch(inputs, parts)
            tape.fuse([*parts, *outputs[: len(outputs) * bool(number)]], outputs)
        for handle in handles[: 1 + bool(returned)]:
            tape.add(wait(handle))

    own = [q, packed.view(*k.shape), packed.view(*v.shape)]
    tape.fuse([k, v], [packed])
    with tape.statement("attention"):
        around(own, [y, sums], None)

    def rule(grad: Tensor) -> list[Tensor]:
        grads = [tape.like(each) for each in (q, k, v)]
        around([grad, *own, y, sums], grads, tape.empty(packed.shape, k.dtype))
        return grads

    tape.record([q, k, v], [y], rule)
    return y


def _eager(writer: Writer, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tape, batch = writer.tape, writer.layout.micro_batch
    if heads.kv_count < heads.q_count:
        repeats = heads.q_count // heads.kv_count
        k, v = (
            fused(tape, [each], tape.new((each.rows, each.width * repeats), each.dtype)) for each in (k, v)
        )
    count, queries, keys = batch * heads.q_count, q.rows // batch, k.rows // batch
    scores = product(writer, q, k, count, queries, keys, q.width // heads.q_count)
    if writer.is_eager:
        scores = unary(tape, "mul", scores)
        if heads.softcap:
            scores = unary(tape, "mul", unary(tape, "tanh", unary(tape, "div", scores), "output"))
        scores = cast(tape, unary(tape, "add", scores), "float32" if heads.float32_softmax else q.dtype)
    weights = tape.run("_softmax", tape.like(scores), scores)
    backward = "_softmax_backward_data" if writer.is_eager else "megatron::scaled_masked_softmax_backward"
    tape.record([scores], [weights], lambda grad: [tape.run(backward, tape.like(scores), grad, weights)])
    dropped = dropout(tape, cast(tape, weights, q.dtype), heads.dropout)
    mixed = reshape(
        tape, product(writer, dropped, v, count, queries, v.width // heads.q_count, keys), v.width
    )
    y = tape.run(
        "clone",
        tape.like(mixed),
        mixed.view(
            q.rows,
            heads.q_count,
            v.width // heads.q_count,
            strides=(v.width // heads.q_count, q.rows * v.width // heads.q_count, 1),
        ),
    )
    tape.record([mixed], [y], lambda grad: [grad])
    return y


def product(writer: Writer, left: Tensor, right: Tensor, count: int, m: int, n: int, k: int) -> Tensor:
    """`count` products of an m × k and a k × n matrix."""
    tape = writer.tape

    def multiplied(a: Tensor, b: Tensor, out: Tensor, m: int, n: int, k: int) -> Tensor:
        tape.run("bmm", out.view(count, m, n), a.view(count, m, k), b.view(count, k, n))
        return out

    y = multiplied(left, right, tape.new((count * m, n), left.dtype), m, n, k)
    tape.record(
        [left, right],
        [y],
        lambda grad: [
            multiplied(grad, right, tape.like(left), m, k, n),
            multiplied(left, grad, tape.like(right), k, n, m),
        ],
    )
    return y
