"""What `show`, `report`, `capture` and `convert` say of a twin."""

from msgspec import Struct

from torchtwin.results.base import Result


class Share(Struct):
    """The part of a step that falls to one operator, module or phase."""

    name: str
    count: int
    time_ms: float | None
    """Profiled: in kernels where the step ran on a device, and otherwise in operators on the host. Kernels that
    compute side by side split their time."""
    flops: int | None
    moved_bytes: int | None


class RankSummary(Struct):
    """One step of the ranks that share a recording."""

    ranks: list[int]
    step_ms: float | None
    compute_ms: float | None
    communication_ms: float | None
    """These two are profiled, as `Share.time_ms` is. A collective's time includes its wait for other ranks."""
    peak_memory_bytes: int | None


class ShowResult(Result, kw_only=True):
    """Unless it says otherwise, a figure is of one step of the rank shown."""

    ranks: int
    """In the input. The job may have had more: see `world_size`."""
    ops: int
    kernels: int
    """In the whole input, copies and memsets aside."""
    collectives: int
    flops: int | None
    """Of GEMMs, convolutions, attention and linear algebra. Unknown if what cannot be counted could add over 2%."""
    min_flops: int = 0
    """Those that could be counted."""
    max_flops: int | None = None
    uncounted_share: float | None = 0.0
    """Of the recorded time, the part in which FLOPs may be left out. Unknown if there is some, and no times."""
    step_ms: float | None
    world_size: int
    rank: int
    rank_classes: list[list[int]]
    """Ranks that do the same work."""
    steps: int
    origin: str
    device: str
    device_name: str | None
    threads: int | None
    torch_version: str | None
    host_ms: float | None
    """The script's own work between operators."""
    device_busy_ms: float | None
    """While a kernel or a copy ran, in the profiled step."""
    moved_bytes: int | None
    collective_bytes: int | None
    peak_memory_bytes: int | None
    """Worked out from the lifetimes of the step's tensors."""
    memory_bytes_by_role: dict[str, int]
    """At that peak."""
    recorded_peak_memory_bytes: int | None
    """Measured as the step was captured, with any tensors that it does not touch."""
    by_rank: list[RankSummary] = []
    """Empty for an input of one rank."""
    by_phase: list[Share]
    """Forward, backward, optimizer and loading, and "after backward" for other work that follows a backward pass."""
    by_operator: list[Share]
    by_module: list[Share]
    """Each includes the modules inside it, and its backward pass."""
    by_label: list[Share]
    outside_operators: list[Share]
    """Profiled work that no operator stands for, such as the kernels of a CUDA graph."""


class CaptureResult(ShowResult, kw_only=True):
    output: str | None
    step_rule: str
    """What was taken for a step."""
    step_choice: str
    """Which step was recorded, and what else was seen."""
    held_back: list[str] = []
    """As in `ScriptResult`."""


class ReportResult(ShowResult, kw_only=True):
    output: str


class Change(Struct):
    """One operator, module, phase or label in two twins. Where one of them lacks it, that side's count is 0."""

    name: str
    count: int
    against_count: int
    time_ms: float | None
    against_time_ms: float | None
    flops: int | None
    against_flops: int | None
    moved_bytes: int | None
    against_moved_bytes: int | None

    @property
    def growth(self) -> tuple[float, int, int]:
        """In milliseconds, FLOPs and bytes. 0 where either side is unknown."""
        return (
            _growth(self.time_ms, self.against_time_ms),
            int(_growth(self.flops, self.against_flops)),
            int(_growth(self.moved_bytes, self.against_moved_bytes)),
        )


class ChangeResult(ShowResult, kw_only=True):
    """`show --against`. A change is positive where the first input takes more than the one it is set against."""

    against: ShowResult
    step_change_percent: float | None
    memory_change_percent: float | None
    flops_change_percent: float | None
    phase_changes: list[Change]
    operator_changes: list[Change]
    """Largest change first: in time, or without times, in FLOPs and bytes."""
    module_changes: list[Change]
    label_changes: list[Change]
    max_slowdown_percent: float | None = None
    max_memory_growth_percent: float | None = None

    @property
    def is_too_slow(self) -> bool:
        return _is_over(self.step_change_percent, self.max_slowdown_percent)

    @property
    def is_too_large(self) -> bool:
        return _is_over(self.memory_change_percent, self.max_memory_growth_percent)

    @property
    def threshold_missed(self) -> bool:
        return self.is_too_slow or self.is_too_large


def _growth(value: float | None, against: float | None) -> float:
    return 0 if value is None or against is None else value - against


def _is_over(percent: float | None, limit: float | None) -> bool:
    # Rounded, so that 110 ms against 100 keeps to a limit of 10%.
    return percent is not None and limit is not None and round(percent, 9) > limit


class ConvertResult(Result, kw_only=True):
    output: str
    format: str
    files: list[str]
    """What was written: Chakra has a file for each rank."""
    ranks: int
    ops: int
    """In one step of the first rank."""
    anonymous: bool
