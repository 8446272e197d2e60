"""What `replay`, `verify` and `generate` return."""

from msgspec import Struct

from torchtwin.errors import Notice
from torchtwin.results.base import Provenance, Result, ScriptResult


class OpNote(Struct):
    op: str
    count: int
    reason: str


class OperatorTime(Struct):
    """All the calls of one operator, profiled in the recording and in the replay."""

    op: str
    count: int
    recorded_ms: float
    replayed_ms: float


class Microbenchmark(Struct):
    """One distinct call, run by itself with warm caches."""

    op: str
    inputs: str
    count: int
    time_us: float | None
    recorded_us: float | None
    flops: int | None
    moved_bytes: int


class RankTime(Struct):
    rank: int
    step_ms: float
    peak_memory_bytes: int | None


class ReplayResult(Result, kw_only=True):
    """Of several ranks, `step_ms` is the slowest's, memory the largest's, and counts are the first's."""

    step_ms: float
    """The median."""
    step_low_ms: float
    """With `step_high_ms`, the range that holds the middle 80% of the steps."""
    step_high_ms: float
    host_ms: float
    recorded_step_ms: float | None
    ops_total: int
    ops_replayed: int
    time_coverage: float | None
    """The share of profiled time that is in replayed ops. Work that no op stands for counts against it."""
    compute_time_coverage: float | None
    """The same, with communication left out of both sides."""
    peak_memory_bytes: int | None
    skipped: list[OpNote]
    substituted: list[OpNote]
    operators: list[OperatorTime]
    """Largest difference first."""
    device: str
    threads: int
    iterations: int
    provenance: Provenance = "replayed"
    power_w: float | None = None
    energy_j: float | None = None
    """Of one step on one GPU, from NVML. None on a CPU."""
    rank: int = 0
    by_rank: list[RankTime] = []
    exposed_communication_ms: float | None = None
    """Under `cluster`."""
    each_op: list[Microbenchmark] = []

    @property
    def is_printed_elsewhere(self) -> bool:
        return self.rank != 0


class Covered(Struct):
    """What one rank's replay includes."""

    rank: int
    ops_total: int
    ops_replayed: int
    time_coverage: float | None
    host_ms: float
    device: str
    skipped: list[OpNote]
    substituted: list[OpNote]
    warnings: list[Notice]


class Usage(Struct):
    """What one side used while it ran. The GPU's figures are None on a CPU."""

    step_ms: float
    cpu_percent: float
    """100 for each busy core."""
    page_faults: int
    """In a step."""
    peak_memory_bytes: int | None
    kernel_ms: float | None = None
    gpu_percent: float | None = None
    power_w: float | None = None


class VerifyResult(ScriptResult, kw_only=True):
    original_ms: float
    replay_ms: float
    error_percent: float
    """Positive when the replay is slower."""
    noise_percent: float
    """The standard error of `error_percent`, from the machine and from the luck of each run."""
    run_errors_percent: list[float] = []
    """Against each fresh run of the script."""
    operators: list[OperatorTime] = []
    """Of profiled steps of the last run and of the replay. Largest difference first."""
    original: Usage
    replay: Usage
    memory_error_percent: float | None
    no_host_error_percent: float
    """The error of the same replay without the work between operators."""
    host_ms: float
    rounds: int
    ops_total: int
    ops_replayed: int
    time_coverage: float | None
    device: str
    skipped: list[OpNote]
    substituted: list[OpNote]
    provenance: Provenance = "measured"
    max_error_percent: float | None = None
    step_choice: str = ""
    """Which step was compared, and what else was seen."""

    @property
    def threshold_missed(self) -> bool:
        return self.max_error_percent is not None and abs(self.error_percent) > self.max_error_percent


class GenerateResult(Result, kw_only=True):
    """Counts are of the first rank."""

    output: str
    ranks: int
    ops_total: int
    ops_replayed: int
    time_coverage: float | None
    needed_memory_bytes: int
    """About what one rank of the benchmark needs."""
    recorded_step_ms: float | None
    recorded_on: str
    anonymous: bool
    benchmark_ms: float | None = None
    """With `replay_ms`, a step of the benchmark and of the input's replay, timed in turns on this machine."""
    replay_ms: float | None = None
    noise_percent: float | None = None
    """The standard error of their difference."""
    skipped: list[OpNote]
    substituted: list[OpNote]
