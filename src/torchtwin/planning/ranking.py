"""Which of two layouts' figures can be told apart, and why one is ahead."""

from itertools import pairwise

from torchtwin.results.plan import TIME_PARTS, PlannedLayout

TIE = 0.1
"""Of two layouts of one job that are closer than this, the measured order is the other one in over a fifth of pairs.
`python -m benchmarks.cluster` shows how often."""

_NOTABLE = 0.2
"""Of the largest difference."""


def explain(rows: list[PlannedLayout], figure: str) -> None:
    """`rows` are in the order of that field."""
    for row in rows:
        row.ties_with_first = getattr(row, figure) <= getattr(rows[0], figure) * (1 + TIE)
    for row, following in pairwise(rows):
        row.beats_next_by = _reason(row, following, figure)


def _reason(row: PlannedLayout, following: PlannedLayout, figure: str) -> str:
    gains = sorted(
        ((following.time[key] - row.time[key], name) for key, name in TIME_PARTS.items()), reverse=True
    )
    least = _NOTABLE * max(abs(gain) for gain, _ in gains)
    less = [f"{_ms(gain)} less on {name}" for gain, name in gains[:2] if gain > least]
    more = [f"{_ms(-gain)} more on {name}" for gain, name in gains[-1:] if -gain > least]
    lead = f"{getattr(following, figure) / getattr(row, figure) - 1:.1%}"
    lead += " in energy" * (figure == "energy_j")
    return lead + ": " * bool(less or more) + ", against ".join(filter(None, (" and ".join(less), *more)))


def _ms(time: float) -> str:
    return f"{time:.3g} ms" if time < 100 else f"{time:,.0f} ms"
