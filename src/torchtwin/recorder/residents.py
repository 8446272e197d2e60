"""Which tensors of a script on a CPU would be on the GPU, and which would stay on the host.

A move to the CPU does nothing and shows in no operator, so the script's calls are watched while it sets up.

- Parameters, buffers, gradients and optimizer state that the script's variables lead to, and copies of weights:
  yes.
- Moved with `.to(device)` or made with `device=` before the first step, or made from such tensors: yes.
- Unfilled `zeros`, `ones`, `empty` and `full`, in a script that never moves anything: yes.
- Other data that the step does not touch, or only takes batches from; copies made after `.cpu()`: no.
"""

import gc
import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from torchtwin.agent.loops import frames, locals_of
from torchtwin.agent.sources import owner_of
from torchtwin.agent.torch_hooks import tensors_in
from torchtwin.patches import Function, Patches
from torchtwin.recorder.tape import Storage, Tape
from torchtwin.replayer.probes.memory import dense_parts
from torchtwin.torch_private.compiler.frames import before_compiling, is_compiling
from torchtwin.torch_private.modes import (
    no_modes,
    no_torch_function,
    push_function_mode,
    remove_function_mode,
)
from torchtwin.torch_private.tensors import has_storage
from torchtwin.twin import Phase

_BUFFERS = frozenset({"zeros", "empty", "ones", "full"})
_PICKS_ROWS = frozenset({"index", "index_select", "gather", "take"})
_MOST_CALLS, _MOST_OBJECTS, _MOST_ITEMS = 200_000, 200_000, 10_000
_OPAQUE = (type, FrameType, CodeType, torch.utils.data.Dataset, torch.utils.data.DataLoader)


class Side(Enum):
    DEVICE = auto()
    HOST = auto()
    BLANK = auto()
    """A buffer for which no device was named. It goes with the model, unless the script does name devices."""


