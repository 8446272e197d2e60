"""Charts of one step, recorded or predicted: its roofline, its memory and its power."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np

from torchtwin import ops
from torchtwin.hardware.arithmetic import flops_by_precision, rated_flops
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.ops import family
from torchtwin.ops.kernels import MissingPrecisionError
from torchtwin.reporters import wording
from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import Section
from torchtwin.reporters.reports.breakdown import breakdown_section
from torchtwin.reporters.reports.colours import KINDS, colour_of
from torchtwin.reporters.reports.drawn import DrawnStep
from torchtwin.reporters.reports.timeline import timeline
from torchtwin.reporters.reports.tracks import inputs_of, op_starts_us
from torchtwin.reporters.wording import counted, duration, share, size
from torchtwin.results import Result
from torchtwin.results.breakdown import Breakdown, outside_operators
from torchtwin.twin import Role, lifetimes, main_device

_BREAKDOWNS = ("operator", "module", "phase", "label")
_MOST_DOTS = 300
_LEAST_DOT_SHARE = 0.001  # of the largest, or one tiny GEMM stretches both axes
_MEMORY_POINTS = 400
_ROLE_COLOURS = dict(zip(get_args(Role), ("blue", "grey", "purple", "green"), strict=True))


def roofline(drawn: DrawnStep) -> Iterator[Section]:
    program, times = drawn.focus.program, drawn.focus.op_times_us()
    if times is None:
        return
    call_of = program.table.column("call")
    totals, counts = (np.bincount(call_of, each, len(program.calls)) for each in (times, times > 0))
    dots: dict[str, list[Point]] = {}
    whole, least = totals.sum(), 0.0
    for number in np.argsort(-totals)[: int((totals > 0).sum())].tolist():
        call, part = program.calls[number], totals[number] / whole
        if part < least:
            break
        if (done := ops.flops(call)) and (moved := ops.moved_bytes(call)):
            least = least or part * _LEAST_DOT_SHARE
            rate = done * counts[number] / totals[number] * 1e6
            tip = (
                f"{call.name}\n{inputs_of(call)}\n{wording.flops(rate)}/s at {done / moved:,.1f} FLOPs a byte\n"
                f"{counted(int(counts[number]), 'call')}, {duration(totals[number] / 1000)} in all ({share(part)})"
            )
            dot = Point(done / moved, rate, tip, radius=round(3 + 16 * part**0.5, 1))
            dots.setdefault(colour_of(family(call)), []).append(dot)
            if sum(map(len, dots.values())) == _MOST_DOTS:
                break
    if not dots:
        return
    series = [Series(name, colour, "dots", dots[colour]) for name, colour in KINDS.items() if colour in dots]
    note = f"One dot for each shape{drawn.of_rank}, larger if it takes more time. "
    if gpu := drawn.gpu:
        rates = _peak_rates(drawn, gpu)
        series[:0] = _roofs(
            rates, gpu.spec.memory_gb_per_s * 1e9, [dot.x for each in dots.values() for dot in each]
        )
        note += f"The roof is that of {gpu.name} at its highest clock."
        if any(dot.y > max(rates.values(), default=np.inf) for each in dots.values() for dot in each):
            note += " A dot above it skipped some of the FLOPs counted, as Winograd convolutions do."
    else:
        note += "There is no roof: this device's peak rates are not known."
    chart = Chart(
        Axis("FLOPs for each byte moved", scale="log"),
        Axis("Arithmetic", lambda rate: f"{wording.flops(rate)}/s", "log"),
        series,
    )
    yield Section("Roofline", [drawn.provenance], [chart], note, wide=False)


def memory(drawn: DrawnStep) -> Iterator[Section]:
    step = drawn.focus
    if not any(call.arguments_known for call in step.program.calls):
        return
    lives, device = lifetimes(step.program), main_device(step.program)
    total = lives.live_bytes(device) if drawn.view.live_bytes is None else drawn.view.live_bytes
    if not total.any():
        return
    # Each part of the step is drawn at its fullest moment, so that no peak is lost.
    parts = np.array_split(np.arange(len(total)), min(len(total), _MEMORY_POINTS))
    fullest = np.array([0, *(part[total[part].argmax()] for part in parts), len(total) - 1])
    starts = op_starts_us(step, on_device=drawn.provenance == "estimated")
    xs = [0, *(fullest if starts is None else starts[fullest] / 1000).tolist()[1:]]
    at, layers, level = int(total[fullest].argmax()), [], np.zeros(len(fullest))
    below = 0.0
    for role, colour in _ROLE_COLOURS.items():
        if (own := np.array([each == role for each in lives.role], bool)).any():
            level = level + replace(lives, nbytes=lives.nbytes * own).live_bytes(device)[fullest]
            tops = np.minimum(level, total[fullest]).tolist()
            name = f"{role.replace('_', ' ')}: {size(tops[at] - below)}"
            layers.append(Series(name, colour, "area", list(map(Point, xs, tops))))
            below = tops[at]
    rest = f"all other tensors: {size(total.max() - below)}" if layers else ""
    layers.append(Series(rest, "teal", "area", list(map(Point, xs, total[fullest].tolist()))))
    peak = Point(
        xs[at],
        float(total.max()),
        f"at {step.program[int(fullest[at])].call.name}",
        f"the step's peak, {size(total.max())}",
        3,
    )
    chart = Chart(
        Axis("Operators run") if starts is None else Axis("Time into the step", duration),
        Axis("Tensors alive", size, "from zero in bytes"),
        [*reversed(layers), Series("", "ink", "dots", [peak])],
    )
    note = f"Worked out from when each tensor{drawn.of_rank} that the step touches is made and freed."
    note += " The sizes are those at the peak." * bool(rest)
    yield Section("Memory over time", ["estimated"], [chart], note, wide=False)


def power(watts: list[float], step_ms: float, of_what: str) -> Iterator[Section]:
    if not watts:
        return
    part_ms = step_ms / len(watts)
    points = [Point((at + edge) * part_ms, level) for at, level in enumerate(watts) for edge in (0, 1)]
    mean = sum(watts) / len(watts)
    guide = [Point(0, mean), Point(step_ms, mean)]
    series = [Series("", "yellow", "area", points), Series(f"mean, {mean:,.0f} W", "ink", "guide", guide)]
    chart = Chart(Axis("Time into the step", duration), Axis("Power", "{:,g} W".format), series)
    yield Section(
        "Power over time", ["estimated"], [chart], f"Of {of_what}, as a meter would show it.", False
    )


def _roofs(rates: dict[str, float], bytes_per_s: float, intensities: list[float]) -> Iterator[Series]:
    ridges = [rate / bytes_per_s for rate in rates.values()]
    low = 10 ** np.floor(np.log10(min(intensities + ridges) / 1.2))
    high = 10 ** np.ceil(np.log10(max(intensities + ridges) * 1.2))
    for rate in set(rates.values()):
        names = ", ".join(name for name, each in rates.items() if each == rate)
        corners = [Point(low, low * bytes_per_s), Point(rate / bytes_per_s, rate)]
        yield Series(
            "", "ink", "guide", [*corners, Point(high, rate, label=f"{names}: {wording.flops(rate)}/s")]
        )


def _peak_rates(drawn: DrawnStep, gpu: Gpu) -> dict[str, float]:
    """For each precision that a notable share of the arithmetic is in."""
    runs = ((each, count) for call, count in drawn.focus.program.counted_calls() for each in call.runs_as[:1])
    work, rates = flops_by_precision(runs, gpu.spec, drawn.view.twin.tf32(drawn.focus)), {}
    for precision, done in work.most_common():
        if done >= 0.01 * work.total():
            with suppress(MissingPrecisionError):
                rates[precision.name] = rated_flops(precision.dtype, gpu.spec, precision.tf32)
    return rates


def step_sections(
    result: Result, of: str = "", *, breakdown: Collection[str] = _BREAKDOWNS, lifetimes: bool = True
) -> Iterator[Section]:
    """All that a page draws of the step behind a result. `of` ends each title, and `breakdown` names the tables."""
    if (view := result.context.view) is None:
        return
    drawn = DrawnStep(view)
    sections = [*timeline(drawn), *roofline(drawn), *(memory(drawn) if lifetimes else ())]
    if breakdown:
        # A simulation's kernels with no op are mostly its waits, which are no work.
        unseen = outside_operators(drawn.focus) if view.provenance == "measured" else []
        shares = Breakdown(view.twin, drawn.focus, is_measured=view.provenance == "measured").shares
        sections.append(breakdown_section(shares, unseen, view.provenance, drawn.of_rank, breakdown))
    yield from (each._replace(title=each.title + of) for each in sections)
