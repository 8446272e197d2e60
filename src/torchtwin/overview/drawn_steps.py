"""Recorded and predicted steps in one form, so that a page draws them alike."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from torchtwin.estimator.arithmetic import flops_by_precision, peak_flops
from torchtwin.estimator.cluster.job import Simulated
from torchtwin.estimator.cluster.predicted import predicted_twin
from torchtwin.estimator.cluster.script import Script
from torchtwin.estimator.kernels.lowering import MissingPrecisionError
from torchtwin.estimator.memory import live_bytes
from torchtwin.estimator.on_gpu import price_step
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.estimator.workload import tf32_of, workload_of
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu, Target
from torchtwin.overview.shares import shares_of
from torchtwin.results.exhibit import Exhibit, RankStep, Roof
from torchtwin.twin.columns import Ints
from torchtwin.twin.model import Rank, Step, Twin
from torchtwin.twin.program import NONE
from torchtwin.twin.timings import KernelKind, Kernels

_MOST_RANKS = 32
_MOST_OPS = 3_000_000
_NOTABLE_SHARE = 0.01


def recorded(twin: Twin, rank_number: int | None, step_number: int | None) -> Exhibit:
    shown = twin.rank(rank_number)
    index = shown.typical_index if step_number is None else step_number - 1
    alike: dict[Step, list[int]] = {}
    for rank in twin.ranks:
        step = rank.steps[index] if len(rank.steps) == len(shown.steps) else rank.typical_step
        alike.setdefault(step, []).append(rank.rank)
    steps = [RankStep(ranks, step) for step, ranks in alike.items()]
    at = next(at for at, each in enumerate(steps) if shown.rank in each.ranks)
    step = steps[at].step
    board = catalog.board_called(twin.environment.device_name) if len(step.kernels) else None
    return Exhibit(
        "measured",
        [steps[each] for each in sorted({at, *_spread(len(steps), len(step.program))})],
        len(twin.ranks),
        RankStep([shown.rank], step),
        shares_of(step),
        _roof(catalog.gpu(board), twin, step) if board else None,
    )


def estimated(
    twin: Twin, rank: Rank, target: Target, clock_mhz: float | None, host_us: float | None
) -> Exhibit | None:
    """None for a CPU, whose estimate is a sum and has no timeline."""
    if not isinstance(target, Gpu):
        return None
    workload = workload_of(twin, rank.typical_step)
    priced, _, _ = price_step(twin, workload, target, host_us)
    outcome, active = priced.at(clock_mhz or target.spec.clock_mhz), priced.schedule.active
    times = (outcome.costs.time_us[priced.item] * priced.scale)[active]
    rows, starts = active[times > 0], (outcome.timeline.end_us() - times)[times > 0]
    is_op = priced.item < len(workload.draft.items)
    kernels = Kernels(
        tuple(label.name for label in priced.labels),
        priced.item[rows],
        np.full(len(rows), KernelKind.COMPUTE),
        _launchers(np.where(is_op, np.cumsum(is_op) - 1, NONE), priced, workload.step.kernels)[rows],
        priced.schedule.stream[rows],
        starts - starts.min(initial=0),
        times[times > 0],
    )
    step = Step(workload.step.program, outcome.step_us / 1000, kernels=kernels)
    focus, roof = RankStep([rank.rank], step), _roof(target, twin, workload.step)
    return Exhibit("estimated", [focus], 1, focus, shares_of(step), roof, live_bytes(workload, target.spec))


def simulated(simulation: Simulated) -> Exhibit:
    job = simulation.job
    cohorts = _spread(len(simulation.scripts), max(len(script.action) for script in simulation.scripts))
    steps = [
        RankStep(
            [member.rank for member in job.topology.cohorts[cohort]],
            _on_device(rank.steps[0], simulation.scripts[cohort]),
        )
        for cohort, rank in zip(cohorts, predicted_twin(simulation, cohorts).ranks, strict=True)
    ]
    workload = job.works[0].workload
    roof = _roof(job.machine.gpu, job.twin, workload.step)
    focus = RankStep(steps[0].ranks[:1], replace(steps[0].step, step_ms=simulation.step_us / 1000))
    return Exhibit(
        "estimated",
        steps,
        sum(job.sizes),
        focus,
        shares_of(focus.step),
        roof,
        live_bytes(workload, job.machine.gpu.spec),
    )


def _spread(count: int, ops_each: int) -> list[int]:
    """As many as a page has room for, evenly from the first to the last."""
    room = min(max(_MOST_OPS // max(ops_each, 1), 2), _MOST_RANKS, count)
    return sorted({round(at * (count - 1) / max(room - 1, 1)) for at in range(room)})


def _on_device(step: Step, script: Script) -> Step:
    """The device's side of a predicted step, since the host can be a whole step ahead of it.

    Every kernel that computes is tied to its op. Those come first among its kernels.
    """
    work, ops = script.work, step.kernels.op.copy()
    launchers = _launchers(work.op, work.priced, work.workload.step.kernels)[script.kernel_us > 0]
    ops[: len(launchers)] = launchers
    first = float(step.kernels.start_us.min()) if len(ops) else 0.0
    kernels = replace(step.kernels, op=ops, start_us=step.kernels.start_us - first)
    return Step(step.program, step.step_ms, kernels=kernels, start_us=(step.start_us or 0) + first)


def _launchers(ops: Ints, priced: PricedStep, traced: Kernels) -> Ints:
    """In a schedule, a kernel with no model is an entry with no op, after that of any op that launched it."""
    launched = {traced.names[name] for name in np.unique(traced.name[traced.op != NONE]).tolist()}
    names = {label.name for label in priced.labels}
    is_launched = {name: any(each.startswith(name) for each in launched) for name in names}
    has_op = np.array([is_launched[label.name] for label in priced.labels] + [False])[priced.item]
    return np.where(has_op & (ops == NONE), np.maximum.accumulate(ops), ops)


def _roof(gpu: Gpu, twin: Twin, step: Step) -> Roof:
    runs = zip(step.program.calls, step.program.call_counts.tolist(), strict=True)
    work, rates = flops_by_precision(runs, gpu.spec, tf32_of(twin, step)), {}
    for precision, done in work.most_common():
        if done >= _NOTABLE_SHARE * work.total():
            with suppress(MissingPrecisionError):
                rates[precision.name] = peak_flops(precision.dtype, gpu.spec, precision.tf32)
    return Roof(gpu.name, rates, gpu.spec.memory_gb_per_s * 1e9)
