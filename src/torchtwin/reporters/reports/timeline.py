"""A timeline, packed small for `assets/timeline.js`."""

import base64
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat

import msgspec
import numpy as np

from torchtwin.redaction.text import redact
from torchtwin.reporters.document import Section, Timeline
from torchtwin.reporters.reports.colours import COLOURS, legend_of
from torchtwin.reporters.reports.drawn import DrawnRank, DrawnStep
from torchtwin.reporters.reports.ranks import absent_ranks
from torchtwin.reporters.reports.tracks import Track, describer, tracks_of
from torchtwin.reporters.wording import duration, printable, ranks_text
from torchtwin.twin import NONE, Interned, Ints, Program

MOST_SLICES = 400_000
_MOST_DESCRIPTIONS = 100_000
_LONGEST_TEXT = 500
_MOST_TICKS = 2**31


def timeline(drawn: DrawnStep) -> Iterator[Section]:
    on_device = drawn.provenance == "estimated"
    ranks = [tracks_of(each.step, is_predicted=on_device) for each in drawn.ranks]
    if not any(ranks):
        return
    ranks, is_aligned = _aligned(drawn.ranks, ranks)
    span_us = max(*(float(track.end_us.max()) for tracks in ranks for track in tracks), 1e-3)
    span_us = max(span_us, (drawn.focus.step_ms or 0) * 1000 * on_device)
    whole = ranks
    notes = ["A gap is the GPU waiting." * on_device, drawn.view.note or _span_note(drawn, span_us / 1000)]
    if shortest_us := _shortest_kept([track for tracks in ranks for track in tracks], span_us):
        ranks = [[track.merged(shortest_us) for track in tracks] for tracks in ranks]
        notes.append(
            f"To keep the page light, neighbours shorter than {duration(shortest_us / 1000)} are merged."
        )
    if (count := sum(len(each.ranks) for each in drawn.ranks)) < drawn.ranks_held:
        notes.append(f"It shows {count:,} of {drawn.ranks_held:,} ranks, evenly spread.")
    notes.append(absent_ranks(drawn.ranks_held, drawn.view.twin.world_size) * (drawn.ranks_held > 1))
    if not is_aligned:
        notes.append("The ranks share no clock, so each is drawn from its own start.")
    used = {COLOURS[n] for tracks in ranks for track in tracks for n in np.unique(track.colour).tolist()}
    block = Timeline(_packed(drawn.ranks, ranks, whole, span_us), legend_of(used))
    yield Section("Timeline", [drawn.provenance], [block], " ".join(filter(None, notes)))


def _span_note(drawn: DrawnStep, span_ms: float) -> str:
    """Why the timeline is not as long as the step."""
    step_ms, is_capture = drawn.focus.step_ms, drawn.view.twin.origin == "capture"
    if not step_ms or duration(span_ms) == duration(step_ms):
        return ""
    if drawn.provenance == "estimated":
        cause = "as its last work overlaps the next step"
    elif is_capture:
        cause = "as this step was profiled, and that figure is of steps that were not"
    elif drawn.ranks[1:]:
        cause = "as it runs from the first rank's start to the last one's end"
    else:
        cause = "as it runs from the start of the profile's step to its last operator or kernel"
    of_rank = drawn.of_rank * (drawn.provenance == "measured")
    return f"It spans {duration(span_ms)} and not the step's {duration(step_ms)}{of_rank}, {cause}."


def _aligned(steps: list[DrawnRank], ranks: list[list[Track]]) -> tuple[list[list[Track]], bool]:
    """On one clock that starts at 0. Hosts whose clocks disagree by more than a step share none."""
    clocks = [each.step.start_us for each in steps if each.step.start_us is not None]
    longest_us = max(float(track.end_us.max()) for tracks in ranks for track in tracks)
    is_shared = len(clocks) == len(steps) and max(clocks) - min(clocks) <= longest_us
    offsets = [clock - min(clocks) for clock in clocks] if is_shared else [0.0] * len(steps)
    pairs = list(zip(offsets, ranks, strict=True))
    first = min(0, *(offset + float(track.start_us[0]) for offset, tracks in pairs for track in tracks))
    moved = [
        [replace(t, start_us=t.start_us + offset - first, end_us=t.end_us + offset - first) for t in tracks]
        for offset, tracks in pairs
    ]
    return moved, is_shared or len(steps) == 1


