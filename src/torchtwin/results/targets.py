"""What `targets` returns."""

from msgspec import Struct

from torchtwin.results.base import Result


class TargetFacts(Struct):
    name: str
    sms: int
    clock_mhz: float
    min_clock_mhz: float
    memory_bytes: int
    memory_gb_per_s: float
    power_limit_w: float
    idle_w: float
    """At the highest clock."""
    host_us: float
    peak_tflops: dict[str, float]
    """Dense, at the highest clock."""
    figures_source: str
    basis: str
    time_error_percent: float | None
    time_sources: list[str]
    """The measurements that its constants were fitted on, and the boards that those were made on."""
    power_basis: str
    power_error_percent: float | None
    power_sources: list[str]


class TargetsResult(Result, kw_only=True):
    targets: list[TargetFacts]
