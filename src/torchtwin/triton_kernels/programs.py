"""Running many of a kernel's programs side by side, for only those values that a question needs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from torchtwin.triton_kernels.arithmetic import Array, aligned, compute, dtype_of, first_element, kind, whole
from torchtwin.triton_kernels.flow import Kernel, Knowledge, behind, needed_whole, reach
from torchtwin.triton_kernels.ir import Block, Op, Value, yielded

_MOST_STEPS, _MOST_ELEMENTS = 2**19, 2**30
"""A few seconds' work."""
_FEWEST_PROGRAMS = 32
_SPACING = 2**44
_IRRATIONAL = (0.8191725133961645, 0.6710436067037893, 0.5497004779019703)
"""Steps of these shares of a grid's sides cover it evenly (the R3 sequence)."""


class TooLong(Exception):
    pass


class Buffer(NamedTuple):
    """The tensor that a pointer parameter is given."""

    number: int
    """Parameters that are given the same tensor have the same."""
    nbytes: int
    values: Array | None = None
    """Its bytes from the pointer on, if they are known."""

    @property
    def address(self) -> int:
        return (self.number + 1) * _SPACING


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    arguments: tuple[Buffer | float, ...]
    """One for each parameter of the IR."""

    def buffer(self, position: int) -> Buffer:
        found = self.arguments[position]
        return found if isinstance(found, Buffer) else Buffer(-1, 0)


Observer = Callable[[Op, Array], None]
"""Is told of each access, and for how many programs each that runs stands: 0 for one that is not there."""


