"""Findings that start from the time: what is large in a step, and no rule has explained."""

from collections.abc import Callable, Iterator
from pathlib import Path

from torchtwin.agent.sources import is_installed
from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.protocol import BACKWARD, LOADER, MODULE, OPTIMIZER, Frame, Line, Profile
from torchtwin.diagnosis.rules import Match, Rule, all_rules
from torchtwin.diagnosis.rules.slow_loader import LEAST_SHARE
from torchtwin.diagnosis.source.files import SourceFile

Files = Callable[[Path], SourceFile | None]

WAIT = Rule(
    "host-wait",
    "Make what it waits for quicker, or start it earlier: more producers, a deeper queue, or a thread of its own.",
    lambda _: (),
    order=100,
)
PYTHON = Rule(
    "slow-python",
    "Vectorise it, do it once and keep the result, or move it off the step's thread.",
    lambda _: (),
    101,
)
_LEAST_SHARE, _LEAST_MS = 0.15, 1.0
_MOSTLY_OPERATORS = 0.25
"""Beyond this share of a line, the rest is the cost of calling them."""


def at_line(rule: Rule, line: Line, evidence: str, files: Files) -> Candidate | None:
    file = files(Path(line[0]))
    code = file and file.code_at(line[1])
    return (
        Candidate(rule, Match(code, evidence), is_installed=is_installed(file.path))
        if file and code
        else None
    )


def unexplained(profile: Profile, left_ms: list[float], step_ms: float, files: Files) -> Iterator[Candidate]:
    """`left_ms` is what no rule has claimed of each frame. The deepest line that holds enough of it is blamed."""
    frames, least_ms = profile.frames, max(_LEAST_SHARE * step_ms, _LEAST_MS)
    loaders: list[int | None] = []
    for at, frame in enumerate(frames):
        under = at if frames[frame.parent].file == LOADER and frame.file != LOADER and at else None
        loaders.append(loaders[frame.parent] if at and loaders[frame.parent] is not None else under)
    totals: dict[tuple[Rule, Line], float] = {}
    loading: dict[Line, list[int]] = {}
    carried = {rule: [0.0] * len(frames) for rule in (WAIT, PYTHON)}
    for at in reversed(range(1, len(frames))):
        frame = frames[at]
        if (loader := loaders[at]) is not None:
            loading.setdefault((frames[loader].file, frames[loader].line), []).append(at)
            continue
        waited = min(frame.waited_share, 1 - frame.operators_share)
        python = 1 - frame.operators_share - waited if frame.operators_share < _MOSTLY_OPERATORS else 0
        # A module's or an optimizer's many small lines are the framework's cost, and no one line's.
        for rule, share in (
            () if frame.file in (MODULE, BACKWARD, OPTIMIZER) else ((WAIT, waited), (PYTHON, python))
        ):
            time_ms = carried[rule][at] * (not frame.is_outer) + left_ms[at] * share
            if time_ms >= least_ms and frame.file != LOADER:
                key = rule, (frame.file, frame.line)
                totals[key] = totals.get(key, 0) + time_ms
            else:
                carried[rule][frame.parent] += time_ms
    workers = {}
    for made_at, places in loading.items():
        line = _users_line(frames, places, left_ms) or made_at if is_installed(Path(made_at[0])) else made_at
        totals[all_rules()["slow-loader"], line] = sum(left_ms[at] for at in places)
        workers[line] = profile.workers.get("{}:{}".format(*made_at), 0)
    idle_ms = max(step_ms - profile.kernels_ms, 0)
    for (rule, line), time_ms in totals.items():
        found = at_line(rule, line, _evidence(rule, workers.get(line, 0)), files)
        if found and min(time_ms, idle_ms) >= LEAST_SHARE * step_ms:  # What a busy GPU hides costs nothing.
            found.host_ms = min(time_ms, idle_ms)
            yield found


def _users_line(frames: list[Frame], places: list[int], left_ms: list[float]) -> Line | None:
    """The slowest of the user's own lines among these, with what it calls."""
    totals = dict.fromkeys(places, 0.0)
    for at in places:  # Callees come first.
        totals[at] += left_ms[at]
        if frames[at].parent in totals:
            totals[frames[at].parent] += totals[at]
    own = [at for at in places if frames[at].file[0] != "<" and not is_installed(Path(frames[at].file))]
    slowest = max(own, key=totals.__getitem__, default=None)
    return None if slowest is None else (frames[slowest].file, frames[slowest].line)


def _evidence(rule: Rule, workers: int) -> str:
    if rule is WAIT:
        return "the step's thread is blocked here: on a queue, a lock, a file, the network or a sleep"
    if rule is PYTHON:
        return "this line, with what it calls, keeps the step's thread busy outside PyTorch's operators"
    if workers:
        return f"the step waits for the loader's workers, of which there {'is 1' if workers == 1 else f'are {workers}'}"
    return "the loader prepares every batch on the training thread, which waits for it"
