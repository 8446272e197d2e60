"""Telling tensors and storages apart, and seeing when they die, without keeping any of them alive."""

import weakref
from typing import Any

import torch

from torchtwin.ops import TensorSpec
from torchtwin.recorder.tape import Storage, View
from torchtwin.torch_private.tensors import address_of


class _Watched(weakref.ref[Any]):
    """PyTorch keeps a storage's Python object for as long as the C++ one lives, so this dies on the real free."""

    __slots__ = ("key", "storage", "views")
    key: int
    storage: Storage
    views: dict[object, View]


class Identities:
    def __init__(self) -> None:
        self.count = 0
        """Of the ops so far."""
        self._watched: dict[int, _Watched] = {}

    def view(self, tensor: torch.Tensor, spec: TensorSpec, *, is_output: bool) -> View:
        if spec.layout == "strided":
            return self.view_in(tensor.untyped_storage(), spec, int(tensor.storage_offset()), is_output)
        # Sparse and other layouts have no storage of their own, so the tensor stands for one.
        return self.view_in(tensor, spec, 0, is_output)

    def view_in(self, owner: Any, spec: TensorSpec, offset: int, is_output: bool) -> View:
        is_strided, address = spec.layout == "strided", address_of(owner)
        if (watched := self._watched.get(address)) is None:
            watched = self._watched[address] = _Watched(owner, self._on_death)
            watched.key, watched.storage, watched.views = address, Storage(0, self.count, is_output), {}
        storage, nbytes = watched.storage, owner.nbytes() if is_strided else spec.nbytes
        if nbytes > storage.nbytes:
            storage.nbytes = nbytes
        storage.last_use = self.count
        key = (offset, spec) if is_strided else None
        if (view := watched.views.get(key)) is None:
            view = watched.views[key] = View(storage, offset)
        return view

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        owner: Any = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        watched = self._watched.get(address_of(owner))
        return watched.storage if watched else None

    def owners(self) -> dict[Storage, Any]:
        """The storages that are alive, each with PyTorch's own object for it."""
        pairs = [(each.storage, each()) for each in list(self._watched.values())]
        return {storage: owner for storage, owner in pairs if owner is not None}

    def forget(self, key: int) -> None:
        """The memory behind a storage has been given back."""
        if watched := self._watched.pop(key, None):
            watched.storage.died = self.count

    def close(self) -> None:
        self._watched.clear()

    def _on_death(self, watched: _Watched) -> None:
        self.forget(watched.key)
