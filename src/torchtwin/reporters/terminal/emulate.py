from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters.terminal.blocks import facts, headline, table
from torchtwin.reporters.wording import counted, duration, share, size
from torchtwin.results.emulate import EmulatedCase, EmulationResult


def render(result: EmulationResult) -> Iterator[RenderableType]:
    if len(result.cases) > 1:
        yield headline(f"The step of rank {result.real_ranks[0]} in {len(result.cases)} cases, emulated")
        headers = ("ranks", "bandwidth", "step", "compute", "exposed communication", "hidden communication")
        yield table(headers, map(_row, result.cases), text_columns=())
        return
    (case,) = result.cases
    if case.step_ms is None or case.exposed_communication_ms is None:
        yield headline(f"The script ran among {counted(case.world_size, 'rank')}, but made no step to time.")
        return
    yield headline(
        f"A step takes {duration(case.step_ms)} among {counted(case.world_size, 'rank')}, emulated "
        f"(rank {result.real_ranks[0]}, median of {counted(case.steps, 'step')})."
    )
    exposed = case.exposed_communication_ms
    rows = [
        ("compute", duration(case.compute_ms)),
        ("exposed communication", f"{duration(exposed)} ({share(exposed / case.step_ms)} of the step)"),
        ("hidden communication", duration(case.hidden_communication_ms)),
    ]
    if (case.peer_wait_ms or 0) > 0.01 * case.step_ms:
        rows.insert(2, ("  waiting for other ranks", duration(case.peer_wait_ms)))
    yield facts(rows)
    if case.operations:
        yield table(
            ("in a step", "calls", "size", "time on idle links"),
            ((o.op, f"{o.count:,}", size(o.bytes), duration(o.alone_ms)) for o in case.operations),
        )


def _row(case: EmulatedCase) -> list[str]:
    rate = case.bandwidth_gb_per_s
    times = (case.step_ms, case.compute_ms, case.exposed_communication_ms, case.hidden_communication_ms)
    bandwidth = "the cluster's" if rate is None else f"{8 * rate:.4g} Gbit/s ({rate:.4g} GB/s)"
    return [f"{case.world_size:,}", bandwidth, *map(duration, times)]
