"""The gate: whether a strategy's loss and gradient norm follow the baseline's.

- The loss is the scalar given to `backward()`. It may be summed or averaged over micro-batches and over ranks.
- The norm is that of the whole model's gradient, as the optimizers get it and also before `torch.nn.utils` clips
  it. Parts that several ranks hold alike count once. This covers DDP, ZeRO, FSDP2, DTensor, pipelines and splits
  made by hand.

The norm matters because Adam hides a wrong scale of gradients from the loss.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from msgspec import Struct

from torchtwin.results.compare import Gate
from torchtwin.scoring.protocol import CheckedStep, Gradient

# Copies of a gradient that ranks compute apart can differ in their last digits.
_COPY_TOLERANCE = 1e-3


class Curve(Struct):
    """One entry for each checked step. A list is empty where nothing of its kind was seen."""

    losses: list[list[float]] = []
    """Under each reading: summed or averaged over micro-batches, and then averaged or summed over ranks."""
    norms: list[float] = []
    unclipped_norms: list[float] = []


def curve_of(ranks: Sequence[Sequence[CheckedStep]]) -> Curve:
    steps = list(zip(*ranks, strict=False))
    curve = Curve()
    if steps and all(any(rank.losses for rank in step) for step in steps):
        curve.losses = [
            [across([within(rank.losses) for rank in step if rank.losses]) for step in steps]
            for within, across in product((_total, _mean), (_mean, _total))
        ]
    if any(rank.gradients for step in steps for rank in step):
        curve.norms = [whole_norm(rank.gradients for rank in step) for step in steps]
    if any(rank.unclipped for step in steps for rank in step):
        curve.unclipped_norms = [whole_norm(rank.unclipped for rank in step) for step in steps]
    return curve


def whole_norm(ranks: Iterable[Sequence[Gradient]]) -> float:
    """Parts that several ranks hold alike are copies, and count once. All others are shards.

    That needs no word from the script on how it is split. Ranks that fail to share their gradients have no
    copies, so their norm comes out too large.
    """
    counted: defaultdict[object, list[tuple[float, float, float]]] = defaultdict(list)
    square = 0.0
    for gradients in ranks:
        unmatched = {key: np.array(rows) for key, rows in counted.items()}
        for gradient in gradients:
            key, norm = (gradient.elements, gradient.shard), math.sqrt(gradient.square)
            row = (norm, gradient.projection, math.sqrt(gradient.parameter_square))
            if key in unmatched:
                room = _COPY_TOLERANCE * np.array([norm, norm, row[2]])
                if (alike := (abs(unmatched[key] - row) <= room).all(axis=1)).any():
                    unmatched[key][alike.argmax()] = np.nan
                    continue
            counted[key].append(row)
            square += gradient.square
    return math.sqrt(square)


def check(baseline: Curve, strategy: Curve, tolerance: float, ranks: int) -> Gate:
    """Scripts divide their loss among micro-batches and ranks in several ways, and any passes. The norm decides."""
    loss = min((_difference(a, b) for a, b in product(baseline.losses, strategy.losses)), default=None)
    pairs = [(baseline.norms, strategy.norms), (baseline.unclipped_norms, strategy.unclipped_norms)]
    worst = max((pair for pair in pairs if all(pair)), key=lambda pair: _difference(*pair), default=None)
    norm = worst and _difference(*worst)
    faults = []
    if worst and norm and norm > tolerance:
        faults.append(_explain_norm(*worst, norm, tolerance, ranks))
    if loss and loss > tolerance:
        faults.append(f"its loss {_differs(loss)}")
    if faults and loss and loss > tolerance:
        faults.append("both need the same seed, weights, global batch and precision, and no dropout")
    equivalent: bool | None = not faults
    reason = (
        "; ".join(faults) or f"its loss and gradient norm follow the baseline's within {tolerance * 100:g}%"
    )
    if not faults and (loss is None or norm is None):
        equivalent = None
        unseen = "no scalar loss went to backward()" if loss is None else "no optimizer was given gradients"
        reason = f"{unseen}, in it or in the baseline"
    elif not faults and _hides_scale(baseline, strategy, tolerance):
        equivalent = None
        reason = (
            "one script clips by its own means, which hides the scale of its gradients: check it unclipped"
        )
    steps = min(len(curve.norms or next(iter(curve.losses), [])) for curve in (baseline, strategy))
    return Gate(
        equivalent=equivalent,
        reason=reason,
        ranks=ranks,
        steps=steps,
        loss_difference=_finite(loss),
        gradient_norm_difference=_finite(norm),
    )


def _hides_scale(baseline: Curve, strategy: Curve, tolerance: float) -> bool:
    seen = [curve for curve in (baseline, strategy) if curve.unclipped_norms]
    if len(seen) != 1:
        return False
    steps = zip(seen[0].unclipped_norms, seen[0].norms, strict=False)
    return all(before > after * (1 + tolerance) for before, after in steps)


def _explain_norm(
    expected: list[float], found: list[float], worst: float, tolerance: float, ranks: int
) -> str:
    ratio = found[0] / expected[0] if expected[0] else math.nan
    for factor in (factor for factor in range(2, ranks + 1) if ranks % factor == 0):
        if math.isclose(ratio, factor, rel_tol=tolerance):
            return f"its gradient norm is {factor} times the baseline's, as when gradients are summed, not averaged"
        if math.isclose(1 / factor, ratio, rel_tol=tolerance):
            return f"its gradient norm is 1/{factor} of the baseline's, as when gradients are averaged twice"
    return f"its gradient norm {_differs(worst)}"


def _differs(difference: float) -> str:
    if math.isinf(difference):
        return "or the baseline's is not finite"
    return f"differs from the baseline's by {difference:.1%}"


def _difference(expected: Sequence[float], found: Sequence[float]) -> float:
    pairs = list(zip(expected, found, strict=False))
    if not all(math.isfinite(a) and math.isfinite(b) for a, b in pairs):
        return math.inf
    return max(abs(a - b) / (abs(a) or abs(b) or 1.0) for a, b in pairs)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _total(values: list[float]) -> float:
    return sum(values)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
