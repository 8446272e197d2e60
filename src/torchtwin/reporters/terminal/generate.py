"""A benchmark that has been written."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from torchtwin.reporters.terminal.blocks import headline, line
from torchtwin.reporters.terminal.replay import notes_table
from torchtwin.reporters.wording import counted, share
from torchtwin.results.generate import GenerateResult


def render(result: GenerateResult) -> Iterator[RenderableType]:
    kind = "an anonymous benchmark" if result.anonymous else "a benchmark"
    by_time = "" if result.time_coverage is None else f" ({share(result.time_coverage)} of profiled time)"
    operators = f"{result.ops_replayed:,} of {counted(result.ops_total, 'operator')}{by_time}"
    yield headline(f"Wrote {kind} of {counted(result.ranks, 'rank')} to {result.output}, with {operators}.")
    if result.skipped:
        yield notes_table("Left out", result.skipped)
    yield line(f"Run it with: python {shlex.quote(str(Path(result.output, 'benchmark.py')))}")
