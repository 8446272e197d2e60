"""The program of each pipeline stage: its pieces' passes in the schedule's order, with all that lies between them."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial

from torchtwin.ops import FUSED, SYNCHRONIZE_DEVICE, SYNCHRONIZE_STREAM
from torchtwin.planning.blocks import Block, Buffer, Library, Line, Placed, coalesced, join, moved_to
from torchtwin.planning.groups import On, groups_of
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.pieces import HIDDEN, HIDDEN_GRADIENT, Piece, Pieces, Way
from torchtwin.planning.passes.tape import Tensor, op, transfer, wait
from torchtwin.planning.replicas import Replicas
from torchtwin.planning.schedules import order
from torchtwin.planning.state import UnitState
from torchtwin.strategies.schedule import SENDS_IN_FLIGHT
from torchtwin.twin import Group, Phase, Rank, Step, Twin

Passes = Callable[[Piece, Way], list[Line]]

_LABELS = {Way.FORWARD: "forward", Way.BACKWARD: "backward", Way.WEIGHTS: "weight gradients"}
_BATCH = Tensor.named("batch", (1,), "int64", depth=None, per_micro_batch=False)
_PREPARING = op(FUSED, ((_BATCH,), 10), [_BATCH])
"""The small kernels that copy and broadcast a batch, and make its positions."""


def depths_of(layout: Layout, stage: int, chunk: int) -> range:
    """The embedding lies at depth 0, and the head after the last layer."""
    layers, at = layout.layers_of(stage, chunk), chunk * layout.pp + stage
    return range(layers.start + (at > 0), layers.stop + 1 + (at == layout.pp * layout.interleave - 1))


def states_of(piece: Piece, layout: Layout) -> list[UnitState]:
    """On one stage, the words that the head shares count as the embedding's."""
    is_head = piece.label == "head"
    return [
        UnitState(key, unit, layout, is_head)
        for key, unit in piece.units.items()
        if not (is_head and layout.pp == 1 and key.holds == "words")
    ]


