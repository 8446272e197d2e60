"""GEMMs: tiles of the result are spread over the SMs in waves, and the best tile is taken."""

import numpy as np

from torchtwin.estimator.kernels.demand import (
    Demand,
    bytes_per_us,
    reached_bytes_per_us,
    soft_maximum,
    tensor_cost,
)
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.ops.kernels import Filtering
from torchtwin.twin import Floats

# The sides of each tile, and how many such tiles one SM holds at a time.
_TILES = (
    (128, 128, 2),
    (128, 256, 1),
    (64, 256, 2),
    (64, 128, 3),
    (64, 64, 4),
    (32, 128, 3),
    (32, 32, 6),
    (16, 64, 6),
)
_SHORT, _LONG, _RESIDENT = np.array(_TILES, np.float64).T[:, :, None]
_SHORTEST_SPLIT = 256
_WORST_CHOICE = 1.4
# Rows that do not start on 16 bytes are loaded an element at a time, by older kernels. This is their
# assumed highest rate, in 16-bit FLOPs a cycle.
_MISALIGNED_RATE = 1000


def gemm_demand(columns: Floats, gpu: Gpu) -> Demand:
    """`columns` has a row for each field of `GemmKernel`."""
    batch, m, n, k, item, peak, tensor, moved, aligned, convolution, winograd, launches = columns[:12]
    slowdown, memory_slowdown, activity, packing = columns[12:]
    spec, tuning, on_tensor_cores = gpu.spec, gpu.tuning, tensor > 0
    short, long = np.minimum(m, n), np.maximum(m, n)
    batched = (batch > 1) & (convolution == 0)

    misaligned = np.minimum(peak * tuning.misaligned_efficiency, _MISALIGNED_RATE * 2 / item)
    rate = np.where(on_tensor_cores & (aligned == 0), misaligned, peak) / slowdown
    # Makers widen the paths into and out of an SM as they add tensor cores, but by less.
    widening = np.where(on_tensor_cores, peak / spec.tensor_share * item / 4096, 1)
    feed = np.where(on_tensor_cores, tuning.tensor_feed * widening**0.75, tuning.vector_feed)
    feed /= packing * memory_slowdown
    # The rest of an SM's work hides better behind tensor cores that are held to a part of their rate.
    share = np.where(on_tensor_cores, spec.tensor_share, 1)
    efficiency = np.where(item < 2, tuning.fp8_efficiency, 1) * tuning.tensor_efficiency
    efficiency = np.where(on_tensor_cores, 1 - (1 - efficiency) * share, tuning.vector_efficiency)
    efficiency *= np.where(batched, tuning.batched_efficiency, 1)
    efficiency *= np.where(convolution > 0, np.minimum(tuning.convolution_efficiency / share, 1), 1)
    efficiency *= np.where(convolution == Filtering.GRADIENT, tuning.gradient_efficiency, 1)
    efficiency *= np.where(convolution == Filtering.GENERIC, tuning.generic_convolution_efficiency, 1)
    gain = 1 + winograd * (tuning.winograd_gain - 1)

    step = soft_maximum(2 * _SHORT * _LONG / rate, (_SHORT + _LONG) * item / feed, 3) / (efficiency * gain)
    store = _SHORT * _LONG * np.maximum(item, 2) / tuning.store_bytes_per_cycle
    start = np.where(on_tensor_cores, tuning.tile_cycles, tuning.vector_tile_cycles)
    ends = (store + start * np.sqrt(_SHORT * _LONG) / 128) * share / np.sqrt(np.maximum(widening, 1))
    tiles = batch * np.ceil(short / _SHORT) * np.ceil(long / _LONG)
    filled = tiles / spec.sms
    # After the first wave, an SM that falls free takes as many tiles as it holds, though others stand empty.
    whole_waves = np.where(filled <= _RESIDENT, np.ceil(filled), np.ceil(filled / _RESIDENT) * _RESIDENT)
    waves = tuning.wave_rigidity * whole_waves + (1 - tuning.wave_rigidity) * np.maximum(filled, 1)
    depth = np.ceil(k * item / 32) * 32 / item
    whole = waves * (depth * step + ends)
    # With too few tiles for the SMs, the reduction is shared out and a second kernel adds the parts.
    split = np.maximum(depth * filled, _SHORTEST_SPLIT) * step + 2 * ends + tuning.split_cycles
    options = np.where((filled < 1) & ~batched, np.minimum(whole, split), whole)
    best, kernels = options.argmin(axis=0), np.arange(len(m))
    cycles = options[best, kernels]
    # Libraries choose by rules of thumb, which lean to large tiles.
    usual = np.where(on_tensor_cores, np.minimum(options[1], cycles * _WORST_CHOICE), options[0])
    rigidity = np.where(on_tensor_cores, tuning.tile_rigidity, batched * tuning.batched_rigidity)
    flops = 2 * batch * m * n * k
    cycles = np.maximum(cycles * (usual / cycles) ** rigidity, flops / (peak * spec.sms))

    traffic = moved + _reread_bytes(batch, short, long, k * item, gpu) * (convolution == 0)
    fed = (tiles * (_SHORT + _LONG))[best, kernels] * k * item * packing + batch * m * n * item
    return Demand(
        launches=launches,
        serial_cycles=launches * tuning.product_cycles,
        cycles=launches * cycles,
        memory_us=launches * traffic * memory_slowdown / reached_bytes_per_us(gpu),
        overlap=tuning.overlap / share,
        floor_us=launches * moved / bytes_per_us(gpu),
        sm_share=np.where((options < whole)[best, kernels], 1, np.minimum(filled[best, kernels], 1)),
        tensor_flops=launches * flops * tensor * tensor_cost(gpu, peak),
        vector_flops=launches * flops * (1 - tensor) / gain,
        cache_bytes=launches * fed,
        memory_bytes=launches * traffic,
        activity=activity,
    )


def _reread_bytes(batch: Floats, short: Floats, long: Floats, row_bytes: Floats, gpu: Gpu) -> Floats:
    """A wave covers a square of the result. Unless an operand stays in the cache, each wave reads its own."""
    side = np.sqrt(gpu.spec.sms * 128 * 128)
    again = short * np.maximum(long / side - 1, 0) + long * np.maximum(short / side - 1, 0)
    evicted = 1 / (1 + (gpu.spec.cache_mib * 2**20 / 2 / (short * row_bytes)) ** 2)
    return np.asarray(batch * again * row_bytes * evicted * gpu.tuning.product_rereads)
