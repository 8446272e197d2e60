"""Fused attention: each tile of queries walks the keys, with a softmax between its two GEMMs."""

import numpy as np

from torchtwin.estimator.kernels.demand import Demand, bytes_per_us, reached_bytes_per_us, tensor_cost
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin import Floats

_TILE = 128
_DECODING_QUERIES = 16
_KEYS_PER_SPLIT = 256
_INSTRUCTIONS_PER_SCORE = 6
# Kernels written for Ampere cannot use the wider instructions of later tensor cores. FlashAttention-2 does
# about as much in a cycle of an H100's SM as of an A100's.
_PORTABLE_RATE = 2048


def attention_demand(columns: Floats, gpu: Gpu) -> Demand:
    """`columns` has a row for each field of `AttentionKernel`."""
    batch, heads, kv_heads, queries, keys, width, peak, tensor, moved, causal = columns[:10]
    native, score_work, slowdown, launches, activity = columns[10:]
    spec, tuning = gpu.spec, gpu.tuning
    is_native = (native > 0) & (peak > _PORTABLE_RATE)
    efficiency = np.where(is_native, tuning.native_attention_efficiency, tuning.attention_efficiency)
    efficiency = np.minimum(efficiency / np.where(tensor > 0, spec.tensor_share, 1), 1)
    rate = np.where(is_native, peak, np.minimum(peak, _PORTABLE_RATE)) * efficiency
    softmax = np.where(is_native, tuning.native_score_cycles, tuning.score_cycles) * score_work
    start = np.where(is_native, tuning.native_attention_tile_cycles, tuning.attention_tile_cycles)

    # The heads that share keys share a tile, which is what makes decoding cheap.
    rows = queries * heads / kv_heads
    height = np.clip(rows, 16, _TILE)
    tiles = batch * kv_heads * np.ceil(rows / _TILE)
    padded = np.ceil(keys / 64) * 64
    walked = padded - causal * np.maximum(np.minimum(queries, padded) - _TILE, 0) / 2
    per_key = height * (2 * width / rate + softmax) * slowdown
    floor = tuning.attention_tile_floor
    ends = start * (floor + (1 - floor) * height / _TILE) * np.sqrt(width / 256)
    longest = (
        np.where(queries <= _DECODING_QUERIES, np.minimum(padded, _KEYS_PER_SPLIT), padded) * per_key + ends
    )
    cycles = np.maximum(tiles * (walked * per_key + ends) / spec.sms + longest / 2, longest)

    scores = batch * heads * queries * walked
    flops = 2 * scores * width
    return Demand(
        launches=launches,
        serial_cycles=np.full_like(cycles, tuning.attention_cycles),
        cycles=cycles,
        memory_us=moved / reached_bytes_per_us(gpu),
        overlap=np.full_like(moved, tuning.overlap),
        floor_us=moved / bytes_per_us(gpu),
        sm_share=np.minimum(tiles * np.where(queries <= _DECODING_QUERIES, 8, 1) / spec.sms, 1),
        tensor_flops=flops * tensor * tensor_cost(gpu, peak),
        vector_flops=flops * (1 - tensor) + scores * score_work * _INSTRUCTIONS_PER_SCORE,
        cache_bytes=np.maximum(tiles * walked * width * 2, moved),
        memory_bytes=moved,
        activity=np.where(is_native, tuning.attention_activity, 1) * activity,
    )
