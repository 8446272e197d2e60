"""`diagnose`: what slows a step, and where in the source?"""

import math
from collections.abc import Sequence
from pathlib import Path

from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import says_if_busy
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.diagnosis import folders
from torchtwin.diagnosis.patch import with_diff
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.files.ledger import note_input
from torchtwin.results import DiagnoseResult

Paths = PathLike | Sequence[PathLike]


@protects_inputs
def diagnose(
    inputs: Paths = (),
    *,
    command: Command | None = None,
    against: Paths | None = None,
    fail_over: float | None = None,
    target: PathLike | None = None,
    rank: int | None = None,
    skip: int | None = None,
    step_on: str | None = None,
    salvage: bool = False,
    allow_writes: AllowWrites = (),
) -> DiagnoseResult:
    """Find slow patterns in a running `command`, or in `inputs`: Python files, or the traces of one run.

    Python files that are given beside traces supply the code of their lines. `against` is another run's
    traces, to compare line by line. `fail_over` is the most milliseconds that a finding may cost. `target` is
    the GPU on which a command's transfers are priced. `rank` picks one of the traces' ranks.
    """
    paths: list[Path] = list(map(Path, listed(inputs)))
    if bool(paths) == bool(command):
        raise TorchtwinError(
            "give either files or a command, as in `torchtwin diagnose train.py` "
            "or `torchtwin diagnose -- python train.py`."
        )
    if fail_over is not None and not 0 <= fail_over < math.inf:
        raise TorchtwinError(f"the limit must be 0 or more milliseconds, not {fail_over}.")
    at_least(0, skip=skip, rank=rank)
    found = {path: folders.python_files(path) for path in paths}
    sources = [file for files in found.values() for file in files]
    for file in sources:  # Beside a twin, only those that it quotes are read.
        note_input(file)
    traces = [path for path, files in found.items() if not files or _holds_traces(path)]
    _refuse_unless(bool(traces), "twins and traces", against=against, rank=rank)
    _refuse_unless(
        bool(command),
        "a command after --",
        target=target,
        skip=skip,
        step_on=step_on,
        allow_writes=allow_writes or None,
    )
    if command:
        result = _of_command(Script.of(command, skip, step_on, allow_writes), target)
    elif traces:
        result = _of_traces(traces, against, sources, rank, salvage)
    else:
        result = folders.examine(sources)
    result.fail_over_ms = fail_over
    return result


@says_if_busy
def _of_command(script: Script, target: PathLike | None) -> DiagnoseResult:
    from torchtwin.diagnosis.survey import survey

    found = survey(script, target)
    result = DiagnoseResult(
        findings=list(map(with_diff, found.candidates)),
        step_ms=found.step_ms,
        provenance="measured",
        breakdown=found.breakdown,
        gpu_view=found.gpu_view,
        files_read=found.files_read,
        warnings=found.warnings,
    )
    return with_history(result, script.history)


def _of_traces(
    paths: list[Path], against: Paths | None, sources: list[Path], rank: int | None, salvage: bool
) -> DiagnoseResult:
    from torchtwin.diagnosis.traces.changes import line_changes
    from torchtwin.diagnosis.traces.findings import examine
    from torchtwin.diagnosis.traces.quotes import Quotes
    from torchtwin.formats.inputs import read_inputs

    twin, quotes = read_inputs(paths, salvage=salvage), Quotes(sources)
    chosen = twin.rank(rank)
    step = chosen.typical_step
    result = examine(twin, step, quotes)
    warnings = result.warnings = list(twin.notes)
    if len(twin.ranks) > 1 and rank is None:
        warnings.append(
            Notice("one-of-several-ranks", f"This is the step of rank {chosen.rank}. --rank shows another's.")
        )
    if not step.program.sources:
        warnings.append(
            Notice(
                "no-stacks",
                "The input has no Python stacks, so there are no lines. Profile with with_stack=True.",
            )
        )
    elif not sources and (result.findings or against):
        warnings.append(
            Notice("no-source", "To see the code of these lines, give your Python files or their folder too.")
        )
    if step.host is None:
        warnings.append(Notice("no-timings", "The input has no timings, so costs are unknown."))
    if against is not None:
        other = read_inputs(against, salvage=salvage)
        theirs = other.rank(rank if len(other.ranks) > 1 else None).typical_step
        # The question is what got slower on the GPU, whichever run is named first.
        if len(theirs.kernels) and not len(step.kernels):
            step, theirs = theirs, step
            warnings.append(
                Notice(
                    "runs-swapped",
                    "The GPU's run was given with --against. The lines show it first all the same.",
                )
            )
        result.line_changes = line_changes(step, theirs, quotes)
        warnings += other.notes
    return result


def _refuse_unless(applies: bool, what: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and not applies:
            raise TorchtwinError(f"--{name.replace('_', '-')} is for {what}. Leave it out.")


def _holds_traces(folder: Path) -> bool:
    """Whether a folder of traces merely has a script beside them."""
    names = [path.name for path in folder.glob("*")] if folder.is_dir() else []
    return sum(name.endswith(".py") for name in names) == 1 and any(".trace.json" in name for name in names)
