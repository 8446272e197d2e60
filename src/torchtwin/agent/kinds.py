"""Telling a script's steps apart by what they call, never by how long they take.

An *iteration* is a round of the optimizers, or a call of the repeated model. A step is one, or a cycle of them.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from typing import NamedTuple

Shapes = tuple[tuple[int, ...], ...]

BACKWARD = "backward"
_WINDOW = 8


class Call(NamedTuple):
    """A way of calling a model; or, with `BACKWARD` for a model, an iteration's n-th backward pass."""

    model: str
    size: int
    """Of its parameters, which tells models of one class apart."""
    trains: bool
    detail: tuple[int, ...] = ()
    """In training, where a call without gradients is made. In inference, which of its input's sizes are 1."""


class Kind(NamedTuple):
    calls: frozenset[Call]
    trained: int
    """How many tensors the optimizers update."""


class Kinds:
    """Which kind of step is the usual one at present, and with which input shapes. None while none is."""

    def __init__(self) -> None:
        self.usual: Kind | None = None
        self.usual_shapes: Shapes | None = None
        self.counts, self._run = Counter[Kind](), 0
        self._recent = deque[Kind](maxlen=_WINDOW)
        self._shapes = deque[Shapes](maxlen=2 * _WINDOW)

    def add(self, kind: Kind, shapes: Shapes) -> bool:
        """Whether another kind has become the usual one."""
        self.counts[kind] += 1
        self._recent.append(kind)
        self._run = self._run + 1 if (kind, shapes) == (self.usual, self.usual_shapes) else 0
        if self._run > 2 * _WINDOW:  # nothing can change, and this is part of a timed step
            return False
        # What runs without gradients in only some steps is evaluation, and such steps get no vote.
        always = frozenset.intersection(*(each.calls for each in self._recent))
        plain = [each for each in self._recent if all(call.trains for call in each.calls - always)]
        votes = Counter[Kind | None](plain or self._recent)
        ((best, count),) = votes.most_common(1)
        changed = count > 2 * votes[self.usual] and (count >= 3 or len(self._recent) <= 3)
        if changed or self.usual not in self._recent:
            self.usual, self.usual_shapes = best if changed else None, None
            self._shapes.clear()
        if kind == self.usual:
            self._shapes.append(shapes)
            ((commonest, count),) = Counter(self._shapes).most_common(1)
            if not len(self._shapes) / 2 <= count < len(self._shapes) * 2 / 3:
                self.usual_shapes = commonest if 2 * count > len(self._shapes) else None
        return changed and len(self._recent) > 1


class Cycle:
    """Work that comes back every few iterations: a rollout, a regulariser, a prefill. A step ends with its `lead`."""

    def __init__(self, iterations: int = 0) -> None:
        self.lead: Call | None = None
        self.period, self.iterations = 1, iterations
        self.last_seen: dict[Call, int] = {}
        self._gaps = defaultdict[Call, Counter[int]](Counter)

    def add(self, calls: Collection[Call], rollouts: Collection[Call], *, trains: bool) -> bool:
        """Whether the cycle has changed. Where a script `trains`, other calls without gradients are no part of it."""
        self.iterations, before = self.iterations + 1, self.lead
        for call in calls:
            gap, gaps = self.iterations - self.last_seen.get(call, self.iterations), self._gaps[call]
            self.last_seen[call] = self.iterations
            if gap:
                gaps[gap] += 1
            if gap <= 1 and call != self.lead:
                continue
            is_regular = len(gaps) == 1 and gaps[gap] > 1 and (call.trains or not trains)
            # What comes as often as the evaluation is the end of an epoch.
            is_epoch = (
                trains
                and gap > 1
                and any(not other.trains and self._gaps[other][gap] for other in self.last_seen)
            )
            if gap > self.period and ((is_regular and not is_epoch) or (call in rollouts and not gaps[1])):
                self.lead, self.period = call, gap
            elif call == self.lead and call in rollouts:  # its updates may stop early
                self.lead, self.period = call if gap > 1 else None, gap
        if self.lead:
            is_overdue = self.iterations - self.last_seen[self.lead] > 2 * self.period
            if is_overdue or (len(self._gaps[self.lead]) > 1 and self.lead not in rollouts):
                self.lead, self.period = None, 1
        return self.lead != before
