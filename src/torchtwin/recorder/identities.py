"""Telling tensors and storages apart, and seeing when they die, without keeping any of them alive."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtwin.ops import TensorSpec
from torchtwin.recorder.tape import Storage, View
from torchtwin.torch_private.tensors import address_of


@dataclass(slots=True)
class _Watched:
    storage: Storage
    reference: Any
    views: dict[object, View] = field(default_factory=dict)


class Identities:
    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._watched: dict[int, _Watched] = {}

    def view(self, tensor: torch.Tensor, spec: TensorSpec, *, is_output: bool) -> View:
        # Sparse and other layouts have no storage of their own, so the tensor stands for one.
        owner: Any = tensor.untyped_storage() if spec.layout == "strided" else tensor
        return self.view_in(
            owner, spec, 0 if owner is tensor else int(tensor.storage_offset()), is_output=is_output
        )

    def view_in(self, owner: Any, spec: TensorSpec, offset: int, *, is_output: bool) -> View:
        is_strided = spec.layout == "strided"
        nbytes = owner.nbytes() if is_strided else spec.nbytes
        watched = self._watch(owner, is_output)
        watched.storage.nbytes = max(watched.storage.nbytes, nbytes)
        watched.storage.last_use = self._clock()
        key = (offset, spec if is_strided else None)
        if key not in watched.views:
            watched.views[key] = View(watched.storage, offset)
        return watched.views[key]

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        owner: Any = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        watched = self._watched.get(address_of(owner))
        return watched.storage if watched else None

    def owners(self) -> dict[Storage, Any]:
        """The storages that are alive, each with PyTorch's own object for it."""
        pairs = [(each.storage, each.reference()) for each in list(self._watched.values())]
        return {storage: owner for storage, owner in pairs if owner is not None}

    def forget(self, key: int) -> None:
        """The memory behind a storage has been given back."""
        if watched := self._watched.pop(key, None):
            watched.storage.died = self._clock()

    def close(self) -> None:
        self._watched.clear()

    def _watch(self, owner: Any, made_by_op: bool) -> _Watched:
        key = address_of(owner)
        if key not in self._watched:
            # PyTorch keeps the Python object for as long as the C++ one lives, so this fires on the real free.
            reference = weakref.ref(owner, lambda _: self.forget(key))
            self._watched[key] = _Watched(Storage(0, self._clock(), made_by_op), reference)
        return self._watched[key]
