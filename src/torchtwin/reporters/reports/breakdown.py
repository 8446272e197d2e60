"""Where a step's time or work goes: by phase, operator, module and label."""

import re
from collections.abc import Collection, Mapping

from torchtwin.ops import Family, operator_named
from torchtwin.reporters.document import Block, PageOnly, Section, Table, Tabs, bar, figure, known
from torchtwin.reporters.reports.colours import colour_of
from torchtwin.reporters.wording import duration, flops, share, shortened, size
from torchtwin.results.base import Provenance
from torchtwin.results.show import Share
from torchtwin.twin.attribution import owners

_NUMBER = re.compile(r"(?<=[._])(\d+)(?=\.|$)")


def breakdown_section(
    shares: Mapping[str, list[Share]],
    unseen: list[Share],
    provenance: Provenance,
    of_rank: str = "",
    kinds: Collection[str] | None = None,
) -> Section:
    total_ms = sum(each.time_ms or 0 for each in [*shares["phase"], *unseen])
    has_flops = any(each.flops for each in shares["phase"])

    def table(title: str, items: list[Share]) -> Table:
        return Table(
            items,
            lambda each: {
                title: shortened(each.name, 200),
                "": bar(
                    each.time_ms if total_ms else each.flops if has_flops else each.count,
                    _colour(each.name) if title == "Operator" else "blue",
                ),
                "Ops": figure(each.count),
                "Time": known(each.time_ms if total_ms else None, duration),
                "Share": figure((each.time_ms or 0) / total_ms, share) if total_ms else None,
                "FLOPs": known(each.flops or None, flops),
                "Read and written": known(each.moved_bytes or None, size),
            },
        )

    panels: dict[str, list[Block]] = {
        f"By {kind}": [table(kind.capitalize(), items)]
        for kind, items in shares.items()
        if items and kind in (kinds or shares)
    }
    if len(shares["module"]) > max(len(layers := folded(shares["module"])), 12):
        panels |= {
            "By module": [PageOnly(panels["By module"])],
            "By repeated layer": [table("Module", layers)],
        }
    if unseen:
        panels["Outside operators"] = [table("Outside operators", unseen)]
    tabs, nesting = (
        [Tabs(panels)] * bool(panels),
        " A module includes those inside it, and its backward pass." * bool(shares["module"]),
    )
    if total_ms:
        whole = f"Shares are of the {duration(total_ms)} that operators take{of_rank}, with any transfers."
        return Section("Where the time goes", [provenance], tabs, whole + nesting)
    return Section(
        "Where the work goes",
        ["estimated"],
        tabs,
        f"Counted from shapes{of_rank}, since the input has no timings.{nesting}",
    )


def _colour(operator: str) -> str:
    return colour_of(
        Family.COMMUNICATION if operator.startswith("c10d::") else operator_named(operator).family
    )


def folded(modules: list[Share]) -> list[Share]:
    """Layers that differ only in their numbers, as one row. Those of a Sequential differ in their work too."""
    alike: dict[tuple[object, ...], list[Share]] = {}
    keys: dict[str, tuple[object, ...]] = {}
    # A row joins only the children of one row, or it could be larger than their parent's.
    for each in sorted(modules, key=lambda each: each.name.count(".")):
        parent = next((keys[name] for name in reversed(owners(each.name)) if name in keys), None)
        keys[each.name] = parent, _NUMBER.sub("*", each.name), each.count, each.flops, each.moved_bytes
        alike.setdefault(keys[each.name], []).append(each)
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
