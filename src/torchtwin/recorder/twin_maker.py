"""Joining what a session found into a twin, with a note of anything that makes it less than typical."""

import math
import time
from dataclasses import dataclass, field
from statistics import median

from torchtwin.errors import Notice
from torchtwin.recorder.assembly import Assembly
from torchtwin.recorder.autocast import autocast_of
from torchtwin.recorder.environment import describe_environment
from torchtwin.recorder.host_times import Slowdown, host_times, unprofiled_times
from torchtwin.recorder.loading import loading_of, periodic_stalls
from torchtwin.recorder.observations import Observation, StepMode
from torchtwin.recorder.profiled import ProfiledStep, measure
from torchtwin.recorder.tape import Tape
from torchtwin.recorder.unprofiled import UnprofiledAssembly
from torchtwin.replayer.probes.overheads import Overheads, measure_overheads
from torchtwin.torch_private import profiler
from torchtwin.twin import NO_KERNELS, Group, Rank, Step, Twin
from torchtwin.twin.page_faults import PAGE_BYTES
from torchtwin.twin.timings import trimmed_mean

_GOOD_MATCH = 0.9


@dataclass
class Findings:
    observations: list[Observation] = field(default_factory=list)
    tapes: list[Tape] = field(default_factory=list)
    """One for each recorded step, and then that of the step after them, which may be cut short."""
    groups: tuple[Group, ...] = ()
    script_has_profiler: bool = False
    script_was_profiling: bool = False
    rank: int = 0
    world_size: int = 1
    gpu: int | None = None
    timed_under_cupti: bool = False
    is_too_long_to_profile: bool = False

    def of(self, *modes: StepMode) -> list[Observation]:
        return [each for each in self.observations if each.mode in modes]

    def forget_times_before(self, steady: list[Observation]) -> None:
        """An early profile stays until there is a later one."""
        self.observations = [
            each for each in self.observations if each.mode not in (StepMode.TIME, StepMode.WATCH)
        ]
        for each in steady:
            each.mode = StepMode.TIME
        self.observations += steady

    def plain(self) -> list[Observation]:
        """On a GPU, those that come after the profile are slowed by it."""
        timed = self.of(StepMode.TIME)
        return timed + self.of(StepMode.WATCH) if timed and self.gpu is None else timed

    def profiled(self) -> list[Observation]:
        first = min((each.step.completed for each in self.of(StepMode.TIME)), default=0)
        return [each for each in self.of(StepMode.PROFILE) if each.step.completed > first] or self.of(
            StepMode.PROFILE
        )

    def shapes_vary(self) -> bool:
        whole = [
            tape
            for tape, each in zip(self.tapes, self.of(StepMode.RECORD, StepMode.FOLLOW), strict=False)
            if each.step.typical
        ]
        inputs = {
            each.step.shapes
            for each in self.of(StepMode.RECORD, StepMode.TIME, StepMode.PROFILE)
            if each.step.shapes
        }
        return len(inputs) > 1 or not all(_have_one_form(whole[0], tape) for tape in whole[1:])


def _have_one_form(first: Tape, second: Tape) -> bool:
    return len(first.entries) == len(second.entries) + second.skimmed and all(
        one.call is other.call
        or [each.shape for each in one.call.input_tensors]
        == [each.shape for each in other.call.input_tensors]
        for one, other in zip(first.entries, second.entries, strict=False)
    )


def make_twin(findings: Findings) -> Twin:
    profiled_unit_us = median(each.host_unit_us for each in findings.profiled() or findings.observations)
    is_alone_on_a_cpu = findings.gpu is None and findings.world_size == 1
    unit_us = _unit_us(findings.plain()) if is_alone_on_a_cpu and findings.plain() else profiled_unit_us
    overheads = measure_overheads(
        profiled_unit_us, can_profile=bool(findings.of(StepMode.PROFILE)) and not profiler.is_running()
    )
    slowness = unit_us / profiled_unit_us
    notes: list[Notice] = []
    steps = tuple(
        _make_step(tape, recorded, findings, overheads, slowness, notes)
        for tape, recorded in zip(findings.tapes, findings.of(StepMode.RECORD), strict=False)
    )
    notes += _notes_on_the_run(findings, steps)
    environment = describe_environment(unit_us, findings.gpu)
    ranks = (Rank(findings.rank, steps, findings.groups),)
    return Twin(ranks, "capture", findings.world_size, environment, notes=tuple(dict.fromkeys(notes)))


def _unit_us(plain: list[Observation]) -> float:
    """In a step of median length. The host's speed is sampled for a moment, so only its mean matches the steps'."""
    times = [each.step_ms for each in plain]
    return trimmed_mean(each.host_unit_us for each in plain) * median(times) / trimmed_mean(times)


