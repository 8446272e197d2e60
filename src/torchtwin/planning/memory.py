"""What a layout needs of a GPU: roughly, by adding up, and exactly, by the allocator."""

from typing import NamedTuple

from msgspec import structs

from torchtwin.estimator import price
from torchtwin.estimator.memory import footprint
from torchtwin.estimator.requests import StepRequests
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.planning.groups import On, groups_of
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.pieces import Piece, Pieces, Way
from torchtwin.planning.schedules import order
from torchtwin.planning.stages import Stages, depths_of, states_of
from torchtwin.results.estimate import Memory
from torchtwin.twin import Group, Rank, Step, Twin
from torchtwin.twin.allocator_settings import AllocatorSettings

_CLOSE = 0.9
"""A stage whose rough figure is within this of the fullest's may be fuller."""


class Needs(NamedTuple):
    peak_bytes: int
    memory: Memory
    stage: int
    host_bytes: int
    """What is offloaded, for each GPU of that stage."""


def rough_bytes(pieces: Pieces, layout: Layout, micro_batches: int = 0) -> list[int]:
    """For each stage: its state, and the activations of the micro-batches in flight. The allocator needs more."""
    state = {
        piece: sum(each.lasting_bytes("cuda") for each in states_of(piece, layout)) for piece in pieces.kinds
    }
    found = []
    for stage in range(layout.pp):
        chunks = _chunks(pieces, layout, stage)
        own = [piece for chunk in chunks for piece in chunk]
        saved = _in_flight(
            layout, stage, [sum(piece.held.saved for piece in chunk) for chunk in chunks], micro_batches
        )
        found.append(
            sum(map(state.__getitem__, own))
            + saved
            + max((piece.held.working for piece in own), default=0) // 2
        )
    return found


def needs_of(pieces: Pieces, layout: Layout, hidden: int, gpu: Gpu, only: int | None = None) -> Needs:
    """Of the fullest stage, or `only` of one."""
    stages, rough = Stages(pieces, layout, hidden), rough_bytes(pieces, layout)
    fullest = rough.index(max(rough))
    # The head's logits and gathered weights are what the rough figure misses most.
    rivals = {fullest, *[layout.pp - 1] * (rough[-1] >= _CLOSE * rough[fullest] - pieces.at[-1].held.working)}
    found = [
        _needs(stages, pieces, layout, stage, gpu, rough[stage])
        for stage in (rivals if only is None else [only])
    ]
    return min(found, key=lambda each: each.memory.headroom_bytes)


def _needs(stages: Stages, pieces: Pieces, layout: Layout, stage: int, gpu: Gpu, rough: int) -> Needs:
    # One forward for one backward keeps a bounded number of micro-batches, so a few show the peak.
    enough = (
        layout.pp - stage + 1
        if layout.interleave == 1 and layout.schedule != "zero-bubble"
        else 2 * layout.pp
    )
    count = min(layout.micro_batches, enough)
    program = stages.library.program(stages.stage(stage, count))
    groups = [Group(tuple(each[:8])) for each in groups_of(layout, 0)]
    communicating = [
        call
        for call in program.calls
        if call.collective and call.collective.group < On.WORLD and groups[call.collective.group].ranks[1:]
    ]
    settings = AllocatorSettings(expandable_segments=layout.trainer.expandable_segments)
    requests = StepRequests(price(Twin((Rank(0, (Step(program),)),), "fake"), gpu))
    found = footprint(requests, settings, 0, buffer_bytes(communicating, groups, gpu.name))
    assert found.peak_memory_bytes and found.memory
    memory, more = found.memory, 0
    if layout.schedule == "gpipe" and count < layout.micro_batches and memory.parts:
        more = rough - rough_bytes(pieces, layout, count)[stage]
        parts = structs.replace(
            memory.parts, activations_bytes=memory.parts.activations_bytes + more, activations_by_module=[]
        )
        memory = structs.replace(memory, headroom_bytes=memory.headroom_bytes - more, parts=parts)
    chunks = _chunks(pieces, layout, stage)
    parked = _in_flight(layout, stage, [sum(piece.held.parked for piece in chunk) for chunk in chunks])
    state = sum(
        each.lasting_bytes("cpu") for chunk in chunks for piece in chunk for each in states_of(piece, layout)
    )
    return Needs(found.peak_memory_bytes + more, memory, stage, parked + state)


def _chunks(pieces: Pieces, layout: Layout, stage: int) -> list[list[Piece]]:
    spans = (depths_of(layout, stage, chunk) for chunk in range(layout.interleave))
    return [pieces.at[span.start : span.stop] for span in spans]


def _in_flight(layout: Layout, stage: int, chunk_bytes: list[int], micro_batches: int = 0) -> int:
    count = micro_batches or layout.micro_batches
    if layout.schedule == "gpipe" and layout.pp > 1:
        return count * chunk_bytes[0]
    if layout.interleave == 1 and layout.schedule != "zero-bubble":
        return min(count, layout.pp - stage) * chunk_bytes[0]
    frees, live, peak = Way.WEIGHTS if layout.schedule == "zero-bubble" else Way.BACKWARD, 0, 0
    for way, chunk, _ in order(
        layout.schedule, layout.pp, stage, min(count, 2 * layout.pp), layout.interleave
    ):
        live += chunk_bytes[chunk] * ((way is Way.FORWARD) - (way is frees))
        peak = max(peak, live)
    return peak
