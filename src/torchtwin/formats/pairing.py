"""Which files belong together, from their first bytes and their names."""

import re
from collections import defaultdict
from itertools import chain, islice
from typing import NamedTuple

from torchtwin.files.ledger import note_input
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.registry import Format, format_of, unrecognised
from torchtwin.twin.limits import MAX_RANKS

_KIND_WORD = re.compile("e[tg]|exec(ution)?|kineto|prof(iler?)?|traces?|host|device|pt|pytorch|json|gz")
_ANY = -1
_MOST_COMPARED = 64


class Input(NamedTuple):
    """A file, with what its first bytes say."""

    file: InputFile
    format: Format
    process: int | None = None
    rank: int | None = None
    partner: "Input | None" = None
    """Of a profiler trace, the execution trace of the same process."""

    @property
    def files(self) -> list[InputFile]:
        return [self.file] if self.partner is None else [self.file, self.partner.file]

    def apart(self) -> list["Input"]:
        return [self._replace(partner=None), *filter(None, [self.partner])]

    @property
    def is_execution_trace(self) -> bool:
        return self.format.__name__.endswith(".execution_trace")

    @property
    def is_profiler_trace(self) -> bool:
        return self.format.__name__.endswith(".profiler_trace")


def identify(file: InputFile) -> Input:
    entry = format_of(file)
    if entry is None:
        raise unrecognised(file)
    note_input(file.path)
    found = Input(file, entry, *getattr(entry, "process_and_rank", lambda _: ())(file))
    del file.head  # a fleet has thousands
    return found


def pair(inputs: list[Input]) -> list[Input]:
    """Each execution trace joins the profiler trace of its process, if there is one."""
    profiled = [entry for entry in inputs if entry.is_profiler_trace and entry.partner is None]
    recorded = [entry for entry in inputs if entry.is_execution_trace]
    if not profiled or not recorded:
        return inputs
    # Each profiler trace is filed under every clue that may lead to it, and taken out when it is paired.
    free: defaultdict[object, dict[InputFile, Input]] = defaultdict(dict)
    for entry in profiled:
        for key in _filed_under(entry):
            free[key][entry.file] = entry
    partners: dict[InputFile, Input] = {}
    # Processes on different hosts can have the same id, so the surest clue is followed for all files first.
    waiting = dict(zip(recorded, ranks_from_names(recorded), strict=True))
    for clue in ("stem", "rank", "process"):
        for entry, rank in list(waiting.items()):
            value = {"stem": _stem(entry.file), "rank": rank, "process": None}[clue]
            processes = (_ANY,) if entry.process is None else (entry.process, None)
            found = chain.from_iterable(free[clue, value, process].values() for process in processes)
            best = max(
                islice(found, _MOST_COMPARED),
                key=lambda other: _likeness(entry.file, other.file),
                default=None,
            )
            if best is not None:
                partners[best.file] = entry
                del waiting[entry]
                for key in _filed_under(best):
                    del free[key][best.file]
    joined = {each.file for each in partners.values()}
    return [
        entry._replace(partner=partners.get(entry.file, entry.partner))
        for entry in inputs
        if entry.file not in joined
    ]


def profiler_cycles(inputs: list[Input]) -> list[list[Input]]:
    """A profiler with a schedule writes a file for each cycle. They are listed together, and any other alone."""
    cycles: defaultdict[object, list[Input]] = defaultdict(list)
    for entry in inputs:
        repeats = entry.is_profiler_trace and entry.process is not None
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


def _filed_under(entry: Input) -> list[tuple[str, object, int | None]]:
    clues = {"stem": _stem(entry.file), "rank": entry.rank, "process": None}
    return [(clue, value, process) for clue, value in clues.items() for process in (entry.process, _ANY)]


def _stem(file: InputFile) -> tuple[str, ...]:
    """Its path without the words that say which kind of trace it is."""
    return tuple(
        word for word in re.findall("[a-z]+|[0-9]+", str(file).lower()) if not _KIND_WORD.fullmatch(word)
    )


def _likeness(one: InputFile, other: InputFile) -> tuple[int, int]:
    return len(set(one.numbers) & set(other.numbers)), len(set(_stem(one)) & set(_stem(other)))
