"""Two runs side by side: the host's time on each line, waits included."""

from collections import Counter, defaultdict

import numpy as np

from torchtwin.diagnosis.traces.quotes import Quotes, parts_of, shared_ending
from torchtwin.errors import TorchtwinError
from torchtwin.ops import calls
from torchtwin.results.diagnose import LineChange
from torchtwin.twin import NONE, Source, Step

_SLOWER_BY, _SLOWER_MS = 1.2, 0.01
_MOST_NAMESAKES = 64


def line_changes(step: Step, against: Step, quotes: Quotes) -> list[LineChange]:
    """The slowest first. Where either run has no stacks, they are operators in the place of lines."""
    if step.program.sources and against.program.sources:
        ours, theirs = _by_line(step), _by_line(against)
        theirs = _in_our_folders(theirs, {source.file for source in ours})
        rows = [(at.file, at.line, quotes.code(at), ours[at], theirs[at]) for at in {**ours, **theirs}]
        changes = [LineChange(*row, _is_slower(*row[3:])) for row in rows]
    else:
        new, old = _by_operator(step), _by_operator(against)
        changes = [
            LineChange(None, None, name, new[name], old[name], _is_slower(new[name], old[name]))
            for name in {**new, **old}
        ]
    return sorted(changes, key=lambda change: change.against_time_ms - change.time_ms)


def _is_slower(time_ms: float, against_ms: float) -> bool:
    return time_ms > against_ms * _SLOWER_BY + _SLOWER_MS


def _spent_ms(step: Step, *, with_gaps: bool) -> np.typing.NDArray[np.float64]:
    if step.host is None:
        raise TorchtwinError(
            "--against needs timings, which an execution trace and a capture with --fake lack. "
            "Give the run's profiler trace too, or capture it on real hardware."
        )
    gaps = np.nan_to_num(step.host.gap_us).clip(0) * with_gaps
    return np.asarray(np.nan_to_num(step.host.duration_us) + gaps, np.float64) / 1000


def _by_line(step: Step) -> defaultdict[Source, float]:
    column, spent = step.program.table.column("source"), _spent_ms(step, with_gaps=True)
    known = column != NONE
    totals = np.bincount(column[known], spent[known])
    return defaultdict(float, {step.program.sources[n]: float(totals[n]) for n in np.unique(column[known])})


def _by_operator(step: Step) -> defaultdict[str, float]:
    program = step.program
    column = program.table.column("call")
    # A wait belongs to the operator that caused it.
    waits = np.array([call.name == calls.SYNCHRONIZE_STREAM.name for call in program.calls], bool)[column]
    column = column[np.maximum.accumulate(np.arange(len(column)) * ~waits)]
    totals, found = np.bincount(column, _spent_ms(step, with_gaps=False)), defaultdict[str, float](float)
    for number in np.unique(column):
        found[program.calls[number].name] += float(totals[number])
    return found


def _in_our_folders(times: dict[Source, float], files: set[str]) -> defaultdict[Source, float]:
    """Two machines keep a project in other places, so files are paired by how their paths end."""
    namesakes, paired = defaultdict(list), {}
    for file in sorted(files):
        namesakes[parts_of(file)[-1]].append(file)
    for file in {source.file for source in times} - files:
        parts = parts_of(file)
        alike = Counter(
            {ours: shared_ending(parts, parts_of(ours)) for ours in namesakes[parts[-1]][:_MOST_NAMESAKES]}
        )
        paired[file] = alike.most_common(1)[0][0] if alike else file
    moved = defaultdict[Source, float](float)
    for source, time_ms in times.items():
        moved[Source(paired.get(source.file, source.file), source.line)] += time_ms
    return moved
