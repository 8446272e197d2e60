"""The raw record of a step, before it is checked against the profile and made a program."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torchtwin.ops import Call
from torchtwin.twin import Cast, Phase, Role, Scope, Source, Summary


@dataclass(eq=False, slots=True)
class Storage:
    nbytes: int
    born: int
    """The recorder's count of ops when it was first seen. That count runs on from step to step."""
    made_by_op: bool
    last_use: int = 0
    died: int | None = None
    role: Role | None = None


@dataclass(eq=False, slots=True)
class View:
    """A tensor, known by where it lies and not by its Python object. With no storage, a handle."""

    storage: Storage | None = None
    offset: int = 0
    last_step: int = -1


class Place(NamedTuple):
    """Where in the script an op ran."""

    scopes: tuple[Scope, ...]
    source: Source | None
    phase: Phase
    thread: int
    stream: int


class CastMark(NamedTuple):
    """What CUDA's autocast would have done to an op."""

    cast: Cast
    call: object | None
    """The identity of the call that it would have cast the inputs of."""
    node: int
    """The number of the autograd node that the op made, or is part of the derivative of."""
    is_derivative: bool
    scales_gradients: bool
    block: object | None = None
    """The identity of the outermost autocast block."""
    caches: bool = False


@dataclass(eq=False, slots=True)
class Entry:
    call: Call
    inputs: list[View]
    outputs: list[View]
    place: Place
    summaries: dict[int, Summary | None] | None = None
    """By input operand."""
    elapsed_us: float = 0.0
    """Around the call, under the recorder. Rough, but of exactly these shapes."""
    stall_us: float = 0.0
    """Since the op before, where that is far more than the recorder takes."""
    dispatched_as: tuple[str, str] | None = None
    """The operator and overload that a profile shows for it, if any."""
    cast: CastMark | None = None


@dataclass(eq=False)
class Tape:
    first: int
    """The recorder's count of ops when the step began."""
    entries: list[Entry] = field(default_factory=list)
    units_us: list[float] = field(default_factory=list)
    """The host's speed, every few thousand ops."""
    skimmed: int = 0
    """Ops after the last entry, which were only counted."""
    block: object | None = None
    """The idle autocast block that was open when the step began."""
