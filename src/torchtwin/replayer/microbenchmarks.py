"""Timing each distinct call of a step by itself."""

from statistics import median

import numpy as np

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.ops import flops, is_view, moved_bytes, uncounted_flops
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.replica import Replica
from torchtwin.replayer.runtime.clock import StepClock
from torchtwin.results.replay import Microbenchmark
from torchtwin.twin import Environment, Op, ProgramBuilder, Step

_BUDGET_MS = 30
_SHORTEST_BATCH_MS = 0.5


def time_each_call(replica: Replica) -> list[Microbenchmark]:
    """Calls that differ only in a scalar count as one. Costliest in all first."""
    program, recorded = replica.step.program, replica.step.op_times_us()
    numbers = program.table.column("call").tolist()
    keys = [
        (call.name, call.overload, tuple(call.input_tensors), tuple(call.output_tensors))
        for call in program.calls
    ]
    alike: dict[object, list[int]] = {}
    for index in replica.script.replayed:
        call = program.calls[numbers[index]]
        if not is_view(call) and not call.name.startswith(("c10d::", "cuda::")):
            alike.setdefault(keys[numbers[index]], []).append(index)
    rows: list[Microbenchmark] = []
    for indices in alike.values():
        progress.report("timing each operator", len(rows), len(alike))
        op = program[indices[0]]
        rows.append(
            Microbenchmark(
                op.call.name,
                ", ".join(map(str, op.call.input_tensors[:6])) + ", …" * (len(op.inputs) > 6),
                len(indices),
                time_op(op, replica.device),
                None if recorded is None else float(np.median(recorded[indices])),
                None if uncounted_flops(op.call) else flops(op.call),
                moved_bytes(op.call),
            )
        )
    return sorted(rows, key=lambda row: -(row.time_us or 0) * row.count)


def time_op(op: Op, device: str) -> float | None:
    """Microseconds for one op on made-up inputs, with the cost of calling it. None if it cannot run alone."""
    builder = ProgramBuilder()
    inputs, outputs = (tuple(each._replace(held=0) for each in side) for side in (op.inputs, op.outputs))
    builder.add(Op(op.call, inputs, outputs))
    try:
        with progress.listening(None):
            replica = Replica(
                Step(builder.build()), Environment(), ReplayOptions(), device, communicate=False
            )
            benchmark = replica.benchmark()
    except TorchtwinError:
        return None
    if replica.script.skipped:
        return None
    clock, batch, samples = StepClock(device != "cpu"), 1, list[float]()
    while sum(samples) * batch < _BUDGET_MS * (1 if len(samples) >= 3 else 30):
        start = clock.mark()
        benchmark.step(batch)
        elapsed_ms = clock.elapsed_ms(start, clock.mark())
        benchmark.workspace.restore()
        if elapsed_ms < _SHORTEST_BATCH_MS and not samples:
            batch *= 4
        else:
            samples.append(elapsed_ms / batch)
    return median(samples) * 1000