def _make_step(
    tape: Tape,
    recorded: Observation,
    findings: Findings,
    overheads: Overheads,
    slowness: float,
    notes: list[Notice],
) -> Step:
    plain, plain_alike = _most_alike(findings.plain(), recorded)
    profiled, profiled_alike = _most_alike(findings.profiled(), recorded)
    if not plain:
        plain, plain_alike = _most_alike(findings.of(StepMode.WARM_UP)[-1:], recorded)
        timed_by = "comes from one warm-up step" if plain else "is unknown"
        notes.append(
            Notice(
                "step-not-timed",
                f"The script ended before a plain step could be timed, so the step time {timed_by}.",
            )
        )
    elif not plain_alike:
        notes.append(
            Notice(
                "other-shapes-timed",
                "No timed step had the recorded step's input shapes, so the step time is that of others.",
            )
        )
    spans = [ProfiledStep(each.events, each.start_us, each.end_us) for each in profiled if each.events]
    measurements = sorted(
        (measure(tape.entries, span) for span in spans), key=lambda each: -each.matched_share
    )
    best = measurements[0] if measurements else None
    if best and best.matched_share < _GOOD_MATCH:
        notes.append(
            Notice(
                "untypical-step",
                f"Only {best.matched_share:.0%} of the recorded operators match a profiled step. The recorded step "
                "may not be typical (an evaluation, a new epoch): try another --skip.",
            )
        )
    measurements = [each for each in measurements if best and each.matched_share > best.matched_share - 0.02]

    step_ms = median(each.step_ms for each in plain) if plain else None
    slowdown = None
    if step_ms is not None and best and plain_alike == profiled_alike and not len(best.kernels):
        slowdown = _slowdown(plain, profiled)
    watched = [each.intake for each in findings.of(StepMode.TIME, StepMode.PROFILE, StepMode.WATCH)]
    stalls = periodic_stalls(watched) if findings.gpu is None and tape.entries else ()
    assembly = UnprofiledAssembly(tape) if findings.is_too_long_to_profile else Assembly(tape, best)
    released = assembly.released_bytes() * (0 if best and len(best.kernels) else 1)
    if findings.is_too_long_to_profile and step_ms is not None:
        times = unprofiled_times(tape, step_ms, _unit_us(plain))
    else:
        times = host_times(
            tape.entries,
            measurements,
            released,
            overheads,
            slowdown=slowdown,
            same_shapes=profiled_alike,
            step_ms=step_ms if plain_alike else None,
            slowness=slowness,
            fresh_bytes=median(each.page_faults for each in profiled) * PAGE_BYTES if profiled else 0,
        )
    return Step(
        assembly.program(),
        step_ms,
        times,
        best.kernels if best else NO_KERNELS,
        tuple(min(measurements, key=lambda each: len(each.unseen)).unseen if best else ()),
        max((each.peak_memory_bytes for each in plain if each.peak_memory_bytes), default=None),
        round(trimmed_mean(each.page_faults for each in plain)) if plain else None,
        time.time() * 1e6 - profiler.now_us() + (spans[0].start_us if spans else recorded.start_us),
        autocast=autocast_of(tape),
        loading=loading_of([each.intake for each in plain], [each.intake for each in profiled], stalls),
    )


def _slowdown(plain: list[Observation], profiled: list[Observation]) -> Slowdown:
    """How much the profiler lengthened a step, judged by plain steps at which the host was about as fast."""
    changes = []
    for step in profiled:
        nearest = sorted(plain, key=lambda each: abs(each.host_unit_us - step.host_unit_us))
        # Only in a host-bound step does the result matter, and such a step follows the host's speed.
        alike = nearest[: len(plain) // 2 + 1]
        changes.append(
            step.step_ms - median(each.step_ms / each.host_unit_us for each in alike) * step.host_unit_us
        )
    scatter_ms = 1.5 * median(abs(change - median(changes)) for change in changes)
    # The two kinds of step run at different times, so a drift of a few percent never averages out.
    error_ms = math.hypot(scatter_ms / math.sqrt(len(changes)), 0.03 * plain[0].step_ms)
    return Slowdown(median(changes) * 1000, error_ms * 1000)


def _most_alike(candidates: list[Observation], recorded: Observation) -> tuple[list[Observation], bool]:
    """Those with the recorded step's input shapes if there are any, and whether there were."""
    alike = [
        each for each in candidates if each.step.shapes == recorded.step.shapes or not recorded.step.shapes
    ]
    return alike or candidates, bool(alike)


def _notes_on_the_run(findings: Findings, steps: tuple[Step, ...]) -> list[Notice]:
    notes = []
    if findings.shapes_vary():
        advice = "Replay takes a typical one, or --step N." if len(steps) > 1 else "--steps N records more."
        notes.append(Notice("shapes-vary", f"Shapes vary from step to step. {advice}"))
    if any(step.program.was_left_eager for step in steps):
        notes.append(
            Notice(
                "recorded-eagerly",
                "The job was recorded and timed without torch.compile, so that its CUDA autocast can be priced. "
                "`capture --fake` records it compiled, and `replay --compile` compiles its operators.",
            )
        )
    if findings.is_too_long_to_profile:
        text = "The step has too many operators to profile, so their times are the recorder's own, and rough."
        notes.append(Notice("not-profiled", text))
    elif not findings.of(StepMode.PROFILE):
        cause = (
            "runs its own profiler" if findings.script_has_profiler else "ended before a step was profiled"
        )
        notes.append(
            Notice(
                "not-profiled", f"The script {cause}, so operator times are rough and host time is unknown."
            )
        )
    if findings.script_was_profiling:
        notes.append(
            Notice(
                "profiler-overhead",
                "The script's own profiler was running during timed steps, which slows them.",
            )
        )
    return notes
