"""What a layout needs of a GPU: roughly, by adding up, and exactly, by the allocator."""

from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from torchtwin.estimator import price
from torchtwin.estimator.memory import footprint
from torchtwin.estimator.requests import StepRequests
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.planning.groups import On, groups_of
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.pieces import Piece, Pieces
from torchtwin.planning.schedules import order
from torchtwin.planning.stages import Stages, depths_of, states_of
from torchtwin.results.estimate import Memory
from torchtwin.twin import Group, Rank, Step, Twin
from torchtwin.twin.allocator_settings import AllocatorSettings

_TRANSIENT_COPIES = 8
"""Of a piece's weights, at most, while they are gathered and their gradient is reduced."""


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
        saved = _in_flight(layout, stage, _of_chunks(chunks, "saved", "deferred"), micro_batches)
        working = max((piece.held.working for piece in own), default=0)
        found.append(sum(map(state.__getitem__, own)) + saved + working // 2)
    return found


def needs_of(pieces: Pieces, layout: Layout, hidden: int, gpu: Gpu) -> Needs:
    """Of the fullest stage."""
    stages, rough = Stages(pieces, layout, hidden), rough_bytes(pieces, layout)
    found: list[Needs] = []
    seen: list[set[Piece]] = []
    for stage in sorted(range(layout.pp), key=lambda each: -rough[each]):
        kinds = {piece for chunk in _chunks(pieces, layout, stage) for piece in chunk}
        # The rough figure misses only what comes and goes, which depends on the kinds of piece.
        most = rough[stage] + max(map(_transient_bytes, kinds), default=0)
        if not any(kinds <= each for each in seen) and all(most > each.peak_bytes for each in found):
            seen.append(kinds)
            found.append(_needs(stages, pieces, layout, stage, gpu, rough[stage]))
    return min(found, key=lambda each: each.memory.headroom_bytes)


def _transient_bytes(piece: Piece) -> int:
    return piece.held.working + _TRANSIENT_COPIES * sum(unit.nbytes for unit in piece.units.values())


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
    parked = _in_flight(layout, stage, _of_chunks(chunks, "parked", "parked"))
    state = sum(
        each.lasting_bytes("cpu") for chunk in chunks for piece in chunk for each in states_of(piece, layout)
    )
    return Needs(found.peak_memory_bytes + more, memory, stage, parked + state)


def _chunks(pieces: Pieces, layout: Layout, stage: int) -> list[list[Piece]]:
    spans = (depths_of(layout, stage, chunk) for chunk in range(layout.interleave))
    return [pieces.at[span.start : span.stop] for span in spans]


def _of_chunks(chunks: list[list[Piece]], *fields: str) -> list[list[int]]:
    return [[sum(getattr(piece.held, field) for piece in chunk) for field in fields] for chunk in chunks]


def _in_flight(layout: Layout, stage: int, chunk_bytes: list[list[int]], micro_batches: int = 0) -> int:
    """For each chunk: what its forward pass leaves, and what its backward pass leaves for the weights' gradients."""
    count, defers = micro_batches or layout.micro_batches, layout.schedule == "zero-bubble"
    if layout.schedule == "gpipe" and layout.pp > 1:
        return count * chunk_bytes[0][0]
    if layout.interleave == 1 and not defers:
        return min(count, layout.pp - stage) * chunk_bytes[0][0]
    changes = [(saved, left * defers - saved, -left) for saved, left in chunk_bytes]
    works = order(layout.schedule, layout.pp, stage, min(count, 2 * layout.pp), layout.interleave)
    return max(accumulate(changes[chunk][way] for way, chunk, _ in works))
