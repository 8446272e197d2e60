"""The step behind a result, for its page to draw."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torchtwin.twin import Ints, Twin

if TYPE_CHECKING:
    from torchtwin.hardware.gpus.target import Gpu


MOST_OPS_DRAWN = 3_000_000
MOST_RANKS_DRAWN = 32


@dataclass(frozen=True, eq=False)
class StepView:
    twin: Twin
    """Recorded, or with the timings that the simulator predicts."""
    rank: int | None = None
    step: int | None = None
    """From 1. By default a typical one."""
    provenance: Literal["measured", "estimated"] = "measured"
    step_ms: float | None = None
    """Of the whole job, where that differs from the rank's own."""
    gpu: "Gpu | None" = None
    live_bytes: Ints | None = None
    """During each op, where the device would hold other tensors than the recording did."""
    alike: Mapping[int, list[int]] | None = None
    """For each simulated rank, all those that it stands for."""
    note: str = ""
    """How it differs from the step that the result's figures are of."""


def spread(count: int, room: int) -> list[int]:
    """As many positions as there is room for, evenly from the first to the last."""
    room = min(max(room, 2), count)
    return sorted({round(at * (count - 1) / max(room - 1, 1)) for at in range(room)})
