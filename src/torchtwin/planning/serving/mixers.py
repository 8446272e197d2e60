"""Attention and recurrent layers as engines run them: against what a request keeps between its tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from torchtwin.models import Attention, DeltaNet, LatentAttention, Mamba, Mamba2, Mixer
from torchtwin.ops import PAGED_ATTENTION
from torchtwin.planning.passes.recurrence import DELTA_CHUNK, Product, delta_products, mamba2_products
from torchtwin.planning.serving.formats import FP8
from torchtwin.planning.serving.layout import Layout
from torchtwin.planning.serving.writer import TENSOR, Work, Writer

_SPARSE_HEADS = 64
"""The kernels of sparse attention pad a rank's heads to as many."""


class Kept(NamedTuple):
    """What a layer keeps for a request, in bytes on one GPU."""

    token_bytes: int = 0
    window: int = 0
    """The most tokens that it keeps. 0 for all of them."""
    state_bytes: int = 0


class _Pass(NamedTuple):
    sequences: int
    queries: int
    keys: int


def kept_by(mixer: Mixer, layout: Layout) -> Kept:
    item, tp = 1 if layout.kv_dtype == "fp8" else 2, layout.tp
    match mixer:
        case Attention():
            return Kept(2 * max(mixer.kv_heads // tp, 1) * mixer.head_size * item, mixer.window)
        case LatentAttention():  # Every rank has all of it. An indexer's keys are in fp8, with a scale.
            return Kept(
                (mixer.kv_rank + mixer.rotary) * item + (mixer.indexer.head_size + 4 if mixer.indexer else 0)
            )
        case DeltaNet():
            state = mixer.heads * mixer.key_size * mixer.value_size
        case Mamba2():
            state = mixer.heads * mixer.head_size * mixer.state
        case Mamba():
            state = mixer.width * mixer.state
    return Kept(state_bytes=(4 * state + 2 * (mixer.taps - 1) * _convolved(mixer)) // tp)


def write_mixer(writer: Writer, mixer: Mixer) -> None:
    """From its normed input, to each rank's part of its output."""
    if isinstance(mixer, Attention):
        _attention(writer, mixer)
    elif isinstance(mixer, LatentAttention):
        _latent_attention(writer, mixer)
    else:
        _recurrence(writer, mixer)


def _passes(writer: Writer, module: str) -> Iterator[tuple[Work, _Pass]]:
    batch = writer.batch
    if writer.begin(Work.DECODE, module):
        yield Work.DECODE, _Pass(batch.decodes, 1, round(batch.context) + 1)
    if writer.begin(Work.PREFILL, module):
        yield Work.PREFILL, _Pass(batch.chunks, round(batch.chunk), round(batch.chunk + batch.earlier))
    writer.begin(Work.TOKENS, module)


def _cached(writer: Writer) -> str:
    return FP8 if writer.layout.kv_dtype == "fp8" else writer.dtype


def _attend(
    writer: Writer,
    own: _Pass,
    heads: tuple[int, int],
    sizes: tuple[int, int, int],
    dtype: str,
    window: int = 0,
) -> None:
    """`heads` are those of the queries and the cache. `sizes` are a query's, a row's of the cache, and a result's."""
    (count, queries, keys), (q_heads, kv_heads), (size, row, value_size) = own, heads, sizes
    cache = writer.lasting(count, min(keys, window + queries) if window else keys, kv_heads, row, dtype=dtype)
    query, result = (
        writer.read(count, queries, q_heads, size),
        writer.new(count, queries, q_heads, value_size),
    )
    activity = float(writer.tuning.decode_activity if queries == 1 else 1)
    writer.run(PAGED_ATTENTION, result, query, cache, window, writer.formats.attention_rows, activity)


def _attention(writer: Writer, layer: Attention) -> None:
    tp, size, hidden, form = writer.layout.tp, layer.head_size, writer.model.hidden, writer.formats.mixers
    heads = layer.heads // tp, max(layer.kv_heads // tp, 1)
    q, k = (count * size for count in heads)
    writer.linear(hidden, q * (1 + layer.gated) + k * (2 - layer.keys_as_values), form, quantizes=False)
    writer.stream(q + k, q + k, kernels=bool(layer.qk_norm) + layer.value_norm)
    if layer.qk_norm == "all":  # The ranks add up the squares of their own heads.
        writer.exchange("all_reduce", TENSOR, 4, 4)
    writer.stream(q + k, q + k, kernels=bool(layer.rotary))
    writer.stream(2 * k, 2 * k * writer.values_of(_cached(writer)))
    for _, own in _passes(writer, "attention"):
        _attend(writer, own, heads, (size, 2 * size, size), _cached(writer), layer.window)
    writer.stream(2 * q, q, kernels=layer.gated)
    writer.linear(q, hidden, form)


def _latent_attention(writer: Writer, layer: LatentAttention) -> None:
    """Decoding folds the expansion of keys and values into the queries and the results, and attends to the latents."""
    hidden, form, heads = writer.model.hidden, writer.formats.mixers, layer.heads // writer.layout.tp
    latent, size = layer.kv_rank + layer.rotary, layer.plain_size + layer.rotary
    expanded, index = heads * (layer.plain_size + layer.value_size), layer.indexer
    writer.linear(hidden, layer.query_rank + latent, form, quantizes=False)
    writer.stream(layer.query_rank + latent, layer.query_rank + latent, kernels=1 + bool(layer.query_rank))
    writer.linear(layer.query_rank or hidden, heads * size, form)
    writer.hold(layer.kv_rank * expanded, form.bits)
    writer.stream(heads * layer.rotary + latent, heads * layer.rotary + latent, kernels=2)
    if index:
        writer.linear(layer.query_rank or hidden, index.heads * index.head_size, form)
        writer.linear(hidden, index.head_size, form)
        writer.linear(hidden, index.heads, writer.formats.wide)
        # Its keys are normed, and with its queries they are turned, mixed and quantized.
        writer.stream(3 * index.heads * index.head_size, 3 * index.heads * index.head_size, kernels=8)
    for work, own in _passes(writer, "attention"):
        if work is Work.PREFILL and not (index and own.keys > index.top_k):
            writer.packed(own.sequences * own.keys, layer.kv_rank, expanded, form)
            writer.stream(joined := heads * size * own.keys / own.queries, joined)
            _attend(
                writer, own, (heads, heads), (size, size + layer.value_size, layer.value_size), writer.dtype
            )
            continue
        writer.packed(writer.rows * heads, layer.plain_size, layer.kv_rank, writer.formats.wide, heads)
        if index:
            _attend(writer, own, (index.heads, 1), (index.head_size, index.head_size, 1), FP8)
            writer.stream(4 * own.keys, 2 * min(own.keys, index.top_k), kernels=2)
        count = max(heads, _SPARSE_HEADS) if index else heads
        _attend(
            writer,
            own,
            (count, 1),
            (latent, latent, layer.kv_rank),
            _cached(writer),
            index.top_k if index else 0,
        )
        writer.packed(writer.rows * heads, layer.kv_rank, layer.value_size, writer.formats.wide, heads)
    writer.linear(heads * layer.value_size, hidden, form)


def _convolved(layer: DeltaNet | Mamba | Mamba2) -> int:
    """The channels of its short convolution."""
    if isinstance(layer, DeltaNet):
        return 2 * layer.key_heads * layer.key_size + layer.heads * layer.value_size
    return (
        layer.width
        if isinstance(layer, Mamba)
        else layer.heads * layer.head_size + 2 * layer.groups * layer.state
    )


def _recurrence(writer: Writer, layer: DeltaNet | Mamba | Mamba2) -> None:
    tp, hidden, form = writer.layout.tp, writer.model.hidden, writer.formats.mixers
    mixed, state = _convolved(layer) // tp, kept_by(layer, writer.layout).state_bytes / 2
    products: list[Product] = []
    if isinstance(layer, Mamba):
        width, gates, chunk = mixed, 0, 1
    elif isinstance(layer, Mamba2):
        width, gates, chunk = layer.heads // tp * layer.head_size, layer.heads // tp, layer.chunk
        products = mamba2_products(layer, layer.heads // tp, max(layer.groups // tp, 1))
    else:
        width, gates, chunk = layer.heads // tp * layer.value_size, 2 * layer.heads // tp, DELTA_CHUNK
        products = delta_products(layer, layer.heads // tp)
    writer.linear(hidden, mixed + width + gates, form, quantizes=False)
    writer.stream(mixed, mixed, kernels=2)
    if isinstance(layer, Mamba):
        writer.linear(width, layer.step_rank + 2 * layer.state, writer.formats.wide)
        writer.linear(layer.step_rank, width, writer.formats.wide)
        writer.hold(width * layer.state)
    for work, own in _passes(writer, "recurrence"):
        if work is Work.PREFILL and isinstance(layer, Mamba):  # An exponential for each entry of its state.
            spread = writer.read(writer.rows, width).view(
                writer.rows, width, layer.state, strides=(width, 1, 0)
            )
            writer.run("exp", writer.new(writer.rows, width), spread)
        for count, m, n, k in products if work is Work.PREFILL else ():
            count *= own.sequences * -(-own.queries // chunk)
            writer.run("bmm", writer.new(count, m, n), writer.read(count, m, k), writer.read(count, k, n))
        writer.stream(mixed + state / own.queries, width + state / own.queries)
    writer.stream(2 * width, width)
    writer.linear(width, hidden, form)
