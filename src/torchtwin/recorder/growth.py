"""Memory that grows from step to step, and where that ends.

Two steps in a row show how each dimension of each tensor grows, and the last step's memory follows from that, op by
op. So the generation is not run to its end. A window such as `cache[:, -n:]` stops the growth, and so does `x if
x.size(1) <= n else x[:, -n:]` in the loop. An end-of-sequence token does not. Where the steps differ in their
operators, as with a mixture of experts, memory is taken to grow in a straight line.

- Transformers' `generate`, with beams too: `max_length`, or `max_new_tokens`.
- `for` over a `range` or anything with a length, also inside `enumerate` or `tqdm`: that length.
- `while a < b`, or `if a >= b: break`, on integers: where they meet.
- Any other: unknown: `fits` is `null`, or `false` if it is already over.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin.agent.later_passes import Reach
from torchtwin.agent.loops import StepsLeft
from torchtwin.twin import JobMemory

NEGLIGIBLE_GROWTH = 8192
"""Bytes a step, as in a list of losses. A GiB of that takes 131,072 steps."""
_FEWEST_STEPS, _MOST_STEPS, _STEPS_WITH_NOISE = 4, 90, 24
_FAR = 10**9


class Growth(NamedTuple):
    """As it was found when `completed` steps had run."""

    completed: int
    left: StepsLeft
    peak_after: Callable[[int], int]
    """So many more steps."""
    is_in_step: bool
    """Whether the step's own tensors grow, as a KV cache does. Otherwise tensors are put by."""
    is_certain: bool
    """Whether it goes on to the end of its loop. Not so in training, or where the script has code to drop it."""
    lasts: float = math.inf
    """The steps until a window or a `maxlen` stops it."""
    length: int = 0
    """Of the sequence, if that is what grows."""
    reach: Reach | None = None
    """In inference, where it is known what the loops around it do with what grows."""
    blocks_after: Callable[[int], int] | None = None
    """The most that a cache which may grow in blocks adds to `peak_after`."""

    @property
    def rate(self) -> int:
        return self.peak_after(1) - self.peak_after(0)

    @property
    def sure_steps(self) -> int:
        return (self.reach.sure if self.reach else self.left.at_least) if self.is_certain else 0

    @property
    def most_blocks(self) -> int:
        steps = self.reach.most if self.reach else self.left.in_all
        return self.blocks_after(_FAR if steps is None else steps) if self.blocks_after else 0

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.most_blocks) or not self.is_certain or bool(self.reach and self.reach.may_be_kept)

    @property
    def most_steps(self) -> int | None:
        bound = self.reach.most if self.reach else self.left.in_all
        if self.most_blocks:
            return bound
        return math.ceil(self.lasts) if self.lasts < (math.inf if bound is None else bound) else bound

    def added_to(self, memory: JobMemory, *, has_ended: bool, goes_on: bool) -> JobMemory:
        """`goes_on` if it was still growing when the watch ended."""
        # A generation that has ended early need not do so next time.
        steps, most = self.sure_steps * (self.is_in_step or not has_ended), self.most_steps
        if self.is_certain and (peak := self.peak_after(steps)) > 0.99 * memory.peak_bytes:
            peak = max(peak, memory.peak_bytes)  # the watch may have seen that step itself
            in_step = "growing" if self.left.at_most is None else "full_length"
            cause, length = (
                in_step if self.is_in_step else "accumulation",
                self.length + min(steps, self.lasts),
            )
            memory = replace(
                memory, peak_bytes=peak, peak_cause=cause, peak_scale=1.0, peak_length=int(length)
            )
        most_bytes = None if most is None else self.peak_after(most) + self.most_blocks
        if has_ended or not goes_on or (most_bytes is not None and most_bytes <= memory.peak_bytes):
            return memory
        steps = max(most or _FAR, 1)
        rate = self.rate or (self.peak_after(steps) - self.peak_after(0) + self.most_blocks) // steps
        return replace(memory, growth_bytes=max(rate, 1), most_bytes=most_bytes)

    def continues(self, earlier: "Growth") -> bool:
        """Whether both were found in one run of one loop."""
        was = earlier.left.at_most
        return was is None or self.left.at_most in (was, was - (self.completed - earlier.completed))


class Stairs(NamedTuple):
    """Memory that has risen in blocks, and has not fallen between them."""

    rises: dict[int, int]
    """By the steps that have run since."""

    @classmethod
    def of(cls, levels: Sequence[int]) -> "Stairs":
        changes = [later - level for level, later in pairwise(levels)]
        least = max(16 * median(map(abs, changes or [0])), max(changes, default=0) / 64, NEGLIGIBLE_GROWTH)
        rises: dict[int, int] = {}
        for at, change in enumerate(changes):
            if abs(change) > least:
                rises = rises | {len(changes) - 1 - at: change} if change > 0 else {}
        return cls(rises)

    @property
    def period(self) -> int | None:
        """If blocks of one size have come at even intervals, and the next is not overdue."""
        gaps, sizes = {a - b for a, b in pairwise(self.rises)}, self.rises.values()
        is_even = len(gaps) == 1 and min(self.rises) < min(gaps) and max(sizes) < 1.02 * min(sizes)
        return min(gaps) if is_even else None

    @property
    def may_go_on(self) -> bool:
        """As where each block is twice the last."""
        ages = list(self.rises)
        return len(ages) > 2 and ages[-1] <= 2 * (ages[-2] - ages[-1])


def has_fallen_back(levels: Sequence[int]) -> bool:
    """Whether what grew has been let go of, and has not grown further since."""
    slack = NEGLIGIBLE_GROWTH * len(levels) / 16
    falls = [
        at
        for at, (level, later) in enumerate(pairwise(levels))
        if level - later > (level - levels[0]) / 4 > 0
    ]
    falls = [at for at in falls if levels[at] - levels[0] > (max(levels) - levels[0]) / 2]
    if not falls or max(levels) > levels[falls[0]] + slack:
        return False
    return len(falls) > 1 or min(levels[falls[0] :]) <= levels[0] + slack


def since_last_fall(levels: Sequence[int]) -> Sequence[int]:
    """If they have risen evenly since. Those of batches that vary in size may rise for a while by chance."""
    start = max((at for at, (level, later) in enumerate(pairwise(levels), 1) if later < level), default=0)
    rises = [later - level for level, later in pairwise(levels[start + 1 :])]
    return levels[start + 1 :] if rises and max(rises) <= 1.1 * min(rises) else []


def steady_growth(readings: Sequence[int]) -> int:
    """For each step. 0 unless the latest readings have kept on rising, and by more than they scatter."""
    readings = [each for each in readings[-_MOST_STEPS:] if each]
    if len(readings) < _FEWEST_STEPS:
        return 0
    third = len(readings) // 3
    first, middle, last = readings[:third], readings[third:-third], readings[-third:]
    is_clear = readings == sorted(readings) or (len(readings) >= _STEPS_WITH_NOISE and min(last) > max(first))
    early, late = median(middle) - median(first), median(last) - median(middle)
    rate = round((early + late) / (len(readings) - third))
    return rate if is_clear and 0 < early < 3 * late and rate > NEGLIGIBLE_GROWTH else 0
