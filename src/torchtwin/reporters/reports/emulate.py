"""`emulate`: a script's steps among emulated ranks, and how they scale."""

from collections.abc import Iterator
from itertools import cycle

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import (
    Document,
    Facts,
    Headline,
    KeyFigure,
    Row,
    Section,
    Table,
    bar,
    figure,
    known,
    stacked_bar,
)
from torchtwin.reporters.reports.cluster import STEP_PARTS
from torchtwin.reporters.reports.colours import SERIES
from torchtwin.reporters.wording import band, counted, duration, link_rate, share, size
from torchtwin.results import EmulateResult
from torchtwin.results.emulate import EmulatedCase


def emulate(result: EmulateResult) -> Document:
    cases, first, rank = (
        [case for case in result.cases if case.step_ms],
        result.cases[0],
        result.real_ranks[0],
    )
    if not cases:
        yield Headline(f"The script ran among {counted(first.world_size, 'rank')}, but made no step to time.")
        return
    fastest, slowest = (pick(cases, key=lambda case: case.step_ms or 0) for pick in (min, max))
    exposed = share((slowest.exposed_communication_ms or 0) / (slowest.step_ms or 1))
    spread = band(slowest.step_low_ms, slowest.step_high_ms, duration)
    varies = f" (80% of {counted(slowest.steps, 'step')}: {spread})" * bool(spread)
    if len(cases) == 1:
        yield Headline(f"Emulated as rank {rank}, a step takes {_step(slowest)}{varies}.")
        yield KeyFigure("Step", duration(slowest.step_ms), "emulated")
        yield Facts(
            {"Exposed, with waiting": f"{duration(slowest.exposed_communication_ms)} ({exposed} of the step)"}
        )
    else:
        yield Headline(
            f"Emulated as rank {rank}, a step takes from {_step(fastest)} to {_step(slowest)}{varies}, "
            f"of which {exposed} is exposed communication and waiting."
        )
    yield from _scaling(cases)
    split = Table(result.cases, _case_row, shown=len(result.cases), legend=STEP_PARTS[:3])
    yield Section("Where the time goes", ["emulated"], [split], f"Medians over the steps of rank {rank}.")
    calls = Table(
        [(case, each) for case in cases for each in case.by_collective],
        lambda pair: {
            "Case": _name(pair[0]) if len(cases) > 1 else None,
            "Operation": pair[1].op,
            "": bar(pair[1].time_ms, "orange"),
            "Calls": figure(pair[1].count),
            "Messages": figure(pair[1].bytes, size),
            "Time alone": figure(pair[1].time_ms, duration),
        },
    )
    yield Section(
        "Transfers in a step",
        ["estimated"],
        [calls],
        "One after another on idle links, whether or not compute hides them.",
    )


def _case_row(case: EmulatedCase) -> Row:
    waiting, exposed = case.waiting_ms or 0, case.exposed_communication_ms or 0
    return {
        "Case": _name(case),
        "": stacked_bar((case.compute_ms or 0, max(exposed - waiting, 0), waiting), STEP_PARTS[:3], duration),
        "Step": figure(case.step_ms, duration),
        "Compute": figure(case.compute_ms, duration),
        "Exposed": known(case.step_ms and max(exposed - waiting, 0), duration),
        "Waiting": known(waiting or None, duration),
        "Hidden": figure(case.hidden_communication_ms, duration),
    }


def _step(case: EmulatedCase) -> str:
    return f"{duration(case.step_ms)} among {_name(case)}"


def _scaling(cases: list[EmulatedCase]) -> Iterator[Section]:
    sizes = sorted({case.world_size for case in cases})
    rates = sorted({case.bandwidth_gb_per_s for case in cases if case.bandwidth_gb_per_s})
    if len(sizes) > 1:
        by_rate: dict[str, list[Point]] = {}
        for case in cases:
            name = link_rate(case.bandwidth_gb_per_s) if case.bandwidth_gb_per_s else ""
            by_rate.setdefault(name, []).append(_dot(case, case.world_size))
        yield _curves("Scaling with ranks", Axis("Ranks", scale="log", ticks=sizes), by_rate)
    if len(rates) > 1:
        by_size: dict[str, list[Point]] = {}
        for case in cases:
            by_size.setdefault(counted(case.world_size, "rank"), []).append(
                _dot(case, case.bandwidth_gb_per_s or 0)
            )
        yield _curves(
            "Scaling with bandwidth", Axis("Bandwidth of each GPU", link_rate, "log", rates), by_size
        )


def _curves(title: str, axis: Axis, curves: dict[str, list[Point]]) -> Section:
    series = [
        Series(name, colour, "line with dots", sorted(points))
        for (name, points), colour in zip(curves.items(), cycle(SERIES))
    ]
    return Section(title, ["emulated"], [Chart(axis, Axis("Step", duration), series)], wide=False)


def _dot(case: EmulatedCase, x: float) -> Point:
    tip = f"{_name(case)}\n{duration(case.step_ms)}, with {duration(case.exposed_communication_ms)} exposed or waiting"
    return Point(x, case.step_ms or 0, tip)


def _name(case: EmulatedCase) -> str:
    rate = case.bandwidth_gb_per_s
    return counted(case.world_size, "rank") + (f" at {link_rate(rate)}" if rate else "")