class Stages:
    def __init__(self, pieces: Pieces, layout: Layout, hidden: int, passes: Passes | None = None) -> None:
        """`passes` gives what to run in the place of a piece's own lines."""
        self.library, self._pieces, self._layout, self._hidden = Library(), pieces, layout, hidden
        self._passes = passes or (lambda piece, way: piece.lines[way])
        self._blocks: dict[Hashable, Block] = {}
        self._chunk_pass = cache(self._make_chunk_pass)
        self._pass_end = cache(self._make_pass_end)
        first, last = pieces.kinds[0], pieces.kinds[-1]
        self._is_tied = any(key.holds == "words" for key in last.units)
        self._owned = {piece: list(map(self._replicas, states_of(piece, layout))) for piece in pieces.kinds}
        self._in_passes = dict(self._owned)
        self._shared: list[Replicas] = []
        if self._is_tied and layout.pp == 1:
            key, unit = next(each for each in first.units.items() if each[0].holds == "words")
            if layout.trainer.always_sharded:  # The head gathers and reduces them again.
                self._in_passes[last] = [
                    *self._owned[last],
                    self._replicas(UnitState(key, unit, layout, True)),
                ]
            else:
                self._shared = self._owned[first][:1]
        self._last_way = Way.WEIGHTS if layout.schedule == "zero-bubble" else Way.BACKWARD

    def _replicas(self, state: UnitState) -> Replicas:
        layout, is_words = self._layout, state.key.holds == "words"
        if not layout.trainer.always_sharded:
            return Replicas(state, stays=is_words)
        if is_words and self._is_tied and layout.pp == 1:
            return Replicas(state, stays=True, names=2)
        return Replicas(state, stays=layout.shard == "gradients")

    def twin(self, micro_batches: int) -> Twin:
        """It holds the first rank of each stage, which stands for the others."""
        layout, group = self._layout, cache(lambda number, ranks: Group(tuple(ranks), str(number)))
        ranks = []
        for stage, rank in enumerate(range(0, layout.world_size, layout.stage_size)):
            step = Step(self.library.program(self.stage(stage, micro_batches)))
            ranks.append(
                Rank(rank, (step,), tuple(map(group, *zip(*enumerate(groups_of(layout, rank)), strict=True))))
            )
        return Twin(tuple(ranks), "fake", layout.world_size)

    def stage(self, stage: int, micro_batches: int) -> Block:
        layout, last = self._layout, micro_batches - 1
        works = order(layout.schedule, layout.pp, stage, micro_batches, layout.interleave)
        placed = self._for_units(stage, "begin_step", "begin step")
        sends = defaultdict[int, deque[Placed]](deque)
        # Where sends overlap, a receive is posted one pass ahead.
        ahead = layout.overlap != "none" and (layout.interleave > 1 or not layout.trainer.waits_for_input)
        links = cache(partial(self._link, stage, ahead))
        unsettled: list[Placed] = []
        for at, (way, chunk, number) in enumerate(works):
            for work in works[at + bool(at) * ahead : at + 1 + ahead]:
                placed += [
                    (block, depth, work.micro_batch) for block, depth, _ in links("recv", *work[:2])[:1]
                ]
            placed += [(block, depth, number) for block, depth, _ in links("recv", way, chunk)[1:]]
            ends = (number == 0, number == last)
            placed.append((self._chunk_pass(stage, chunk, way, *ends), 0, number))
            if way is self._last_way:
                placed += unsettled
                unsettled = [(self._pass_end(stage, chunk, *ends), 0, number)]
            elif way is Way.FORWARD and layout.pp == 1:
                placed, unsettled = [*placed[:-1], *unsettled, placed[-1]], []
            if sending := links("send", way, chunk):
                (block, depth, lane), (waiting, *_) = sending
                placed.append((block, depth, number))
                sends[lane].append((waiting, depth, number))
                if len(sends[lane]) > SENDS_IN_FLIGHT:
                    placed.append(sends[lane].popleft())
        return join(
            [*placed, *(each for lane in sends.values() for each in lane), *unsettled, *self._ending(stage)]
        )

    def _make_chunk_pass(self, stage: int, chunk: int, way: Way, first: bool, last: bool) -> Block:
        """One micro-batch through one chunk. `first` and `last` say whether it is the step's first or last."""
        layout, at, forward = self._layout, self._pieces.at, way is Way.FORWARD
        depths = depths_of(layout, stage, chunk)[:: 1 if forward else -1]
        placed: list[Placed] = []
        waits = layout.trainer.waits_for_input and not layout.cuda_graphs and way is not Way.WEIGHTS
        if waits and not (layout.interleave > 1 and layout.overlap != "none"):
            placed.append(
                (
                    self._block(
                        ("input", forward), "input", [Line(SYNCHRONIZE_STREAM), *[_PREPARING] * forward]
                    ),
                    0,
                    0,
                )
            )
        for position, depth in enumerate(depths):
            if way is not Way.WEIGHTS:
                fetched = depths[position + bool(position) : position + 2]
                fetching = [(self._around(at[each], "prefetch", forward, first), each, 0) for each in fetched]
                placed += [
                    *fetching[: not position],
                    (self._around(at[depth], "open", forward, first), depth, 0),
                ]
                placed += fetching[not position :]
            if way is Way.BACKWARD:
                placed.append((self._around(at[depth], "open_gradient", first), depth, 0))
            placed.append((self._compute(at[depth], way), depth, 0))
            if way is self._last_way:
                if position:
                    before = depths[position - 1]
                    placed.append((self._around(at[before], "settle_pass", first, last), before, 0))
                placed.append((self._around(at[depth], "reduce", first, last), depth, 0))
        return join(placed)

    def _make_pass_end(self, stage: int, chunk: int, first: bool, last: bool) -> Block:
        depths, at = depths_of(self._layout, stage, chunk), self._pieces.at
        settling = [(self._around(at[depth], "settle_pass", first, last), depth, 0) for depth in depths[:1]]
        return join(settling + [(self._around(at[depth], "end_pass", last), depth, 0) for depth in depths])

    def _compute(self, piece: Piece, way: Way) -> Block:
        owners = self._in_passes[piece] + self._shared

        @cache
        def bound(buffer: Buffer) -> Buffer:
            for replicas in owners if isinstance(buffer.name, tuple) else ():
                buffer = replicas.used_as(buffer, way is Way.FORWARD)
            return buffer

        lines = (line._replace(buffers=tuple(map(bound, line.buffers))) for line in self._passes(piece, way))
        return self._block((piece, way), f"{piece.label} {_LABELS[way]}", lines)

    def _around(self, piece: Piece, method: str, *arguments: bool) -> Block:
        if (key := (piece, method, arguments)) in self._blocks:
            return self._blocks[key]
        owners = self._in_passes[piece]
        if (
            method == "open_gradient"
        ):  # The head is the first to add to the gradient of the words that it shares.
            owners = [each for each in owners if each not in self._shared]
            owners += self._shared * (piece.label == "head")
        lines = [line for replicas in owners for line in getattr(replicas, method)(*arguments)]
        if not (method in ("prefetch", "open") and arguments[0]):
            lines = [line._replace(phase=Phase.BACKWARD) for line in lines]
        return self._block(key, "data parallel", lines)

    def _for_units(self, stage: int, method: str, label: str) -> list[Placed]:
        layout, at = self._layout, self._pieces.at
        depths = [depth for chunk in range(layout.interleave) for depth in depths_of(layout, stage, chunk)]
        own = cache(lambda piece: [line for each in self._owned[piece] for line in getattr(each, method)()])
        lines = (moved_to(depth, line) for depth in depths for line in own(at[depth]))
        return [(self._block((stage, method), label, coalesced(lines)), 0, 0)]

    def _ending(self, stage: int) -> list[Placed]:
        layout, placed = self._layout, self._for_units(stage, "settle_step", "reduce gradients")

        def add(key: str, label: str, lines: list[Line]) -> None:
            placed.append((self._block(key, label, lines), 0, 0))

        if self._is_tied and layout.pp > 1 and stage in (0, layout.pp - 1):
            add("tied", "reduce gradients", self._owned[self._pieces.kinds[0]][0].sum_with_tied_copy())
        if layout.offload in ("optimizer", "parameters"):
            add("end", "optimizer", [Line(SYNCHRONIZE_DEVICE)])
        placed += self._for_units(stage, "measure_gradient", "optimizer")
        if layout.world_size > 1:
            norm = Tensor.named("norm", (1,), "float32", depth=None, per_micro_batch=False)
            add("norm", "optimizer", [transfer("all_reduce", On.WORLD, norm, norm)])
        placed += self._for_units(stage, "update", "optimizer")
        add("end", "optimizer", [Line(SYNCHRONIZE_DEVICE)])
        return placed

    def _link(self, stage: int, ahead: bool, kind: str, way: Way, chunk: int) -> list[tuple[Block, int, int]]:
        """The block that begins a transfer and the one that waits for it, each with its depth and its lane."""
        layout, forward = self._layout, way is Way.FORWARD
        step = 1 if (kind == "send") == forward else -1
        if way is Way.WEIGHTS or not 0 <= chunk * layout.pp + stage + step < layout.pp * layout.interleave:
            return []
        peer, depths = (stage + step) % layout.pp, depths_of(layout, stage, chunk)
        lane = On.LANES + 2 * (peer != stage + step) + (not forward)
        # An activation or a gradient lies at the depth of the piece that made it.
        depth = (depths.stop if step > 0 else depths.start) - forward
        length = layout.micro_batch * layout.seq // layout.cp * self._hidden
        own = length // layout.tp if layout.splits_sequence else length
        whole = Tensor.named(HIDDEN if forward else HIDDEN_GRADIENT, (own,), layout.wide_dtype)
        # Megatron's ranks that hold the same activation once sent a part each, which the receivers joined.
        part = whole.view(length // layout.tp if layout.attention == "eager" else own)
        handle = Buffer((kind, forward), None)
        if kind == "send":
            begin, end = [transfer("send", lane, part, None, handle, peer)], [wait(handle)]
        else:
            begin = [
                op("empty", (), [whole]),
                transfer("recv", lane, None, part, handle if ahead else None, peer),
            ]
            end = [wait(handle)] * ahead + [transfer("all_gather", On.TENSOR, part, whole)] * (
                part.shape != whole.shape
            )
        blocks = (
            self._block((kind, way, lane, peer, at), kind, lines) for at, lines in enumerate((begin, end))
        )
        return [(block, depth, lane) for block in blocks]

    def _block(self, key: Hashable, label: str, lines: Iterable[Line]) -> Block:
        if key not in self._blocks:
            self._blocks[key] = self.library.block(label, lines)
        return self._blocks[key]
