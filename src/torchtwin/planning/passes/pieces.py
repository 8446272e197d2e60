"""A model as a row of pieces, of which there are few kinds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

from torchtwin.models import Attention, DeltaNet, Experts, LatentAttention, Layer, Mamba, Mamba2, Model
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes import attention, ends, feed_forward, recurrence
from torchtwin.planning.passes.linear import linear
from torchtwin.planning.passes.memory_savers import every_other_gemm, offloaded, recomputed, renamed
from torchtwin.planning.passes.operators import add, fused
from torchtwin.planning.passes.pointwise import norm, residual
from torchtwin.planning.passes.tape import Tensor, wait
from torchtwin.planning.passes.writer import Site, Unit, UnitKey, Writer

HIDDEN, HIDDEN_GRADIENT = "hidden", "hidden gradient"
"""What a piece gives to the next one, in forward and in backward. Each lies at the depth of the piece that made it."""

_MIXERS: dict[type, tuple[str, Callable[..., Tensor]]] = {
    Attention: ("attention", attention.attention),
    LatentAttention: ("attention", attention.latent_attention),
    DeltaNet: ("linear attention", recurrence.delta_net),
    Mamba: ("state space", recurrence.mamba),
    Mamba2: ("state space", recurrence.mamba2),
}


class Way(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WEIGHTS = 2
    """Their gradients, where the schedule puts those off."""


class Held(NamedTuple):
    """The bytes of a micro-batch's activations."""

    saved: int
    """Between the passes."""
    deferred: int
    """Between the backward pass and the weights' gradients."""
    working: int
    """The most that comes on top of that in a pass."""
    parked: int
    """On the host."""


@dataclass(frozen=True, eq=False)
class Piece:
    label: str
    lines: list[list[Line]]
    """For each way."""
    units: dict[UnitKey, Unit]
    flops: int

    @cached_property
    def held(self) -> Held:
        lines, spans = [line for own in self.lines for line in own], dict[Hashable, list[int]]()
        parked = {}
        for at, line in enumerate(lines):
            for buffer in filter(lambda each: each.nbytes and each.per_micro_batch, line.buffers):
                kind = buffer.name[0] if isinstance(buffer.name, tuple) else buffer.name
                if kind == "parked":
                    parked[buffer.name] = buffer.nbytes or 0
                elif kind not in ("weights", "gradient"):
                    spans.setdefault((buffer.name, buffer.depth), [at, at, buffer.nbytes or 0])[1] = at
        change, turn = [0] * (len(lines) + 1), len(self.lines[Way.FORWARD])
        for first, last, nbytes in spans.values():
            change[first] += nbytes
            change[last + 1] -= nbytes
        live = peak = 0
        for step in change:
            peak = max(peak, live := live + step)
        saved, deferred = (
            sum(nbytes for first, last, nbytes in spans.values() if first < at <= last)
            for at in (turn, turn + len(self.lines[Way.BACKWARD]))
        )
        return Held(saved, deferred, peak - saved, sum(parked.values()))


class Pieces:
    """`at` has the piece of each depth: the embedding, the layers, and the head."""

    def __init__(self, model: Model, layout: Layout, site: Site) -> None:
        self.layout = layout
        write = partial(_piece, model, layout, site)
        kinds = {layer: write("layer", partial(_layer, layer=layer)) for layer in dict.fromkeys(model.layers)}
        first, last = write("embedding", lambda writer, _: ends.embedding(writer)), write("head", _head)
        self.kinds = [first, *kinds.values(), last]
        self.at = [first, *(kinds[layer] for layer in model.layers), last]


class Size(NamedTuple):
    parameters: int
    """Without multi-token heads and adapters."""
    active_parameters: int
    """Those that a token meets."""
    trained_parameters: int
    flops_per_sequence: int


