"""Targets as text."""

from collections.abc import Iterator

from rich.console import RenderableType

from torchtwin.reporters import wording
from torchtwin.reporters.terminal.blocks import facts, headline, line, table
from torchtwin.results.targets import TargetFacts, TargetsResult


def render(result: TargetsResult) -> Iterator[RenderableType]:
    if len(result.targets) == 1:
        yield from _one(result.targets[0])
        return
    headers = ("Target", "Memory", "GB/s", "fp16 TFLOP/s", "Limit", "Time from", "Power from")
    rows = [
        (
            target.name,
            wording.size(target.memory_bytes),
            f"{target.memory_gb_per_s:,.0f}",
            f"{target.peak_tflops['fp16']:,.0f}" if "fp16" in target.peak_tflops else "none",
            f"{target.power_limit_w:g} W",
            trust(target.basis, target.time_error_percent),
            trust(target.power_basis, target.power_error_percent),
        )
        for target in result.targets
    ]
    yield table(headers, rows, text_columns=(0, 5, 6))
    yield line(
        "± is the mean error on cases left out of the fit. `torchtwin targets NAME` gives the sources."
    )


def trust(basis: str, error_percent: float | None) -> str:
    return basis if error_percent is None else f"{basis}, ±{error_percent:.0f}%"


def _one(target: TargetFacts) -> Iterator[RenderableType]:
    yield headline(target.name)
    yield facts(
        [
            ("SMs", f"{target.sms} at {target.min_clock_mhz:g} to {target.clock_mhz:g} MHz"),
            ("Peak TFLOP/s", ", ".join(f"{name} {rate:,.1f}" for name, rate in target.peak_tflops.items())),
            ("Memory", f"{wording.size(target.memory_bytes)} at {target.memory_gb_per_s:,.0f} GB/s"),
            ("Power", f"{target.idle_w:.0f} W idle, {target.power_limit_w:g} W limit"),
            ("Host", f"{target.host_us:.0f} µs for each operator"),
            ("Figures", target.figures_source),
            (
                "Time from",
                f"{trust(target.basis, target.time_error_percent)}: {', '.join(target.time_sources)}",
            ),
            (
                "Power from",
                f"{trust(target.power_basis, target.power_error_percent)}: {', '.join(target.power_sources)}",
            ),
        ]
    )
