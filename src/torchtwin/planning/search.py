"""The search over layouts: the most promising first, until none that is left can be among the best."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from torchtwin import progress
from torchtwin.estimator.workspaces import context_bytes
from torchtwin.planning.choices import Choices
from torchtwin.planning.floors import Floor, Floors
from torchtwin.planning.layout import Layout
from torchtwin.planning.memory import Needs, rough_bytes
from torchtwin.planning.pricing import Pricer
from torchtwin.planning.timing import Timing

Objective = Literal["time", "energy"]

_NEAR = 1.25
"""Another split of the GPUs is shown if its floor is within this of the best."""
_MOST_NEAR = 6


class Priced(NamedTuple):
    layout: Layout
    timing: Timing
    needs: Needs


@dataclass
class Findings:
    priced: list[Priced] = field(default_factory=list)
    """Best first."""
    considered: int = 0
    too_large: int = 0
    nearest_miss: tuple[int, Layout] | None = None
    """If nothing fits: the smallest layout, and the bytes by which it is over."""


def price(pricer: Pricer, layout: Layout) -> Priced:
    return Priced(layout, pricer.timing(layout), pricer.needs(layout))


class Search:
    """The best `top` are exact. A layout that does not fit is tried with more recomputation."""

    def __init__(self, pricer: Pricer, choices: Choices, objective: Objective, top: int) -> None:
        self._pricer, self._choices, self._floors, self._top = pricer, choices, Floors(pricer), top
        self._objective = objective
        spec = pricer.machine.gpu.spec
        self._room = spec.memory_bytes - context_bytes(spec)
        self._found, self._order = Findings(), count()
        self._queue: list[tuple[float, int, Callable[[Layout], None], Layout]] = []
        self._smallest: tuple[float, Layout | None] = math.inf, None

    def run(self, splits: list[Layout]) -> Findings:
        found = self._found
        for done, split in enumerate(splits):
            progress.report("sizing each split of the GPUs", done, len(splits))
            if layout := self._least_recomputed(split):
                self._push(self._floors.of_split(layout), self._expand, layout)
        done = 0
        while self._queue:
            least, _, advance, layout = heapq.heappop(self._queue)
            if least >= self._bar:
                if (
                    least >= self._cost(found.priced[0].timing) * _NEAR
                    or len(found.priced) >= self._top + _MOST_NEAR
                ):
                    break
                if self._has_its_split(layout):
                    continue
            done += 1
            left = sum(each[0] < self._bar for each in self._queue) + _MOST_NEAR
            with progress.stage("simulating the best layouts", done, done + left):
                advance(layout)
        if not found.priced and (smallest := self._smallest[1]):
            found.nearest_miss = -self._pricer.needs(smallest).memory.headroom_bytes, smallest
        return found

    def _cost(self, figures: Floor | Timing) -> float:
        return figures.step_us if self._objective == "time" else figures.energy_j

    @property
    def _bar(self) -> float:
        priced = self._found.priced
        return self._cost(priced[self._top - 1].timing) if len(priced) >= self._top else math.inf

    def _has_its_split(self, layout: Layout) -> bool:
        splits = [
            (each.tp, each.pp, each.cp, each.ep)
            for each in (layout, *(row.layout for row in self._found.priced))
        ]
        return splits[0] in splits[1:]

    def _push(self, floor: Floor, advance: Callable[[Layout], None], layout: Layout) -> None:
        heapq.heappush(self._queue, (self._cost(floor), next(self._order), advance, layout))

    def _least_recomputed(self, layout: Layout | None) -> Layout | None:
        """With which it may fit."""
        while layout:
            needed = max(rough_bytes(self._pricer.pieces(layout), layout))
            if needed <= self._room:
                return layout
            self._found.considered += 1
            layout = self._too_large(layout, needed)
        return None

    def _too_large(self, layout: Layout, needed: int) -> Layout | None:
        self._found.too_large += 1
        self._smallest = min(self._smallest, (needed, layout), key=lambda each: each[0])
        return self._choices.recomputing_more(layout)

    def _expand(self, split: Layout) -> None:
        is_free = (
            split.trainer.stage_rule == "even" and split.pp > 1 and "stage_layers" not in self._choices.given
        )
        for usual in self._choices.variants(split):
            balanced = self._floors.balanced(usual) if is_free else usual
            is_better = (
                balanced != usual and self._floors.of(balanced).step_us < self._floors.of(usual).step_us
            )
            if not (is_better and self._consider(balanced) == usual.recompute):
                self._consider(usual)

    def _consider(self, layout: Layout | None) -> str | None:
        """Returns the recomputation with which it is queued."""
        if not (layout := self._least_recomputed(layout)):
            return None
        self._found.considered += 1
        self._push(self._floors.of(layout), self._simulate, layout)
        return layout.recompute

    def _simulate(self, layout: Layout) -> None:
        timing = self._pricer.timing(layout)
        if self._cost(timing) >= self._bar and self._has_its_split(layout):
            return
        needs = self._pricer.needs(layout)
        if needs.memory.headroom_bytes < 0:
            self._consider(self._too_large(layout, self._room - needs.memory.headroom_bytes))
            return
        priced = sorted(
            [*self._found.priced, Priced(layout, timing, needs)], key=lambda each: self._cost(each.timing)
        )
        self._found.priced = priced[: self._top]
        for each in priced[self._top :]:
            self._found.priced += [] if self._has_its_split(each.layout) else [each]