class Programs:
    """`executions` is how often each block has run, scaled to the whole grid."""

    def __init__(
        self,
        kernel: Kernel,
        knowledge: Knowledge,
        launch: Launch,
        *,
        wholes: Iterable[Value] = (),
        firsts: Iterable[Value] = (),
        lanes: int,
        most_trips: float = math.inf,
        writing: bool = False,
    ) -> None:
        """Of a grid with more `lanes` than given, or a loop with more trips, an even sample is run.

        Unless it is `writing`, the launch's tensors stay as they are.
        """
        self._kernel, self._unknown, self._most_trips = kernel, knowledge.unknown, most_trips
        self._needed = behind([*firsts, *knowledge.conditions])
        self._whole = behind(wholes) | needed_whole(self._needed)
        self._needed |= self._whole
        widest = max((each.numel for each in self._whole), default=1)
        self._launch, total = launch, math.prod(launch.grid)
        self._count = min(total, max(lanes // widest, _FEWEST_PROGRAMS))
        self.is_sample = self._count < total
        counts = any(op.name != "tt.load" and self.needs(op) for op in kernel.accesses)
        self._every_trip = writing or counts  # otherwise trips that would compute the same are run once
        if counts and not writing:
            self._launch = deepcopy(launch)
        self.executions: dict[Block, float] = defaultdict(float)
        self.values: dict[Value, Array] = {}
        for value, given in zip(kernel.parameters, launch.arguments, strict=True):
            if value in self._needed:
                number = given.address if isinstance(given, Buffer) else given
                self.values[value] = np.array([number]).astype(dtype_of(value))
        self._ops: dict[Block, list[Op]] = {}
        self._steps = self._elements = 0
        self._observe: Observer | None = None

    def run(self, observe: Observer | None = None) -> None:
        self._observe = observe
        if self._every_trip and self.is_sample:
            raise TooLong
        with np.errstate(all="ignore"):  # programs that are not there compute anything
            self._region(self._kernel.body, np.full(self._count, math.prod(self._launch.grid) / self._count))

    def needs(self, op: Op) -> bool:
        return not self._needed.isdisjoint(op.results)

    def write(self, op: Op, weights: Array) -> None:
        """Carry out a store or an atomic sum."""
        memory, positions, inside = self._locate(op)
        mask = whole(inside & self.values[op.mask] if op.mask else inside, op.operands[0])
        parts = aligned([weights > 0, mask, positions, self.values[op.operands[1]]])
        present, mask, positions, values = np.broadcast_arrays(*parts)
        mask = mask & present
        positions, values = positions[mask], values[mask].astype(memory.dtype)
        if op.name == "tt.store":
            memory[positions] = values
            return
        # An atomic sum returns what was there, which includes what the lanes before it have added.
        order = np.argsort(positions, kind="stable")
        before = np.cumsum(values[order]) - values[order]
        starts, found = np.searchsorted(positions[order], positions[order]), np.zeros(mask.size, memory.dtype)
        found[np.flatnonzero(mask)[order]] = memory[positions[order]] + before - before[starts]
        self.values[op.results[0]] = found.reshape(mask.shape)
        np.add.at(memory, positions, values)

    def _locate(self, op: Op) -> tuple[Array, Array, Array]:
        """The tensor that an access reaches, the positions in it, and which of those are inside it."""
        pointer, buffer = op.operands[0], self._launch.buffer(self._kernel.bases[op][0])
        assert buffer.values is not None
        dtype = np.dtype(dtype_of(Value(dtype=pointer.dtype)))
        memory = buffer.values[: len(buffer.values) // dtype.itemsize * dtype.itemsize].view(dtype)
        positions = (self.values[pointer] - buffer.address) // dtype.itemsize
        return memory, positions, (positions >= 0) & (positions < len(memory))

    def _region(self, blocks: list[Block], weights: Array) -> list[tuple[list[Value], Array]]:
        """Returns what each block that leaves it gives, and to which programs."""
        labelled, arriving, leaving = {each.label: each for each in blocks}, {blocks[0]: weights}, []
        graph = {each: [labelled[label] for label, _ in each.ops[-1].jumps] for each in blocks if each.ops}
        for block in reversed(list(TopologicalSorter(graph).static_order())) if len(blocks) > 1 else blocks:
            if block not in arriving:
                continue
            self._block(block, weights := arriving[block])
            if not block.ops or not (end := block.ops[-1]).jumps:
                leaving.append((yielded(block), weights))
                continue
            shares = self._sides(end.operands[0], weights) if end.operands else [weights]
            for (label, given), share in zip(end.jumps, shares, strict=True):
                if share.any():
                    target = labelled[label]
                    self._assign(target.arguments, given, share if target in arriving else None)
                    arriving[target] = np.maximum(arriving.get(target, 0), share)
        return leaving

    def _sides(self, condition: Value, weights: Array) -> list[Array]:
        if condition in self._unknown:
            return [weights, weights]
        return [weights * self.values[condition], weights * ~self.values[condition]]

    def _assign(self, takers: list[Value], given: list[Value], weights: Array | None = None) -> None:
        """With `weights`, other programs keep what they have."""
        new = {
            taker: self.values[value]
            for taker, value in zip(takers, given, strict=True)
            if taker in self._needed
        }
        if weights is not None and new and not weights.all():
            new = {each: np.where(*aligned([weights > 0, new[each], self.values[each]])) for each in new}
        self.values |= new

    def _block(self, block: Block, weights: Array) -> None:
        self.executions[block] += float(weights.sum())
        if block not in self._ops:
            self._ops[block] = [op for op in block.ops if self._takes_part(op)]
        self._steps += len(self._ops[block]) + 1
        self._elements += len(weights)
        if self._steps > _MOST_STEPS or self._elements > _MOST_ELEMENTS:
            raise TooLong
        for op in self._ops[block]:
            if op.name == "scf.for":
                self._for(op, weights)
            elif op.name == "scf.while":
                self._while(op, weights)
            elif op.name in ("scf.if", "tt.call"):
                self._branches(op, weights)
            elif op in self._kernel.bases:
                self._access(op, weights)
            else:
                self._compute(op)

    def _access(self, op: Op, weights: Array) -> None:
        if op.name == "tt.load" and self.needs(op):
            self._compute(op)
        elif self.needs(op):
            self.write(op, weights)
        if self._observe:
            self._observe(op, weights)

    def _takes_part(self, op: Op) -> bool:
        if op.name in ("scf.for", "scf.while", "scf.if", "tt.call"):
            return True
        return self.needs(op) or (bool(self._observe) and op in self._kernel.bases)

    def _branches(self, op: Op, weights: Array) -> None:
        if op.name == "tt.call":
            self._assign(op.regions[0][0].arguments, op.operands)
        shares, is_first = [weights] if op.name == "tt.call" else self._sides(op.operands[0], weights), True
        for region, share in zip(op.regions, shares, strict=False):
            for given, part in self._region(region, share) if share.any() else ():
                self._assign(op.results, given, None if is_first else part)
                is_first = False

    def _while(self, op: Op, weights: Array) -> None:
        (before,), (body,) = op.regions
        condition, *given = yielded(before)
        self._assign(before.arguments, op.operands)
        while True:
            self._block(before, weights)
            self._assign(body.arguments, given)
            if not (weights := self._sides(condition, weights)[0]).any():
                break
            self._block(body, weights)
            if condition in self._unknown:
                break
            self._assign(before.arguments, yielded(body), weights)
        self._assign(op.results, given)

    def _for(self, op: Op, weights: Array) -> None:
        body = op.regions[0][0]
        index, *carried = body.arguments
        if index in self._unknown:
            self._block(body, weights)
            return
        start, stop, step = (self.values[each].astype(np.int64) for each in op.operands[:3])
        trips = np.maximum(-((start - stop) // step), 0)
        longest = int((trips * (weights > 0)).max())
        self._assign(carried, op.operands[3:])
        steps = {each: self._step_of(each, body) for each in carried if each in self._needed}
        firsts = {each: self.values[each] for each in steps}

        def move_to(trip: Any) -> None:
            self.values[index] = (start + trip * step).astype(dtype_of(index))
            for each, stride in steps.items():
                if stride is not None:
                    first, stride, count = aligned([firsts[each], stride, np.atleast_1d(trip)])
                    self.values[each] = (first + stride * count).astype(first.dtype)

        if self._every_trip or any(stride is None for stride in steps.values()):
            for trip in range(longest):
                move_to(trip)
                self._block(body, share := weights * (trip < trips))
                self._assign(carried, yielded(body), share)
        elif longest:
            varies = index in self._needed or bool(steps)
            # The last trip is the ragged one, so it stands only for itself. An odd gap sees both parities.
            gap = int(longest // self._most_trips) | 1 if varies else longest
            for trip in range(0, longest - 1, gap):
                move_to(trip + np.clip(trips - 2 - trip, 0, gap - 1) // 2 if gap > 1 else trip)
                self._block(body, weights * np.clip(trips - 1 - trip, 0, gap))
            move_to(trips - 1)
            self._block(body, weights * (trips > 0))
            move_to(trips)
        self._assign(op.results, carried)

    def _step_of(self, carried: Value, body: Block) -> Array | None:
        """What each trip adds to a value, if that is always the same."""
        update = yielded(body)[body.arguments.index(carried) - 1].op
        if update is None or kind(update) not in ("addi", "addptr") or update.operands[0] is not carried:
            return None
        added = update.operands[1]
        if added in body.arguments or any(added in op.results for op in body.ops) or update.block is not body:
            return None
        stride = self.values[added].astype(np.int64) * (carried.item_bytes if carried.is_pointer else 1)
        return stride if carried in self._whole else first_element(stride)

    def _compute(self, op: Op) -> None:
        operands, only_first = [self.values[each] for each in op.operands], self._whole.isdisjoint(op.results)
        if only_first:
            operands = list(map(first_element, operands))
        if op.name == "tt.load":
            results = [self._load(op, operands, only_first)]
        elif op.name == "tt.get_program_id":
            results = [self._ids("xyz".index(op.text[1]))]
        elif op.name == "tt.get_num_programs":
            results = [np.array([self._launch.grid["xyz".index(op.text[1])]], np.int32)]
        elif op.regions:
            results = self._fold(op, operands)
        else:
            results = compute(op, operands, only_first=only_first)
        self._elements += results[0].size
        self.values.update(zip(op.results, results, strict=True))

    def _ids(self, axis: int) -> Array:
        turns, grid = np.arange(self._count), self._launch.grid
        if self.is_sample:
            return np.asarray((turns + 0.5) * _IRRATIONAL[axis] % 1 * grid[axis], np.int32)
        return np.asarray(turns // math.prod(grid[:axis]) % grid[axis], np.int32)

    def _load(self, op: Op, operands: list[Array], only_first: bool) -> Array:
        memory, positions, _ = self._locate(op)
        found = memory.take(first_element(positions) if only_first else positions, mode="clip")
        if len(operands) > 1:
            found = np.where(operands[1], found, operands[2] if len(operands) > 2 else found.dtype.type(0))
        return np.asarray(found)

    def _fold(self, op: Op, operands: list[Array]) -> list[Array]:
        """A reduction or a scan, in as many rounds as the axis's length has bits."""
        axis, (block,) = op.attribute("axis") + 1, op.regions[0]
        direction = -1 if "reverse = true" in op.text else 1
        full = np.broadcast_arrays(
            *(whole(array, value) for array, value in zip(operands, op.operands, strict=True))
        )
        items, inner = [np.moveaxis(each, axis, -1)[..., ::direction] for each in full], block.ops[:-1]
        self._whole |= reach(yielded(block), lambda value: value.sources if value.op in inner else ())

        def combined(left: slice, right: slice) -> list[Array]:
            given = [each[..., part] for part in (left, right) for each in items]
            self.values.update(zip(block.arguments, given, strict=True))
            for each in inner:
                self._compute(each)
            return [self.values[each] for each in yielded(block)]

        for bit in range(items[0].shape[-1].bit_length() - 1):
            if op.name == "tt.reduce":
                items = combined(slice(0, None, 2), slice(1, None, 2))
            else:
                later = combined(slice(-(2**bit)), slice(2**bit, None))
                items = [np.concatenate([a[..., : 2**bit], b], -1) for a, b in zip(items, later, strict=True)]
        if op.name == "tt.reduce":
            return [each[..., 0] for each in items]
        return [np.moveaxis(each[..., ::direction], -1, axis) for each in items]
