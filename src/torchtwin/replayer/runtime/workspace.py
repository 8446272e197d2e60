"""The tensors that a step starts from: made-up weights, optimizer state and data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import layouts
from .host import host
from .values import Recipe

_GOLDEN_RATIO = 0.618034


class Workspace:
    """A step keeps here, as attributes, every tensor that more than one of its functions uses."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.can_pin = self.device.type == "cuda"
        self.host: Callable[[int], None] = host
        self.network: Any = None
        self.streams: Any = None
        self._storages: dict[int, torch.Tensor] = {}
        self._changing: list[tuple[torch.Tensor, Recipe, int]] = []
        self._lookups: list[tuple[torch.Tensor, int]] = []

    def set_host_work(self, on: bool) -> None:
        self.host = host if on else _no_host_work

    def tensor(
        self,
        dtype: torch.dtype,
        shape: Sequence[int],
        values: Recipe | None,
        seed: int = 0,
        *,
        strides: Sequence[int] | None = None,
        storage: tuple[int, int] | None = None,
        offset: int = 0,
        on_host: bool = False,
        pinned: bool = False,
        changes: bool = False,
        rows: int | None = None,
        **layout: Any,
    ) -> torch.Tensor:
        """`storage` is a number and a size in bytes: tensors that give the same number share memory.

        `changes` says that the step writes to it. `rows` is the size of a large table that it indexes.
        """
        device = torch.device("cpu") if on_host else self.device
        if "layout" in layout:
            return layouts.unstrided(dtype, shape, device, **layout)
        pinned = pinned and on_host and self.can_pin
        if storage is not None:
            number, nbytes = storage
            if number not in self._storages:
                self._storages[number] = torch.zeros(
                    nbytes, dtype=torch.uint8, device=device, pin_memory=pinned
                )
            tensor = layouts.alias(self._storages[number], dtype, shape, strides, offset)
        else:
            strides = layouts.strides_or_contiguous(shape, strides)
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device, pin_memory=pinned)
        if values is not None:
            fill(tensor, values, seed)
            if changes:
                self._changing.append((tensor, values, seed))
        if rows is not None:
            self._lookups.append((tensor, rows))
        return layouts.with_flags(tensor, **layout)

    def restore(self) -> None:
        """Undo the steps' updates. Training on one batch for ever would end in denormals or infinities."""
        for tensor, values, seed in self._changing:
            fill(tensor, values, seed)

    def next_batch(self) -> None:
        """Look up other rows of large tables, with the same skew. The same rows would stay in the cache."""
        for indices, rows in self._lookups:
            layouts.without_broadcasts(indices).add_(int(rows * _GOLDEN_RATIO)).remainder_(rows)

    def is_finite(self) -> bool:
        floating = (tensor for tensor, _, _ in self._changing if tensor.is_floating_point())
        return not any(bool(tensor.isnan().any()) for tensor in floating)


def fill(tensor: torch.Tensor, recipe: Recipe, seed: int) -> None:
    tensor = layouts.without_broadcasts(tensor)
    if not tensor.numel():
        return
    values = recipe(tensor.shape, torch.Generator().manual_seed(seed))
    if str(tensor.dtype).endswith(
        "_x2"
    ):  # PyTorch can only store these, and any bits are two finite numbers.
        tensor, values = tensor.view(torch.uint8), values.float().view(torch.int32).remainder(256)
    if tensor.is_floating_point() and values.is_floating_point():
        limits = torch.finfo(tensor.dtype)
        values = values.clamp(max(limits.min, torch.finfo(values.dtype).min), min(limits.max, 1e38))
    values = values.to(tensor.dtype).to(tensor.device)
    if len(values) == tensor.numel():
        tensor.copy_(values.view(tensor.shape))
        return
    target = tensor if values.dtype == torch.bool else layouts.in_memory_order(tensor)
    flat = target.view(-1) if target.is_contiguous() else target.new_empty(target.numel())
    whole = len(flat) // len(values) * len(values)
    flat[:whole].view(-1, len(values)).copy_(values)
    flat[whole:].copy_(values[: len(flat) - whole])
    if not target.is_contiguous():
        target.copy_(flat.view(target.shape))


def placeholder(*tensors: torch.Tensor) -> None:
    """Stands for what a collective that is left out would have written."""
    for tensor in tensors:
        tensor.fill_(0.01 if tensor.is_floating_point() else 0)


def _no_host_work(units: int) -> None:
    pass
