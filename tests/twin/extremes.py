"""Twins within the limits that are large in one way each, where work that grows as a square would show."""

from dataclasses import replace

import numpy as np

from tests.twin.samples import SPEC, every_field, layered, operand, program_of, twin_of
from torchtwin.errors import Notice
from torchtwin.ops import Call, Collective, TensorSpec, collective_call
from torchtwin.twin import (
    NONE,
    Group,
    HostTimes,
    Kernel,
    KernelKind,
    Kernels,
    Op,
    Operand,
    ProgramBuilder,
    Rank,
    Repeat,
    Step,
    Twin,
    UnseenWork,
    limits,
)

NEGATE = Call("aten::neg", "", (SPEC,), (SPEC,))


def _timed(program):
    times = np.arange(len(program), dtype=np.float64)
    return twin_of(program, step_ms=1.0, host=HostTimes(times, times * 0 + 0.5, times * 0 + 0.5))


def _chain(count, where):
    builder = ProgramBuilder()
    for index in range(count):
        builder.add(Op(NEGATE, (operand(index),), (operand(index + 1),), **where(builder, index)))
    return _timed(builder.build())


def deep_scopes(count):
    def deepest(builder, index):
        if not index:
            for depth in range(limits.MAX_SCOPE_DEPTH - 1):
                builder.scope("module", f"m{depth}", depth - 1)
        return {"scope": builder.scope("module", f"leaf{index}", limits.MAX_SCOPE_DEPTH - 2)}

    return _chain(count, deepest)


def labels_and_lines(count):
    return _chain(count, lambda b, n: {"scope": b.scope("label", f"l{n}"), "source": b.source(f"f{n}.py", n)})


def threads(count):
    return _chain(count, lambda _, index: {"thread": index})


def streams(count):
    return _chain(count, lambda _, index: {"stream": index})


def operator_names(count):
    return _timed(program_of(*(Call(f"vendor::op{n}", "", (SPEC,), (SPEC,)) for n in range(count))))


def devices(count):
    specs = (TensorSpec("float32", (4,), device=f"cuda:{n}") for n in range(count))
    return _timed(program_of(*(Call("aten::neg", "", (spec,), (spec,)) for spec in specs)))


def arguments(count):
    return _timed(program_of(Call("aten::add", "", (SPEC,) * count, (SPEC,), tuple(range(count))[:1000])))


def long_lists(count):
    return _timed(program_of(Call("aten::_foreach_add", "List", ((SPEC,) * count,) * 2, ((SPEC,) * count,))))


def repeats(count):
    program = _chain(count, lambda *_: {}).ranks[0].steps[0].program
    steps = np.zeros((1, 6), np.int64), np.zeros((2, 5), np.int64)
    return twin_of(replace(program, repeats=tuple(Repeat(n, n + 1, 2, *steps) for n in range(count))))


def kernels(count):
    listed = (Kernel(f"k{n}", KernelKind.COMPUTE, NONE if n % 2 else 0, n, n, 1e6) for n in range(count))
    return twin_of(layered(1, 1), step_ms=1.0, kernels=Kernels.of(listed))


def remarks(count):
    twin = twin_of(layered(1, 1), unseen=tuple(UnseenWork(f"u{n}", 1, 1.0) for n in range(count)))
    return replace(twin, notes=tuple(Notice("note", f"Note {n}.") for n in range(count // 10)))


def steps(count):
    program = layered(8, 8)
    return Twin((Rank(0, tuple(Step(program, 1.0 + n) for n in range(count // 100)) * 10),), "capture")


def _all_reduces(groups):
    builder = ProgramBuilder()
    for group in range(groups):
        call = collective_call(Collective("all_reduce", group, 64, 64, blocking=True), [SPEC], [SPEC])
        builder.add(Op(call, (operand(0), operand(0)), (Operand(1 + group),)))
    return Step(builder.build())


def ranks(count):
    step, everyone = _all_reduces(1), Group(tuple(range(count)))
    return Twin(tuple(Rank(rank, (step,), (everyone,)) for rank in range(count)), "fake", count)


def groups(count):
    pairs = tuple(Group((0, 1 + n)) for n in range(count // 4))
    return Twin((Rank(0, (_all_reduces(len(pairs)),), pairs),), "fake", count)


def largest_world(_):
    return replace(every_field(), world_size=limits.MAX_RANKS)


def nothing(_):
    return _timed(program_of())


EXTREMES = [deep_scopes, labels_and_lines, threads, streams, operator_names, devices, arguments, long_lists]
EXTREMES += [repeats, kernels, remarks, steps, ranks, groups, largest_world, nothing]
