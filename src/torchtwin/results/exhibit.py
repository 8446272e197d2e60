"""The step behind a result, which its page draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torchtwin.results.base import Provenance, Result
from torchtwin.results.show import Share
from torchtwin.twin.columns import Ints
from torchtwin.twin.model import Step

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Roof:
    """A device's limits, from its maker's figures."""

    device: str
    flops_per_s: dict[str, float]
    """For each dtype that the step multiplies in."""
    bytes_per_s: float


@dataclass(frozen=True, eq=False)
class RankStep:
    ranks: list[int]
    """All those that it stands for."""
    step: Step


@dataclass(frozen=True, eq=False)
class Exhibit:
    provenance: Provenance
    """Of the times in its steps."""
    steps: list[RankStep]
    """For the timeline."""
    ranks_held: int
    """In the input or the job, of which `steps` may cover only some."""
    focus: RankStep
    """The one that the other figures are of."""
    shares: dict[str, list[Share]]
    """By operator, module, phase and label."""
    roof: Roof | None = None
    live_bytes: Ints | None = None
    """During each op, where the device would hold other tensors than the recording did."""


def attach(result: R, make: Callable[[], Exhibit | None]) -> R:
    """It is no field of the result, so it stays out of JSON, copies and comparisons."""
    vars(result)["make_exhibit"] = make
    return result


def exhibit_of(result: Result) -> Exhibit | None:
    make: Callable[[], Exhibit | None] | None = vars(result).get("make_exhibit")
    return make() if make else None
