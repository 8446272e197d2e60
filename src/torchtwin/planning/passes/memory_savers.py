"""Holding less between a layer's two passes: by computing it again, or by parking it on the host."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count

from torchtwin.ops import RECORD_EVENT, STREAM_WAIT_EVENT
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.planning.passes.tape import COPY_STREAM, Statement, Tensor, hold, op
from torchtwin.planning.passes.writer import is_local

_WORTH_OFFLOADING = 1 << 20


def every_other_gemm(forward: Sequence[Statement]) -> list[bool]:
    """Which statements torchtitan's selective checkpointing keeps the results of."""
    gemms = count(1)
    return [next(gemms) % 2 == 1 if each.mark == "gemm" else bool(each.mark) for each in forward]


def recomputed(
    forward: Sequence[Statement], later: Sequence[list[Line]], kept: Sequence[bool], *, to_the_end: bool
) -> list[list[Line]]:
    """The later passes, of which the first begins by making again what they need and was not kept.

    Some trainers run the whole forward pass again, though nothing needs its last results.
    """
    makers: dict[Hashable, int] = {}
    reads = []
    for number, statement in enumerate(forward):
        names = [buffer.name for line in statement.lines for buffer in line.buffers if is_local(buffer)]
        reads.append([makers.setdefault(name, number) for name in names])
    needed = {makers.get(buffer.name) for lines in later for line in lines for buffer in line.buffers}
    again = []
    for number in reversed(range(len(forward))):
        if not kept[number] and (to_the_end or number in needed):
            needed.update(reads[number])
            again.append(forward[number])
    fresh: dict[Hashable, Hashable] = {
        name: -1 - name for name, number in makers.items() if isinstance(name, int) and not kept[number]
    }
    first = [line for statement in reversed(again) for line in statement.lines] + later[0]
    return [[renamed(line, fresh) for line in lines] for lines in (first, *later[1:])]


def renamed(line: Line, names: Mapping[Hashable, Hashable]) -> Line:
    if not any(each.name in names for each in line.buffers):
        return line
    buffers = (each._replace(name=names.get(each.name, each.name)) for each in line.buffers)
    return line._replace(buffers=tuple(buffers))


def offloaded(forward: list[Line], later: Sequence[list[Line]], source: Buffer) -> list[list[Line]]:
    """All the passes. Copies run on a stream of their own, and a pass ends when they have."""
    made = {source, *(buffer for line in forward for buffer in line.buffers if is_local(buffer))}
    used = dict.fromkeys(buffer for lines in later for line in lines for buffer in line.buffers)
    saved = [each for each in used if each in made and (each.nbytes or 0) >= _WORTH_OFFLOADING]
    events = (Buffer(("offloading", number), None) for number in count())

    def on_gpu(buffer: Buffer) -> Tensor:
        return Tensor(Tensor.named("", (buffer.nbytes or 0,), "uint8").spec, buffer)

    def on_host(buffer: Buffer) -> Tensor:
        return Tensor.named(
            ("parked", buffer.name), (buffer.nbytes or 0,), "uint8", device="cpu", pinned=True
        )

    def follow(leader: int) -> list[Line]:
        event = next(events)
        return [
            Line(RECORD_EVENT, (event,), stream=leader),
            Line(STREAM_WAIT_EVENT, (event,), stream=1 - leader),
        ]

    def park(buffer: Buffer) -> list[Line]:
        return [
            *follow(0),
            op("_to_copy", (on_gpu(buffer), True), [on_host(buffer)])._replace(stream=COPY_STREAM),
        ]

    leaving, first = set(saved) - {source}, park(source) if source in saved else []
    for line in forward:
        first.append(line)
        for buffer in leaving.intersection(line.buffers):
            leaving.remove(buffer)
            first += park(buffer)
    first += [*follow(COPY_STREAM), hold(*map(on_gpu, saved))]

    back = {buffer: Buffer(("fetched", buffer.name), buffer.nbytes) for buffer in saved}
    fetching, arrivals = follow(0), {}
    for buffer, fetched in back.items():
        fetch = op("copy_", (on_gpu(fetched), on_host(buffer), True), [on_gpu(fetched)])
        record, arrivals[buffer] = follow(COPY_STREAM)
        fetching = [
            op("empty", (), [on_gpu(fetched)]),
            *fetching,
            fetch._replace(stream=COPY_STREAM),
            record,
        ]
    passes = [first]
    for lines in later:
        passes.append([each._replace(phase=lines[-1].phase) for each in fetching] if lines else [])
        fetching = []
        for line in lines:
            passes[-1] += [arrivals.pop(each) for each in dict.fromkeys(line.buffers) if each in arrivals]
            passes[-1].append(line._replace(buffers=tuple(back.get(each, each) for each in line.buffers)))
    return passes
