"""What a feature adds to the agent."""

import os
import sys
from multiprocessing.util import Finalize, register_after_fork

import torch

from torchtwin.agent.link import Link
from torchtwin.agent.plan import Plan
from torchtwin.agent.steps import Boundary, Change, StepFinder


class Plugin:
    """One is made in each process that imports torch. That includes launchers, so it should wait for steps."""

    def __init__(self, link: Link, plan: Plan) -> None:
        self.link, self.plan = link, plan
        self.steps = StepFinder(self, plan.skip, plan.step_on)
        self._watch_for_exit()
        register_after_fork(self, Plugin._watch_for_exit)  # multiprocessing clears its children's finalizers

    def boundary(self, step: Boundary) -> None:
        raise NotImplementedError

    def restart(self, change: Change) -> None:
        """As in `StepListener`."""

    def resume(self) -> None:
        """As in `StepListener`."""

    def give_up(self, reason: str) -> None:
        """As in `StepListener`."""

    def explain(self, error: BaseException) -> str | None:
        """Why the script failed, if that is clearer than its traceback."""

    def finish(self, *, failed: bool) -> None:
        """The script has ended, by an uncaught exception or not."""

    def _watch_for_exit(self) -> None:
        Finalize(None, self._at_exit, exitpriority=100)

    def _at_exit(self) -> None:
        if self.steps.process in (None, os.getpid()) and torch.utils.data.get_worker_info() is None:
            self.finish(failed=hasattr(sys, "last_value"))


def rank_and_world() -> tuple[int, int]:
    if has_ranks():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
