"""Turning the INPUT... of a command into one twin."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torchtwin import progress
from torchtwin.errors import InputError, Notice
from torchtwin.files import PathLike
from torchtwin.formats.chakra.groups import listed_beside, listed_in, used_in
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.limits import blamed_on
from torchtwin.formats.pairing import Input, identify, pair, profiler_cycles, ranks_from_names
from torchtwin.formats.registry import format_of
from torchtwin.twin import Group, Twin, join_ranks
from torchtwin.twin.builder import without_collector

if TYPE_CHECKING:
    from torchtwin.formats.traces.events import Trace


Inputs = PathLike | Sequence[PathLike]

_ONCE_FOR_ALL_RANKS = ("earlier-work", "lost-kernels")  # though their figures differ
_ONE_RUN = "Give the files of one run only; `torchtwin fleet` reads a folder of many."


def read_inputs(inputs: Inputs, *, salvage: bool = False) -> Twin:
    """Files and folders of one run, in any format of `readers`. `salvage` accepts damaged traces."""
    paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not paths:
        raise InputError("no input was given. Name a twin, a trace, or a folder of them.")
    files: dict[str, Input] = {}
    notes: list[Notice] = []
    groups: dict[str, Group] = {}
    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112  # unlike Path.is_dir, it takes a name of any length
        file = InputFile(path, salvage=salvage)
        if not is_folder and paths[1:] and not format_of(file) and (listed := listed_in(file)):
            groups |= listed
            continue
        found = _inputs_in(path, salvage, notes) if is_folder else [identify(file)]
        files |= {os.path.realpath(entry.file.path): entry for entry in found}
    if not files:
        raise InputError(f"{paths[0]} only lists process groups. Give the Chakra files of its run too.")
    entries = pair(list(files.values()))
    for entry in entries[:1] if entries[0].format.__name__.endswith(".chakra") else ():
        groups = groups or listed_beside(entry.file.path)
    twin = _read_run(entries, groups)
    if twin.origin == "chakra" and (used := used_in(twin)):
        twin = _read_run(entries, used | groups)
    return replace(twin, notes=(*notes, *twin.notes))


def _read_run(inputs: list[Input], groups: dict[str, Group]) -> Twin:
    """`groups` are those that the files of a Chakra run do not describe themselves."""
    _refuse_strangers(inputs)
    cycles = profiler_cycles(inputs)
    named = ranks_from_names([entries[0] for entries in cycles])
    world_size = 1 + max(
        rank or 0 for rank in (*named, *(max(each.ranks, default=0) for each in groups.values()))
    )
    twins, holders, sizes = list[Twin](), dict[int, Input](), dict[int, Input]()
    for (entry, *later), rank in zip(cycles, named, strict=True):
        with progress.stage("reading ranks", len(twins), len(cycles)):
            twins.append(_read(entry, later, rank, world_size, groups))
        for own in twins[-1].ranks:
            if (other := holders.setdefault(own.rank, entry)) is not entry:
                raise InputError(f"{other.file} and {entry.file} each hold rank {own.rank}. {_ONE_RUN}")
        # A trace that gives its rank and no world size is taken to be the last rank.
        if entry.rank is not None and twins[-1].world_size > max(entry.rank + 1, world_size):
            sizes[twins[-1].world_size] = entry
    if len(sizes) > 1:
        (one, first), (two, second) = list(sizes.items())[:2]
        raise InputError(
            f"{first.file} is from a job of {one} ranks, and {second.file} from one of {two}. {_ONE_RUN}"
        )
    twin = join_ranks(twins)
    firsts = {note.code: note for note in reversed(twin.notes) if note.code in _ONCE_FOR_ALL_RANKS}
    twin = replace(twin, notes=tuple(note for note in twin.notes if firsts.get(note.code, note) is note))
    if len(cycles) > 1 and len(twin.ranks) < twin.world_size:
        missing = list(islice((number for number in range(twin.world_size) if number not in holders), 9))
        listed = ", ".join(map(str, missing[:8])) + ", …" * (len(missing) > 8)
        twin = twin.noting(
            Notice(
                "missing-ranks",
                f"The job had {twin.world_size} ranks, and there is no file for rank {listed}.",
            )
        )
    return twin


def files_under(folder: Path) -> Iterator[Path]:
    """In the order of their names, leaving out what is hidden."""
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(root, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _inputs_in(folder: Path, salvage: bool, notes: list[Notice]) -> list[Input]:
    known, others = list[Input](), list[tuple[str, Notice]]()
    for path in files_under(folder):
        if format_of(file := InputFile(path, salvage=salvage)):
            known.append(identify(file))
        else:
            problem = "in no known format" if file.head else "empty"
            others.append((file.pattern, Notice("file-left-out", f"{file} is {problem}, and was left out.")))
    if not known:
        raise InputError(
            f"the folder {folder} holds no twin or trace. Name the folder that the profiler wrote to."
        )
    patterns = {entry.file.pattern for entry in known}
    notes += [note for pattern, note in others if pattern in patterns]
    return known


def _refuse_strangers(inputs: list[Input]) -> None:
    recorded = [entry for entry in inputs if entry.is_execution_trace]
    profiled = [entry for entry in inputs if entry.is_profiler_trace and entry.partner is None]
    if recorded and profiled:
        raise InputError(
            f"{recorded[0].file} is from process {recorded[0].process} and {profiled[0].file} from process "
            f"{profiled[0].process}, so they are not of the same run. {_ONE_RUN}"
        )


def _read(
    entry: Input, later: list[Input], rank: int | None, world_size: int, groups: dict[str, Group]
) -> Twin:
    with without_collector(), blamed_on(" or ".join(map(str, entry.files))):
        content = entry.format.read(entry.file)
        if not isinstance(content, Twin):
            content.groups = groups | content.groups
            content = _assembled(content, entry, later, rank, world_size)
    notes = [note for each in (entry, *later) for file in each.files for note in file.notes]
    return replace(content, notes=(*notes, *content.notes))


def _assembled(trace: "Trace", entry: Input, later: list[Input], rank: int | None, world_size: int) -> Twin:
    """Its steps are built on demand, and redacted on the way out."""
    from torchtwin.formats.traces.assembly import assemble
    from torchtwin.formats.traces.linking import link

    def read(other: Input) -> "Trace":
        return cast("Trace", other.format.read(other.file))

    if later:
        trace.extend(map(read, later))
    return assemble(link(read(entry.partner), trace) if entry.partner else trace, rank, world_size)
