"""The constants of the kernel and power models. Each default is where a fit starts from."""

from msgspec import Struct


class Tuning(Struct, frozen=True, forbid_unknown_fields=True):
    """Cycles are those of one SM. Energies are at the lowest voltage."""

    host_us: float = 27.0
    """The host's time for an operator that launches a kernel, with the Python and the views around it."""
    launch_us: float = 2.0
    """An empty kernel at the highest clock."""
    overlap: float = 3.0
    """Time on the chip and time in memory add as a p-norm with this p: 1 is no overlap."""
    stream_overlap: float = 4.0
    """The same, for kernels that only stream their data."""
    memory_efficiency: float = 0.9
    ecc_efficiency: float = 0.88
    """What is left of that where error codes lie among the data."""
    write_cost: float = 1.0
    """Of a byte that a streaming kernel writes, over that of one that it reads. The bus has to turn round."""
    cache_reach: float = 0.4
    """The share of the cache at which half of a kernel's data is still there from the kernels before."""
    cache_bytes_per_cycle: float = 30.0

    tensor_efficiency: float = 0.94
    tensor_feed: float = 35.0
    """Bytes a cycle that reach the tensor cores of an SM that does 2,048 16-bit FLOPs a cycle."""
    tile_cycles: float = 600.0
    """To start and finish one tile."""
    store_bytes_per_cycle: float = 25.0
    product_cycles: float = 2500.0
    """To fill and drain a GEMM's pipeline."""
    split_cycles: float = 3000.0
    """To add up a GEMM that was split along its reduction."""
    wave_rigidity: float = 0.7
    """1 if a partly empty last wave costs as much as a full one."""
    tile_rigidity: float = 0.3
    """1 if the library takes its largest tile even where a smaller one would fill the waves better."""
    product_rereads: float = 1.0
    """Scales the operands that are read again because they left the cache."""
    fp8_efficiency: float = 0.85
    """As a share of `tensor_efficiency`."""
    vector_efficiency: float = 0.88
    vector_feed: float = 9.0
    """As `tensor_feed`, for GEMMs without tensor cores."""
    vector_tile_cycles: float = 1500.0
    batched_rigidity: float = 0.5
    """1 if batched GEMMs without tensor cores always take the 128 × 128 tile."""
    batched_efficiency: float = 0.95
    convolution_efficiency: float = 0.8
    """As a share of that of the same GEMM."""
    winograd_gain: float = 1.4
    generic_convolution_efficiency: float = 0.22
    """Of cuDNN's kernels for shapes that it has no tuned one for, as a share of that of those."""
    gradient_efficiency: float = 0.85
    """Of a convolution's gradients, as a share of that of its forward pass."""
    misaligned_efficiency: float = 0.8

    attention_efficiency: float = 0.8
    score_cycles: float = 0.06
    """For the softmax of one attention score."""
    attention_tile_cycles: float = 4000.0
    native_attention_efficiency: float = 0.8
    """This and the next two are for kernels written for Hopper's and later tensor cores."""
    native_score_cycles: float = 0.025
    native_attention_tile_cycles: float = 4000.0
    attention_cycles: float = 5000.0
    attention_tile_floor: float = 0.3
    """The share of a tile's fixed cost that even a single row pays."""
    attention_activity: float = 0.6
    """Scales the energy of a native kernel's work. It depends on the library, so no other chip inherits it."""

    latency_cycles: float = 800.0
    """For one trip to memory and back, of which even the smallest kernel makes a few."""
    arithmetic_scale: float = 1.0
    """Scales the instructions that an element of a contiguous tensor takes."""
    strided_cycles: float = 0.6
    """For one element whose address has to be worked out."""
    gather_cycles: float = 1.5
    reduction_cycles: float = 0.15
    row_cycles: float = 120.0
    """For the reduction that one row of a normalisation needs."""
    norm_cycles: float = 0.3
    norm_rereads: float = 0.9
    softmax_cycles: float = 0.35
    softmax_rereads: float = 0.9
    batch_norm_cycles: float = 0.5
    statistics_cycles: float = 1.0
    """For each pass of a batch norm that takes its statistics with a block for each channel."""
    run_cycles: float = 55.0
    """To start and finish one short run of elements, such as a channel of one image."""
    join_cycles: float = 1.2
    """For an element that `cat` puts into the middle of a tensor."""
    transpose_cycles: float = 0.35
    depthwise_cycles: float = 0.025
    """This and the next three are for one tap of a depthwise filter. This is in cuDNN's tuned kernels."""
    direct_cycles: float = 0.16
    fallback_cycles: float = 0.6
    filter_gradient_cycles: float = 0.6

    tensor_pj: float = 0.45
    """For a 16-bit FLOP."""
    vector_pj: float = 4.0
    cache_pj: float = 12.0
    """For a byte between the cache and an SM."""
    memory_pj: float = 55.0
    """For a byte of HBM2."""
    cycle_pj: float = 150.0
    """For a cycle of an SM that holds a kernel, whatever it does."""
    voltage_exponent: float = 2.3
    """Above 2, because leakage grows with voltage and with the heat that it brings."""
    idle_scale: float = 1.0
    """Scales the idle power of boards whose own was not measured."""
    sustained_share: float = 0.97
    """The share of its power limit that a throttled board draws."""
    peak_share: float = 1.15
    """The multiple of its board's limit at which a single kernel is slowed at once."""

    unset_weights_activity: float = 0.7
    """Scales the energy of GEMMs in tables whose weights were never filled in, and so switch fewer gates."""
    op_list_gap_us: float = 5.0
    """Between the kernels of an op list. It takes up what such lists leave out, so that nothing else does."""


AT_MOST_ONE = frozenset(
    name
    for name in Tuning.__struct_fields__
    if name.endswith(("_efficiency", "_rigidity", "_floor", "sustained_share"))
)
OF_LIBRARIES = (
    "generic_convolution_efficiency",
    "gradient_efficiency",
    "misaligned_efficiency",
    "statistics_cycles",
    "run_cycles",
    "join_cycles",
    "transpose_cycles",
    "depthwise_cycles",
    "direct_cycles",
    "fallback_cycles",
    "filter_gradient_cycles",
)
"""Those of kernels that no table times alone. They are fitted to whole networks, and all chips share them."""
AT_LEAST_ONE = frozenset({"overlap", "stream_overlap", "peak_share", "winograd_gain", "write_cost"})
