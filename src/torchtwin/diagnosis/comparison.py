"""Whether two runs computed the same."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torchtwin.diagnosis.protocol import CHECKED_STEPS, Outcome

Outcomes = Mapping[int, Outcome]

_ROUNDING = 2e-6
"""Of a loss, in each step: a sum in another order differs by a few units in the last place of a float32."""
_OF_THE_UPDATE = 0.02
"""Of how far training has moved the parameters. Adam turns rounding in a tiny gradient into a whole update."""
_CLOCK = re.compile(
    r"time|elapsed|eta\b|sec|\d ?[mµun]?s\b|/s\b|\d:\d\d|speed|through|mem|pid|took", re.IGNORECASE
)


class Comparison(NamedTuple):
    difference: str | None
    steps: int
    identical: bool


def compare(first: Outcomes, second: Outcomes) -> Comparison:
    """Runs that agree to the last bit at first must go on agreeing. Others are compared while they are young."""
    steps = [
        step
        for step in sorted(first.keys() & second.keys())
        if _has_results(first[step]) or _has_results(second[step])
    ]
    if not steps:
        return Comparison("it has no loss, parameter or output to compare", 0, False)
    early = [step for step in steps if step <= max(CHECKED_STEPS, steps[0])]
    identical = all(repr(first[step]) == repr(second[step]) for step in early)
    compared = steps if identical else early
    for step in compared:
        if difference := _difference(first[step], second[step], first[steps[0]]):
            return Comparison(difference, len(compared), False)
    return Comparison(None, len(compared), all(repr(first[step]) == repr(second[step]) for step in compared))


def changed_line(original: list[str], again: list[str], changed: list[str]) -> str | None:
    """A line that the script prints the same way twice, and that is not about time, must stay the same."""
    for one, two, other in zip(original, again, changed, strict=False):
        if one == two != other and not _CLOCK.search(one):
            return f"it prints {other[:80]!r} in the place of {one[:80]!r}"
    return None


def _has_results(outcome: Outcome) -> bool:
    return bool(outcome.losses or outcome.outputs or outcome.parameters)


def _difference(one: Outcome, other: Outcome, start: Outcome) -> str | None:
    for name, ours, theirs in (("loss", one.losses, other.losses), ("output", one.outputs, other.outputs)):
        if len(ours) != len(theirs):
            return f"step {one.step} has {len(theirs)} values of the {name}, not {len(ours)}"
        for old, new in zip(ours, theirs, strict=True):
            if math.isnan(old) and name == "loss":
                return f"the loss of step {one.step} is NaN, which proves nothing"
            if not math.isclose(
                old, new, rel_tol=_ROUNDING * min(max(one.step, 1), CHECKED_STEPS), abs_tol=1e-9
            ):
                return f"the {name} of step {one.step} is {new:.9g}, not {old:.9g}"
    if one.parameters == other.parameters:
        return None
    old_values, new_values, first_values = (
        np.frombuffer(each.parameters or b"") for each in (one, other, start)
    )
    if old_values.shape != new_values.shape:
        return f"it has other parameters after step {one.step}"
    moved = (
        np.linalg.norm(old_values - first_values)
        if one is not start and first_values.shape == old_values.shape
        else 0
    )
    allowed = max(
        _OF_THE_UPDATE * float(moved),
        (1e-3 if one is start else _ROUNDING) * float(np.linalg.norm(old_values)),
    )
    return (
        None
        if np.linalg.norm(new_values - old_values) <= allowed
        else f"the parameters differ after step {one.step}"
    )
