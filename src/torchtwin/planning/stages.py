"""The program of each pipeline stage, put together from a template as `strategies/trainer.py` runs it."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from torchtwin.ops import SYNCHRONIZE_DEVICE, SYNCHRONIZE_STREAM
from torchtwin.planning.blocks import Block, Buffer, Library, Line, join
from torchtwin.planning.replicas import FIRST_LANE, WORLD_GROUP, Replicas, flat, operation, transfer, wait
from torchtwin.planning.template import HIDDEN, HIDDEN_GRADIENT, PIECES, TENSOR_GROUP, Template
from torchtwin.strategies.config import ModelConfig
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.schedule import SENDS_IN_FLIGHT, Action, actions
from torchtwin.twin import Program

_MOST_ACTIONS_A_MICRO_BATCH = 8


class _Run(NamedTuple):
    """Like pieces, one after another. The embedding lies at depth 0."""

    piece: str
    depths: range


class Stages:
    def __init__(self, config: ModelConfig, layout: Layout, template: Template, library: Library) -> None:
        self._config, self._layout, self._template, self._library = config, layout, template, library
        self._replicas = {
            piece: [Replicas(unit, layout, piece == "layer") for unit in template.units[piece]]
            for piece in PIECES
        }
        self._blocks: dict[Hashable, Block] = {}

    def program(self, stage: int, micro_batches: int | None = None) -> Program:
        layout = self._layout
        count = micro_batches or layout.micro_batches
        order = actions(layout.schedule, layout.pp, stage, count, layout.interleave)
        parts: dict[Hashable, Block] = {}
        placed: list[tuple[Block, int]] = []

        def place(key: Hashable, make: Callable[[], Block], micro_batch: int) -> None:
            if key not in parts:
                parts[key] = make()
            placed.append((parts[key], micro_batch))

        def settle_send(action: Action) -> None:
            key = (action.work.chunk, action.work.is_forward)
            place(key, lambda: self._library.block("send", [wait(_sending(action))]), action.work.micro_batch)

        sends: defaultdict[int, deque[Action]] = defaultdict(deque)
        for action in order:
            forward, chunk, number = action.work
            if action.peer is None:
                ends = (number == 0, number == count - 1)
                place((action.kind, chunk, ends), partial(self._pass, stage, chunk, forward, *ends), number)
                continue
            place((action.kind, chunk, forward), partial(self._link, stage, action), number)
            if action.kind == "send":
                (lane := sends[action.lane(stage)]).append(action)
                if len(lane) > SENDS_IN_FLIGHT:
                    settle_send(lane.popleft())
        for action in (action for lane in sends.values() for action in lane):
            settle_send(action)
        steady = _folded(placed, layout.pp if layout.interleave > 1 else 1, layout.interleave)
        beginning = self._for_units(stage, "begin step", Replicas.begin_step)
        return self._library.program(join([beginning, *steady, self._ending(stage, count)]))

    def passes(self, piece: str) -> Block:
        """A piece's forward and backward pass, with no data-parallel work."""
        return join([self._compute(piece, forward).at(1) for forward in (True, False)])

    def _runs(self, stage: int, chunk: int) -> list[_Run]:
        layers, last = self._layout.layers_of(self._config, stage, chunk), self._config.layers + 1
        return [
            *([_Run("embedding", range(1))] if layers.start == 0 else []),
            _Run("layer", range(layers.start + 1, layers.stop + 1)),
            *([_Run("head", range(last, last + 1))] if layers.stop + 1 == last else []),
        ]

    def _pass(self, stage: int, chunk: int, forward: bool, first: bool, last: bool) -> Block:
        """One micro-batch through one chunk. `first` and `last` say whether it is the step's first or last."""
        way = 1 if forward else -1
        runs = [_Run(piece, depths[::way]) for piece, depths in self._runs(stage, chunk)[::way]]
        blocks = [self._around(runs[0].piece, "prefetch", forward).at(runs[0].depths[0])]
        if forward or runs[0].piece != "head":
            # Megatron's host waits for each pass's input, be it text or another stage's tensor.
            blocks.insert(0, self._cached("input", "input", [Line(SYNCHRONIZE_STREAM)]))
        pieces = [None, *(run.piece for run in runs), None]
        for (piece, depths), before, after in zip(runs, pieces, pieces[2:], strict=False):
            # Only the first and the last of a run have another kind of piece as a neighbour.
            for part in filter(None, (depths[:1], depths[1:-1], depths[1:][-1:])):
                previous = before if part[0] == depths[0] else piece
                upcoming = after if part[0] == depths[-1] else piece
                block = self._piece(piece, previous, upcoming, forward, first, last)
                blocks.append(block.at(part[0]).repeated(len(part), depth=way))
        return join(blocks)

    def _piece(
        self, piece: str, previous: str | None, upcoming: str | None, forward: bool, first: bool, last: bool
    ) -> Block:
        key = (piece, previous, upcoming, forward, first, last)
        if key in self._blocks:
            return self._blocks[key]
        way = 1 if forward else -1
        blocks = [self._around(piece, "open", forward, first and forward)]
        if upcoming:
            blocks.append(self._around(upcoming, "prefetch", forward).at(way))
        blocks.append(self._compute(piece, forward))
        if not forward:
            if not upcoming and not first:
                blocks.append(self._around(piece, "settle_pass").at(micro_batch=-1))
            blocks.append(self._around(piece, "reduce", last))
            if previous:
                blocks.append(self._around(previous, "settle_pass").at(-way))
        return self._blocks.setdefault(key, join(blocks))

    def _compute(self, piece: str, forward: bool) -> Block:
        def bound(buffer: Buffer) -> Buffer:
            for replicas in self._replicas[piece]:
                buffer = replicas.used_as(buffer, forward)
            return buffer

        label, lines = f"{piece} {'forward' if forward else 'backward'}", self._template.lines[piece, forward]
        return self._cached(
            label, label, (line._replace(buffers=tuple(map(bound, line.buffers))) for line in lines)
        )

    def _around(self, piece: str, method: str, *arguments: bool) -> Block:
        owners = self._replicas[piece]
        if piece == "head" and self._shares_words and self._layout.shard != "full":
            owners = owners[
                :-1
            ]  # The embedding is the first to use them and the last to add to their gradient.
        lines = (line for replicas in owners for line in getattr(replicas, method)(*arguments))
        return self._cached((piece, method, arguments), "data parallel", lines)

    @property
    def _shares_words(self) -> bool:
        return self._config.tied and self._layout.pp == 1

    def _for_units(self, stage: int, label: str, lines_of: Callable[[Replicas], list[Line]]) -> Block:
        blocks = []
        for chunk in range(self._layout.interleave):
            for piece, depths in self._runs(stage, chunk):
                owners = self._replicas[piece][: -1 if piece == "head" and self._shares_words else None]
                block = self._cached(
                    (piece, lines_of), label, (line for each in owners for line in lines_of(each))
                )
                blocks.append(block.at(depths[0]).repeated(len(depths), depth=1))
        return join(blocks)

    def _ending(self, stage: int, micro_batches: int) -> Block:
        layout, blocks = self._layout, []
        for piece, depths in (self._runs(stage, chunk)[0] for chunk in range(layout.interleave)):
            blocks.append(self._around(piece, "settle_pass").at(depths[0], micro_batches - 1))
        blocks.append(self._for_units(stage, "reduce gradients", Replicas.settle_step))
        if self._config.tied and layout.pp > 1 and stage in (0, layout.pp - 1):
            words = self._replicas["embedding"][0]
            blocks.append(self._cached("tied", "reduce gradients", words.sum_with_tied_copy()))
        blocks.append(self._for_units(stage, "optimizer", Replicas.measure_gradient))
        if layout.world_size > 1:
            norm = flat("norm", "float32", 1, None, per_micro_batch=False)
            blocks.append(
                self._cached("norm", "optimizer", [transfer("all_reduce", WORLD_GROUP, norm, norm)])
            )
        blocks.append(self._for_units(stage, "optimizer", Replicas.update))
        return join([*blocks, self._cached("end", "optimizer", [Line(SYNCHRONIZE_DEVICE)])])

    def _link(self, stage: int, action: Action) -> Block:
        layout, (forward, chunk, _) = self._layout, action.work
        # Tensor-parallel ranks that hold the same activation each send a part, and the receivers join them.
        parts = layout.tp if layout.seq % layout.tp == 0 else 1
        length = layout.seq * layout.micro_batch * self._config.hidden
        name, group = HIDDEN if forward else HIDDEN_GRADIENT, FIRST_LANE + action.lane(stage)
        whole = flat(name, layout.dtype, length // layout.tp if layout.splits_sequence else length)
        share = flat((name, "share"), layout.dtype, length // parts)
        if action.kind == "send":
            lines = [
                transfer(
                    "send", group, share._replace(buffer=whole.buffer), None, _sending(action), action.peer
                )
            ]
        elif share.spec == whole.spec:
            lines = [operation("empty", [], [whole]), transfer("recv", group, None, whole, peer=action.peer)]
        else:
            lines = [operation("empty", [], [share]), transfer("recv", group, None, share, peer=action.peer)]
            lines += [operation("empty", [], [whole]), transfer("all_gather", TENSOR_GROUP, share, whole)]
        layers = layout.layers_of(self._config, stage, chunk)
        # An activation or a gradient lies at the depth of the piece that made it.
        depth = layers.stop if (action.kind == "send") == forward else layers.start
        lines = [
            line._replace(buffers=tuple(_moved(each, depth + (not forward)) for each in line.buffers))
            for line in lines
        ]
        return self._library.block(action.kind, lines)

    def _cached(self, key: Hashable, label: str, lines: Iterable[Line]) -> Block:
        if key not in self._blocks:
            self._blocks[key] = self._library.block(label, lines)
        return self._blocks[key]


def _sending(action: Action) -> Buffer:
    return Buffer(("sending", action.work.chunk, action.work.is_forward), None, None)


def _moved(buffer: Buffer, depth: int) -> Buffer:
    return buffer if buffer.depth is None else buffer._replace(depth=depth)


def _folded(placed: list[tuple[Block, int]], stride: int, chunks: int) -> list[Block]:
    """Blocks for their micro-batches, with stretches that recur `stride` micro-batches later as repeats."""
    position = {(id(block), number): at for at, (block, number) in enumerate(placed)}
    later = [position.get((id(block), number + stride), at) - at for at, (block, number) in enumerate(placed)]
    blocks, start = [], 0
    while start < len(placed):
        period, end = later[start], start
        while 0 < period <= _MOST_ACTIONS_A_MICRO_BATCH * stride * chunks and later[end] == period:
            end += 1
        count = (end - start) // period + 1 if period > 0 else 1
        length = period if count > 1 else 1
        body = [block.at(micro_batch=number) for block, number in placed[start : start + length]]
        blocks += [join(body).repeated(count, micro_batch=stride)] if count > 1 else body
        start += length * count
    return blocks
