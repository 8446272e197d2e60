"""What a trial and its plug-in tell each other. Importing it does not import torch."""

from typing import Literal

from msgspec import Struct, field

from torchtwin.agent.census import Census

Span = tuple[int, int, int, int]
"""Where an expression stands: its first line and column, and its last."""

Line = tuple[str, int]
"""A file's real path, and a line's number."""

LOADER, BACKWARD, OPTIMIZER, MODULE = "<loader>", "<backward>", "<optimizer>", "<module>"
"""Frames of PyTorch that a profile keeps, in the place of a file's name."""

MIXED = "mixed"
"""The dtype of a list whose items differ."""

CHECKED_STEPS = 10
"""Parameters are compared up to this step. Later, a harmless change of rounding has grown too far."""

FEWEST_STEPS = 4
"""After the warm-up, for a script to be watched and timed."""

Action = Literal["run", "run_undebugged", "trace", "profile", "watch", "record"]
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
    prepares: bool = False
    """Whether it ran under a loader or in a thread of its own, where batches are made."""


class Table(Struct):
    """The weight of an embedding, whose gradient is dense."""

    made_at: Line
    rows: int
    rows_used: int
    share_of_tables: float
    share_of_parameters: float
    optimizer: str
    takes_sparse: bool
    """Whether that optimizer, as it is set, would make the same update from a sparse gradient."""


class Run(Struct):
    """What a watched run showed, beside its expressions."""

    tables: list[Table] = []
    anomaly_mode_at: Line | None = None
    libraries: list[str] = []
    """The files of installed packages whose functions ran in a step, and were watched."""
    trains: bool = False


class Frame(Struct, array_like=True):
    """One line under one stack."""

    parent: int
    file: str
    line: int
    own_ms: float
    backward_ms: float = 0.0
    """What the operators that it ran cost in the backward pass."""
    operators_share: float = 0.0
    waited_share: float = 0.0
    """Of its own time: inside PyTorch's operators, and off the CPU."""
    is_outer: bool = False
    """It was running when the step began."""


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
    optimizer_share: float = 0.0
    tables_share: float = 0.0
    """Of the step: in optimizers, and in the backward passes of embeddings."""
    workers: dict[str, int] = {}
    """Of each loader, by the "file:line" that made it."""


class Settings(Struct):
    fake_device: bool
    determinism: Determinism | None
    watch: bool
    sources: dict[bytes, bytes]
    """New contents for some of the script's files, by real path."""
    libraries: list[str] = []
    """Files of installed packages whose lines are timed like the user's."""
    batches: dict[str, list[bytes]] | None = None
    """What the script's queues and loaders are to give, by their class. If it is empty, that is recorded."""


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
    run: Run = field(default_factory=Run)
    batches: list[tuple[str, bytes]] = field(default_factory=list)
    twin: bytes | None = None
    gpu: str | None = None
    """The real one that the script uses."""
    trains_on_device: bool = False
    """Real or fake. Under a library's trainer, none of the user's own lines may show it."""
    runs_alone: bool = False
    """A second copy would not fit beside it, or would compete for its ranks' port and cores."""
    printed: str = ""
    ended: bool = False
