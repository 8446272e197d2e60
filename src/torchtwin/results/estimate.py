"""What `estimate` returns."""

from typing import Literal

from msgspec import Struct, field

from torchtwin.results.base import Provenance, Result

Bound = Literal["host", "device"]


class ModuleMemory(Struct):
    module: str | None
    """Like layers count together, as in "GPT.h.*.attn". None for what ran in no module."""
    type: str | None
    modules: int
    bytes: int
    """Made by its own operators, and not by the modules inside it."""


class PeakParts(Struct, kw_only=True):
    """What the step holds at its peak. The sizes add up to `reserved_memory_bytes`."""

    weights_bytes: int
    """Parameters and buffers."""
    weight_copies_bytes: int
    """Gathered, cast or dequantized for the step."""
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    """Kept for the backward pass, or recomputed in it. In inference, all that the forward pass makes."""
    temporary_bytes: int
    other_bytes: int
    """Inputs, caches, and tensors that the step never touches."""
    beyond_step_bytes: int
    """What the job's fullest moment holds beyond the step's. With those above, it makes `peak_memory_bytes`."""
    workspace_bytes: int
    """cuBLAS's, cuDNN's and attention's."""
    fragmentation_bytes: int
    """Reserved, and in no tensor at that moment."""
    activations_by_module: list[ModuleMemory]
    """Largest first."""
    phase: str
    op: str
    module: str | None
    """These three say when the step is fullest."""


class Batch(Struct):
    """Of one call of the model on one rank."""

    recorded: int | None = None
    largest: int | None = None
    """That fits. 0 if none does."""
    unknown_because: str | None = None


class HostMemory(Struct):
    """The RAM of one rank."""

    total_bytes: int
    process_bytes: int
    """Its highest resident size before any step was recorded."""
    tensor_bytes: int
    """The peak of the host's tensors that a fake capture gave no memory, such as a model before it is moved."""
    workers_bytes: int
    """What its child processes, such as a DataLoader's, do not share with it."""


class Memory(Struct):
    """What the device must hold beside the step's tensors, and what is left."""

    capacity_bytes: int
    context_bytes: int
    allocator_slack_bytes: int
    """Reserved beyond the peak of the tensors."""
    communication_bytes: int
    headroom_bytes: int
    """Negative if the step does not fit."""
    allocator_retries: int = 0
    """How often in a step the allocator has to empty its cache."""
    fits_with_expandable_segments: bool | None = None
    """Given only where fragmentation alone makes the job fail."""
    parts: PeakParts | None = None


class Bands(Struct):
    """Where the truth lay in 80% of the held-out cases that are like this job. None beside an unknown figure."""

    step_low_ms: float | None = None
    step_high_ms: float | None = None
    power_low_w: float | None = None
    power_high_w: float | None = None
    memory_low_bytes: int | None = None
    memory_high_bytes: int | None = None
    """Of all that the fullest device holds: tensors, slack, buffers and context."""
    like: list[str] = field(default_factory=list)
    """The kinds of case, as `python -m benchmarks.bands` names them."""


class LoadingCost(Struct):
    """Preparing a step's batches, at the speed of the machine that recorded it."""

    own_ms: float
    """In the step's own thread, with any other long work of the script's. It is part of `host_ms`."""
    workers_ms: float
    """In workers, side by side, if each has a core. The step cannot be shorter."""
    workers: int
    ready_step_ms: float | None
    """The step if every batch were ready."""


PEAK_CAUSES = {
    "step": "the recorded step",
    "untouched": "the recorded step, beside tensors that it never touches",
    "setup": "the script's setup, before its first step",
    "evaluation": "an evaluation",
    "prefill": "the prefill",
    "larger_batch": "a step with a larger or longer batch",
    "other_step": "another kind of step",
    "full_length": "the last step of the generation",
    "growing": "the last step that was watched, with a cache that still grows",
    "accumulation": "tensors that the script keeps from step to step",
}


class Peak(Struct):
    """What sets a job's peak memory, and how sure that is."""

    cause: str
    """A key of `PEAK_CAUSES`."""
    rank: int
    untouched_bytes: int
    """Alive during the recorded step, which uses none of them."""
    growth_bytes_per_step: int
    """Where memory was still growing, and it is not certain where that ends."""
    most_bytes: int | None
    """What the peak can grow to. None if the growth has no known end."""
    steps_watched: int | None
    """None for an input that shows only its own steps, such as a trace."""
    missed_evaluation: bool
    """The script has code for an evaluation or the like, which did not run in those steps."""


