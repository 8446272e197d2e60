"""Attention layers: their projections, norms and positions."""

from torchtwin.models import Attention, Indexer, LatentAttention
from torchtwin.planning.groups import On
from torchtwin.planning.passes.attention_kernels import Heads, attend, product
from torchtwin.planning.passes.linear import columns, linear
from torchtwin.planning.passes.operators import cast, copy, exchange, fused, split
from torchtwin.planning.passes.pointwise import gate, norm, rotate
from torchtwin.planning.passes.tape import Tensor
from torchtwin.planning.passes.writer import Writer


def attention(writer: Writer, layer: Attention, x: Tensor) -> Tensor:
    tape, tp, size = writer.tape, writer.layout.tp, layer.head_size
    own = layer.heads // tp, layer.kv_heads // tp
    heads = Heads(*own, layer.window, layer.chunked, layer.softcap, layer.dropout, layer.float32_softmax)
    widths = [heads.q_count * size, *[heads.kv_count * size] * (2 - layer.keys_as_values)]
    packed = writer.trainer.packs_qkv or layer.packed
    parts = columns(writer, x, widths + widths[: layer.gated], packed=packed, bias=layer.qkv_bias)
    q, k, v = parts[0], parts[1], parts[len(widths) - 1]
    if layer.qk_norm:
        kind = "rms" if layer.qk_norm == "weightless" else ""
        over = 0 if layer.qk_norm == "all" else size
        q, k = (norm(writer, each, over, kind, weighted=not kind) for each in (q, k))
    if layer.value_norm:
        v = norm(writer, v, size, weighted=False)
    if layer.rotary:
        q, k = rotate(writer, q), rotate(writer, k)
        # A view would keep the unrotated queries and keys too.
        is_copied = writer.layout.attention == "eager" if writer.is_eager else writer.trainer.native_attention
        v = copy(tape, v) if packed and is_copied and not layer.qk_norm else v
    if layer.sinks:
        writer.vector(heads.q_count)
    y = attend(writer, heads, q, k, v)
    y = _by_tokens(writer, y) if 0 < layer.rotary < size and not layer.gated else y
    y = gate(writer, y, parts[-1]) if layer.gated else y
    return linear(writer, y, writer.model.hidden, "rows", bias=layer.output_bias)


def latent_attention(writer: Writer, layer: LatentAttention, x: Tensor) -> Tensor:
    tape, layout, count = writer.tape, writer.layout, layer.heads // writer.layout.tp
    source = x
    if layer.query_rank:
        source = norm(writer, linear(writer, x, layer.query_rank, bias=layer.bias))
    q = linear(writer, source, count * (layer.plain_size + layer.rotary), "columns")
    compressed = linear(writer, x, layer.kv_rank + layer.rotary, bias=layer.bias)
    latent, turning = split(tape, compressed, [layer.kv_rank, layer.rotary])
    expanded = linear(writer, norm(writer, latent), count * (layer.plain_size + layer.value_size), "columns")
    if layout.splits_sequence:
        turning = exchange(tape, "all_gather", On.TENSOR, turning, (q.rows, layer.rotary))
    plain, v = split(tape, expanded, [count * layer.plain_size, count * layer.value_size])
    # The parts of each head that turn and that do not are joined again.
    kernels = 4 if writer.is_eager else 1
    q = fused(tape, [q], tape.like(q), kernels=kernels)
    k = fused(tape, [plain, rotate(writer, turning)], tape.like(q))
    v = v if writer.is_eager else copy(tape, v)
    if layer.indexer:
        _index(writer, layer.indexer, x, source)
    # `transformers` masks the keys that were not picked, and so still walks them all.
    window = layer.indexer.top_k if layer.indexer and not writer.is_eager else 0
    y = attend(writer, Heads(count, count, window, dropout=layer.dropout), q, k, v)
    return linear(writer, _by_tokens(writer, y), writer.model.hidden, "rows", bias=layer.bias)


def _by_tokens(writer: Writer, y: Tensor) -> Tensor:
    """Where `transformers` has joined the parts of each query, attention's output is laid out by heads too."""
    return copy(writer.tape, y) if writer.is_eager and writer.layout.attention == "flash" else y


def _index(writer: Writer, indexer: Indexer, x: Tensor, source: Tensor) -> None:
    """No gradient flows through its choice."""
    tape, (heads, size), keys = writer.tape, (indexer.heads, indexer.head_size), writer.layout.seq
    x, source = x.view(*x.shape), source.view(*source.shape)
    q = linear(writer, source, heads * size)
    k = norm(writer, linear(writer, x, size), kind="layer")
    weights = linear(writer, x, heads, plain=True)
    q, k, weights = (each.view(*each.shape) for each in (q, k, weights))
    if writer.is_eager:
        q, k = (cast(tape, each, "float32") for each in (q, k))
        scores = product(
            writer, q, k, writer.layout.micro_batch, q.rows // writer.layout.micro_batch * heads, keys, size
        )
        scores = tape.run("relu", tape.like(scores), tape.run("mul", tape.like(scores), scores))
        scores = product(
            writer, weights.view(*weights.shape, dtype="float32"), scores, x.rows, 1, keys, heads
        )
    else:  # One kernel adds the heads up, for the causal half of the pairs.
        scores = tape.new((x.rows, keys), "float32")
        tape.run("mm", scores, q, k.view(q.width, keys // 2 or 1))
    tape.run("topk", tape.new((x.rows, min(indexer.top_k, keys)), "int32"), scores)
