"""Adding to a result what the runs of a script have shown."""

from typing import TypeVar

from torchtwin.agent.script import History
from torchtwin.results import (
    CaptureResult,
)
from torchtwin.results.base import ScriptResult

R = TypeVar("R", bound=CaptureResult | ScriptResult)


def with_history(result: R, history: History) -> R:
    result.held_back = list(history.held_back)
    result.warnings = [*result.warnings, *history.warnings]
    return result
