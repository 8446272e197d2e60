"""What a trial and its plug-in tell each other. Importing it does not import torch."""

from typing import Literal

from msgspec import Struct, field

from torchtwin.agent.census import Census

Span = tuple[int, int, int, int]
"""Where an expression stands: its first line and column, and its last."""

LOADER, BACKWARD, OPTIMIZER, MODULE = "<loader>", "<backward>", "<optimizer>", "<module>"
"""Frames of PyTorch that a profile keeps, in the place of a file's name."""

MIXED = "mixed"
"""The dtype of a list whose items differ."""

CHECKED_STEPS = 10
"""Parameters are compared up to this step. Later, a harmless change of rounding has grown too far."""

FEWEST_STEPS = 4
"""After the warm-up, for a script to be watched and timed."""

Action = Literal["run", "trace", "profile", "watch", "record"]
Determinism = Literal["strict", "where possible"]
"""Whether an operator that has no deterministic algorithm is an error."""

KindName = Literal[
    "tensor", "array", "list", "dict", "int", "float", "bool", "str", "none", "device", "dtype", "size",
    "module", "loader", "other",
]  # fmt: skip


class Kind(Struct, frozen=True, omit_defaults=True):
    """What an expression gives. None where that is not known."""

    type: KindName = "other"
    ndim: int | None = None
    dtype: str | None = None
    numel: int | None = None
    on_device: bool | None = None
    has_grad: bool | None = None
    pinned: bool = False
    leaf: KindName | None = None
    """What a nested list holds. Its `dtype`, `ndim` and `numel` count those leaves in."""
    name: str = ""
    """Its class; for a loader or a subset, that of the dataset within."""
    identity: int = 0
    """Tells one loader from another."""
    iterable_only: bool = False
    workers: int = 0

    @property
    def is_integral(self) -> bool:
        return self.type in ("int", "bool") or (self.dtype or "").startswith(("int", "uint", "bool"))


class Sighting(Struct, array_like=True):
    """One expression, as it ran."""

    kind: Kind
    count: int = 0
    """In the steps that were watched."""
    steps: int = 0
    """How many of those it ran in."""
    repeats: bool | None = None
    """Whether it gave one tensor's values more than once."""
    always_tensor: bool = True
    """False if it has given a tensor, and at any time something else but None."""


class Frame(Struct, array_like=True):
    """One line under one stack."""

    parent: int
    file: str
    line: int
    own_ms: float
    backward_ms: float = 0.0
    """What the operators that it ran cost in the backward pass."""


class Profile(Struct):
    """Of one step, on average. A frame's parent comes before it."""

    frames: list[Frame]
    before_model_ms: float
    kernels_ms: float
    copies_ms: float
    """Between the host and a real GPU."""
    operators_share: float
    """Of the host's time: inside PyTorch's operators, from the first call of a module on."""
    read_us: float
    """What reading one element of a tensor takes here."""
    on_gpu: bool = False


class Settings(Struct):
    fake_device: bool
    determinism: Determinism | None
    watch: bool
    sources: dict[bytes, bytes]
    """New contents for some of the script's files, by real path."""


class Request(Struct):
    action: Action
    steps: int = 1


class Outcome(Struct):
    """What one step computed."""

    step: int
    losses: list[float]
    outputs: list[float]
    parameters: bytes | None = None
    """A sample of them, as float64."""


class Reply(Struct):
    census: Census | None = None
    """Once the script has ended."""
    step_ms: list[float] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    profile: Profile | None = None
    sightings: dict[str, list[tuple[Span, Sighting]]] = field(default_factory=dict)
    twin: bytes | None = None
    gpu: str | None = None
    """The real one that the script uses."""
    trains_on_device: bool = False
    """Real or fake. Under a library's trainer, none of the user's own lines may show it."""
    runs_alone: bool = False
    """A second copy would not fit beside it, or would compete for its ranks' port and cores."""
    printed: str = ""
    ended: bool = False
