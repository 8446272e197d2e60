"""Adding to a result what the runs of a script have shown."""

from typing import TypeVar

from torchtwin.agent.script import History
from torchtwin.results.compare import CompareResult
from torchtwin.results.diagnose import DiagnoseResult
from torchtwin.results.emulate import EmulateResult
from torchtwin.results.fix import FixResult
from torchtwin.results.show import CaptureResult
from torchtwin.results.verify import VerifyResult

R = TypeVar(
    "R", bound=CaptureResult | CompareResult | DiagnoseResult | EmulateResult | FixResult | VerifyResult
)


def with_history(result: R, history: History) -> R:
    result.held_back = list(history.held_back)
    result.warnings = [*result.warnings, *history.warnings]
    return result
