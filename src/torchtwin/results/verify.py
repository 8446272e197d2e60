"""What `verify` measured of a script and its replay."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result
from torchtwin.results.replay import OpNote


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
    warnings: list[str]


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


class VerifyResult(Result, kw_only=True):
    original_ms: float
    replay_ms: float
    error_percent: float
    """Positive when the replay is slower."""
    noise_percent: float
    """How far the original differs from itself, between alternate rounds."""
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
    held_back: list[str] = []
    """The paths that the script wrote only in its private view, and the addresses that it did not upload to."""

    @property
    def threshold_missed(self) -> bool:
        return self.max_error_percent is not None and abs(self.error_percent) > self.max_error_percent
