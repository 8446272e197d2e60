"""What `estimate --cluster` returns."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result
from torchtwin.results.estimate import Bands, Batch, HostMemory, LoadingCost, Memory, Peak


class RankEstimate(Struct, kw_only=True):
    """Ranks that do the same at every moment. Compute, exposed, waiting and idle time add up to the step."""

    ranks: list[int]
    compute_ms: float
    communication_ms: float
    """While a transfer is under way, hidden or not."""
    exposed_communication_ms: float
    waiting_ms: float
    """For another rank to reach a transfer: a straggler, or a pipeline's bubble."""
    idle_ms: float
    """The host is behind, or the rank is done before the others."""
    host_ms: float
    clock_mhz: float
    power_w: float
    peak_memory_bytes: int | None
    reserved_memory_bytes: int | None
    step_peak_memory_bytes: int | None
    peak: Peak | None
    memory: Memory | None
    fits: bool | None
    batch: Batch | None
    host_memory: HostMemory | None
    recorded_step_ms: float | None = None
    """What its step took where it was recorded, if a GPU was timed."""
    recreated_step_ms: float | None = None
    """The same as simulated, with each collective taking the least that any of its ranks recorded."""


class CollectiveCost(Struct):
    """All the calls of one kind in groups of one shape, as a mean over the job's ranks."""

    op: str
    ranks: int
    nodes: int
    count: float
    bytes: int
    time_ms: float
    """On idle links, with no waiting."""


class ClusterEstimateResult(Result, kw_only=True):
    provenance: Provenance = "estimated"
    cluster: str
    target: str
    devices: int
    nodes: int
    step_ms: float | None
    """Unknown, like all that follows from it, if work with no model could change it by over 15%."""
    min_step_ms: float
    max_step_ms: float | None
    """With that work at its fastest and at its slowest. These bounds leave out the models' own error."""
    kernel_ms: float | None
    min_kernel_ms: float
    max_kernel_ms: float | None
    """Of the busiest rank."""
    unmodelled_share: float
    """Of a rank's kernel time as priced, the largest part that has no model."""
    power_w: float | None
    """The mean, of one device."""
    energy_j: float | None
    """Of one step, on all devices."""
    peak_memory_bytes: int | None
    """Of the job's tensors, at its fullest moment and on its fullest device."""
    reserved_memory_bytes: int | None
    """The most that the caching allocator holds there."""
    step_peak_memory_bytes: int | None
    """Of the tensors that the step touches there."""
    peak: Peak | None
    fits: bool | None
    memory: Memory | None
    batch: Batch | None
    host_memory: HostMemory | None
    """Of the rank that needs most."""
    steps_per_s: float | None
    samples_per_s: float | None
    """Known if the batch size was given."""
    tokens: int | None = None
    tokens_per_step: int | None = None
    days: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    energy_kwh: float | None = None
    """These four are for all the tokens."""
    cost_per_billion_tokens: float | None = None
    cost_per_1000_steps: float | None = None
    flops: int | None
    """Of one step, on all devices, with any recomputation."""
    min_flops: int
    flop_utilization: float | None
    """Those FLOPs over what the devices could do at their dense peak, from 0 to 1."""
    compute_ms: float
    """This and the next three are means over the ranks, and add up to the step as priced."""
    exposed_communication_ms: float
    waiting_ms: float
    idle_ms: float
    loading: LoadingCost | None = None
    """Of the rank that takes longest over it."""
    cluster_power_over_time_w: list[float]
    """Of all devices together, in equal parts of the step."""
    bands: Bands
    basis: str
    scaled_from: str | None
    """The GPU whose measured kernel times were kept or scaled, if the twin has any."""
    recorded_step_ms: float | None = None
    """This and the next two are as in `EstimateResult`, of the first rank."""
    recreated_step_ms: float | None = None
    self_check_error_percent: float | None = None
    by_rank: list[RankEstimate]
    by_collective: list[CollectiveCost]
    timeline: str | None = None
    """The Perfetto file that was written."""
