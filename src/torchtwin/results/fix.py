"""What `fix` changed, and what it would not."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result
from torchtwin.results.diagnose import Finding


class Applied(Struct, kw_only=True):
    rule: str
    file: str
    line: int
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
    code: str
    reason: str


class FixResult(Result, kw_only=True):
    applied: list[Applied] = []
    held_back: list[str] = []
    """The paths that the script wrote only in its private view, and the addresses that it did not upload to."""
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
