"""Finding the traces under a folder, and which execution trace goes with which profiler trace."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.files.ledger import note_input
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.inputs import files_under
from torchtwin.formats.pairing import Input, identify, pair
from torchtwin.selection.suite import is_suite

_TRACE_SUFFIXES = (".json", ".gz", ".et", ".twin")


def find_inputs(folder: Path, *, salvage: bool) -> tuple[list[Input], dict[Path, str]]:
    """The inputs, and what is wrong with each file that is named like a trace and is none."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise TorchtwinError(f"{folder} {problem}. Name the folder that holds the fleet's traces.")
    inputs: list[Input] = []
    problems = {}
    holds_suite = cache(is_suite)
    for path in files_under(folder):
        # A suite that an earlier run wrote inside the fleet would count its jobs twice.
        if path.parent != folder and holds_suite(path.parent):
            continue
        progress.report("finding traces", len(inputs))
        try:
            inputs.append(identify(InputFile(path, salvage=salvage)))
        except TorchtwinError as error:
            if path.suffix.lower() in _TRACE_SUFFIXES:
                note_input(path)
                problems[path] = str(error)
    # Process ids repeat across a fleet, so partners are sought nearby: in one folder, then in sibling folders.
    inputs = _paired_within(inputs, lambda path: path.parent)
    inputs = _paired_within(inputs, lambda path: path.parent.parent)
    return sorted(inputs, key=lambda entry: entry.file.path), problems


def _paired_within(inputs: list[Input], neighbourhood: Callable[[Path], Path]) -> list[Input]:
    nearby = defaultdict(list)
    for entry in inputs:
        nearby[neighbourhood(entry.file.path)].append(entry)
    return [entry for entries in nearby.values() for entry in pair(entries)]
