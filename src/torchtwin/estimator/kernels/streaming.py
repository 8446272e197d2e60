"""Kernels that stream through their data, held back by memory, by the cache or by their instructions."""

import numpy as np

from torchtwin.estimator.kernels.demand import Demand, bytes_per_us, reached_bytes_per_us, soft_maximum
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.ops.kernels import Access
from torchtwin.twin import Floats

_ROW_IN_REGISTERS_BYTES = 3072
_HOST_LINK_EFFICIENCY = 0.8
_STAGING_BYTES_PER_US = (
    10_000  # One core copies pageable memory to a pinned buffer, however fast the link is.
)
_INSTRUCTIONS_PER_CYCLE = 32  # Of an SM that is working out addresses or waiting at barriers.
# A thread that cannot load several elements at once takes them in turn.
_TRIPS = dict.fromkeys(Access, 3.0) | {Access.CONTIGUOUS: 0.5, Access.REDUCTION: 5.0, Access.NORM: 5.0}


def streaming_demand(columns: Floats, gpu: Gpu) -> Demand:
    """`columns` has a row for each field of `StreamingKernel`."""
    kinds, elements, read, written, instructions, walks, blocks, launches, runs = columns
    spec, tuning, access = gpu.spec, gpu.tuning, kinds.astype(np.int64)

    def by_access(values: dict[Access, float]) -> Floats:
        return np.asarray(np.array([values.get(kind, 0.0) for kind in Access])[access])

    walking = walks * by_access(
        {
            Access.STRIDED: tuning.strided_cycles,
            Access.GATHER: tuning.gather_cycles,
            Access.REDUCTION: tuning.reduction_cycles,
            Access.NORM: tuning.norm_cycles,
            Access.SOFTMAX: tuning.softmax_cycles,
            Access.BATCH_NORM: tuning.batch_norm_cycles,
            Access.STATISTICS: tuning.statistics_cycles,
            Access.JOIN: tuning.join_cycles,
            Access.TRANSPOSE: tuning.transpose_cycles,
            Access.DEPTHWISE: tuning.depthwise_cycles,
            Access.DIRECT: tuning.direct_cycles,
            Access.FALLBACK: tuning.fallback_cycles,
            Access.FILTER_GRADIENT: tuning.filter_gradient_cycles,
        }
    )
    per_row = by_access({Access.NORM: tuning.row_cycles, Access.SOFTMAX: tuning.row_cycles / 8})
    issue = elements * (walking + instructions * tuning.arithmetic_scale / spec.lanes) + blocks * per_row
    issue += runs * tuning.run_cycles

    # A row that is too long to stay on its SM is read again for each pass over it.
    spilled = np.clip(read / blocks / _ROW_IN_REGISTERS_BYTES - 1, 0, 1)
    rereads = by_access({Access.NORM: tuning.norm_rereads, Access.SOFTMAX: tuning.softmax_rereads})
    moved = read + written
    fed = moved + read * spilled * rereads
    missed = fed / (1 + (spec.cache_mib * 2**20 * tuning.cache_reach / np.maximum(moved, 1)) ** 2)

    bus_bytes = missed * (1 + (tuning.write_cost - 1) * written / np.maximum(fed, 1))

    working = np.minimum(blocks, spec.sms)
    cycles = soft_maximum(issue, fed / tuning.cache_bytes_per_cycle, tuning.stream_overlap) / working
    over_link = access >= Access.HOST_LINK
    link_us = read / (spec.host_gb_per_s * 1e3 * _HOST_LINK_EFFICIENCY)
    link_us = np.maximum(link_us, (access == Access.PAGEABLE) * read / _STAGING_BYTES_PER_US)
    return Demand(
        launches=launches,
        serial_cycles=launches * by_access(_TRIPS) * tuning.latency_cycles,
        cycles=np.where(over_link, 0, cycles),
        memory_us=np.where(over_link, link_us, bus_bytes / reached_bytes_per_us(gpu)),
        overlap=np.full_like(moved, tuning.stream_overlap),
        floor_us=moved / bytes_per_us(gpu),
        sm_share=np.where(over_link, 0, np.minimum(np.minimum(blocks, elements / 512) / spec.sms, 1)),
        tensor_flops=np.zeros_like(moved),
        vector_flops=elements * (instructions + walking * _INSTRUCTIONS_PER_CYCLE) * ~over_link,
        cache_bytes=fed,
        memory_bytes=missed,
        activity=np.ones_like(moved),
    )