class Utilization(Struct):
    """Of each unit's peak rate, from 0 to 1."""

    tensor: float
    vector: float
    cache: float
    memory: float


class OperatorCost(Struct):
    """All the runs of one operator."""

    op: str
    family: str
    count: int
    time_ms: float
    modelled: bool
    """False if it was priced by its bytes, or scaled by the name of its kernel."""
    power_w: float | None = None
    """While it runs. A short kernel can draw more than the limit, which holds for the mean."""
    energy_j: float | None = None
    utilization: Utilization | None = None


class Skipped(Struct):
    op: str
    count: int
    reason: str


class ClockPoint(Struct):
    clock_mhz: float
    step_ms: float
    power_w: float
    energy_j: float
    on_frontier: bool = False
    """No other clock is both faster and cheaper."""


class Sweep(Struct):
    points: list[ClockPoint]
    within_percent: float
    cheapest: ClockPoint
    """The point of least energy among those within that slowdown of the fastest."""

    @property
    def least_energy(self) -> ClockPoint:
        return min(self.points, key=lambda point: point.energy_j)


class TargetRow(Struct):
    target: str
    step_ms: float | None
    min_step_ms: float
    max_step_ms: float | None
    kernel_ms: float | None
    min_kernel_ms: float
    max_kernel_ms: float | None
    bound: Bound | None
    bands: Bands | None
    time_error_percent: float | None
    power_w: float | None
    power_error_percent: float | None
    energy_j: float | None
    reserved_memory_bytes: int | None
    fits: bool | None
    headroom_bytes: int | None
    basis: str
    cost_per_1000_steps: float | None
    least_energy: ClockPoint | None = None
    """Its clock of least energy, after a sweep."""


class EstimateResult(Result, kw_only=True):
    """Every figure is for the first target. `targets` compares them all."""

    provenance: Provenance = "estimated"
    target: str
    step_ms: float | None
    """Unknown, like all that follows from it, if work with no model could change it by over 15%."""
    min_step_ms: float
    max_step_ms: float | None
    """With that work at its fastest and at its slowest. These bounds leave out the models' own error."""
    power_w: float | None
    """The mean, of one device."""
    energy_j: float | None
    """Of one step, on all devices."""
    peak_memory_bytes: int | None
    """Of the job's tensors, at its fullest moment and on its fullest device."""
    reserved_memory_bytes: int | None
    """The most that the caching allocator holds. If the job does not fit, what it would hold with no limit."""
    fits: bool | None
    """None if sizes are unknown, or if memory grows and may outgrow the device."""
    batch: Batch | None = None
    host_memory: HostMemory | None = None
    step_peak_memory_bytes: int | None = None
    """Of the tensors that the estimated step touches."""
    peak: Peak | None = None
    devices: int = 1
    memory: Memory | None = None
    basis: str
    """What the target's constants come from: "fitted", "same chip", "spec sheet" or "calibrated"."""
    bands: Bands | None = None
    time_error_percent: float | None
    """How far the further end of the band lies. For a CPU, the mean error of its calibration."""
    power_basis: str | None = None
    power_error_percent: float | None = None
    scaled_from: str | None = None
    """The GPU whose measured kernel times were scaled, if the twin has any."""
    recorded_step_ms: float | None = None
    """What the step took where it was recorded. This and the next two are None if no GPU was timed."""
    recreated_step_ms: float | None = None
    """The same step as simulated with its own kernel times, communication included."""
    self_check_error_percent: float | None = None
    """Positive if the simulation is the longer."""
    kernel_ms: float | None
    min_kernel_ms: float
    max_kernel_ms: float | None
    host_ms: float
    loading: LoadingCost | None = None
    bound: Bound | None
    clock_mhz: float | None = None
    throttled: bool = False
    utilization: Utilization | None = None
    flops_by_precision: dict[str, int] | None = field(default_factory=dict)
    """On one device, and unknown where `show`'s `flops` is. A key is a dtype, or "tf32"."""
    unmodelled_share: float = 0.0
    """Of the kernel time as priced, the part that belongs to operators with no model."""
    cost_per_1000_steps: float | None = None
    operators: list[OperatorCost] = field(default_factory=list)
    """Costliest first."""
    skipped: list[Skipped] = field(default_factory=list)
    power_over_time_w: list[float] = field(default_factory=list)
    """The mean power in equal parts of the step."""
    sweep: Sweep | None = None
    targets: list[TargetRow] = field(default_factory=list)
