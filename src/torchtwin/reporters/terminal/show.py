"""A twin, summed up."""

import re
import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters.terminal import changes
from torchtwin.reporters.terminal.blocks import facts, headline, line, table
from torchtwin.reporters.wording import counted, duration, flops, share, size
from torchtwin.results.show import CaptureResult, ChangeResult, ReportResult, Share, ShowResult

_ROWS = 12
_NUMBER = re.compile(r"(?<=[._])(\d+)(?=\.|$)")
_DEVICES = {"cpu": "a CPU", "cuda": "a GPU"}


def render(result: ShowResult) -> Iterator[RenderableType]:
    if isinstance(result, ChangeResult):
        yield from changes.render(result)
        return
    took = "" if result.step_ms is None else f" in {duration(result.step_ms)}"
    where = result.device_name or _DEVICES.get(result.device, result.device)
    if isinstance(result, CaptureResult):
        yield headline(f"Captured {counted(result.ops, 'operator')}{took} on {where}, to {result.output}.")
        yield facts([("A step is", result.step_rule), *_facts(result)])
        if result.step_choice not in result.warnings:
            yield line(result.step_choice)
        yield line(f"Next: torchtwin {_next_command(result)}")
        return
    yield headline(f"One step runs {counted(result.ops, 'operator')}{took} on {where}.")
    yield facts(_facts(result))
    if isinstance(result, ReportResult):
        yield line(f"Wrote {result.output}. Open it in a browser: it needs no network.")
        return
    total_ms = sum(each.time_ms or 0 for each in [*result.by_phase, *result.outside_operators])
    sections = {
        "Phase": result.by_phase,
        "Operator": result.by_operator,
        "Module": folded(result.by_module) if len(result.by_module) > _ROWS else result.by_module,
        "Label": result.by_label,
        "Outside operators": result.outside_operators,
    }
    for title, shares in sections.items():
        if shares:
            yield _shares(title, shares, total_ms)


def folded(modules: list[Share]) -> list[Share]:
    """Layers that differ only in their numbers, as one row. Those of a Sequential differ in their work too."""
    alike: dict[tuple[object, ...], list[Share]] = {}
    for each in modules:
        alike.setdefault((_NUMBER.sub("*", each.name), each.count, each.flops, each.moved_bytes), []).append(
            each
        )
    rows = [group[0] if len(group) == 1 else _together(group) for group in alike.values()]
    return sorted(rows, key=lambda each: (each.time_ms or 0, each.flops or 0), reverse=True)


def _together(group: list[Share]) -> Share:
    first, times = group[0], len(group)
    columns = zip(*(_NUMBER.split(each.name) for each in group), strict=False)
    name = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
    return Share(
        f"{name} (×{times:,})",
        first.count * times,
        None if first.time_ms is None else sum(each.time_ms or 0 for each in group),
        first.flops and first.flops * times,
        first.moved_bytes and first.moved_bytes * times,
    )


def _next_command(result: CaptureResult) -> str:
    twin = shlex.quote(str(result.output))
    if result.origin != "fake":
        return f"replay {twin}"
    return f"estimate {twin} {'--cluster dgx-h100' if result.world_size > 1 else '--target h100-sxm'}"


def _facts(result: ShowResult) -> Iterator[tuple[str, str]]:
    torch = f", PyTorch {result.torch_version}" if result.torch_version else ""
    threads = f", {counted(result.threads, 'thread')}" if result.threads else ""
    yield "Source", f"{result.origin.replace('_', ' ')}, {counted(result.steps, 'step')}{torch}{threads}"
    if result.world_size > 1:
        kinds = counted(len(result.rank_classes), "distinct program")
        yield "Ranks", f"{result.ranks} of {result.world_size}, with {kinds}; rank {result.rank} is shown"
    yield "Arithmetic", flops(result.flops)
    yield "Read and written", size(result.moved_bytes)
    if result.kernels:
        yield "Kernels", f"{result.kernels:,} in the whole input"
    if result.device_busy_ms is not None:
        yield "Device busy", f"{duration(result.device_busy_ms)} of the profiled step"
    if result.collectives:
        yield (
            "Collectives",
            f"{result.collectives:,}"
            + f", of {size(result.collective_bytes)} in all" * bool(result.collective_bytes),
        )
    if result.host_ms is not None:
        yield "Host time", f"{duration(result.host_ms)} between operators"
    yield "Peak memory", size(result.peak_memory_bytes)
    if roles := result.memory_bytes_by_role:
        yield (
            "Held at the peak",
            ", ".join(f"{role.replace('_', ' ')} {size(n)}" for role, n in roles.items()),
        )
    if result.recorded_peak_memory_bytes is not None:
        yield "Measured peak", size(result.recorded_peak_memory_bytes)


def _shares(title: str, shares: list[Share], total_ms: float) -> RenderableType:
    rows = [
        [
            each.name,
            f"{each.count:,}",
            *((duration(each.time_ms), share((each.time_ms or 0) / total_ms)) if total_ms else ()),
            flops(each.flops) if each.flops else "",
            size(each.moved_bytes) if each.moved_bytes else "",
        ]
        for each in shares[:_ROWS]
    ]
    if len(shares) > _ROWS:
        rows.append([f"and {len(shares) - _ROWS:,} more, in --json"])
    return table([title, "Ops", *(("Time", "Share") if total_ms else ()), "FLOPs", "Bytes"], rows)
