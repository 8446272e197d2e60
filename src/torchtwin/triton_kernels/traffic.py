"""The bytes that a launch asks for, and how many of them are distinct."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import reduce

import numpy as np

from torchtwin.triton_kernels.arithmetic import Array, aligned, first_element
from torchtwin.triton_kernels.flow import Kernel, Knowledge, Runs
from torchtwin.triton_kernels.ir import Block, Op
from torchtwin.triton_kernels.programs import Launch, Programs, TooLong

_MASK_LANES, _MASK_TRIPS = 2**21, 8
_MOST_TILES = 2**20
"""A launch that makes more accesses is taken to cover its tensors, as far as it asks for enough bytes."""
_SAMPLING_ERROR = 0.02
ELSEWHERE = -1
"""The number of the memory that a kernel reaches through a table of addresses."""


class Traffic:
    def __init__(
        self, kernel: Kernel, knowledge: Knowledge, launch: Launch, executions: dict[Block, float]
    ) -> None:
        self._kernel, self._knowledge, self._launch, self._executions = kernel, knowledge, launch, executions
        self._accesses = [op for op in kernel.accesses if executions[op.block]]
        self._masks: dict[Op, Array] = {}
        self._corners: dict[Op, list[Array]] = defaultdict(list)
        with suppress(TooLong):
            self._sample_masks()
        try:
            self._find_corners()
        except TooLong:
            self._corners.clear()
        self.read = self._footprints([op for op in self._accesses if op.name != "tt.store"])
        self.written = self._footprints([op for op in self._accesses if op.name != "tt.load"])
        """Distinct bytes, by the number of the buffer."""

    def requested(self, op: Op) -> float:
        """The bytes of all its executions that its mask lets through."""
        sums, pointer = self._masks.get(op), op.operands[0]
        share = sums[1] / sums[0] if sums is not None and sums[0] else 1
        return float(self._executions[op.block] * pointer.numel * pointer.item_bytes * share)

    def live_share(self, op: Op, axis: int) -> float:
        """Of the tiles that it touches at all, the share of this axis that is not padding."""
        sums = self._masks.get(op)
        return float(sums[3 + axis] / sums[2]) if sums is not None and sums[2] else 1.0

    def reuse(self, load: Op) -> float:
        """How many times each byte of what it loads from is loaded."""
        numbers = self._numbers(load)
        others = [op for op in self._accesses if op.name == "tt.load" and self._numbers(op) == numbers]
        return sum(map(self.requested, others)) / max(sum(self.read.get(each, 0) for each in numbers), 1)

    def _numbers(self, op: Op) -> list[int]:
        return sorted({self._launch.buffer(at).number for at in self._kernel.bases[op]}) or [ELSEWHERE]

    def _sample_masks(self) -> None:
        factors = {op: found for op in self._accesses if (found := self._knowledge.factors(op.mask))}
        wholes = [factor for found in factors.values() for factor in found]
        programs = Programs(
            self._kernel,
            self._knowledge,
            self._launch,
            wholes=wholes,
            lanes=_MASK_LANES,
            most_trips=_MASK_TRIPS,
        )

        def observe(op: Op, weights: Array) -> None:
            """Sums the executions, their live shares, those with any, and the live shares of each axis."""
            if op not in factors:
                return
            rank = len(op.operands[0].shape) + 1
            partial = [each for factor in factors[op] if not (each := programs.values[factor]).all()]
            mask, axes = reduce(np.logical_and, aligned(partial or [np.ones(1, bool)], rank)), range(1, rank)
            live = np.count_nonzero(mask.reshape(len(mask), -1), 1) / mask[0].size
            sides = [mask.any(tuple(other for other in axes if other != axis)).mean(1) for axis in axes]
            sums = np.array([(weights * each).sum() for each in (1, live, live > 0, *sides)])
            self._masks[op] = self._masks.get(op, 0) + sums

        if factors:
            programs.run(observe)

    def _find_corners(self) -> None:
        """Two tiles of one shape that begin at the same address are taken to be the same."""
        unknown = self._knowledge.unknown
        placed = {op for op in self._accesses if op.operands[0] not in unknown}
        # With no tensor's size to bound them, repeated bytes can be found only in this way.
        most = _MOST_TILES * (1 if all(self._kernel.bases[op] for op in placed) else 8)
        if sum(self._executions[op.block] for op in placed) > most:
            return
        factors = {op: self._knowledge.factors(op.mask) for op in placed}
        firsts = [each for op in placed for each in (op.operands[0], *factors[op])]
        programs = Programs(self._kernel, self._knowledge, self._launch, firsts=firsts, lanes=4 * most)

        def observe(op: Op, weights: Array) -> None:
            if op in placed:
                corners, *masks = (
                    first_element(programs.values[each]).reshape(-1)
                    for each in (op.operands[0], *factors[op])
                )
                is_live = reduce(np.logical_and, masks, weights > 0)
                if is_live.any():
                    self._corners[op].append(np.broadcast_to(corners, weights.shape)[is_live])

        if not programs.is_sample:
            programs.run(observe)

    def _footprints(self, accesses: list[Op]) -> dict[int, int]:
        sizes = {
            each.number: each.nbytes for each in map(self._launch.buffer, range(len(self._launch.arguments)))
        }
        alike: dict[tuple[object, ...], list[Op]] = defaultdict(list)
        for op in accesses:
            alike[*self._numbers(op), op.operands[0].shape, op in self._corners].append(op)
        found: Counter[int] = Counter()
        for ops in alike.values():
            nbytes, numbers = sum(map(self.requested, ops)), self._numbers(ops[0])
            if ops[0] in self._corners:
                corners = np.sort(np.concatenate([each for op in ops for each in self._corners[op]]))
                nbytes *= (np.count_nonzero(np.diff(corners)) + 1) / len(corners)
            is_bounded = all(self._knowledge.runs[op.block] is not Runs.UNKNOWN for op in ops)
            for number in numbers:
                found[number] += round(nbytes / len(numbers)) if is_bounded else sizes.get(number, 0)
        return {
            number: sizes[number]
            if number != ELSEWHERE and nbytes > sizes[number] * (1 - _SAMPLING_ERROR)
            else nbytes
            for number, nbytes in found.items()
        }
