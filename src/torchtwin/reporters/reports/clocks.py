"""Time against energy over a GPU's clocks."""

from torchtwin.reporters.charts import Axis, Chart, Point, Series
from torchtwin.reporters.document import Block, Paragraph, Section, Table, figure
from torchtwin.reporters.wording import duration, joined, joules, share, watts
from torchtwin.results.estimate import ClockPoint, Sweep


def clocks_section(sweep: Sweep, target: str, where: str, devices: int) -> Section:
    fastest, thrifty, least = sweep.points[0], sweep.cheapest, sweep.least_energy
    within, energy = f"within a slowdown of {sweep.within_percent:g}%", energy_title(devices)

    def dot(point: ClockPoint) -> Point:
        costs = f"{duration(point.step_ms)}, {watts(point.power_w)}, {joules(point.energy_j)}"
        clock = megahertz(point.clock_mhz)
        return Point(
            point.step_ms, point.energy_j, f"{clock}\n{costs}", clock * (point in (fastest, thrifty, least))
        )

    def trade(point: ClockPoint) -> str:
        saved, lost = share(1 - point.energy_j / fastest.energy_j), share(point.step_ms / fastest.step_ms - 1)
        return f"{megahertz(point.clock_mhz)}: {saved} less energy, {lost} more time"

    series = [
        Series("off the frontier", "grey", "dots", [dot(p) for p in sweep.points if not p.on_frontier]),
        Series("frontier", "blue", "line with dots", [dot(p) for p in sweep.points if p.on_frontier]),
        Series(f"least energy {within}", "orange", "dots", [dot(thrifty)._replace(radius=7, label="")]),
        Series("least energy", "green", "dots", [dot(least)._replace(radius=7, label="")]),
    ]
    frontier = [point for point in sweep.points if point.on_frontier]
    kept = [fastest, thrifty, least, *frontier[:: len(frontier) // 10 + 1]]
    notes = {"fastest": fastest, f"least energy {within}": thrifty, "least energy": least}
    table = Table(
        [point for point in sweep.points if point in kept],
        lambda each: {
            "Clock": figure(each.clock_mhz, megahertz),
            "Step": figure(each.step_ms, duration),
            "Power of a GPU": figure(each.power_w, watts),
            energy: figure(each.energy_j, joules),
            "Note": joined(*(note for note, point in notes.items() if point == each)) or None,
        },
        shown=len(kept),
    )
    verdict = f"The clock of least energy on {target} is {trade(least)}."
    verdict += f" {within.capitalize()}, it is {trade(thrifty)}." * (thrifty != least)
    chart = Chart(Axis("Step", duration, "fitted"), Axis(energy, joules, "fitted"), series)
    blocks: list[Block] = [Paragraph(verdict, strong=True), chart, table]
    return Section(f"Clock frontier{where}", ["estimated"], blocks)


def megahertz(clock_mhz: float) -> str:
    return f"{clock_mhz:.0f} MHz"


def energy_title(devices: int) -> str:
    return "Energy of a step" + f" on {devices:,} GPUs" * (devices > 1)
