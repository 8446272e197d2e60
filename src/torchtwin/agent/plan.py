"""What every process of a job is told. It needs only the standard library, as any Python may be among them."""

import json
from pathlib import Path
from typing import NamedTuple

JOB_VARIABLE = "TORCHTWIN_JOB"
"""It names the job's folder."""
UNSUPERVISED_VARIABLE = "TORCHTWIN_UNSUPERVISED"


class View(NamedTuple):
    """The arguments of `Paths`."""

    temporary: str
    allowed: list[str]
    shared_memory: list[str]


class Plan(NamedTuple):
    plugin: str | None
    """As "module:class". It is made in each process that imports torch."""
    early: str | None
    """As "module:function". It is called with the link as Python starts."""
    skip: int | None
    step_on: str | None
    view: View | None
    """None for a run whose writes are real."""
    answers: dict[str, list[str]]
    """By prompt: what the user typed in an earlier run."""
    quiet: bool
    """Whether to leave an uncaught exception for torchtwin to show."""
    python: list[int]
    library: str
    """Where a Python of the same version, in another environment, can borrow our dependencies."""

    def save(self, folder: Path) -> None:
        (folder / "plan").write_text(json.dumps(self))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        plan = cls(*json.loads((folder / "plan").read_text()))
        return plan._replace(view=plan.view and View(*plan.view))
