"""What data parallelism and the optimizer add around a unit of weights.

It follows `strategies/weights.py` and `strategies/optimizer.py`, and a test compares it with their recording.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torchtwin.ops import WAIT, Call, Collective, CollectiveKind, TensorSpec, collective_call, tensor_spec
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.planning.template import Unit
from torchtwin.strategies.layout import Layout
from torchtwin.twin import Phase, Role

DATA_GROUP, WORLD_GROUP, TIED_GROUP, FIRST_LANE = 1, 2, 3, 4


class Flat(NamedTuple):
    """A one-dimensional tensor, and the buffer that it lies in."""

    spec: TensorSpec
    buffer: Buffer


def flat(
    name: Hashable, dtype: str, length: int, depth: int | None = 0, per_micro_batch: bool = True
) -> Flat:
    spec = tensor_spec(dtype, (length,), device="cuda")
    return Flat(spec, Buffer(name, spec.nbytes, depth, per_micro_batch))


def operation(name: str, inputs: Sequence[Flat], outputs: Sequence[Flat] = ()) -> Line:
    listed = name.startswith(("_foreach", "_fused"))
    args = tuple((each.spec,) if listed else each.spec for each in inputs)
    call = Call(f"aten::{name}", None, args, tuple(each.spec for each in outputs))
    return Line(call, tuple(each.buffer for each in (*inputs, *outputs)))


def transfer(
    kind: CollectiveKind,
    group: int,
    sent: Flat | None,
    received: Flat | None,
    handle: Buffer | None = None,
    peer: int | None = None,
) -> Line:
    """With no handle to wait for, it blocks."""
    sides = [[each] if each else [] for each in (sent, received)]
    sizes = (sum(each.spec.nbytes for each in side) for side in sides)
    described = Collective(kind, group, next(sizes), next(sizes), peer, blocking=handle is None)
    call = collective_call(described, *([each.spec for each in side] for side in sides))
    return Line(call, (*(each.buffer for side in sides for each in side), handle or Buffer("blocking", None)))


def wait(handle: Buffer) -> Line:
    return Line(WAIT, (handle,))


class Replicas:
    """The lines for one unit. Those of a layer's unit move with the depth; the others belong to the stage."""

    def __init__(self, unit: Unit, layout: Layout, in_layer: bool) -> None:
        self._unit, self._dp, self._depth = unit, layout.dp, 0 if in_layer else None
        self.shard = layout.shard if layout.dp > 1 else "none"
        self._share = -(-unit.weights.numel // layout.dp)
        whole = self._share * layout.dp
        self._owned = whole if self.shard == "none" else self._share
        stored = self._share if self.shard == "full" else whole
        self._weights = self._state("weights", unit.weights.dtype, stored)
        self._gradient = self._state("gradient", unit.gradient.dtype, stored)
        self._master = self._part(self._weights) if unit.weights.dtype == "float32" else self._state("master")
        self._master_gradient = (
            self._part(self._gradient) if unit.gradient.dtype == "float32" else self._state("master gradient")
        )
        self._handle = Buffer(("under way", unit), None, self._depth, per_micro_batch=False)

    def used_as(self, buffer: Buffer, forward: bool) -> Buffer:
        """What a traced pass's buffer for the weights or the gradient stands for."""
        if self.shard != "full" or buffer.name not in (("weights", self._unit), ("gradient", self._unit)):
            return buffer
        return (
            self._gathered(forward) if buffer.name == ("weights", self._unit) else self._whole_gradient()
        ).buffer

    def begin_step(self) -> list[Line]:
        """The gather that follows an update overlaps the next step, so it is placed at the start."""
        lines = [operation("zero_", [self._gradient], [self._gradient])]
        if self.shard == "optimizer":
            lines.append(
                transfer(
                    "all_gather", DATA_GROUP, self._part(self._weights), self._weights, self._published()
                )
            )
        return lines

    def prefetch(self, forward: bool) -> list[Line]:
        if self.shard != "full":
            return []
        whole = self._gathered(forward)
        handle = Buffer(("gathering", whole.buffer.name), None)
        return [
            operation("empty", [], [whole]),
            transfer("all_gather", DATA_GROUP, self._weights, whole, handle),
        ]

    def open(self, forward: bool, first_use: bool) -> list[Line]:
        if self.shard != "full":
            return [wait(self._published())] if self.shard == "optimizer" and first_use else []
        lines = [wait(Buffer(("gathering", self._gathered(forward).buffer.name), None))]
        return lines if forward else [*lines, operation("zeros", [], [self._whole_gradient()])]

    def reduce(self, last_use: bool) -> list[Line]:
        """After a backward pass."""
        if self.shard == "full":
            share, handle = self._reduced()
            scatter = transfer("reduce_scatter", DATA_GROUP, self._whole_gradient(), share, handle)
            return [operation("empty", [], [share]), scatter]
        if self._dp == 1 or not last_use:
            return []
        gradient, kind = self._gradient, _REDUCTIONS[self.shard]
        return [
            operation("div_", [gradient], [gradient]),
            transfer(kind, DATA_GROUP, gradient, self._part(gradient), self._handle),
        ]

    def settle_pass(self) -> list[Line]:
        """Finish the reduction that a fully sharded unit began after a backward pass."""
        if self.shard != "full":
            return []
        share, handle = self._reduced()
        kept_until_now = operation("record_stream", [self._whole_gradient()])
        return [wait(handle), kept_until_now, operation("add_", [self._gradient, share], [self._gradient])]

    def settle_step(self) -> list[Line]:
        return [wait(self._handle)] if self._dp > 1 and self.shard != "full" else []

    def sum_with_tied_copy(self) -> list[Line]:
        return [transfer("all_reduce", TIED_GROUP, self._part(self._gradient), self._part(self._gradient))]

    def measure_gradient(self) -> list[Line]:
        gradient, lines = self._master_gradient, []
        if self._unit.gradient.dtype != "float32":
            lines = [
                operation("_to_copy", [self._part(self._gradient)], [gradient]),
                operation("div_", [gradient], [gradient]),
            ]
        return [*lines, operation("_foreach_norm", [gradient])]

    def update(self) -> list[Line]:
        gradient, master, weights = self._master_gradient, self._master, self._part(self._weights)
        lines = [
            operation("_foreach_mul_", [gradient]),
            operation("_fused_adamw_", [master, gradient, self._state("mean"), self._state("variance")]),
        ]
        if master != weights:
            lines.append(operation("copy_", [weights, master], [weights]))
        return [line._replace(phase=Phase.OPTIMIZER) for line in lines]

    def _state(self, name: str, dtype: str = "float32", length: int | None = None) -> Flat:
        spec, buffer = flat(
            (name, self._unit), dtype, length or self._owned, self._depth, per_micro_batch=False
        )
        return Flat(spec, buffer._replace(role=_ROLES.get(name)))

    def _part(self, whole: Flat) -> Flat:
        """What this rank updates of it."""
        return Flat(tensor_spec(whole.spec.dtype, (self._owned,), device="cuda"), whole.buffer)

    def _published(self) -> Buffer:
        return self._handle._replace(name=("published", self._unit))

    def _gathered(self, forward: bool) -> Flat:
        return flat(("gathered", self._unit, forward), self._unit.weights.dtype, self._share * self._dp)

    def _whole_gradient(self) -> Flat:
        return flat(("whole gradient", self._unit), self._unit.gradient.dtype, self._share * self._dp)

    def _reduced(self) -> tuple[Flat, Buffer]:
        return flat(("reduced", self._unit), self._unit.gradient.dtype, self._share), Buffer(
            ("reducing", self._unit), None
        )


_ROLES: dict[str, Role] = {
    "weights": "parameter",
    "gradient": "gradient",
    "mean": "optimizer_state",
    "variance": "optimizer_state",
}
_REDUCTIONS: dict[str, CollectiveKind] = {"none": "all_reduce", "optimizer": "reduce_scatter"}
