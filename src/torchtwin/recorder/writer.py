"""Writing ops onto tapes: the part that the recorders of operators, collectives and streams share."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch
from torch.nn import Module

from torchtwin.ops import Call, TensorSpec
from torchtwin.recorder.arguments import spec_of
from torchtwin.recorder.autocast import IdleAutocast
from torchtwin.recorder.identities import Identities
from torchtwin.recorder.places import Places
from torchtwin.recorder.summarise import summarise
from torchtwin.recorder.tape import Entry, Place, Tape, View
from torchtwin.replayer.probes.memory import dense_parts
from torchtwin.twin import Phase, Role, Summary

Summaries = dict[int, Summary | None]
_NOWHERE = Place((), None, Phase.FORWARD, 0, 0)


class TapeWriter:
    def __init__(self) -> None:
        self.tapes: list[Tape] = []
        self.summarising = self.locating = True
        self.is_muted = False
        self.most_entries = math.inf
        """Of this tape. Later ops are skimmed."""
        self.summarise = summarise
        self.places = Places()
        self.identities = Identities()
        self.lock = threading.RLock()
        self._calls: dict[bytes, Call] = {}

    def new_tape(self) -> None:
        self.tapes.append(
            Tape(self.identities.count, block=IdleAutocast.installed and IdleAutocast.installed.block)
        )

    def read(
        self, tensors: Sequence[torch.Tensor], specs: Iterable[TensorSpec] | None = None
    ) -> tuple[list[View], Summaries]:
        """The inputs of an op that is about to run, with summaries of those that come from before the step."""
        views, summaries = list[View](), Summaries()
        step, first, view_of = len(self.tapes), self.tapes[-1].first, self.identities.view
        for tensor, spec in zip(tensors, specs or map(spec_of, tensors), strict=True):
            view = view_of(tensor, spec, is_output=False)
            if view.last_step != step:
                view.last_step, storage = step, view.storage
                if self.summarising and storage and (storage.born < first or not storage.made_by_op):
                    summaries[len(views)] = self.summarise(tensor)
            views.append(view)
        return views, summaries

    def written(self, tensors: Sequence[torch.Tensor], specs: Iterable[TensorSpec]) -> list[View]:
        views = []
        for tensor, spec in zip(tensors, specs, strict=True):
            views.append(view := self.identities.view(tensor, spec, is_output=True))
            view.last_step = len(self.tapes)
        return views

    def skim(self, arguments: Iterable[object]) -> None:
        """Count an op, and note which known storages it uses, but keep no entry."""
        for argument in arguments:
            for each in argument if type(argument) is list else (argument,):
                if isinstance(each, torch.Tensor) and (storage := self.identities.storage_of(each)):
                    storage.last_use = self.identities.count
        self.identities.count += 1
        self.tapes[-1].skimmed += 1

    def add(self, call: Call, inputs: list[View], outputs: list[View], *, stream: Any = None) -> Entry:
        return self.append(
            Entry(call, inputs, outputs, self.places.here(stream) if self.locating else _NOWHERE)
        )

    def append(self, entry: Entry) -> Entry:
        entry.call = self._calls.setdefault(msgspec.msgpack.encode(entry.call), entry.call)
        if not self.is_muted:
            self.tapes[-1].entries.append(entry)
            self.identities.count += 1
        return entry

    def assign_roles(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Called when a step ends, while its gradients are still alive."""
        # Not `root.buffers()`: a module may have something else by that name, as Megatron's wrapper has.
        parameters = [parameter for root in self.places.roots for parameter in Module.parameters(root)]
        for optimizer in optimizers:
            parameters += [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._assign("optimizer_state", (v for state in optimizer.state.values() for v in _values(state)))
        self._assign("buffer", (buffer for root in self.places.roots for buffer in Module.buffers(root)))
        self._assign("parameter", parameters)
        self._assign("gradient", (parameter.grad for parameter in parameters if parameter.is_leaf))

    def _assign(self, role: Role, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                for part in [tensor] if tensor.is_sparse else dense_parts(tensor):
                    if storage := self.identities.storage_of(part):
                        storage.role = role


def _values(state: object) -> Iterable[object]:
    return state.values() if isinstance(state, dict) else (state,)
