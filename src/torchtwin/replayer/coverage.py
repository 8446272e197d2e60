"""How much of a recorded step a replay covers, and how its operators' times compare."""

from collections import Counter, defaultdict

import numpy as np

from torchtwin.replayer.probes.alignment import align, operators_among
from torchtwin.replayer.probes.overheads import USUAL_EVENT_COST, event_units
from torchtwin.replayer.runtime import host
from torchtwin.replayer.script import Script
from torchtwin.results.replay import OperatorTime, OpNote
from torchtwin.torch_private.profiler import Events
from torchtwin.twin import NONE, KernelKind, Program, Step

_UNSEEN = "the profiler saw it, but no recorded operator stands for it"


def time_coverage(step: Step, script: Script) -> tuple[float | None, float | None]:
    """Of all profiled time, and of the time that is not communication."""
    times = step.op_times_us()
    if times is None:
        return None, None
    program, kernels = step.program, step.kernels
    replayed = np.zeros(len(program), bool)
    replayed[list(script.replayed)] = True
    communicates = np.array([call.name.startswith("c10d::") for call in program.calls], bool)
    computes = ~communicates[program.table.column("call")]
    unseen = sum(work.time_us for work in step.unseen_work())
    unseen_transfers = kernels.duration_us[
        (kernels.op == NONE) & (kernels.kind == KernelKind.COMMUNICATION)
    ].sum()
    return (
        _share(times[replayed].sum(), times[~replayed].sum() + unseen),
        _share(
            times[replayed & computes].sum(), times[~replayed & computes].sum() + unseen - unseen_transfers
        ),
    )


def notes(step: Step, script: Script) -> tuple[list[OpNote], list[OpNote]]:
    """What is left out, and what is substituted."""
    costliest = sorted(step.unseen_work(), key=lambda work: -work.time_us)
    unseen = [OpNote(work.name, work.count, _UNSEEN) for work in costliest]
    return _counted(step.program, script.skipped) + unseen, _counted(step.program, script.substituted)


def operator_times(step: Step, script: Script, events: Events) -> list[OperatorTime]:
    recorded = step.op_times_us()
    if recorded is None:
        return []
    ops = [(index, name) for index, name in script.replayed.items() if index not in script.substituted]
    seen = sorted(operators_among(events.roots), key=lambda event: event.start_us)
    overhead_us = event_units() * host.unit_us() * USUAL_EVENT_COST
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
    for i, j in align([name for _, name in ops], [event.name for event in seen]):
        (index, name), event = ops[i], seen[j]
        if events.device:
            time_us = sum(kernel.duration_us for kernel in event.all_kernels())
        else:
            time_us = max(event.end_us - event.start_us - overhead_us * (event.descendants() + 0.5), 0)
        total = totals[name]
        total[:] = total[0] + 1, total[1] + recorded[index] / 1000, total[2] + time_us / 1000
    rows = [OperatorTime(name, int(n), float(before), after) for name, (n, before, after) in totals.items()]
    return sorted(rows, key=lambda row: -abs(row.replayed_ms - row.recorded_ms))


def _counted(program: Program, reasons: dict[int, str]) -> list[OpNote]:
    calls = program.table.column("call")
    counts = Counter((program.calls[calls[index]].name, reason) for index, reason in reasons.items())
    return [OpNote(name, count, reason) for (name, reason), count in counts.most_common()]


def _share(covered: float, missed: float) -> float | None:
    return float(covered / (covered + max(missed, 0))) if covered + missed > 0 else None
