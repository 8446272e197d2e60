"""A batch's pass through the model, as the ops that one GPU runs."""

import math
from collections import Counter
from collections.abc import Container
from typing import Literal

from torchtwin.hardware.gpus.spec import Spec
from torchtwin.models import Experts, Layer, Mlp, Model
from torchtwin.planning.blocks import Library, Placed, join
from torchtwin.planning.passes.tape import Tensor, transfer
from torchtwin.planning.serving.formats import formats_of
from torchtwin.planning.serving.layout import Layout
from torchtwin.planning.serving.mixers import write_mixer
from torchtwin.planning.serving.routing import routing_of
from torchtwin.planning.serving.writer import DATA, PIPELINE, TENSOR, Batch, Work, Writer
from torchtwin.twin import Group, Rank, Step, Twin

Piece = Layer | Literal["embedding", "head"]

_SAMPLING_KERNELS = 12


class Passes:
    def __init__(self, model: Model, layout: Layout, spec: Spec) -> None:
        self.model, self.layout, self.formats = model, layout, formats_of(model, layout, spec)
        self.counts = Counter[Piece](("embedding", *model.layers, "head"))

    def written(self, piece: Piece, batch: Batch, wanted: Container[Work] = tuple(Work)) -> Writer:
        writer = Writer(self.model, self.layout, self.formats, batch, wanted)
        if piece == "embedding":
            _embedding(writer)
        elif piece == "head":
            _head(writer)
        else:
            _layer(writer, piece)
        return writer

    def stages(self) -> list[list[Piece]]:
        layers = self.model.layers
        stages = [list[Piece](layers[own.start : own.stop]) for own in self.layout.stage_layers(len(layers))]
        stages[0].insert(0, "embedding")
        stages[-1].append("head")
        return stages

    def groups(self, rank: int) -> list[range]:
        tp, size = self.layout.tp, self.layout.tp * self.layout.dp
        stage, first = rank - rank % size, rank - rank % tp
        return [
            range(first, first + tp),
            range(stage + rank % tp, stage + size, tp),
            range(rank % size, self.layout.gpus, size),
        ]

    def twin(self, batch: Batch) -> Twin:
        """Of one replica. Ranks that step together each run such a batch."""
        library, steps, size = Library(), [], self.layout.tp * self.layout.dp
        blocks = {
            piece: library.block(
                piece if isinstance(piece, str) else "layer", self.written(piece, batch).lines
            )
            for piece in self.counts
        }
        hidden = Tensor.named(
            "hidden", (batch.tokens, self.model.hidden), self.formats.wide.operands, depth=None
        )
        for stage, pieces in enumerate(self.stages()):
            placed: list[Placed] = [(blocks[piece], depth, 0) for depth, piece in enumerate(pieces)]
            if stage:
                received = transfer("recv", PIPELINE, None, hidden, peer=stage - 1)
                placed.insert(0, (library.block("receive", [received]), 0, 0))
            if stage < self.layout.pp - 1:
                placed.append(
                    (library.block("send", [transfer("send", PIPELINE, hidden, None, peer=stage + 1)]), 0, 0)
                )
            steps.append(Step(library.program(join(placed))))
        ranks = (
            Rank(
                rank,
                (steps[rank // size],),
                tuple(Group(tuple(each), str(at)) for at, each in enumerate(self.groups(rank))),
            )
            for rank in range(self.layout.gpus)
        )
        return Twin(tuple(ranks), "fake", self.layout.gpus)


def _words(writer: Writer) -> int:
    return -(-writer.model.vocabulary // (64 * writer.layout.tp)) * 64


def _embedding(writer: Writer) -> None:
    model, tuning = writer.model, writer.tuning
    writer.begin(Work.TOKENS, "embedding")
    writer.hold((_words(writer) + model.positions) * model.hidden)
    writer.stream(model.hidden, model.hidden, kernels=2)
    writer.add_up()
    # Whole kernels stand for the layers' fractions of them.
    mixers = sum(layer.mixer is not None for layer in model.layers)
    routers = sum(isinstance(layer.mlp, Experts) for layer in model.layers)
    writer.begin(Work.TOKENS, "small kernels of all layers")
    writer.stream(1, 1, kernels=round(mixers * tuning.mixer_kernels + routers * tuning.router_kernels))


def _head(writer: Writer) -> None:
    model, words = writer.model, _words(writer)
    if not writer.begin(Work.HEAD, "head"):
        return
    writer.stream(model.hidden, model.hidden, kernels=2)
    writer.linear(model.hidden, words, writer.formats.wide)
    writer.hold(-model.hidden * words * (model.tied and writer.layout.pp == 1))
    writer.exchange("all_gather", TENSOR, words, words * writer.layout.tp)
    writer.begin(Work.HEAD, "sampling")
    logits = 2 * model.vocabulary  # in float32
    writer.stream(1.5 * logits, logits, kernels=3)
    if writer.layout.sampling == "top-p":
        writer.stream(sorting := logits * writer.tuning.top_p_passes, sorting, kernels=_SAMPLING_KERNELS)


def _layer(writer: Writer, layer: Layer) -> None:
    """One kernel adds a residual, norms the sum and quantizes it."""
    model = writer.model
    for part in filter(None, (layer.mixer, layer.mlp)):
        is_mlp = part is layer.mlp
        writer.begin(
            Work.TOKENS, "experts" if isinstance(part, Experts) else "mlp" if is_mlp else "attention"
        )
        writer.stream(2 * model.hidden, 2 * model.hidden, kernels=1 + (model.norms == "both"))
        if isinstance(part, Experts):
            _experts(writer, part)
        elif isinstance(part, Mlp):
            _mlp(writer, part)
        else:
            write_mixer(writer, part)
        if is_mlp or not (model.parallel_norms and layer.mlp):
            writer.add_up()


def _mlp(writer: Writer, layer: Mlp) -> None:
    width, hidden, form = layer.width // writer.layout.tp, writer.model.hidden, writer.formats.mlps
    writer.linear(hidden, width * (1 + layer.gated), form, quantizes=False)
    writer.stream(width * (1 + layer.gated), width)
    writer.linear(width, hidden, form, quantizes=False)


def _experts(writer: Writer, layer: Experts) -> None:
    hidden, formats = writer.model.hidden, writer.formats
    writer.linear(hidden, layer.count, formats.wide)
    writer.stream(layer.count, 2 * layer.top_k)
    if layer.shared:
        _mlp(writer, layer.shared)
    if layer.latent:
        writer.linear(hidden, layer.latent, formats.mlps)
    if writer.begin(Work.EXPERTS, "experts"):
        _routed(writer, layer, layer.latent or hidden)
    writer.begin(Work.TOKENS, "experts")
    if layer.latent:
        writer.linear(layer.latent, hidden, formats.mlps)


def _routed(writer: Writer, layer: Experts, hidden: int) -> None:
    """It does the mean GPU's work in the busiest one's time."""
    layout, tuning, form = writer.layout, writer.tuning, writer.formats.experts
    routing = routing_of(layer, writer.rows, layout.ep, tuning)
    width, share, own = layer.expert.width // layout.expert_tp, routing.rows / writer.rows, hidden / layout.dp
    inner, rows = width * (1 + layer.expert.gated), math.ceil(routing.rows)
    writer.hold(layer.count // layout.ep * hidden * (inner + width), form.bits)
    form = form._replace(
        slowdown=form.slowdown * routing.most_rows / rows,
        memory_slowdown=form.memory_slowdown * routing.most_experts / routing.experts,
    )
    # Every rank gets all tokens, unless it is less to send each to its own experts.
    gathers, copies = layout.dp <= layer.top_k, own * layer.top_k
    writer.exchange(
        "all_gather" if gathers else "all_to_all", DATA, *((own, hidden) if gathers else (copies, copies))
    )
    writer.stream(layer.top_k, layer.top_k)
    writer.stream(hidden, hidden / 2, kernels=form.operands != writer.dtype)
    writer.packed(rows, hidden, inner, form, routing.experts)
    writer.stream(share * inner, share * width)
    writer.packed(rows, width, hidden, form, routing.experts)
    writer.stream(share * hidden, hidden)
    writer.exchange(
        "reduce_scatter" if gathers else "all_to_all", DATA, *((hidden, own) if gathers else (copies, copies))
    )
