"""MLPs, and mixtures of experts with their router and their all-to-all. Every expert gets as many tokens."""

import math

from torchtwin.models import Experts, Mlp
from torchtwin.ops import SYNCHRONIZE_STREAM
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.planning.groups import On
from torchtwin.planning.passes.linear import Linear, linear
from torchtwin.planning.passes.operators import add, cast, exchange, fused, moved, multiply
from torchtwin.planning.passes.pointwise import activate, gate, norm
from torchtwin.planning.passes.tape import Tensor, transfer
from torchtwin.planning.passes.writer import Writer

BESIDE = "beside another micro-batch"
"""In the name of the handle of a transfer that a whole pass overlaps."""

_ROUTER_KERNELS = {"eager": 14, "fused": 10, "compiled": 6}


def mlp(writer: Writer, layer: Mlp, x: Tensor) -> Tensor:
    widths = _widths(layer, layer.width // writer.layout.tp, writer.trainer.packs_gate)
    hidden = activate(writer, layer, Linear(writer, x, widths, "columns", bias=layer.bias).forward())
    return linear(writer, hidden, x.width, "rows", bias=layer.bias)


def _widths(layer: Mlp, width: int, packed: bool) -> list[int]:
    return [width * (1 + layer.gated)] if packed else [width] * (1 + layer.gated)


def experts(writer: Writer, layer: Experts, x: Tensor, unnormed: Tensor) -> Tensor:
    tape, routed, source = writer.tape, x, x
    if layer.own_norms:
        source = multiply(tape, norm(writer, unnormed, weighted=False), writer.vector(x.width))
        routed = norm(writer, unnormed)
        writer.vector(layer.count)
    source = cast(tape, source, "float32") if layer.float32_router and writer.is_eager else source
    logits = linear(writer, source, layer.count, bias=layer.router_bias, plain=True)
    chances = tape.like(logits, "float32")
    shares = fused(
        tape,
        [logits],
        tape.new((x.rows, layer.top_k), x.dtype),
        [chances],
        _ROUTER_KERNELS[writer.trainer.kernels],
    )
    routed = linear(writer, routed, layer.latent) if layer.latent else routed
    y = _routed(writer, layer, routed, shares)
    y = linear(writer, y, x.width) if layer.latent else y
    if layer.shared is None:
        return y
    tape.module = "shared expert"
    shared = mlp(writer, layer.shared, x)
    if layer.shared_gate:
        shared = gate(writer, shared, linear(writer, x, 1, plain=True))
    return add(tape, *(norm(writer, each) if layer.own_norms else each for each in (y, shared)))


def _routed(writer: Writer, layer: Experts, x: Tensor, shares: Tensor) -> Tensor:
    tape, layout, width = writer.tape, writer.layout, x.width
    own, parts = layer.count // layout.ep, layout.expert_tp
    gathers = parts if layout.splits_sequence else 1
    is_dense = layer.run_densely and writer.is_eager
    rows = x.rows * (layer.count if is_dense else layer.top_k)

    def arranged(y: Tensor, rows: int) -> Tensor:
        return fused(tape, [y], tape.new((rows, width), y.dtype), kernels=1 + 3 * writer.is_eager)

    y = x
    if layout.ep > 1:
        sent = math.ceil(x.rows * _copies(writer, layer))
        if not layout.cuda_graphs:  # The host needs the count of tokens for each expert.
            tape.add(Line(SYNCHRONIZE_STREAM))
        y = _all_to_all(writer, y if layout.dispatcher == "deepep" else arranged(y, sent), sent)
    if gathers > 1:
        y = exchange(tape, "all_gather", On.EXPERT_TENSOR, y, (y.rows * gathers, width))
    arrived = y.rows
    is_in_order = arrived == rows * gathers and own == 1
    y = y if is_in_order else arranged(y, rows * gathers)
    if is_dense:
        y = fused(tape, [y, shares], tape.like(y), [y])
    widths = _widths(layer.expert, layer.expert.width // parts, writer.trainer.kernels != "compiled")
    hidden = activate(
        writer, layer.expert, Linear(writer, y, widths, bias=layer.expert.bias, experts=own).forward()
    )
    y = Linear(writer, hidden, [width], bias=layer.expert.bias, experts=own).forward()[0]
    # Megatron weights an expert's hidden units, so it need not save the outputs.
    weighs_outputs = writer.trainer.kernels != "fused" and not is_dense
    if weighs_outputs and layout.ep == 1:
        y = fused(tape, [y], tape.like(y), [y]) if writer.is_eager else y  # Back in the tokens' order.
        y = fused(tape, [y, shares], tape.new((arrived, width), y.dtype), [y, shares], 1 + writer.is_eager)
    elif not is_in_order:
        y = fused(tape, [y, shares], tape.new((arrived, width), y.dtype))
    if gathers > 1:
        y = exchange(tape, "reduce_scatter", On.EXPERT_TENSOR, y, (arrived // gathers, width))
    elif parts > 1:
        y = exchange(tape, "all_reduce", On.EXPERT_TENSOR, y, y.shape)
    if layout.ep == 1:
        return y
    if layout.dispatcher == "deepep":
        return _all_to_all(writer, y, x.rows)
    y = _all_to_all(writer, y, y.rows)
    if not weighs_outputs:
        return fused(tape, [y, shares], tape.like(x))
    y = fused(tape, [y, shares], tape.like(y), [y])
    total, tokens = tape.run("zeros", tape.like(x)), tape.run("empty", tape.new((y.rows,), "int64"))
    total = tape.run("scatter_add", tape.like(x), total, 0, tokens.view(*y.shape, strides=(1, 0)), y)
    tape.record([y], [total], lambda grad: [tape.run("index_select", tape.like(y), grad, 0, tokens)])
    return total


def _copies(writer: Writer, layer: Experts) -> float:
    """Of a token. DeepEP sends one to each node that has any of its experts, or inside a node, to each rank."""
    layout = writer.layout
    if layout.dispatcher != "deepep":
        return layer.top_k
    nodes = layout.ep * layout.expert_tp / writer.site.gpus_per_node
    places = max((min(nodes, layout.ep) if nodes > 1 else layout.ep) * layer.reach, 1)
    return float(places * (1 - (1 - 1 / places) ** layer.top_k))


def _all_to_all(writer: Writer, x: Tensor, rows: int) -> Tensor:
    tape, layout = writer.tape, writer.layout
    most = max(rows, x.rows)

    def send(source: Tensor, rows: int, share: float) -> Tensor:
        if layout.overlap != "all" or layout.dispatcher != "deepep":
            return moved(tape, "all_to_all", On.EXPERTS, source, (rows, x.width))
        # One micro-batch's forward pass runs between the parts of another's backward pass, which is twice as long.
        staged = writer.constant("dispatch", (math.ceil(most * 4 / 3), x.width), x.dtype).view(
            math.ceil(most * share), x.width
        )
        with tape.statement("transfer"):
            tape.add(
                transfer("all_to_all", On.EXPERTS, staged, staged, Buffer((BESIDE, tape.handle().name), None))
            )
            return tape.run("torchtwin::fused_away", tape.new((rows, x.width), x.dtype), source)

    y = send(x, rows, 2 / 3)
    tape.record([x], [y], lambda grad: [send(grad, x.rows, 4 / 3)])
    return y
