"""`report`: a twin or a trace as one page."""

import os

from torchtwin import progress
from torchtwin.api.arguments import listed
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.summary import summary_fields
from torchtwin.files import PathLike, check_output
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.results import ReportResult
from torchtwin.results.step_view import StepView


@protects_inputs
def report(
    inputs: Inputs, output: PathLike, *, rank: int | None = None, salvage: bool = False, force: bool = False
) -> ReportResult:
    """Write one step as a page that works offline. The timeline has every rank, and the rest is of `rank`."""
    paths = listed(inputs)
    check_output(output, force=force, keep=paths)
    twin = read_inputs(paths, salvage=salvage)
    result = ReportResult(**summary_fields(twin, rank), output=os.fspath(output)).showing(
        StepView(twin, rank)
    )
    progress.report("drawing the page")
    result.save_html(output, force=force)
    return result
