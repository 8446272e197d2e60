"""What the ranks of a pipeline do in a step, boiled down from a twin to compute, communication and waits."""

from typing import Literal

import numpy as np
from msgspec import Struct

from torchtwin.errors import TorchtwinError
from torchtwin.ops import WAIT, CollectiveKind, TensorSpec, flops, moved_bytes
from torchtwin.twin import NONE, Floats, KernelKind, Mask, Rank, Step, Twin

# What takes as long as moving a byte, between a CPU's and a GPU's. It only shares time out among untimed ops.
_FLOPS_A_BYTE = 30
_BYTES_A_CALL = 100_000


class Action(Struct, frozen=True, array_like=True):
    compute_s: float
    """What comes before it."""
    kind: CollectiveKind | Literal["wait", "end"]
    ranks: tuple[int, ...] = ()
    """The group, or the sender and the receiver."""
    nbytes: int = 0
    awaited: int = 0
    """For a wait, the position of the action that it waits for."""
    tensor: TensorSpec | None = None
    """What a receive takes."""
    relative: bool = False
    """On the end of a script with no timings: its compute is only in proportion to that of other stages."""


def pipeline_scripts(twin: Twin, rank: int, world_size: int, source: str) -> dict[int, tuple[Action, ...]]:
    """Of `rank` and of every rank that sends and receives link it to."""
    if twin.world_size != world_size:
        raise TorchtwinError(
            f"{source} is of a job of {twin.world_size} ranks, but the world size is {world_size}. "
            "Capture the job at that size, or change --world-size."
        )
    recorded = {entry.rank: entry for entry in twin.ranks}
    scripts: dict[int, tuple[Action, ...]] = {}
    needed = [rank]
    while needed:
        number = needed.pop()
        if number not in recorded:
            raise TorchtwinError(
                f"{source} lacks rank {number}, which is a stage of rank {rank}'s pipeline. "
                "Give the files of all its stages."
            )
        if number not in scripts:
            scripts[number] = _script(recorded[number], source)
            needed += {end for a in scripts[number] if a.kind in ("send", "recv") for end in a.ranks}
    return scripts


def _script(rank: Rank, source: str) -> tuple[Action, ...]:
    step = rank.typical_step
    program = step.program
    calls = program.table.column("call")
    marked = np.array([bool(call.collective) or call.name == WAIT.name for call in program.calls], bool)[
        calls
    ]
    clocks = _compute_clocks(step, marked)
    actions: list[Action] = []
    issued: dict[int, int] = {}
    reached = np.zeros(len(clocks))

    def compute_until(index: int) -> float:
        nonlocal reached
        since, reached = reached, clocks[:, index]
        return float((reached - since).max())

    for index in np.flatnonzero(marked).tolist():
        op = program[index]
        collective = op.call.collective
        if collective is None:
            if op.inputs[0].tensor in issued:
                actions.append(Action(compute_until(index), "wait", awaited=issued[op.inputs[0].tensor]))
            continue
        ranks = rank.groups[collective.group].ranks
        paired = collective.kind in ("send", "recv")
        if not ranks or (paired and collective.peer not in range(len(ranks))):
            raise TorchtwinError(f"{source} does not say whom rank {rank.rank}'s {collective.kind} is with.")
        if paired:
            ranks = (rank.rank, ranks[collective.peer or 0])[:: 1 if collective.kind == "send" else -1]
        tensor = next(iter(op.call.input_tensors), None) if collective.kind == "recv" else None
        issued[op.outputs[-1].tensor] = len(actions)
        actions.append(
            Action(compute_until(index), collective.kind, ranks, collective.message_bytes, 0, tensor)
        )
        if collective.blocking:
            actions.append(Action(0.0, "wait", awaited=len(actions) - 1))
    return (*actions, Action(compute_until(-1), "end", relative=step.host is None and not len(step.kernels)))


def _compute_clocks(step: Step, communicating: "Mask") -> Floats:
    """Seconds of compute up to each op and to the end, on the host and on the device. The slower one counts."""
    columns = []
    if step.host is not None:
        times = np.nan_to_num(step.host.gap_us) + np.nan_to_num(step.host.duration_us) * ~communicating
        columns.append(np.append(times, step.host.tail_us))
    if len(step.kernels):
        kernels = step.kernels
        own = (kernels.op != NONE) & (kernels.kind != KernelKind.COMMUNICATION)
        columns.append(np.bincount(kernels.op[own], kernels.duration_us[own], len(communicating) + 1))
    if not columns:
        amounts = [
            flops(call) / _FLOPS_A_BYTE + moved_bytes(call) + _BYTES_A_CALL for call in step.program.calls
        ]
        columns.append(np.append(np.array(amounts)[step.program.table.column("call")] * ~communicating, 0))
    clocks: Floats = np.cumsum(columns, axis=1) * 1e-6
    return clocks
