"""What `compare` returns. Shares run from 0 to 1, and intervals are 95% ones."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.results.base import Provenance, ScriptResult

Scaling = Literal["strong", "weak"]
Interval = tuple[float, float]


class Gate(Struct, kw_only=True):
    """Whether a strategy computes what the baseline does. Differences are relative, and the largest of any step."""

    equivalent: bool | None
    reason: str
    ranks: int | None = None
    """Of the real run that was checked."""
    steps: int = 0
    loss_difference: float | None = None
    gradient_norm_difference: float | None = None


class OnTarget(Struct, kw_only=True):
    """Always estimated."""

    target: str
    step_ms: float | None
    fits: bool | None
    efficiency: float
    """The best step of any strategy with as many ranks over this one. 0 if it does not run there."""


class Score(Struct, kw_only=True):
    """One strategy at one rank count. Its ratios are against a run of the baseline of the same provenance."""

    name: str
    ranks: int
    provenance: Provenance
    scaling: Scaling
    command: str
    error: str | None = None
    equivalent: bool | None = None
    gate: Gate | None = None
    device: str | None = None
    batch: int | None = None
    timed_steps: int = 0
    step_ms: float | None = None
    step_interval_ms: Interval | None = None
    step_band_ms: Interval | None = None
    """The 80% band of an estimate."""
    samples_per_s: float | None = None
    speedup: float | None = None
    """Of throughput."""
    speedup_interval: Interval | None = None
    efficiency: float | None = None
    efficiency_interval: Interval | None = None
    serial_fraction: float | None = None
    """Karp and Flatt's, under strong scaling."""
    flops: int | None = None
    """Of one step on all ranks, with any recomputation."""
    model_flop_utilization: float | None = None
    """Of the baseline's FLOPs, less recomputation. The next is of all that the ranks do."""
    hardware_flop_utilization: float | None = None
    peak_memory_bytes: int | None = None
    fits: bool | None = None
    exposed_communication_share: float | None = None
    """With any waiting for other ranks."""
    sent_bytes: int | None = None
    """In one step, by the rank that sends most."""
    pipeline_bubble_share: float | None = None
    """(p − 1) / (m + p − 1), with stages and passes counted from the sends."""
    load_balance: float | None = None
    """The mean compute time over the largest."""
    energy_j: float | None = None
    """Of one step on all devices."""
    energy_per_sample_j: float | None = None
    cost_per_step: float | None = None
    cost_per_sample: float | None = None
    portability: float | None = None
    """The harmonic mean of the efficiencies in `targets`."""
    portability_arithmetic: float | None = None
    targets: list[OnTarget] = []
    lines_added: int | None = None
    lines_removed: int | None = None
    model_code_changed: bool | None = None
    code_divergence: float | None = None
    """The Jaccard distance of its lines from the baseline's."""
    cognitive_complexity: int | None = None
    traits: dict[str, bool | str] = {}


class Place(Struct):
    name: str
    score: float


class Flip(Struct):
    """Setting this one weight to `weight` would put `winner` first."""

    measure: str
    weight: float
    winner: str


class Ranking(Struct, kw_only=True):
    places: list[Place]
    """Best first."""
    weights: dict[str, float]
    """The user's, less those of measures that are unknown for some strategy."""
    flips: list[Flip]
    """Nearest first."""
    kept_share: float
    """How often the winner stays when every weight is drawn from half to twice its value."""
    within_noise: bool
    """Step times within their intervals could change the winner."""


class Comparison(Struct, kw_only=True):
    """The strategies at one rank count, with the baseline. None that failed or does not fit takes part."""

    ranks: int
    provenance: Provenance
    scaling: Scaling
    measures: list[str]
    """Those known for all of them, on which they were compared."""
    frontier: list[str]
    """The strategies that no other beats outright."""
    beaten_by: dict[str, str]
    fastest: str
    ranking: Ranking | None = None


class CompareResult(ScriptResult, kw_only=True):
    suite: str
    baseline: str
    tolerance: float
    cluster: str | None
    strategies: list[Score]
    comparisons: list[Comparison]
    code_divergence: float | None
    """The mean over all pairs of strategies."""
    complexipy_version: str
    strict: bool = False

    @property
    def threshold_missed(self) -> bool:
        return self.strict and any(score.error or not score.equivalent for score in self.strategies)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the scorecard as JSON, CSV or Markdown, by the end of the file's name."""
        self._save(path, format_of(path), force)


def format_of(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".json", ".csv", ".md"):
        raise TorchtwinError(f"cannot tell the format of {path}. End its name in .json, .csv or .md.")
    return suffix
