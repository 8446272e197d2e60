"""Turning a tape into a program: numbering tensors, and working out how long each storage was held."""

from array import array
from functools import cache

import numpy as np
from msgspec.structs import replace

from torchtwin.ops import Call
from torchtwin.recorder.profiled import Measurement
from torchtwin.recorder.tape import Entry, Place, Storage, Tape, View
from torchtwin.twin import (
    HANDED_ON,
    KEPT,
    NONE,
    Content,
    Floats,
    Phase,
    Program,
    ProgramBuilder,
    Role,
    Scope,
    Summary,
)


class Assembly:
    def __init__(self, tape: Tape, measurement: Measurement | None) -> None:
        """The measurement shows where the recorder itself changed the path that autograd took."""
        self._tape = tape
        self._last_use: dict[Storage, int] = {}
        for index, entry in enumerate(tape.entries):
            for view in entry.inputs + entry.outputs:
                if view.storage is not None:
                    self._last_use[view.storage] = index
        self._same_view: dict[View, View] = {}
        self._same_storage: dict[Storage, Storage] = {}
        self._successor: dict[Storage, Storage] = {}
        for index, entry in enumerate(tape.entries if measurement else ()):
            if measurement and index in measurement.in_place:
                self._make_in_place(index, entry)
            elif (
                measurement and entry.call.name == "aten::clone" and np.isnan(measurement.duration_us[index])
            ):
                self._drop_gradient_copy(index, entry)

    def program(self) -> Program:
        builder = ProgramBuilder()
        scopes: dict[tuple[Scope, ...], int] = {(): NONE}

        def scope_number(chain: tuple[Scope, ...]) -> int:
            if chain not in scopes:
                inner = chain[-1]
                scopes[chain] = builder.scope(inner.kind, inner.name, scope_number(chain[:-1]), inner.type)
            return scopes[chain]

        @cache
        def place_row(place: Place) -> tuple[int, ...]:
            source = builder.source(place.source.file, place.source.line) if place.source else NONE
            return scope_number(place.scopes), source, place.thread, place.stream, place.phase

        @cache
        def content(nbytes: int, role: Role | None, values: Summary | None) -> int:
            return builder.content(Content(nbytes, role, values))

        # Straight into columns, with no record for each operand: a step can have millions.
        ops, operands = array("q"), array("q")
        tensors: dict[View, int] = {}
        storages: dict[Storage, int] = {}
        calls: dict[int, int] = {}
        updating = _work_on_finished_gradients(self._tape.entries)
        for index, entry in enumerate(self._tape.entries):
            for position, view in enumerate(entry.inputs + entry.outputs):
                tensor = tensors.setdefault(self._same_view.get(view, view), len(tensors))
                if view.storage is None:
                    operands.extend((tensor, NONE, 0, content(0, None, None), 0))
                    continue
                first = self._same_storage.get(view.storage, view.storage)
                last = self._successor.get(first, first)
                kind = content(
                    first.nbytes, last.role, (entry.summaries and entry.summaries.get(position)) or None
                )
                held = self._held(last, index) if self._last_use[last] == index else 0
                operands.extend((tensor, storages.setdefault(first, len(storages)), view.offset, kind, held))
            if id(entry.call) not in calls:
                calls[id(entry.call)] = builder.call(entry.call)
            ops.append(calls[id(entry.call)])
            ops.extend(
                place_row(entry.place._replace(phase=Phase.OPTIMIZER) if index in updating else entry.place)
            )
        del tensors, storages
        builder.extend(np.frombuffer(ops, np.int64), np.frombuffer(operands, np.int64))
        del ops, operands
        return builder.build()

    def released_bytes(self) -> Floats:
        """Host memory freed just before each op, and after the last."""
        ops = len(self._tape.entries)
        released = np.zeros(ops + 1)
        for storage in self._last_use:
            if storage.died is not None and storage.born >= self._tape.first:
                position = storage.died - self._tape.first
                released[position if position <= ops else min(position - ops, ops)] += storage.nbytes
        return released

    def _held(self, storage: Storage, index: int) -> int:
        first, ops = self._tape.first, len(self._tape.entries)
        is_new = storage.made_by_op and storage.born >= first
        if storage.last_use >= first + ops and is_new:
            return HANDED_ON
        if storage.died is None or storage.died - first > (2 * ops if is_new else ops):
            return KEPT
        return max(storage.died - first - 1 - index, 0 if is_new else 1)

    def _make_in_place(self, index: int, entry: Entry) -> None:
        """Under a mode, autograd sums gradients into a new tensor. Otherwise it reuses one of the two."""
        call = entry.call
        swappable = call.name == "aten::add" and len(entry.inputs) == 2
        for position in (0, 1) if swappable else (0,):
            if not call.writes and self._reuse_input(index, entry, position):
                args = (call.args[1], call.args[0], *call.args[2:]) if position else call.args
                entry.inputs = entry.inputs[::-1] if position else entry.inputs
                entry.call = replace(call, name=f"{call.name}_", args=args, writes=(0,))
                return

    def _drop_gradient_copy(self, index: int, entry: Entry) -> None:
        """A watched sparse gradient is copied into `.grad`. An unwatched one is just kept."""
        accumulates = any(scope.name.endswith("AccumulateGrad") for scope in entry.place.scopes)
        if accumulates and self._reuse_input(index, entry, 0):
            entry.call = Call("aten::detach", "", entry.call.args[:1], entry.call.outputs)
            entry.elapsed_us = 0.0

    def _reuse_input(self, index: int, entry: Entry, position: int) -> bool:
        """Make an op's result the same tensor as one of its inputs, if nothing else needs that input."""
        if len(entry.outputs) != 1 or not entry.inputs:
            return False
        view, result = entry.inputs[position], entry.outputs[0]
        storage = view.storage
        if (
            storage is None
            or result.storage is None
            or (view.offset, storage.nbytes) != (0, result.storage.nbytes)
        ):
            return False
        is_spare = (
            storage.made_by_op and storage.born >= self._tape.first and self._last_use[storage] == index
        )
        is_shared = sum(other.storage is storage for other in entry.inputs) > 1
        if not is_spare or is_shared or entry.call.input_operands[position] != entry.call.output_operands[0]:
            return False
        first = self._same_storage.get(storage, storage)
        self._same_view[result] = self._same_view.get(view, view)
        self._same_storage[result.storage] = first
        self._successor[first] = result.storage
        return True


def _work_on_finished_gradients(entries: list[Entry]) -> range:
    """Unscaling and clipping come between the backward pass and the optimizer, and count as the optimizer's."""
    phases = [entry.place.phase for entry in entries]
    start = max((at + 1 for at, phase in enumerate(phases) if phase == Phase.BACKWARD), default=len(phases))
    stop = next((at for at in range(start, len(phases)) if phases[at] != Phase.FORWARD), start)
    reading = (
        at
        for at in range(start, stop)
        if any(view.storage and view.storage.role == "gradient" for view in entries[at].inputs)
    )
    return range(next(reading, stop), stop)
