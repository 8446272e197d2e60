"""What `diagnose` found, and what `fix` changed."""

from msgspec import Struct

from torchtwin.results.base import Provenance, ScriptResult


class Finding(Struct, kw_only=True):
    rule: str
    file: str | None
    """None for a trace that was taken without stacks."""
    line: int | None
    cell: int | None = None
    """In a notebook, counted from 1 among all its cells. `line` then counts within the cell."""
    cost_ms: float | None
    """The time in each step that can be won back. None where nothing ran, or the cost is not time."""
    fixable: bool
    """Whether `fix` has a rewrite for it."""
    provenance: Provenance | None
    gpu_ms: float | None = None
    """Its estimated share of what waits and copies cost on a GPU."""
    code: str | None
    evidence: str
    fix: str
    left_alone: str | None = None
    """Why its rule's rewrite does not apply here."""
    diff: str | None = None
    """Of its rewrite alone, which nothing has proved: `fix` does that."""


class Breakdown(Struct):
    """Where a step goes. The parts add up to the step, apart from transfers that are only estimated."""

    loading_ms: float
    host_python_ms: float
    transfers_ms: float
    compute_ms: float


class GpuView(Struct):
    """What a step moves between the host and the GPU."""

    target: str | None
    provenance: Provenance
    syncs: int
    uploads: int
    downloads: int
    transfers_ms: float
    step_ms: float | None


class LineChange(Struct):
    """One line's time in two runs. Without stacks, an operator's."""

    file: str | None
    line: int | None
    code: str | None
    time_ms: float
    against_time_ms: float
    slower: bool


class DiagnoseResult(ScriptResult, kw_only=True):
    findings: list[Finding]
    """Costliest first."""
    step_ms: float | None = None
    provenance: Provenance | None = None
    """Of `step_ms`. Each finding has its own."""
    breakdown: Breakdown | None = None
    gpu_view: GpuView | None = None
    line_changes: list[LineChange] = []
    """With `against`, by how much slower they are."""
    files_read: int = 0
    fail_over_ms: float | None = None

    @property
    def threshold_missed(self) -> bool:
        """A finding of unknown cost passes any limit but 0, which allows none at all."""
        limit = self.fail_over_ms
        return limit is not None and any(not limit or (each.cost_ms or 0) > limit for each in self.findings)


class Applied(Struct, kw_only=True):
    rule: str
    file: str
    line: int
    cell: int | None = None
    code: str
    evidence: str
    fix: str
    predicted_ms: float | None
    gain_ms: float | None
    """In each step. None for a wait on a real GPU, whose gain shows only in the speedup of all together."""
    provenance: Provenance
    """ "estimated" where the gain needs a GPU that was not there."""


class Rejected(Struct, kw_only=True):
    rule: str
    file: str
    line: int
    cell: int | None = None
    code: str
    reason: str
    unproved_diff: str | None = None
    """Where nothing speaks against the rewrite, but it could not be proved."""


class FixResult(ScriptResult, kw_only=True):
    applied: list[Applied] = []
    rejected: list[Rejected] = []
    """Rewrites that failed their proof, or could not be given one."""
    remaining: list[Finding] = []
    """Findings that have no safe rewrite."""
    speedup: float | None = None
    """Measured. None if nothing was applied."""
    noise_percent: float | None = None
    """How far `speedup` may be off: twice its standard error over the rounds of timing."""
    provenance: Provenance = "measured"
    """Of `speedup` and the two steps."""
    predicted_speedup: float | None = None
    original_ms: float | None = None
    fixed_ms: float | None = None
    repeatable: bool | None = None
    """None if there was nothing to prove."""
    steps_compared: int = 0
    identical: bool | None = None
    """Whether the results were the same to the last bit, and not only within rounding."""
    diff: str = ""
    written: list[str] = []
