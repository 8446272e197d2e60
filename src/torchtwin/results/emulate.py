"""A script's steps among emulated ranks."""

from msgspec import Struct

from torchtwin.results.base import Provenance, ScriptResult


class CollectiveTime(Struct):
    """All the calls of one kind in one step."""

    op: str
    count: int
    bytes: int
    time_ms: float
    """What these would take one after another on idle links."""


class EmulatedCase(Struct, kw_only=True):
    """Medians over the steps of the first real rank. None where the script made no step."""

    world_size: int
    bandwidth_gb_per_s: float | None = None
    """What was put in the place of the cluster's own, if anything."""
    steps: int = 0
    step_ms: float | None = None
    step_low_ms: float | None = None
    step_high_ms: float | None = None
    """The middle 80% of its steps lie between these."""
    compute_ms: float | None = None
    exposed_communication_ms: float | None = None
    """Waiting for communication. With compute, it makes up the step."""
    waiting_ms: float | None = None
    """The part of that before the other ranks had arrived: stragglers and pipeline bubbles."""
    hidden_communication_ms: float | None = None
    """Communication that ran during compute."""
    by_collective: tuple[CollectiveTime, ...] = ()


class EmulateResult(ScriptResult, kw_only=True):
    """Its own figures are those of the first case."""

    cluster: str
    world_size: int
    real_ranks: list[int]
    step_ms: float | None
    compute_ms: float | None
    exposed_communication_ms: float | None
    hidden_communication_ms: float | None
    cases: list[EmulatedCase]
    provenance: Provenance = "emulated"
