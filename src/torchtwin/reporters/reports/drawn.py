"""A recorded or a predicted step in one form, so that a page draws them alike."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results.step_view import MOST_OPS_DRAWN, MOST_RANKS_DRAWN, StepView, spread
from torchtwin.twin import Step


class DrawnRank(NamedTuple):
    ranks: list[int]
    """All those that it stands for."""
    step: Step


class DrawnStep:
    def __init__(self, view: StepView) -> None:
        twin, shown = view.twin, view.twin.rank(view.rank)
        self.view, self.provenance = view, view.provenance
        index, alike = shown.typical_index if view.step is None else view.step - 1, dict[Step, list[int]]()
        for rank in twin.ranks:
            step = rank.steps[index] if len(rank.steps) == len(shown.steps) else rank.typical_step
            alike.setdefault(step, []).extend(view.alike[rank.rank] if view.alike else [rank.rank])
        ranks = [DrawnRank(ranks, _on_device(step) if view.alike else step) for step, ranks in alike.items()]
        at = list(alike).index(shown.steps[index])
        self.focus = replace(ranks[at].step, step_ms=view.step_ms or ranks[at].step.step_ms)
        """The one that all but the timeline is of."""
        room = min(MOST_OPS_DRAWN // max(len(self.focus.program), 1), MOST_RANKS_DRAWN)
        self.ranks = [ranks[each] for each in sorted({at, *spread(len(ranks), room)})]
        self.ranks_held = sum(map(len, view.alike.values())) if view.alike else len(twin.ranks)
        self.of_rank = f" on rank {shown.rank}" * (self.ranks_held > 1)

    @cached_property
    def gpu(self) -> Gpu | None:
        board = (
            catalog.board_called(self.view.twin.environment.device_name) if len(self.focus.kernels) else None
        )
        return self.view.gpu or (catalog.gpu(board) if board else None)


def _on_device(step: Step) -> Step:
    """The device's side of a predicted step, since the host can be a whole step ahead of it."""
    first = float(step.kernels.start_us.min()) if len(step.kernels) else 0.0
    kernels = replace(step.kernels, start_us=step.kernels.start_us - first)
    return Step(step.program, step.step_ms, kernels=kernels, start_us=(step.start_us or 0) + first)
