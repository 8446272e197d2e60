"""`show --against`: what changed between two twins."""

from collections.abc import Callable, Iterator

from torchtwin.reporters.document import (
    Cell,
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Paragraph,
    Row,
    Section,
    Table,
    Tabs,
    difference,
    difference_bar,
    figure,
)
from torchtwin.reporters.reports.figures import step_sections
from torchtwin.reporters.wording import counted, duration, flops, signed_percent, size
from torchtwin.results import ChangeResult
from torchtwin.results.show import Change


def changes(result: ChangeResult) -> Document:
    yield Headline(_answer(result))
    yield KeyFigure("Step", signed_percent(result.step_change_percent), "measured").held_to(
        result.max_slowdown_percent, result.is_too_slow
    )
    yield KeyFigure("Peak memory", signed_percent(result.memory_change_percent), "estimated").held_to(
        result.max_memory_growth_percent, result.is_too_large
    )
    yield Facts(dict(_facts(result)))
    by_kind = {
        "Operator": result.operator_changes,
        "Module": result.module_changes,
        "Phase": result.phase_changes,
        "Label": result.label_changes,
    }
    changed = {
        kind: [each for each in own if each.count != each.against_count or any(each.growth)]
        for kind, own in by_kind.items()
    }
    timed = all(
        each.time_ms is not None and each.against_time_ms is not None for each in result.operator_changes
    )
    if panels := {f"By {kind.lower()}": [_table(kind, own, timed)] for kind, own in changed.items() if own}:
        how = (
            "Times are of one profiled step of each."
            if timed
            else "An input has no timings, so only work is compared."
        )
        yield Section(
            "What changed",
            ["measured" if timed else "estimated"],
            [Tabs(panels)],
            f"Largest change first. {how}",
        )
    else:
        yield Section("What changed", [], [Paragraph("No operator or module differs.")])
    yield PageOnly(step_sections(result, " of the first input", breakdown=()))
    if result.is_too_slow:
        yield Paragraph(f"The slowdown is over the limit of {result.max_slowdown_percent:g}%.")
    if result.is_too_large:
        yield Paragraph(f"The growth in memory is over the limit of {result.max_memory_growth_percent:g}%.")


def _answer(result: ChangeResult) -> str:
    other, change = result.against, result.step_change_percent
    if change is None:
        now, then = counted(result.ops, "operator"), f"{other.ops:,}"
        if None not in (result.flops, other.flops):
            now, then = f"{now} and {flops(result.flops)}", f"{then} and {flops(other.flops)}"
        return f"A step runs {now}, against {then}."
    how = f"{abs(change):.1f}% {'longer' if change > 0 else 'shorter'}" if round(change, 1) else "no change"
    if change >= 200:
        how = f"{1 + change / 100:,.1f} times as long"
    return f"A step takes {duration(result.step_ms)}, against {duration(other.step_ms)}: {how}."


def _facts(result: ChangeResult) -> Iterator[tuple[str, str]]:
    other = result.against
    devices = [each.device_name or each.device for each in (result, other)]
    yield "Device", " against ".join(dict.fromkeys(devices))
    if result.torch_version != other.torch_version:
        yield "PyTorch", f"{result.torch_version or 'unknown'} against {other.torch_version or 'unknown'}"
    measures: list[tuple[str, str, Callable[[float], str]]] = [
        ("Operators", "ops", "{:,}".format),
        ("Arithmetic", "flops", flops),
        ("Read and written", "moved_bytes", size),
        ("Communicated", "collective_bytes", size),
        ("Host time", "host_ms", duration),
        ("Peak memory", "peak_memory_bytes", size),
    ]
    for title, field, spell in measures:
        now, then = getattr(result, field), getattr(other, field)
        if None not in (now, then) and (now or then):
            change = f" ({signed_percent((now / then - 1) * 100)})" if then else ""
            yield (
                title,
                f"{spell(now)} in both" if now == then else f"{spell(now)} against {spell(then)}{change}",
            )


def _table(kind: str, changes: list[Change], timed: bool) -> Table:
    measure = 0 if timed else 1 if any(each.growth[1] for each in changes) else 2
    largest = max(abs(each.growth[measure]) for each in changes)

    def row(each: Change) -> Row:
        (ms, done, moved), more = each.growth, each.count - each.against_count
        times = {
            "Against": figure(each.against_time_ms, duration) if each.against_count else Cell("new", 0),
            "Time": figure(each.time_ms, duration) if each.count else Cell("gone", 0),
            "Change": difference(ms, duration),
        }
        return {
            kind: each.name,
            "": difference_bar(each.growth[measure], largest),
            "Ops": Cell(f"{each.against_count:,} → " * bool(more) + f"{each.count:,}", more),
            **(times if timed else {}),
            "FLOPs": difference(done, flops),
            "Read and written": difference(moved, size),
        }

    return Table(changes, row, shown=10, legend=[("less", "blue"), ("more", "orange")])
