"""`show`, `report`, `capture` and `convert`: a twin, summed up."""

import shlex

from torchtwin.reporters.document import Document, Facts, Headline, KeyFigure, PageOnly, Paragraph
from torchtwin.reporters.reports.breakdown import breakdown_section
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.reports.ranks import recorded_ranks
from torchtwin.reporters.wording import counted, duration, flops, joined, ranged, size
from torchtwin.results import CaptureResult, ConvertResult, ReportResult, ShowResult

_ROLES = {"activation": "activations and temporaries", "other_input": "other inputs"}


def show(result: ShowResult) -> Document:
    yield Headline(f"One step runs {_step(result)}.")
    yield from _summary(result)
    yield from recorded_ranks(result)
    yield PageOnly(step_sections(result, breakdown=()))
    shares = {
        "operator": result.by_operator,
        "module": result.by_module,
        "phase": result.by_phase,
        "label": result.by_label,
    }
    breakdown = breakdown_section(
        shares, result.outside_operators, "measured", f" on rank {result.rank}" * (result.ranks > 1)
    )
    if isinstance(result, ReportResult):
        yield PageOnly([breakdown])
        yield Paragraph(f"Wrote {result.output}, which opens in a browser with no network.", on_page=False)
    else:
        yield breakdown


def capture(result: CaptureResult) -> Document:
    yield Headline(f"Captured {_step(result)}, to {result.output}.")
    yield from _summary(result, result.step_rule)
    if result.step_choice not in result.warnings:
        yield Paragraph(result.step_choice)
    yield from recorded_ranks(result)
    yield PageOnly(step_sections(result))
    twin, where = (
        shlex.quote(str(result.output)),
        "--cluster dgx-h100" if result.world_size > 1 else "--target h100-sxm",
    )
    yield Paragraph(
        f"Next: `torchtwin estimate {twin} {where}`"
        if result.origin == "fake"
        else f"Next: `torchtwin replay {twin}`"
    )


def convert(result: ConvertResult) -> Document:
    first, *others = result.files
    where = first + (f" and {counted(len(others), 'more file')}" if others else "")
    what = f"{counted(result.ranks, 'rank')} of {counted(result.ops, 'operator')} a step"
    yield Headline(f"Wrote {what} to {where} ({result.format}{', anonymous' * result.anonymous}).")


def _step(result: ShowResult) -> str:
    took = "" if result.step_ms is None else f" in {duration(result.step_ms)}"
    where = result.device_name or {"cpu": "a CPU", "cuda": "a GPU"}.get(result.device, result.device)
    whose = f", as rank {result.rank} of {result.world_size:,}" * (result.world_size > 1)
    return f"{counted(result.ops, 'operator')}{took} on {where}{whose}"


def _summary(result: ShowResult, step_rule: str = "") -> Document:
    yield KeyFigure("Step", duration(result.step_ms), "measured")
    yield KeyFigure("Arithmetic", flops(result.flops or None), "estimated")
    yield KeyFigure("Peak memory", size(result.peak_memory_bytes), "estimated")
    torch, threads = (
        result.torch_version and f"PyTorch {result.torch_version}",
        counted(result.threads, "thread") if result.threads else None,
    )
    ranks = (
        f"{result.ranks} of {result.world_size}, with {counted(len(result.rank_classes), 'distinct program')}"
    )
    sent = f", with {size(result.collective_bytes)} of messages" * bool(result.collective_bytes)
    yield Facts(
        {
            "A step is": step_rule,
            "Source": joined(result.origin.replace("_", " "), counted(result.steps, "step"), torch, threads),
            "Ranks": f"{ranks}; rank {result.rank} is shown" * (result.world_size > 1),
            "Arithmetic": ranged(result.flops, result.min_flops, result.max_flops, flops),
            "Read and written": size(result.moved_bytes),
            "Kernels": f"{result.kernels:,} in the whole input" * bool(result.kernels),
            "Device busy": f"{duration(result.device_busy_ms)} of the profiled step"
            * (result.device_busy_ms is not None),
            "Collectives": f"{result.collectives:,}{sent}" * bool(result.collectives),
            "Host time": f"{duration(result.host_ms)} between operators" * (result.host_ms is not None),
            "Peak memory": size(result.peak_memory_bytes),
            "Held at the peak": joined(
                *(
                    f"{_ROLES.get(role, role.replace('_', ' '))} {size(n)}"
                    for role, n in result.memory_bytes_by_role.items()
                )
            ),
            "Measured peak": f"{size(result.recorded_peak_memory_bytes)}, with tensors that the step does not touch"
            * (result.recorded_peak_memory_bytes is not None),
        }
    )
