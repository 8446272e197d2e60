from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters.terminal.blocks import headline, table
from torchtwin.reporters.wording import counted, size
from torchtwin.results.collectives import CollectivesResult


def render(result: CollectivesResult) -> Iterator[RenderableType]:
    yield headline(
        f"{result.op} on {counted(result.ranks, 'rank')} ({counted(result.nodes, 'node')}, "
        f"{result.per_node} to a node), estimated"
    )
    yield table(
        ("size", "bytes", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "algorithm"),
        (
            (
                size(row.bytes),
                f"{row.bytes:,}",
                f"{row.time_us:,.1f}",
                f"{row.algorithm_gb_per_s:,.3f}",
                f"{row.bus_gb_per_s:,.3f}",
                row.algorithm,
            )
            for row in result.rows
        ),
        text_columns=(5,),
    )
