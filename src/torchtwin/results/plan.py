"""What `plan` returns."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result
from torchtwin.results.estimate import Bands, Memory

TIME_PARTS = {
    "gemm_ms": "GEMMs",
    "attention_ms": "attention",
    "other_kernels_ms": "other kernels",
    "recomputation_ms": "recomputation",
    "optimizer_ms": "the optimizer",
    "tensor_parallel_ms": "tensor parallelism",
    "context_parallel_ms": "context parallelism",
    "expert_parallel_ms": "expert parallelism",
    "data_parallel_ms": "data parallelism",
    "pipeline_ms": "pipeline bubbles",
    "offloading_ms": "offloading",
    "contention_ms": "kernels slowed by overlap",
    "stragglers_ms": "stragglers",
    "host_ms": "waiting for the host",
}
"""The keys of a layout's `time`, and what to call them. Communication counts only where nothing hides it."""


class PlannedLayout(Struct, kw_only=True):
    tp: int
    pp: int
    dp: int
    cp: int
    ep: int
    expert_tp: int
    micro_batch: int
    shard: str
    shard_size: int | None
    schedule: str
    interleave: int
    stage_layers: list[int]
    """For each chunk, in the model's order."""
    sequence_parallel: bool
    cp_mode: str
    overlap: str
    recompute: str
    offload: str
    cuda_graphs: bool
    step_ms: float
    time: dict[str, float]
    """Means over the stages, which add up to the step."""
    tokens_per_s: float
    model_flop_utilization: float
    """The model's FLOPs without recomputation, over what the devices could do at their dense peak."""
    energy_j: float
    """Of one step, on all devices."""
    days: float | None
    gpu_hours: float | None
    cost: float | None
    energy_kwh: float | None
    """These four are for all the tokens."""
    cost_per_billion_tokens: float | None
    peak_memory_bytes: int
    """Of the tensors on the fullest device."""
    reserved_memory_bytes: int
    """What the caching allocator holds there."""
    fullest_stage: int
    memory: Memory
    headroom_bytes: int
    """What that device has left. Negative if the layout does not fit."""
    offloaded_bytes: int
    """What the host holds for it."""
    fits: bool
    bands: Bands
    ties_with_first: bool = True
    """It is too close to the first for the order to be trusted."""
    beats_next_by: str | None = None
    settings: str | None
    """In the trainer's own words. None if the trainer cannot run the layout."""
    command: str | None


class Option(Struct, kw_only=True):
    """One number of GPUs on one cluster."""

    cluster: str
    target: str
    devices: int
    price_per_hour: float | None
    best: PlannedLayout | None
    """None if no layout fits, or none divides."""
    why_not: str | None = None


class PlanResult(Result, kw_only=True):
    """With several options, all but the last four fields are of the cheapest."""

    provenance: Provenance = "estimated"
    cluster: str
    target: str
    devices: int
    trainer: str
    dtype: str
    parameters: int
    """Of the language model, without multi-token heads."""
    active_parameters: int
    trained_parameters: int
    model_flops: int
    """Of one step on all devices, without recomputation."""
    tokens: int | None
    objective: str
    layouts: list[PlannedLayout]
    """Best first. Empty if a search found none that fits."""
    nearest: PlannedLayout | None = None
    """Then the one that needs the least memory."""
    considered: int
    too_large: int
    """How many were dropped because they do not fit in memory."""
    timeline: str | None = None
    """The Perfetto file that was written."""
    options: list[Option] = []
    """Cheapest first, by `cheapest_by`."""
    cheapest_by: str | None = None
    """"cost" if every option has a price, and else "gpu_hours"."""
    cheapest: Option | None = None
    fewest_gpus: Option | None = None
    """The smallest that fits."""
