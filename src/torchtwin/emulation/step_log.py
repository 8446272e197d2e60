"""When transfers were under way and when the rank waited, from which a step is split."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchtwin.emulation.settings import Split, Tally

Span = tuple[float, float]


@dataclass
class StepLog:
    transfers: list[Span] = field(default_factory=list)
    stalls: list[Span] = field(default_factory=list)
    absences: list[Span] = field(default_factory=list)
    """In which this rank had made a call, and another had not yet."""
    operations: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def count(self, operation: str, nbytes: int, seconds: float) -> None:
        tally = self.operations[operation]
        tally.count += 1
        tally.nbytes += nbytes
        tally.seconds += seconds

    def split(self, begin: float, end: float) -> Split:
        def length(*kinds: list[Span]) -> float:
            return _covered((span for spans in kinds for span in spans), begin, end)

        exposed, either = length(self.stalls), length(self.stalls, self.transfers)
        idle = either - length(self.transfers)
        peer_wait = length(overlaps(self.stalls, self.absences), self.transfers) - length(self.transfers)
        overrun = max(idle - peer_wait, 0.0)
        return Split(end - begin, exposed, either - exposed, peer_wait, overrun, dict(self.operations))


def overlaps(some: list[Span], others: list[Span]) -> list[Span]:
    """The stretches that lie in both."""
    edges = sorted(
        (moment, change, side)
        for side, spans in enumerate((some, others))
        for start, stop in spans
        if stop > start
        for moment, change in ((start, 1), (stop, -1))
    )
    found, depths, last = [], [0, 0], 0.0
    for moment, change, side in edges:
        if all(depths):
            found.append((last, moment))
        depths[side] += change
        last = moment
    return found


def _covered(spans: Iterable[Span], begin: float, end: float) -> float:
    total, reached = 0.0, begin
    for start, stop in sorted(spans):
        if (stop := min(stop, end)) > (start := max(start, reached)):
            total, reached = total + stop - start, stop
    return total
