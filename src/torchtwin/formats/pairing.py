"""Which files belong together, from their first bytes and their names."""

import re
from collections import defaultdict
from typing import NamedTuple

from torchtwin.formats import execution_trace, profiler_trace
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.registry import EXECUTION_TRACE, PROFILER_TRACE, Format, format_of, unrecognised
from torchtwin.formats.traces.groups import MAX_RANKS

_KIND_WORD = re.compile("e[tg]|exec(ution)?|kineto|prof(iler?)?|traces?|host|device|pt|pytorch|json|gz")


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

    def apart(self) -> list["Input"]:
        partners = [] if self.partner is None else [Input(self.partner, EXECUTION_TRACE, self.process)]
        return [self._replace(partner=None), *partners]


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
    free: defaultdict[int | None, dict[InputFile, Input]] = defaultdict(dict)
    by_stem = {}
    for entry in inputs:
        if entry.format is PROFILER_TRACE and entry.partner is None:
            free[entry.process][entry.file] = by_stem[_stem(entry.file)] = entry
    recorded = [entry for entry in inputs if entry.format is EXECUTION_TRACE]
    partners: dict[InputFile, InputFile] = {}
    # Processes on different hosts can have the same id, so those that their names pair go first.
    ranked = zip(recorded, ranks_from_names(recorded), strict=True)
    for entry, rank in sorted(ranked, key=lambda item: _stem(item[0].file) not in by_stem):
        pools = list(free.values()) if entry.process is None else [free[entry.process], free[None]]
        best = by_stem.get(_stem(entry.file))
        if best is None or not any(best.file in pool for pool in pools):
            candidates = [other for pool in pools for other in pool.values()]
            candidates = [other for other in candidates if other.rank == rank] or candidates
            best = max(candidates, key=lambda other: _likeness(entry.file, other.file), default=None)
        if best is not None:
            del free[best.process][best.file]
            partners[best.file] = entry.file
    joined = set(partners.values())
    return [
        entry._replace(partner=partners.get(entry.file, entry.partner))
        for entry in inputs
        if entry.file not in joined
    ]


def profiler_cycles(inputs: list[Input]) -> list[list[Input]]:
    """A profiler with a schedule writes a file for each cycle. They are listed together, and any other alone."""
    cycles: defaultdict[object, list[Input]] = defaultdict(list)
    for entry in inputs:
        repeats = entry.format is PROFILER_TRACE and entry.process is not None
        # In containers, ranks that do not give their number may share a process id too.
        named = entry.file.path.name.rpartition(".pt.trace")[0].rpartition(".")[0]
        key = (entry.file.path.parent, named or entry.file.pattern, entry.process, entry.rank)
        cycles[key if repeats and (named or entry.rank is not None) else entry.file].append(entry)
    return [
        sorted(own, key=lambda entry: (entry.partner is None, entry.file.numbers)) for own in cycles.values()
    ]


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


def _stem(file: InputFile) -> tuple[str, ...]:
    """Its path without the words that say which kind of trace it is."""
    return tuple(
        word for word in re.findall("[a-z]+|[0-9]+", str(file).lower()) if not _KIND_WORD.fullmatch(word)
    )


def _likeness(one: InputFile, other: InputFile) -> tuple[int, int]:
    return len(set(one.numbers) & set(other.numbers)), len(set(_stem(one)) & set(_stem(other)))
