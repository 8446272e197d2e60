"""Turning the INPUT... of a command into one twin."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.formats import execution_trace, profiler_trace
from torchtwin.formats.garbage import without_collector
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.limits import MAX_FILES, MAX_FOLDER_DEPTH, blamed_on
from torchtwin.formats.pairing import Input, identify, pair, profiler_cycles, ranks_from_names
from torchtwin.formats.registry import EXECUTION_TRACE, PROFILER_TRACE, format_of
from torchtwin.formats.traces.assembly import assemble
from torchtwin.formats.traces.events import Trace
from torchtwin.formats.traces.linking import link
from torchtwin.twin import Twin, join_ranks
from torchtwin.twin.redaction import redacted

Inputs = PathLike | Sequence[PathLike]

_ONE_RUN = "Give the files of one run only; `torchtwin fleet` reads a folder of many."


def read_inputs(inputs: Inputs, *, salvage: bool = False) -> Twin:
    """Files and folders of one run, in any format of `registry.py`. `salvage` accepts damaged traces."""
    paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not paths:
        raise TorchtwinError("no input was given. Name a twin, a trace, or a folder of them.")
    files: dict[str, Input] = {}
    notes: list[str] = []
    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112  # unlike Path.is_dir, it takes a name of any length
        found = (
            _inputs_in(path, salvage, notes) if is_folder else [identify(InputFile(path, salvage=salvage))]
        )
        files |= {os.path.realpath(entry.file.path): entry for entry in found}
    twin = _read_run(pair(list(files.values())))
    return replace(twin, notes=(*notes, *twin.notes))


def _read_run(inputs: list[Input]) -> Twin:
    _refuse_strangers(inputs)
    cycles = profiler_cycles(inputs)
    named = ranks_from_names([entries[0] for entries in cycles])
    world_size = 1 + max(rank or 0 for rank in named)
    twins, holders, sizes = list[Twin](), dict[int, Input](), dict[int, Input]()
    for (entry, *later), rank in zip(cycles, named, strict=True):
        progress.report("Reading ranks", len(twins), len(cycles))
        twins.append(_read(entry, later, rank, world_size))
        for own in twins[-1].ranks:
            if (other := holders.setdefault(own.rank, entry)) is not entry:
                raise TorchtwinError(f"{other.file} and {entry.file} each hold rank {own.rank}. {_ONE_RUN}")
        # A trace that gives its rank and no world size is taken to be the last rank.
        if entry.rank is not None and twins[-1].world_size > max(entry.rank + 1, world_size):
            sizes[twins[-1].world_size] = entry
    if len(sizes) > 1:
        (one, first), (two, second) = list(sizes.items())[:2]
        raise TorchtwinError(
            f"{first.file} is from a job of {one} ranks, and {second.file} from one of {two}. {_ONE_RUN}"
        )
    twin = join_ranks(twins)
    if len(cycles) > 1 and len(twin.ranks) < twin.world_size:
        missing = list(islice((number for number in range(twin.world_size) if number not in holders), 9))
        listed = ", ".join(map(str, missing[:8])) + ", …" * (len(missing) > 8)
        twin = replace(
            twin,
            notes=(
                *twin.notes,
                f"The job had {twin.world_size} ranks, and there is no file for rank {listed}.",
            ),
        )
    return twin


def files_under(folder: Path) -> Iterator[Path]:
    """In the order of their names, leaving out what is hidden."""
    count = 0
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        count += len(names) + len(folders)
        if count > MAX_FILES or len(Path(root).parts) - len(folder.parts) > MAX_FOLDER_DEPTH:
            raise TorchtwinError(
                f"the folder {folder} is past the limit of {MAX_FILES:,} files, {MAX_FOLDER_DEPTH} folders "
                "deep. Name a folder inside it."
            )
        paths = (Path(root, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _inputs_in(folder: Path, salvage: bool, notes: list[str]) -> list[Input]:
    known, others = list[Input](), list[tuple[str, str]]()
    for path in files_under(folder):
        if format_of(file := InputFile(path, salvage=salvage)):
            known.append(identify(file))
        else:
            problem = "in no known format" if file.head else "empty"
            others.append((file.pattern, f"{file} is {problem}, and was left out."))
    if not known:
        raise TorchtwinError(
            f"the folder {folder} holds no twin or trace. Name the folder that the profiler wrote to."
        )
    patterns = {entry.file.pattern for entry in known}
    notes += [note for pattern, note in others if pattern in patterns]
    return known


def _refuse_strangers(inputs: list[Input]) -> None:
    recorded = [entry for entry in inputs if entry.format is EXECUTION_TRACE]
    profiled = [entry for entry in inputs if entry.format is PROFILER_TRACE and entry.partner is None]
    if recorded and profiled:
        raise TorchtwinError(
            f"{recorded[0].file} is from process {recorded[0].process} and {profiled[0].file} from process "
            f"{profiled[0].process}, so they are not of the same run. {_ONE_RUN}"
        )


def _read(entry: Input, later: list[Input], rank: int | None, world_size: int) -> Twin:
    with without_collector(), blamed_on(" or ".join(map(str, entry.files))):
        content = entry.format.read(entry.file)
        if isinstance(content, Trace):
            if later:
                content.extend(profiler_trace.read(cycle.file) for cycle in later)
            if entry.partner is not None:
                content = link(execution_trace.read(entry.partner), content)
            content = assemble(content, rank, world_size)
        else:
            # An earlier release stored secrets. A trace's steps are built on demand, and redacted on the way out.
            content = redacted(content)
    notes = [note for each in (entry, *later) for file in each.files for note in file.notes]
    return replace(content, notes=(*notes, *content.notes))
