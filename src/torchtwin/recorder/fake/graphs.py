"""CUDA graphs in a fake capture: a graph's ops are recorded as it is captured, and written out at each replay."""

import dataclasses
import weakref
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

from msgspec.structs import replace

from torchtwin.agent.steps import StepFinder
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.placement import Knowledge
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.ops import Call, TensorSpec
from torchtwin.recorder.fake.operators import FakeRecorder
from torchtwin.recorder.places import Places
from torchtwin.recorder.tape import Entry, Storage, View
from torchtwin.twin import Scope


def record_graphs(gpus: Gpus, rank: FakeRank, finder: StepFinder | None = None) -> None:
    """From now on, the script may use CUDA graphs."""
    # One graph may hold the backward pass of another's forward pass, so they share what is known of that.
    numbers, places = count(1), Places()

    def capture() -> _Graph:
        return _Graph(Scope("cuda_graph", f"CUDA graph {next(numbers)}"), gpus, rank, finder, places)

    gpus.capture_graph = capture


class _Graph:
    """It is being captured from when it is made until `end`."""

    def __init__(
        self, scope: Scope, gpus: Gpus, rank: FakeRank, finder: StepFinder | None, places: Places
    ) -> None:
        self.scope, self._gpus, self._rank, self._finder = scope, gpus, rank, finder
        self._events: list[tuple[int, Callable[[], object]]] = []
        """What the step finder would have been told, each after so many of the recorded ops."""
        self._muted, self._listener = list(FakeRecorder.active), rank.listener
        for recorder in self._muted:  # Nothing runs while it is captured.
            recorder.writer.is_muted = True
        usage = gpus.memory.device_usage
        self._peak_before, usage.peak = usage.peak, usage.now
        self.recorder = FakeRecorder(rank)
        self.recorder.writer.places, self.stream = places, places.here().stream
        recorded = self.recorder.writer.tapes[0].entries
        if finder:
            finder.begin_graph(lambda event: self._events.append((len(recorded), event)))

    def end(self) -> None:
        writer, usage = self.recorder.writer, self._gpus.memory.device_usage
        self.survivors = {
            storage: weakref.ref(owner) for storage, owner in writer.identities.owners().items()
        }
        self.recorder.stop()
        self._rank.listener = self._listener
        for recorder in self._muted:
            recorder.writer.is_muted = False
        self._muted = []
        self._scratch_bytes, usage.peak = usage.peak - usage.now, max(usage.peak, self._peak_before)
        recorded = writer.tapes[0].entries
        self.positions = [at for at, entry in enumerate(recorded) if not _is_on_host(entry.call)]
        """Of the ops that a replay runs, among those that were recorded."""
        self.entries = [recorded[at] for at in self.positions]
        self._written = {
            view.storage for entry in self.entries for view in _changed_by(entry) if view.storage
        }
        if self._finder:
            self._finder.end_graph()

    def replay(self) -> None:
        usage, start = self._gpus.memory.device_usage, 0
        writing = cache(lambda recorder: _Replay(self, recorder))
        # An event may end a step, and so change who records.
        for position, event in [*self._events, (len(self.recorder.writer.tapes[0].entries), lambda: None)]:
            if (stop := bisect_left(self.positions, position)) > start:
                usage.peak = max(usage.peak, usage.now + self._scratch_bytes)
                for recorder in FakeRecorder.active:
                    writing(recorder).write(start, stop)
            start = stop
            event()
        for storage in self._written & self.survivors.keys():
            if (owner := self.survivors[storage]()) is not None and (block := vars(owner).get("block")):
                block.knowledge = max(block.knowledge, Knowledge.INVENTED)


class _Replay:
    """One replay, in one recorder's terms."""

    def __init__(self, graph: _Graph, recorder: FakeRecorder) -> None:
        self._graph, self._recorder, self._writer = graph, recorder, recorder.writer
        self._storages: dict[Storage, Storage] = {}
        self._views: dict[View, View] = {}
        places, here = self._writer.places, self._writer.places.here()
        captured = graph.recorder.writer.places
        self._place = cache(lambda place: places.replayed(place, captured, graph.stream, here, graph.scope))

    def write(self, start: int, stop: int) -> None:
        with self._writer.lock:
            for index in range(start, stop):
                entry = self._graph.entries[index]
                inputs, outputs = (
                    [self._view(view, spec, index) for view, spec in zip(views, specs, strict=True)]
                    for views, specs in (
                        (entry.inputs, entry.call.input_operands),
                        (entry.outputs, entry.call.output_operands),
                    )
                )
                call, place = self._call(entry.call), self._place(entry.place)
                self._writer.append(
                    dataclasses.replace(entry, call=call, inputs=inputs, outputs=outputs, place=place)
                )

    def _call(self, call: Call) -> Call:
        if call.collective is None:
            return call
        group = self._graph.recorder.collectives.groups.values[call.collective.group]
        return replace(
            call, collective=replace(call.collective, group=self._recorder.collectives.groups.number(group))
        )

    def _view(self, view: View, spec: Any, index: int) -> View:
        if (old := view.storage) is None:
            return self._views.setdefault(view, View())
        owner = self._graph.survivors[old]() if old in self._graph.survivors else None
        if owner is not None and isinstance(spec, TensorSpec):
            return self._writer.identities.view_in(owner, spec, view.offset, is_output=False)
        now = self._writer.identities.count
        if old not in self._storages:  # It lies in the graph's own pool.
            last = (
                len(self._graph.positions)
                if old.died is None
                else bisect_left(self._graph.positions, old.died)
            )
            self._storages[old] = dataclasses.replace(old, born=now, died=now + last - index)
        self._storages[old].last_use = now
        return self._views.setdefault(view, View(self._storages[old], view.offset))


def _is_on_host(call: Call) -> bool:
    specs = call.input_tensors + call.output_tensors
    return bool(specs) and all(spec.device == "cpu" for spec in specs)


def _changed_by(entry: Entry) -> list[View]:
    written = [
        entry.inputs[at] for position in entry.call.writes for at in entry.call.operand_range(position)
    ]
    read = {view.storage for view in entry.inputs}
    return [*written, *(view for view in entry.outputs if view.storage not in read)]
