"""What `fleet` found in a folder of traces, and what `replay` measured of its suite."""

from typing import Literal

from msgspec import Struct

from torchtwin.results.base import Provenance, Result

Weighting = Literal["time", "devices", "jobs"]


class FleetShare(Struct):
    op: str
    share: float
    """Of the fleet's operator time, from 0 to 1."""
    jobs: int
    """How many jobs run it."""
    shapes: str | None = None


class PickedJob(Struct):
    name: str
    weight: float
    step_ms: float | None
    replayable: bool
    group: list[str]
    """The like jobs that it stands for, itself included."""


class UnreadableFile(Struct):
    file: str
    reason: str


class FleetResult(Result, kw_only=True):
    jobs: int
    picked: list[PickedJob]
    unreadable: list[UnreadableFile]
    operators: list[FleetShare]
    shapes: list[FleetShare]
    mix_error_share: float
    """The share of the suite's operator time that would have to move to other operators to match the fleet."""
    weighted_by: Weighting
    provenance: Provenance
    untimed: list[str]
    """Jobs with no operator times, which are left out of the shares and the pick."""
    resumed: int
    """Inputs that an earlier run had read already."""
    output: str | None
    """The folder to which the suite was written."""


class JobScore(Struct):
    name: str
    weight: float
    step_ms: float | None
    recorded_step_ms: float | None
    time_coverage: float | None
    error: str | None = None


class SuiteResult(Result, kw_only=True):
    """Both figures are of the jobs that ran, with their weights scaled to add up to one."""

    score: float | None
    """How many times as fast as the recordings this machine gets through the fleet's work."""
    step_ms: float
    """The weighted geometric mean of the jobs' steps. It needs no recorded times, so it suits any suite."""
    covered_share: float
    """The weight of the jobs that ran, from 0 to 1."""
    by_job: list[JobScore]
    provenance: Provenance = "replayed"
