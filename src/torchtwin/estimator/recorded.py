"""What a real trace says of its collectives, and of when its step began and ended."""

import re

import numpy as np

from torchtwin.twin import NONE, Floats, Group, KernelKind, Kernels, Mask, Rank, Step


def communicates(kernels: Kernels) -> Mask:
    named = np.array([bool(re.search(r"(?i)[nr]ccl|all_?reduce", name)) for name in kernels.names], bool)
    return np.asarray((kernels.kind == KernelKind.COMMUNICATION) | named[kernels.name])


def communication_us(step: Step) -> Floats:
    """For each op, the time of its communication kernels, which includes waiting for the other ranks."""
    kernels = step.kernels
    if not len(kernels):
        return np.zeros(len(step.program))
    own = communicates(kernels) & (kernels.op != NONE)
    return np.bincount(kernels.op[own], kernels.duration_us[own], len(step.program)).astype(np.float64)


def span_us(step: Step) -> float:
    """From the start of the step until both the host and the device are done with it."""
    return max((step.step_ms or 0) * 1000, float((step.kernels.start_us + step.kernels.duration_us).max()))


def first_free_us(step: Step) -> float:
    """When the device had finished the step before: the start of the first kernel on its busiest stream."""
    kernels = step.kernels.take(np.flatnonzero(~communicates(step.kernels)))
    if not len(kernels):
        return 0.0
    stream = np.unique(kernels.stream, return_inverse=True)[1]
    return max(
        float(kernels.start_us[stream == np.bincount(stream, kernels.duration_us).argmax()].min()), 0.0
    )


def known_groups(rank: Rank, step: Step) -> tuple[Group, ...]:
    """A group of unknown members that launched no kernel, where others did, holds only the rank itself."""
    if all(group.ranks for group in rank.groups) or not (times := communication_us(step)).any():
        return rank.groups
    program = step.program
    timed = (program.calls[number] for number in np.unique(program.table.column("call")[times > 0]))
    busy = {call.collective.group for call in timed if call.collective}
    return tuple(
        group if group.ranks or number in busy else Group((rank.rank,), group.name, group.backend)
        for number, group in enumerate(rank.groups)
    )
