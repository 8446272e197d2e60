"""What each storage of a step is for, and whether it grows with the batch."""

from collections.abc import Callable, Collection
from enum import IntEnum
from functools import cached_property

import numpy as np

from torchtwin.ops import Call, Family, TensorSpec
from torchtwin.ops.entries import MULTIPLYING_FAMILIES
from torchtwin.twin import NONE, Ints, Mask, Phase, Program
from torchtwin.twin.liveness import Lifetimes
from torchtwin.twin.passes.rewriting import working_family

_MOST_HOPS = 8
"""From a weight to its gathered, cast and transposed copy, or from a gradient to the shard that is kept."""
_MOVING = (Family.COPY, Family.ELEMENTWISE, Family.FOREACH, Family.COMMUNICATION)
_TAKING_DATA = (*MULTIPLYING_FAMILIES, Family.GATHER, Family.NORMALIZATION, Family.BATCH_NORM)


class Use(IntEnum):
    WEIGHTS = 0
    WEIGHT_COPIES = 1
    GRADIENTS = 2
    OPTIMIZER = 3
    ACTIVATIONS = 4
    TEMPORARY = 5
    OTHER = 6


class Storages:
    """Its masks have an entry for each storage of `lives`. Roles say what they can, and the data flow the rest."""

    def __init__(self, program: Program, lives: Lifetimes, input_shapes: Collection[tuple[int, ...]]) -> None:
        self._program, self._lives, self._input_shapes, table = (
            program,
            lives,
            set(input_shapes),
            program.table,
        )
        self._specs, spec_of_row = program.operand_specs()
        rows = np.flatnonzero(table.column("storage") != NONE)
        self._spec, self._op = spec_of_row[rows], table.operand_owners()[rows]
        self._storage = np.searchsorted(lives.storage, table.column("storage")[rows])
        self._phase = table.column("phase")[self._op]
        self._born_in = np.append(table.column("phase"), NONE)[lives.born]
        self.is_resident = (lives.born == NONE) & (lives.freed >= lives.ops - 1)

        written = np.array([flag for call in program.calls for flag in _written(call)], bool)[self._spec]
        pairs = self._op * len(lives.storage) + self._storage
        self._reads = ~np.isin(pairs, pairs[written])
        # A view, a fill or an allocation takes nothing from another storage.
        self._writes = written & self._of_ops(self._reads)

    @cached_property
    def uses(self) -> Ints:
        lives, phases = self._lives, self._program.table.column("phase")
        backward = np.append(np.flatnonzero(phases == Phase.BACKWARD), lives.ops)
        next_backward = backward[np.searchsorted(backward, lives.born)]
        is_saved = (lives.freed >= next_backward) | (next_backward == lives.ops)
        is_recomputed = self._recomputing[np.append(self._program.table.column("scope"), NONE)[lives.born]]
        choices = {
            Use.WEIGHTS: self._weights,
            Use.GRADIENTS: self._gradients,
            Use.OPTIMIZER: self._optimizer,
            Use.OTHER: (lives.born == NONE) | (self._born_in == Phase.LOADING),
            Use.TEMPORARY: self._born_in == Phase.OPTIMIZER,
            Use.WEIGHT_COPIES: self._derived,
            Use.ACTIVATIONS: ((self._born_in == Phase.FORWARD) & is_saved) | is_recomputed,
        }
        return np.select(list(choices.values()), list(choices), Use.TEMPORARY)

    def grow_with(self, batch: int) -> Mask:
        has_batch = self._having(lambda spec: spec.shape[:1] == (batch,))
        is_cache = has_batch & self._among(self._writes & (self._phase == Phase.FORWARD))
        is_model = self._with_role("parameter") | self._gradients | self._optimizer | self._derived
        is_passing = ~self.is_resident & (self._born_in != Phase.OPTIMIZER) & ~self._weights
        return np.asarray((is_passing | self._inputs | is_cache) & ~is_model)

    @cached_property
    def _weights(self) -> Mask:
        if (named := self._with_role("parameter", "buffer")).any():
            return named
        # A trace names none.
        is_read = self._among(self._reads & (self._phase == Phase.FORWARD))
        return np.asarray(self.is_resident & is_read & ~self._inputs)

    @cached_property
    def _gradients(self) -> Mask:
        """With the buckets that they are gathered in, and what they are before a cast or a reduction."""
        in_backward, is_new = self._phase == Phase.BACKWARD, self._born_in == Phase.BACKWARD
        found = self._with_role("gradient") | (is_new & self._among(self._phase == Phase.OPTIMIZER))
        found |= self.is_resident & self._among(self._writes & in_backward) & ~self._weights
        moves = self._reads & in_backward & self._in_families(_MOVING) & self._of_ops(self._writes)
        for _ in range(_MOST_HOPS):
            more = is_new & ~found & self._among(moves & ~self._of_ops(self._writes & ~found[self._storage]))
            if not more.any():
                break
            found |= more
        return np.asarray(found)

    @cached_property
    def _optimizer(self) -> Mask:
        is_its_own = self.is_resident & ~self._among(self._phase != Phase.OPTIMIZER)
        return np.asarray(self._with_role("optimizer_state") | is_its_own)

    @cached_property
    def _derived(self) -> Mask:
        """Made from the model alone. A resident tensor beside a weight is taken for its scales, unless it is data."""
        model = self._weights | self._gradients | self._optimizer
        found, is_written = model.copy(), self._among(self._writes) & ~self.is_resident
        reads = self._reads & ~(
            (self.is_resident & ~model & ~self._inputs)[self._storage] & ~self._in_families(_TAKING_DATA)
        )
        for _ in range(_MOST_HOPS):
            is_clean = self._of_ops(reads) & ~self._of_ops(reads & ~found[self._storage])
            more = is_written & ~found & ~self._among(self._writes & ~is_clean)
            if not more.any():
                break
            found |= more
        return np.asarray(found & ~model)

    @cached_property
    def _inputs(self) -> Mask:
        return self._having(lambda spec: spec.shape in self._input_shapes) & self._with_role(None)

    @cached_property
    def _recomputing(self) -> Mask:
        """For each scope, and last for none: whether it is of a module that runs inside an autograd node."""
        scopes = self._program.scopes
        in_node, found = [False] * (len(scopes) + 1), [False] * (len(scopes) + 1)
        for number, scope in enumerate(scopes):
            in_node[number] = scope.kind == "autograd" or in_node[scope.parent]
            inherits = found[scope.parent] and scope.kind != "autograd"
            found[number] = inherits or (scope.kind == "module" and in_node[number])
        return np.array(found, bool)

    def _with_role(self, *roles: str | None) -> Mask:
        return np.array([role in roles for role in self._lives.role], bool)

    def _having(self, question: Callable[[TensorSpec], bool]) -> Mask:
        answers = np.array([isinstance(spec, TensorSpec) and question(spec) for spec in self._specs], bool)
        return self._among(answers[self._spec])

    def _in_families(self, families: Collection[Family]) -> Mask:
        return np.asarray(self._program.of_each_op(lambda call: working_family(call) in families)[self._op])

    def _among(self, rows: Mask) -> Mask:
        """The storages of these operands."""
        found = np.zeros(len(self._lives.storage), bool)
        found[self._storage[rows]] = True
        return found

    def _of_ops(self, rows: Mask) -> Mask:
        """All the operands of the ops that have one of these."""
        found = np.zeros(self._lives.ops, bool)
        found[self._op[rows]] = True
        return found[self._op]


def _written(call: Call) -> list[bool]:
    flags = [False] * len(call.input_operands) + [True] * len(call.output_operands)
    for position in call.writes:
        for operand in call.operand_range(position):
            flags[operand] = True
    return flags
