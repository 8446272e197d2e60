"""What each node of a Chakra graph waits for. A node only ever names earlier ones, so there is no cycle."""

from collections import defaultdict
from typing import NamedTuple

from torchtwin.twin import NONE, Op


class Needs(NamedTuple):
    makers: set[int]
    """The host nodes of the ops that made its tensors and handles."""
    work: set[int]
    """The nodes that last wrote what it reads, and that last used what it writes."""


class DataDependencies:
    def __init__(self) -> None:
        self._makers: dict[int, int] = {}
        self._writers: dict[int, int] = {}
        self._readers: defaultdict[int, set[int]] = defaultdict(set)
        self._handles: dict[int, set[int]] = {}

    def needs(self, op: Op) -> Needs:
        makers = {self._makers[operand.tensor] for operand in op.inputs if operand.tensor in self._makers}
        work = {self._writers[operand.storage] for operand in op.inputs if operand.storage in self._writers}
        for storage in _written(op):
            work |= self._readers[storage]
        for operand in op.inputs:
            work |= self._handles.get(operand.tensor, set())
        return Needs(makers, work)

    def record(self, op: Op, host: int, done: int, *, reads: bool, handle: set[int]) -> None:
        """`done` is the node at which the op's work is complete, and `handle` what its handle stands for."""
        given = {operand.storage for operand in op.inputs} - {NONE}
        for storage in given if reads else ():
            self._readers[storage].add(done)
        for storage in _written(op) | ({operand.storage for operand in op.outputs} - given - {NONE}):
            self._writers[storage], self._readers[storage] = done, set()
        for operand in op.outputs:
            self._makers[operand.tensor] = host
            if operand.storage == NONE:
                self._handles[operand.tensor] = handle


def _written(op: Op) -> set[int]:
    return {op.inputs[at].storage for position in op.call.writes for at in op.call.operand_range(position)}