def size_of(model: Model, layout: Layout) -> Size:
    """On one rank, where nothing is padded or done twice."""
    trainer = replace(layout.trainer, vocabulary_multiple=1)
    whole = Layout(batch=1, seq=layout.seq, trainer=trainer)
    plain, trained = (
        Pieces(model, each, Site()).at for each in (whole, replace(whole, lora=layout.lora, mtp=layout.mtp))
    )

    def count(pieces: list[Piece], chosen: Callable[[UnitKey], bool]) -> int:
        units = [(key, unit) for piece in pieces for key, unit in piece.units.items() if chosen(key)]
        shared = [unit.elements for key, unit in units if key.holds == "words"]
        return sum(unit.elements for _, unit in units) - sum(shared[1:])

    total, routed = count(plain, lambda _: True), count(plain, lambda key: key.holds == "experts")
    idle = routed - routed * model.experts.top_k // model.experts.count if model.experts else 0
    return Size(
        total, total - idle, count(trained, lambda key: not key.frozen), sum(each.flops for each in trained)
    )


def _piece(
    model: Model, layout: Layout, site: Site, label: str, write: Callable[[Writer, Tensor], Tensor]
) -> Piece:
    writer = Writer(model, layout, site)
    tape, shape = writer.tape, (writer.own_tokens, model.hidden)
    x = Tensor.named(HIDDEN, shape, writer.dtype, depth=-1)
    x.needs_grad, tape.module = True, label
    y = write(writer, x)
    y.grad = y if label == "head" else Tensor.named(HIDDEN_GRADIENT, shape, writer.dtype, depth=1)
    tape.differentiate()
    forward, later = [line for each in tape.forward for line in each.lines], [tape.backward, tape.deferred]
    is_compiled = writer.trainer.kernels == "compiled"
    if label == "layer" and (layout.recompute == "full" or (layout.recompute == "selective" and is_compiled)):
        kept = [False] * len(tape.forward) if layout.recompute == "full" else every_other_gemm(tape.forward)
        later = recomputed(tape.forward, later, kept, to_the_end=writer.trainer.kernels == "fused")
    passes = [forward, *later]
    if label == "layer" and layout.offload == "activations":
        passes = offloaded(forward, later, x.buffer)
    handed: dict[Hashable, Hashable] = {y.buffer.name: HIDDEN} if label != "head" else {}
    handed |= {x.grad.buffer.name: HIDDEN_GRADIENT} if x.grad else {}
    lines = [_beside_others([renamed(line, handed) for line in own]) for own in passes]
    return Piece(label, lines, dict(writer.units), writer.flops)


def _beside_others(lines: list[Line]) -> list[Line]:
    """Transfers that overlap another micro-batch's work begin with this pass, which stands for that work."""

    def handle_of(line: Line) -> Buffer | None:
        name = line.buffers[-1].name if line.call.collective else None
        return line.buffers[-1] if isinstance(name, tuple) and name[0] == feed_forward.BESIDE else None

    early = [line for line in lines if handle_of(line)]
    waits = [wait(line.buffers[-1])._replace(phase=lines[-1].phase, module=line.module) for line in early]
    return [*early, *(line for line in lines if not handle_of(line)), *waits]


def _layer(writer: Writer, x: Tensor, layer: Layer) -> Tensor:
    tape, model = writer.tape, writer.model
    source, shared = x, None
    for part in filter(None, (layer.mixer, layer.mlp)):
        name, write = _MIXERS.get(
            type(part), ("experts" if isinstance(part, Experts) else "mlp", feed_forward.mlp)
        )
        tape.module = name
        source = source if model.parallel_norms else x
        normed = shared or (source if model.norms == "after" else norm(writer, source))
        shared = normed if model.parallel_norms == 1 else None
        y = (
            feed_forward.experts(writer, part, normed, source)
            if isinstance(part, Experts)
            else write(writer, part, normed)
        )
        x = residual(writer, x, y if model.norms == "before" else norm(writer, y))
    return x


def _head(writer: Writer, x: Tensor) -> Tensor:
    tape, model = writer.tape, writer.model
    table = ends.words(writer, "words" if model.tied else "layer")
    if model.head_bias:
        writer.vector(table.value.rows)
    total = ends.loss(writer, x := norm(writer, x), table)
    if writer.layout.mtp:
        words = table if model.tied else ends.words(writer, "words")
    for _ in range(writer.layout.mtp):
        both = [norm(writer, x), norm(writer, ends.look_up(writer, words))]
        joined = fused(tape, both, tape.new((x.rows, 2 * x.width), x.dtype))
        x = norm(writer, _layer(writer, linear(writer, joined, x.width), model.layers[-1]))
        tape.module = "head"
        total = add(tape, total, ends.loss(writer, x, table))
    return total
