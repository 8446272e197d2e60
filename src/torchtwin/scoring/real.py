"""Running a strategy for real, under torchrun."""

import os
import sys
import time
from dataclasses import replace
from itertools import compress

from torchtwin.agent import DEFAULT_SKIP
from torchtwin.agent.job import Job
from torchtwin.agent.script import Script
from torchtwin.errors import Notice, ScriptError
from torchtwin.scoring import formulas
from torchtwin.scoring.gate import curve_of
from torchtwin.scoring.protocol import Phases, RankReport
from torchtwin.scoring.runs import Outcome, Run
from torchtwin.scoring.suite import Suite
from torchtwin.scoring.work import time_shares, work_of
from torchtwin.twin import Twin, file, join_ranks

_STANDARD_ERROR = 2
_NOTABLE_CORES = 0.25


def run_for_real(script: Script, run: Run, suite: Suite) -> tuple[Outcome, Twin | None]:
    record = run.timed and not run.repeat
    phases = Phases(suite.gate_steps, 0, suite.steps if run.timed else 0, record)
    reports = _observe(script, run, phases, suite.timeout_s)
    times = formulas.slowest_rank_ms(report.step_ms for report in reports)
    typical = map(all, zip(*(report.typical for report in reports), strict=False))
    outcome = Outcome(
        step_ms=list(compress(times, typical)) or times,
        curve=curve_of([report.checked for report in reports]),
    )
    if not (outcome.step_ms if run.timed else reports[0].checked) and (census := reports[0].census):
        raise ScriptError(census.shortage(phases.checked + 1, skip_is="gate_steps"))
    others = reports[0].busy_cores - sum(report.own_cores for report in reports)
    if run.timed and others > max((os.cpu_count() or 1) - run.ranks, 0) + _NOTABLE_CORES:
        outcome.notes.append(
            Notice(
                "busy-machine", "other programs were competing for the cores, so the times are unreliable."
            )
        )
    if not record:
        return outcome, None
    if len(times) < suite.steps:
        outcome.notes.append(
            Notice(
                "stopped-early", f"the script ended after {len(times)} of the {suite.steps} steps to time."
            )
        )
    if reason := next((report.energy_reason for report in reports if report.energy_j is None), None):
        outcome.notes.append(Notice("power-unmeasured", f"there is no energy figure: {reason}."))
    else:
        outcome.energy_j = sum(report.energy_j or 0 for report in reports)
    twin = _twin_of(reports)
    if twin is None or time_shares(twin)[0] is None:
        # The script ended too soon, so it is started again for the recording alone.
        phases = Phases(0, DEFAULT_SKIP, 0, True)
        twin = _twin_of(_observe(script, run, phases, suite.timeout_s))
    if twin is None:
        outcome.notes.append(
            Notice(
                "not-recorded", "no step could be recorded, so FLOPs, memory and communication are unknown."
            )
        )
        return outcome, None
    outcome.work, outcome.fits = work_of(twin), True
    outcome.exposed_share, outcome.load_balance = time_shares(twin)
    if outcome.exposed_share is None:
        outcome.notes.append(
            Notice(
                "not-profiled",
                "no step could be profiled, so exposed communication and load balance are unknown.",
            )
        )
    outcome.device = twin.environment.device_name or twin.environment.cpu
    return outcome, twin


def _twin_of(reports: list[RankReport]) -> Twin | None:
    twins = [file.decode(report.twin, "the recording") for report in reports if report.twin]
    return replace(join_ranks(twins), notes=()) if len(twins) == len(reports) else None


def _observe(script: Script, run: Run, phases: Phases, timeout_s: float) -> list[RankReport]:
    words = script.words
    if run.distributed:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        words = [*launcher, f"--nproc-per-node={run.ranks}", "--no-python", *words]
    reports: dict[int, RankReport] = {}
    deadline, plugin = time.monotonic() + timeout_s, "torchtwin.scoring.plugin:RankObserver"
    with Job(
        replace(script, words=words, skip=1), plugin, phases, streams=(None, _STANDARD_ERROR, None)
    ) as job:
        try:
            while len(reports) < run.ranks and (message := job.receive(deadline - time.monotonic())):
                reports[message.sender] = message.read(RankReport)
        except TimeoutError:
            cause = (
                f" A rank raised {_exception(job)}"
                if job.tracebacks
                else " If it is only slow, raise timeout."
            )
            raise ScriptError(f"it was stopped after {timeout_s:g} s.{cause}") from None
        if len(reports) < run.ranks:
            job.script = replace(job.script, words=list(run.words))  # as the user wrote it
            _explain(job, len(reports), run.ranks)
    if job.was_slowed:
        return _observe(script, run, phases, timeout_s)
    ordered = sorted(reports.values(), key=lambda report: report.rank)
    if (size := ordered[0].world_size) != run.ranks and ordered[0].checked:
        raise ScriptError(
            f"it ran in a process group of {size}, not of {run.ranks}. A strategy must join the ranks that torchrun "
            "starts, with torch.distributed.init_process_group, and start none of its own."
        )
    return ordered


def _explain(job: Job, reported: int, ranks: int) -> None:
    try:
        job.check()
    except ScriptError as error:
        raise ScriptError(f"{error} It raised {_exception(job)}" if job.tracebacks else str(error)) from None
    raise ScriptError(
        f"{job.script} took steps on {reported} of its {ranks} ranks. Each must run a training loop."
    )


def _exception(job: Job) -> str:
    return job.tracebacks[0].splitlines()[-1][:500]
