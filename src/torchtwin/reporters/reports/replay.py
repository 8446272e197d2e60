"""`replay`, `verify` and `generate`: a replay, beside its original."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from torchtwin.reporters.document import (
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Table,
    bar,
    difference,
    figure,
    known,
    paired_bars,
    prose,
)
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.reports.ranks import ranks_section
from torchtwin.reporters.wording import (
    band,
    counted,
    duration,
    flops,
    joules,
    share,
    shortened,
    signed_percent,
    size,
    watts,
)
from torchtwin.results import GenerateResult, ReplayResult, VerifyResult
from torchtwin.results.replay import Microbenchmark

SIDES = [("original", "green"), ("replay", "blue")]
_NOTABLE_GAP = 0.1
_TELLING_HOST_SHARE = 0.05
"""Below it, the few rounds that are timed without host work show only noise."""
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_ms": ("Step time", duration),
    "peak_memory_bytes": ("Peak tensor memory", size),
    "cpu_percent": ("CPU utilisation", "{:.0f}%".format),
    "kernel_ms": ("Kernel time", duration),
    "gpu_percent": ("GPU utilisation", "{:.0f}%".format),
    "power_w": ("Power", "{:.0f} W".format),
}


def replay(result: ReplayResult) -> Document:
    against = ""
    if recorded := result.recorded_step_ms:
        against = f", against {duration(recorded)} recorded ({signed_percent((result.step_ms / recorded - 1) * 100)})"
    spread = f"80% of {counted(result.iterations, 'step')}: {band(result.step_low_ms, result.step_high_ms, duration)}"
    yield Headline(f"A step replays in {duration(result.step_ms)} on {result.device} ({spread}){against}.")
    yield KeyFigure("Replay", duration(result.step_ms), result.provenance)
    yield KeyFigure("Original", duration(recorded), "measured")
    yield KeyFigure("Peak memory", size(result.peak_memory_bytes), result.provenance)
    compute = share(result.compute_time_coverage)
    yield Facts(
        {
            "Host work": f"{duration(result.host_ms)} of the step, with {counted(result.threads, 'thread')}",
            "Coverage": _coverage(result)
            + f" ({compute} without communication)" * (compute != share(result.time_coverage)),
            "Peak memory": size(result.peak_memory_bytes),
            "Communication": f"{duration(result.exposed_communication_ms)} exposed, with waiting (emulated)"
            * (result.exposed_communication_ms is not None),
            "Power": f"{watts(result.power_w)}, {joules(result.energy_j)} a step, for one GPU"
            * (result.power_w is not None),
        }
    )
    if recorded and abs(result.step_ms / recorded - 1) > _NOTABLE_GAP:
        yield Paragraph(
            "The recording is from another time, and a machine's speed drifts. "
            "`torchtwin verify` times the script and its replay in turns."
        )
    yield _operators(result, "Original against replay")
    if len(result.by_rank) > 1:
        yield ranks_section(
            result.by_rank,
            lambda each: {"": bar(each.step_ms), "Step": figure(each.step_ms, duration)},
            ("for its step", lambda each: each.step_ms),
            result.provenance,
        )
    alone = Table(result.each_op, _microbenchmark, shown=len(result.each_op))
    yield Section("Each call by itself", ["replayed", "measured"], [alone], "With warm caches.")
    yield from _departures(result)
    yield PageOnly(step_sections(result, " in the original"))


def _operators(result: ReplayResult | VerifyResult, title: str) -> Section:
    operators = Table(
        result.operators,
        lambda each: {
            "Operator": each.op,
            "": paired_bars((each.recorded_ms, each.replayed_ms), SIDES),
            "Calls": figure(each.count),
            "Original": figure(each.recorded_ms, duration),
            "Replay": figure(each.replayed_ms, duration),
            "Difference": difference(each.replayed_ms - each.recorded_ms, duration),
        },
        shown=10,
        legend=SIDES,
    )
    kind = result.provenance if isinstance(result, ReplayResult) else "replayed"
    return Section(
        title,
        ["measured", kind],
        [operators],
        "Both under the profiler, so they need not add up to the step. The largest difference is first.",
    )


def verify(result: VerifyResult) -> Document:
    def row(field: str) -> Row:
        (title, spell), first, second = (
            _MEASURES[field],
            getattr(result.original, field),
            getattr(result.replay, field),
        )
        return {
            "Measure": title,
            "": paired_bars([each / max(first, second) for each in (first, second)], SIDES),
            "Original": figure(first, spell),
            "Replay": figure(second, spell),
            "Difference": figure((second / first - 1) * 100, signed_percent),
        }

    yield Headline(
        f"The replay's step is {abs(result.error_percent):.1f}% {'slower' if result.error_percent > 0 else 'faster'} "
        f"than the original's, give or take {result.noise_percent:.1f}%."
    )
    yield KeyFigure("Original", duration(result.original_ms), "measured")
    yield KeyFigure("Replay", duration(result.replay_ms), "replayed")
    yield KeyFigure("Error", signed_percent(result.error_percent), "replayed").held_to(
        result.max_error_percent, result.threshold_missed
    )
    fields = [
        name
        for name in _MEASURES
        if getattr(result.original, name) and getattr(result.replay, name) is not None
    ]
    yield Section("Original against replay", ["measured", "replayed"], [Table(fields, row, legend=SIDES)])
    yield Facts(
        {
            "Coverage": _coverage(result),
            "Host work": duration(result.host_ms)
            + f"; without it the error is {signed_percent(result.no_host_error_percent)}"
            * (result.host_ms >= _TELLING_HOST_SHARE * result.replay_ms),
            "Each run": ", ".join(map(signed_percent, result.run_errors_percent))
            * (len(result.run_errors_percent) > 1),
            "Method": f"{counted(result.rounds, 'round')} in turns, against "
            f"{counted(len(result.run_errors_percent), 'fresh run')} of the script",
        }
    )
    yield _operators(result, "Operators")
    yield from _departures(result)
    yield PageOnly(step_sections(result, " in the captured run"))
    if result.threshold_missed:
        yield Paragraph(f"That is over the limit of {result.max_error_percent:g}%.")


def generate(result: GenerateResult) -> Document:
    kind = "an anonymous benchmark" if result.anonymous else "a benchmark"
    yield Headline(
        f"Wrote {kind} of {counted(result.ranks, 'rank')} to {result.output}, with {_coverage(result)}."
    )
    if result.benchmark_ms and result.replay_ms:
        change = signed_percent((result.benchmark_ms / result.replay_ms - 1) * 100)
        yield Paragraph(
            f"Here its step takes {duration(result.benchmark_ms)}, and the replay's {duration(result.replay_ms)}: "
            f"{change}, give or take {result.noise_percent or 0:.1f}%."
        )
    yield from _departures(result)
    yield Paragraph(f"Run it with `python {shlex.quote(str(Path(result.output, 'benchmark.py')))}`.")


def _coverage(result: ReplayResult | VerifyResult | GenerateResult) -> str:
    by_time = "" if result.time_coverage is None else f", {share(result.time_coverage)} of profiled time"
    return f"{result.ops_replayed:,} of {counted(result.ops_total, 'operator')}{by_time}"


def _departures(result: ReplayResult | VerifyResult | GenerateResult) -> Iterator[Section]:
    for title, notes in (("Left out", result.skipped), ("Substituted", result.substituted)):
        table = Table(
            notes,
            lambda each: {
                "Operator": shortened(each.op, 100),
                "Count": figure(each.count),
                "Why": prose(each.reason),
            },
            shown=20,
        )
        yield Section(title, [], [table])


def _microbenchmark(each: Microbenchmark) -> Row:
    per_second = 1e6 / each.time_us if each.time_us else 0
    return {
        "Operator": each.op,
        "Inputs": each.inputs,
        "Calls": figure(each.count),
        "Alone": figure(each.time_us and each.time_us / 1000, duration),
        "Recorded": figure(each.recorded_us and each.recorded_us / 1000, duration),
        "FLOP/s": known((each.flops or 0) * per_second or None, flops),
        "Bytes/s": known(each.moved_bytes * per_second or None, size),
    }
