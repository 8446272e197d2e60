"""Which files belong together, from their first bytes and their names."""

from collections import defaultdict
from difflib import SequenceMatcher
from typing import NamedTuple

from torchtwin.formats import execution_trace, profiler_trace
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.registry import EXECUTION_TRACE, PROFILER_TRACE, Format, format_of, unrecognised
from torchtwin.formats.traces.groups import MAX_RANKS


class Input(NamedTuple):
    """A file, with what its first bytes say."""

    file: InputFile
    format: Format
    process: int | None = None
    rank: int | None = None
    partner: InputFile | None = None
    """Of a profiler trace, the execution trace of the same process."""

    @property
    def files(self) -> list[InputFile]:
        return [self.file] if self.partner is None else [self.file, self.partner]


def identify(file: InputFile) -> Input:
    entry = format_of(file)
    if entry is None:
        raise unrecognised(file)
    if entry is PROFILER_TRACE:
        found = Input(file, entry, *profiler_trace.process_and_rank(file))
    else:
        found = Input(file, entry, execution_trace.process(file) if entry is EXECUTION_TRACE else None)
    del file.head  # a fleet has thousands
    return found


def pair(inputs: list[Input]) -> list[Input]:
    """Each execution trace joins the profiler trace of its process, if there is one."""
    paired = list(inputs)
    free: defaultdict[int | None, list[int]] = defaultdict(list)
    for index, entry in enumerate(inputs):
        if entry.format is PROFILER_TRACE:
            free[entry.process].append(index)
    recorded = [entry for entry in inputs if entry.format is EXECUTION_TRACE]
    joined = set()
    for entry, rank in zip(recorded, ranks_from_names(recorded), strict=True):
        keys = list(free) if entry.process is None else [entry.process, None]
        # Processes on different hosts can have the same id.
        candidates = [
            index for key in keys for index in free[key] if rank is None or inputs[index].rank == rank
        ]
        candidates = candidates or [index for key in keys for index in free[key]]
        if candidates:
            best = max(candidates, key=lambda index: _likeness(entry.file, inputs[index].file))
            free[inputs[best].process].remove(best)
            paired[best] = inputs[best]._replace(partner=entry.file)
            joined.add(entry.file)
    return [entry for entry in paired if entry.file not in joined]


def ranks_from_names(inputs: list[Input]) -> list[int | None]:
    """For several files whose names differ only in their numbers: the number that tells them apart."""
    ranks: list[int | None] = [None] * len(inputs)
    alike = defaultdict(list)
    for index, entry in enumerate(inputs):
        alike[entry.file.pattern].append(index)
    for indices in alike.values():
        columns = zip(*(inputs[index].file.numbers for index in indices), strict=True)
        distinct = [column for column in columns if len(set(column)) == len(indices) > 1]
        if distinct and max(column := min(distinct, key=max)) < MAX_RANKS:
            for index, number in zip(indices, column, strict=True):
                ranks[index] = number
    return ranks


def _likeness(one: InputFile, other: InputFile) -> tuple[int, float]:
    shared = len(set(one.numbers) & set(other.numbers))
    return shared, SequenceMatcher(None, str(one), str(other)).ratio()
