"""`estimate` on several targets: which is fastest, cheapest and thriftiest."""

from operator import attrgetter

from torchtwin.reporters.document import (
    Block,
    Cell,
    Document,
    Headline,
    KeyFigure,
    Paragraph,
    Row,
    Section,
    Table,
    bar,
    figure,
    known,
)
from torchtwin.reporters.reports.bill import PRICE_HINT
from torchtwin.reporters.reports.clocks import energy_title, megahertz
from torchtwin.reporters.reports.estimates import kernel_time, step_time, step_with_band
from torchtwin.reporters.wording import cost, joined, joules, size, watts
from torchtwin.results.estimate import Bands, TargetRow

_TIE = 1.01
_RACES = {
    "Fastest": "step_ms",
    "Least energy a step": "energy_j",
    "Cheapest for 1,000 steps": "cost_per_1000_steps",
}


def comparison(targets: list[TargetRow], devices: int) -> Document:
    targets = sorted(targets, key=lambda row: (row.fits is False, row.step_ms or row.min_step_ms))
    fitting = [each for each in targets if each.fits is not False]
    winners = {
        name: min(fitting, key=attrgetter(field))
        for name, field in _RACES.items()
        if fitting and all(getattr(each, field) is not None for each in fitting)
    }

    def row(each: TargetRow) -> Row:
        bands, thrifty = each.bands or Bands(), each.least_energy
        return {
            "Target": each.target,
            "": bar(each.step_ms, "grey" if each.fits is False else "blue"),
            "Step": Cell(
                step_time(each) + _spread(each.step_ms, bands.step_low_ms, bands.step_high_ms), each.step_ms
            ),
            "Kernels": Cell(kernel_time(each), each.kernel_ms),
            "Power of a GPU": Cell(
                watts(each.power_w) + _spread(each.power_w, bands.power_low_w, bands.power_high_w),
                each.power_w,
            ),
            energy_title(devices): figure(each.energy_j, joules),
            "Clock of least energy": Cell(
                f"{megahertz(thrifty.clock_mhz)}: {joules(thrifty.energy_j)}", thrifty.energy_j
            )
            if thrifty
            else None,
            "Cost of 1,000 steps": known(each.cost_per_1000_steps, cost),
            "Headroom": _headroom(each),
            "Bound by": each.bound,
            "Basis": each.basis,
        }

    yield Headline(_answer(targets, fitting, winners.get("Cheapest for 1,000 steps")))
    yield from (KeyFigure(name, each.target, "estimated") for name, each in winners.items())
    blocks: list[Block] = [Table(targets, row, shown=len(targets))]
    unpriced = [
        each.target for each in fitting if each.cost_per_1000_steps is None and each.step_ms is not None
    ]
    if unpriced:
        lacking = (
            f"There is no price for {joined(*unpriced)}."
            if len(unpriced) < len(fitting)
            else "No price was given."
        )
        blocks.append(Paragraph(f"{lacking} {PRICE_HINT}"))
    if not any(each.least_energy for each in targets):
        blocks.append(Paragraph("`--sweep` finds each target's clock of least energy."))
    yield Section(
        "Targets", ["estimated"], blocks, "Brackets hold the 80% band. The kernels are a part of the step."
    )


def _answer(targets: list[TargetRow], fitting: list[TargetRow], cheapest: TargetRow | None) -> str:
    if not fitting:
        nearest = max(targets, key=lambda each: each.headroom_bytes or 0)
        lacks = size(-(nearest.headroom_bytes or 0))
        return f"The job fits on none of the targets, and the nearest, {nearest.target}, is {lacks} short."
    if any(each.step_ms is None for each in fitting):
        return "Work with no model leaves it open which target is fastest."
    tied = [each for each in fitting if (each.step_ms or 0) <= (fitting[0].step_ms or 0) * _TIE]
    names = f"{len(tied)} targets" if len(tied) > 3 else " and ".join(each.target for each in tied)
    where = (
        f"equally fast on {names}"
        if tied[1:]
        else f"fastest on {names}"
        if fitting[1:]
        else f"within the memory of {names} alone"
    )
    cause = ", where the host sets its pace" * all(each.bound == "host" for each in tied)
    money = (
        f", and cheapest on {cheapest.target}, at {cost(cheapest.cost_per_1000_steps)} for 1,000 steps"
        if cheapest and fitting[1:]
        else ""
    )
    return f"The job is {where}, at {step_with_band(fitting[0])}{cause}{money}."


def _headroom(each: TargetRow) -> Cell:
    if each.fits is False:
        return Cell(f"{size(-(each.headroom_bytes or 0))} short", each.headroom_bytes, tone="bad")
    if each.fits is None and each.headroom_bytes is not None:
        return Cell("may not fit", each.headroom_bytes)
    return figure(each.headroom_bytes, size)


def _spread(value: float | None, low: float | None, high: float | None) -> str:
    return f" (−{1 - low / value:.0%}, +{high / value - 1:.0%})" if value and low and high else ""
