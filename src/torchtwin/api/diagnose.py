"""`diagnose`: what slows a step, and where in the source?"""

import gc
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from torchtwin import progress
from torchtwin.diagnosis.patch import with_diff
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.suspects import costliest_first, find_suspects
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.launch import DEFAULT_SKIP
from torchtwin.launch.job import Command, command_words
from torchtwin.results.diagnose import DiagnoseResult, Finding

Paths = PathLike | Sequence[PathLike]

_LARGEST_PROJECT = 200
"""Files that are read together. More are read a folder at a time, to bound the memory."""
_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")


def diagnose(
    inputs: Paths = (),
    *,
    command: Command | None = None,
    against: Paths | None = None,
    fail_over: float | None = None,
    target: str | None = None,
    skip: int | None = None,
    step_on: str | None = None,
    salvage: bool = False,
) -> DiagnoseResult:
    """Find slow patterns in a running `command`, or in `inputs`: Python files, or the traces of one run.

    `against` is another run's traces, to compare line by line. `fail_over` is the most milliseconds that a
    finding may cost. `target` is the GPU on which transfers are priced.
    """
    paths = _paths(inputs)
    if bool(paths) == bool(command):
        raise TorchtwinError(
            "give either files or a command, as in `torchtwin diagnose train.py` "
            "or `torchtwin diagnose -- python train.py`."
        )
    if fail_over is not None and not 0 <= fail_over < math.inf:
        raise TorchtwinError(f"the limit must be 0 or more milliseconds, not {fail_over}.")
    sources = {path: list(_python_files(path)) for path in paths}
    traces = [path for path, files in sources.items() if not files or _holds_traces(path)]
    if against is not None and not traces:
        raise TorchtwinError("--against compares two traces or twins. Make them with `torchtwin capture`.")
    if traces and len(traces) < len(paths):
        raise TorchtwinError(
            f"{traces[0]} is not Python, though other inputs are. Give sources or traces, not both."
        )
    if command:
        result = _of_command(command, target, skip, step_on)
    else:
        result = _of_traces(traces, against, salvage) if traces else _of_sources(sources)
    result.fail_over_ms = fail_over
    return result


def _of_command(
    command: Command, target: str | None, skip: int | None, step_on: str | None
) -> DiagnoseResult:
    from torchtwin.diagnosis.survey import survey
    from torchtwin.diagnosis.trial import Script

    found = survey(Script(command_words(command), DEFAULT_SKIP if skip is None else skip, step_on), target)
    return DiagnoseResult(
        findings=list(map(with_diff, found.suspects)),
        step_ms=found.step_ms,
        breakdown=found.breakdown,
        device=found.device,
        files=found.files,
        warnings=found.warnings,
    )


def _of_traces(paths: list[Path], against: Paths | None, salvage: bool) -> DiagnoseResult:
    from torchtwin.diagnosis import traces
    from torchtwin.formats.inputs import read_inputs

    twin = read_inputs(paths, salvage=salvage)
    step, warnings = twin.ranks[0].typical_step, list(twin.notes)
    findings, breakdown, device = traces.examine(step, twin.environment.device_name)
    if len(twin.ranks) > 1:
        warnings.append(
            f"This is the step of rank {twin.ranks[0].rank}. Give one rank's files to see another's."
        )
    if not step.program.sources:
        warnings.append(
            "The input has no Python stacks, so there are no lines. Profile with with_stack=True."
        )
    if step.host is None:
        warnings.append("The input has no timings, so costs are unknown.")
    result = DiagnoseResult(
        findings=findings, step_ms=step.step_ms, breakdown=breakdown, device=device, warnings=warnings
    )
    if against is not None:
        other = read_inputs(against, salvage=salvage)
        theirs = other.ranks[0].typical_step
        # The question is what got slower on the GPU, whichever run is named first.
        result.lines = traces.compare_lines(
            *((theirs, step) if len(theirs.kernels) and not len(step.kernels) else (step, theirs))
        )
        if len(theirs.kernels) and not len(step.kernels):
            warnings.append("The GPU's run was given with --against. The lines show it first all the same.")
        warnings += other.notes
    return result


def _of_sources(sources: dict[Path, list[Path]]) -> DiagnoseResult:
    files = sorted(
        {file.resolve() for listed in sources.values() for file in listed},
        key=lambda path: (path.parent, path),
    )
    groups = (
        [files]
        if len(files) <= _LARGEST_PROJECT
        else [list(group) for _, group in groupby(files, lambda path: path.parent)]
    )
    findings: list[Finding] = []
    problems: list[TorchtwinError] = []
    for number, group in enumerate(groups):
        progress.report("reading folders", number, len(groups))
        with _without_collections():
            findings += _findings_in(group, problems)
    if len(problems) == len(files):
        raise problems[0]
    return DiagnoseResult(
        findings=findings,
        files=len(files) - len(problems),
        warnings=[f"Left out: {each}" for each in problems],
    )


def _findings_in(paths: list[Path], problems: list[TorchtwinError]) -> list[Finding]:
    readable = []
    for path in paths:
        try:
            readable.append(SourceFile(path))
        except TorchtwinError as error:
            problems.append(error)
    return list(map(with_diff, costliest_first(find_suspects(Facts(Project(readable))))))


@contextmanager
def _without_collections() -> Iterator[None]:
    """The collector would walk every tree again and again while they grow."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _paths(inputs: Paths) -> list[Path]:
    return [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def _python_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield from [path] if path.suffix.lower() == ".py" else []
        return
    for folder, inner, names in os.walk(path):
        inner[:] = [
            name
            for name in inner
            if name[0] != "." and name not in _NOT_SOURCE and not Path(folder, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _holds_traces(folder: Path) -> bool:
    """Whether a folder of traces merely has a script beside them."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sum(name.endswith(".py") for name in names) == 1 and any(".trace.json" in name for name in names)
