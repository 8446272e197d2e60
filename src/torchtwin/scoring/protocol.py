"""What a real run and its plug-in tell each other. Importing it does not import torch."""

from msgspec import Struct

from torchtwin.agent.census import Census


class Phases(Struct, frozen=True):
    """What a run's steps are used for, in this order."""

    checked: int
    untimed: int
    timed: int
    record: bool


class Gradient(Struct, array_like=True):
    """One rank's part of one parameter's gradient, with enough to tell a copy from another part."""

    elements: int
    shard: tuple[int, ...]
    """Where a DTensor says that it lies."""
    square: float
    projection: float
    parameter_square: float


class CheckedStep(Struct):
    losses: list[float]
    gradients: list[Gradient]
    """As the optimizer got them."""
    unclipped: list[Gradient]
    """As PyTorch's clipping got them, if it was called."""


class RankReport(Struct, kw_only=True):
    rank: int
    world_size: int
    """Of its process group: 1 if it joined none."""
    checked: list[CheckedStep] = []
    step_ms: list[float] = []
    typical: list[bool] = []
    """For each of those: whether it was of the usual kind."""
    energy_j: float | None = None
    """Of one step."""
    energy_reason: str | None = None
    own_cores: float = 0.0
    """How many this rank kept busy while it was timed, and how many the whole machine did."""
    busy_cores: float = 0.0
    twin: bytes | None = None
    census: Census | None = None