def _shortest_kept(tracks: list[Track], span_us: float) -> float:
    """0 if every slice fits."""
    if sum(len(track.name) for track in tracks) <= MOST_SLICES:
        return 0
    shortest_us = span_us / MOST_SLICES / 4
    while shortest_us < span_us and sum(len(track.groups(shortest_us)) for track in tracks) > MOST_SLICES:
        shortest_us *= 1.5
    return shortest_us


def _packed(
    steps: list[DrawnRank], ranks: list[list[Track]], whole: list[list[Track]], span_us: float
) -> str:
    """Deflated: the length of a JSON header, that header, and six columns of 32-bit numbers.

    The columns are stored one byte plane after another, which deflates several times as well.
    """
    tick_us, texts, columns, groups = max(span_us / _MOST_TICKS, 1e-3), Interned([""]), [], []
    describers = [describer(each.step.program) for each in steps]
    for each, tracks, describe in zip(steps, ranks, describers, strict=True):
        for track in tracks:
            start, end = (
                np.round(times / tick_us).astype(np.int64) for times in (track.start_us, track.end_us)
            )
            name, about = _names(track, texts), _descriptions(each.step.program, track.op, describe, texts)
            columns.append([np.diff(start, prepend=0), end - start, name, about, track.colour, track.count])
        rows = [
            {"title": t.title, "noun": t.noun, "isDetail": t.is_detail, "size": len(t.name)} for t in tracks
        ]
        groups.append({"title": ranks_text(each.ranks), "tracks": rows})
    unmerged = None if whole is ranks else _tally(steps, whole, describers, texts)
    shown = [
        printable(redact(text)[:_LONGEST_TEXT]).encode(errors="backslashreplace").decode()
        for text in texts.values
    ]
    merging = {"isMerged": whole is not ranks, "unmerged": unmerged}
    header = msgspec.json.encode(
        {
            "tickUs": tick_us,
            "spanUs": span_us,
            "colours": COLOURS,
            "texts": shown,
            "groups": groups,
            **merging,
        }
    )
    numbers = np.concatenate([np.array(each, "<u4") for each in columns], axis=1)
    planes = numbers.view(np.uint8).reshape(len(numbers), -1, 4).transpose(0, 2, 1)
    return base64.b64encode(
        zlib.compress(len(header).to_bytes(4, "little") + header + planes.tobytes())
    ).decode()


def _tally(
    steps: list[DrawnRank],
    ranks: list[list[Track]],
    describers: list[Callable[..., str]],
    texts: Interned[str],
) -> list[tuple[str, int, int, int]] | None:
    """How many slices have each name and description, for a search to count. None if the names are too many."""
    if sum(len(np.unique(track.name)) for tracks in ranks for track in tracks) > _MOST_DESCRIPTIONS:
        return None
    counts = Counter[tuple[str, int, int]]()
    for each, tracks, describe in zip(steps, ranks, describers, strict=True):
        for track in (track for track in tracks if track.noun):
            about = _descriptions(each.step.program, track.op, describe, texts)
            counts.update(zip(repeat(track.noun), _names(track, texts).tolist(), about.tolist()))
    return [(*key, count) for key, count in counts.items()]


def _names(track: Track, texts: Interned[str]) -> Ints:
    distinct, which = np.unique(track.name, return_inverse=True)
    numbers: Ints = np.array([texts.number(track.names(n)) for n in distinct.tolist()], np.int64)[which]
    return numbers


def _descriptions(program: Program, ops: Ints, describe: Callable[..., str], texts: Interned[str]) -> Ints:
    """Where there is no room for them all, they lose their places first, and then go altogether."""
    about, owned = np.zeros(len(ops), np.int64), ops != NONE
    rows = np.stack([program.table.column(name)[ops[owned]] for name in ("call", "scope", "source")], axis=1)
    for _ in range(2 * bool(len(rows))):
        # As one number each, since NumPy sorts whole rows twenty times as slowly.
        place = np.unique(rows[:, 1] * (len(program.sources) + 1) + rows[:, 2], return_inverse=True)[1]
        keys = place * len(program.calls) + rows[:, 0]
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        if len(texts.values) + len(firsts) <= _MOST_DESCRIPTIONS:
            about[owned] = np.array([texts.number(describe(*row)) for row in rows[firsts].tolist()])[which]
            break
        rows[:, 1:] = NONE
    return about
