"""What `plan` returns."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result
from torchtwin.results.estimate import Bands, Memory


class PlannedLayout(Struct, kw_only=True):
    tp: int
    pp: int
    dp: int
    micro_batch: int
    shard: str
    schedule: str
    interleave: int
    sequence_parallel: bool
    recompute: str
    step_ms: float
    tokens_per_s: float
    model_flop_utilization: float
    """The model's FLOPs without recomputation, over what the devices could do at their dense peak."""
    energy_j: float
    """Of one step, on all devices."""
    peak_memory_bytes: int
    """Of the tensors on the fullest device."""
    reserved_memory_bytes: int
    """What the caching allocator holds there."""
    memory: Memory
    headroom_bytes: int
    """What that device has left. Negative if the layout does not fit."""
    fits: bool
    bands: Bands
    command: str
    """It trains the reference transformer in this layout."""


class PlanResult(Result, kw_only=True):
    provenance: Provenance = "estimated"
    cluster: str
    target: str
    devices: int
    parameters: int
    objective: str
    layouts: list[PlannedLayout]
    """Best first. Empty if a search found none that fits."""
    considered: int
    too_large: int
    """How many were dropped because they do not fit in memory."""
    timeline: str | None = None
    """The Perfetto file that was written."""
