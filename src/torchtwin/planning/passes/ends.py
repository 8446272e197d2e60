"""The embedding, and the head with its loss. Tensor-parallel ranks split the vocabulary."""

from torchtwin.planning.groups import On
from torchtwin.planning.passes.linear import Linear
from torchtwin.planning.passes.operators import add, cast, dropout, exchange, fused, moved, unary
from torchtwin.planning.passes.pointwise import norm
from torchtwin.planning.passes.tape import Tensor, hold, transfer
from torchtwin.planning.passes.writer import Weight, Writer

_LOSS_CHUNKS = 8


def words(writer: Writer, holds: str) -> Weight:
    multiple, tp = writer.trainer.vocabulary_multiple, writer.layout.tp
    return writer.weight(
        -(-writer.model.vocabulary // (multiple * tp)) * multiple, writer.model.hidden, holds=holds
    )


def embedding(writer: Writer) -> Tensor:
    tape, model = writer.tape, writer.model
    y = look_up(writer, words(writer, "words"))
    if model.positions:
        y = add(tape, y, _rows_of(writer, writer.weight(model.positions, model.hidden), y.rows))
    y = norm(writer, y) if model.embedding_norm else y
    return dropout(tape, y, model.embedding_dropout)


def look_up(writer: Writer, table: Weight) -> Tensor:
    tape, y = writer.tape, _rows_of(writer, table, writer.tokens)
    if writer.layout.tp == 1:
        return y
    y = fused(tape, [y], tape.like(y), kernels=5)  # Other ranks' words are masked.
    if writer.layout.splits_sequence:
        return exchange(tape, "reduce_scatter", On.TENSOR, y, (writer.own_tokens, y.width))
    total = moved(tape, "all_reduce", On.TENSOR, y, y.shape)
    tape.record([y], [total], lambda grad: [grad])
    return total


def _rows_of(writer: Writer, table: Weight, rows: int) -> Tensor:
    tape, indices = writer.tape, writer.constant("tokens", (rows,), "int64")
    y = tape.run("embedding", tape.new((rows, table.value.width), writer.dtype), table.value, indices)

    def rule(grad: Tensor) -> list[Tensor]:
        assert table.gradient
        is_apart = writer.trainer.accumulates or (writer.model.tied and not writer.trainer.always_sharded)
        dense = tape.like(table.value) if is_apart else table.gradient
        tape.run("embedding_dense_backward", dense, grad, indices, table.value.rows)
        if is_apart:
            tape.run("add_", table.gradient, table.gradient, dense)
        return []

    tape.record([], [y], rule, trains=table.gradient is not None)
    return y


def loss(writer: Writer, x: Tensor, table: Weight) -> Tensor:
    """A number, with no gradient yet."""
    tape, total = writer.tape, writer.tape.new((1,), "float32")
    if writer.trainer.loss != "chunked":
        return _cross_entropy(writer, _logits(writer, x, table, "columns"), total)
    whole = x
    if writer.layout.splits_sequence:
        whole = exchange(tape, "all_gather", On.TENSOR, x, (writer.tokens, x.width))
    rows = -(-whole.rows // _LOSS_CHUNKS)
    writer.flops += 2 * whole.rows * table.value.spec.numel * (2 + (table.gradient is not None))

    def rule(_: Tensor) -> list[Tensor]:
        """Each chunk goes forward and backward before the next, so only its own logits are held."""
        summed, flops = tape.run("zeros", tape.like(whole, "float32")), writer.flops
        for number in range(_LOSS_CHUNKS):
            nodes, chunk = (
                tape.nodes,
                tape.run("clone", tape.new((rows, x.width), x.dtype), whole.view(rows, x.width)),
            )
            chunk.needs_grad = True
            own = table._replace(gradient=table.gradient and tape.like(table.gradient))
            part = _cross_entropy(writer, _logits(writer, chunk, own, None), tape.like(total))
            part.grad = part
            tape.unwind(nodes)
            assert chunk.grad
            tape.run("copy_", summed.view(rows, x.width), summed.view(rows, x.width), chunk.grad)
            if own.gradient and table.gradient:
                wide = table.gradient.view(*table.gradient.shape, dtype="float32")
                with tape.writing_to(tape.deferred or tape.backward):
                    tape.run("add_" if number else "copy_", wide, wide, own.gradient)
        writer.flops = flops
        return [tape.run("_to_copy", tape.like(whole), summed)]

    tape.record([whole], [tape.run("zeros", total)], rule)
    return total


def _logits(writer: Writer, x: Tensor, table: Weight, split: str | None) -> Tensor:
    tape, width = writer.tape, table.value.rows
    logits = Linear(writer, x, [width], "columns" if split else None, plain=True, weight=table).forward()[0]
    if writer.model.logit_softcap and writer.is_eager:
        return unary(tape, "mul", unary(tape, "tanh", unary(tape, "div", logits), "output"))
    return fused(tape, [logits], tape.like(logits), [logits]) if writer.model.logit_softcap else logits


def _cross_entropy(writer: Writer, logits: Tensor, total: Tensor) -> Tensor:
    tape, layout = writer.tape, writer.layout
    kind = "float32" if layout.attention == "eager" else writer.trainer.loss
    rows = tape.new((logits.rows, 1), "float32")

    def agree(times: int) -> None:
        for _ in range(times * (layout.tp > 1)):
            tape.add(transfer("all_reduce", On.TENSOR, rows, rows))

    if kind == "fused":  # The gradient takes the logits' place at once, and backward only scales it.
        tape.fuse([logits], [rows])
        agree(1)
        tape.fuse([logits, rows], [logits, total])
        tape.record([logits], [total], lambda _: [tape.run("mul_", logits, logits)])
        return total
    if kind == "chunked":
        tape.fuse([logits], [rows])
        kept = logits
        if layout.tp > 1:  # The ranks agree between the steps of the softmax, so those cannot be fused.
            tape.fuse([logits, rows], [rows])
            agree(3)
            tape.fuse([logits, rows], [kept := tape.like(logits, "float32")])

        def from_kept(_: Tensor) -> list[Tensor]:
            zeros = [tape.run("zeros", tape.like(kept))] if layout.tp > 1 else []
            tape.fuse([kept, *zeros], [grad := tape.like(logits)])
            return [grad]

        tape.fuse([rows], [total])
        tape.record([logits], [total], from_kept)
        return total
    wide = cast(tape, logits, "float32")
    if writer.is_eager:
        chances = tape.run("_log_softmax", tape.like(wide), wide)
        tape.fuse([rows := tape.run("empty", rows)], [total], kernels=3)
        tape.add(hold(logits, wide))

        def rule(_: Tensor) -> list[Tensor]:
            return [
                tape.run(
                    "_log_softmax_backward_data", tape.like(wide), tape.run("zeros", tape.like(wide)), chances
                )
            ]
    else:  # As Megatron first had it: each step of the softmax is a pass of its own, in place.
        tape.run("amax", rows, wide)
        for name in ("sub_", "exp_", "sum", "div_"):
            tape.run(name, rows if name == "sum" else wide, wide, *[rows] * (name in ("sub_", "div_")))
        agree(3)
        tape.fuse([rows], [total], kernels=10)

        def rule(_: Tensor) -> list[Tensor]:
            tape.fuse([rows], [rows], kernels=4)
            return [tape.run("mul_", wide, wide, rows)]

    tape.record([wide], [total], rule)
    return total
