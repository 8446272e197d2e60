"""`report`: a twin or a trace as one page."""

import os

from torchtwin import progress
from torchtwin.api.arguments import listed
from torchtwin.api.inputs import protects_inputs
from torchtwin.files import PathLike, check_output
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.overview.exhibits import with_recording
from torchtwin.overview.totals import overview
from torchtwin.results.show import ReportResult


@protects_inputs
def report(
    inputs: Inputs, output: PathLike, *, rank: int | None = None, salvage: bool = False, force: bool = False
) -> ReportResult:
    """Write one step as a page that works offline. The timeline has every rank, and the rest is of `rank`."""
    paths = listed(inputs)
    check_output(output, force=force, keep=paths)
    twin = read_inputs(paths, salvage=salvage)
    result = with_recording(ReportResult(**overview(twin, rank), output=os.fspath(output)), twin, rank)
    progress.report("Drawing the page")
    result.save_html(output, force=force)
    return result