class Placements(TorchFunctionMode):
    """Where the tensors that are made between `start` and `stop` are meant to be."""

    def __init__(self) -> None:
        super().__init__()
        self._sides = weakref.WeakKeyDictionary[UntypedStorage, Side]()
        self._names_devices, self._calls_left = False, 0
        self._patches = Patches()
        for name in () if torch.cuda.device_count() else ("cpu", "numpy"):
            self._patches.wrap(Tensor, name, self._watch_fetch)

    def start(self) -> None:
        if not torch.cuda.device_count():
            self._calls_left = _MOST_CALLS
            push_function_mode(self)
            os.register_at_fork(after_in_child=self.stop)
            before_compiling(
                self._patches, self.stop
            )  # It would be traced, and its going would undo the graph.

    def stop(self) -> None:
        self._calls_left = 0
        remove_function_mode(self)

    def close(self) -> None:
        self.stop()
        self._patches.close()

    def stays(self, owner: Any) -> bool:
        """Whether a storage is alive, and is not one that the script has asked to have on the host."""
        return owner is not None and (isinstance(owner, Tensor) or self._sides.get(owner) is not Side.HOST)

    def _watch_fetch(self, fetch: Function) -> Function:
        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and _is_plain(tensor):
                self._sides.setdefault(tensor.untyped_storage(), Side.HOST)
            return fetch(tensor, *args, **kwargs)

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._calls_left and not is_compiling():
            self._calls_left -= 1
            with no_torch_function():
                self._note(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = [each for each in tensors_in(args) if _is_plain(each)]
        is_moved = name == "to" and any(isinstance(each, str | torch.device | Tensor) for each in args[1:])
        is_named = is_moved or kwargs.get("device") is not None
        self._names_devices |= is_moved
        follows = any(isinstance(each, nn.Parameter) or self._side(each) is Side.DEVICE for each in inputs)
        for tensor in filter(_is_plain, inputs[:1] if name == "__setitem__" else tensors_in(result)):
            storage, side = tensor.untyped_storage(), self._side(tensor)
            if name == "cpu":
                side = Side.HOST
            elif is_named:  # moving one batch does not move the dataset that it is a view of
                side = Side.DEVICE if 2 * tensor.nbytes >= storage.nbytes() else side
            elif side is None:
                was_sent_back = bool(inputs) and self._side(inputs[0]) is Side.HOST and len(inputs) == 1
                blank = Side.BLANK if name in _BUFFERS else Side.HOST
                side = Side.DEVICE if follows and not was_sent_back else blank
            elif side is Side.BLANK and name.endswith("_") and name != "__get__":
                side = Side.DEVICE if follows else Side.HOST  # it is being filled with weights, or with data
            if side is not None:
                self._sides[storage] = side

    def _side(self, tensor: Tensor) -> Side | None:
        return self._sides.get(tensor.untyped_storage())

    def _is_placed(self, storage: UntypedStorage) -> bool:
        side = self._sides.get(storage)
        return side is Side.DEVICE or (side is Side.BLANK and not self._names_devices)

    def residents(self, optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
        """The tensors alive now that would be on the GPU, with one for each storage."""
        with no_modes(), no_torch_function():
            held = list(_reachable())
            weights = [each for each in held if isinstance(each, nn.Parameter)]
            owned: list[object] = [*weights, *(each.grad for each in weights if each.is_leaf)]
            owned += [each for m in held if isinstance(m, nn.Module) for each in m._buffers.values()]
            owned += [each for optimizer in optimizers for each in tensors_in(dict(optimizer.state))]
            found = {part.untyped_storage(): part for part in _parts(owned)}
            # Of what was made after the setup, a copy of a weight is known by its shape.
            shapes = {part.shape for part in _parts(weights) if part.dim() > 1}
            for part in _parts(held):
                storage = part.untyped_storage()
                if self._is_placed(storage) or (storage not in self._sides and part.shape in shapes):
                    found[storage] = part
            return list(found.values())

    def data_bytes(self, tape: Tape, owners: dict[Storage, Any]) -> int:
        """Of what a step only takes batches from, and the script did not put on its device."""
        batch: dict[Storage, int] = {}
        for entry in tape.entries:
            if not any(view.storage in owners for view in entry.inputs):
                continue
            call, made = entry.call, {view.storage for view in entry.outputs}
            picks = call.stem in _PICKS_ROWS
            for position, (view, spec) in enumerate(zip(entry.inputs, call.input_operands, strict=True)):
                if (storage := view.storage) is None or (storage in made and not call.writes):
                    continue
                if storage in made:
                    used = storage.nbytes
                elif entry.place.phase is Phase.LOADING or (picks and not position):
                    used = 0
                else:
                    used = getattr(spec, "span_bytes", 0)
                batch[storage] = max(batch.get(storage, 0), used)
        return sum(
            max(storage.nbytes - used, 0)
            for storage, used in batch.items()
            if not (storage.made_by_op or storage.role)
            and isinstance(owner := owners.get(storage), UntypedStorage)
            and not self._is_placed(owner)
        )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    )
    return is_dense and tensor.is_cpu and has_storage(tensor)


def _parts(values: Iterable[object]) -> Iterator[Tensor]:
    return filter(
        _is_plain, (part for each in values if isinstance(each, Tensor) for part in dense_parts(each))
    )


def _reachable() -> Iterator[Tensor | nn.Module]:
    """From the script's variables, nearest first. Datasets are not entered."""
    users = [frame for frame in frames() if owner_of(frame.f_code.co_filename) == "user"]
    waiting = deque[Any](names for frame in users for names in (locals_of(frame), frame.f_globals))
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.popleft()) in seen or issubclass(kind := type(each), _OPAQUE):
            continue
        seen[id(each)] = each
        if issubclass(kind, Tensor | nn.Module):
            yield each
        if issubclass(kind, ModuleType):
            file = vars(each).get("__file__")
            waiting += [vars(each)] if isinstance(file, str) and owner_of(file) == "user" else []
        elif kind is FunctionType:
            waiting += each.__closure__ or ()
        elif not issubclass(kind, Tensor):
            waiting += itertools.islice(filter(gc.is_tracked, gc.get_referents(each)), _MOST_ITEMS)
