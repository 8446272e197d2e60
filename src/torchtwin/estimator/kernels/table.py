"""Kernels stacked as columns, so that a model prices all of them at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from torchtwin.estimator.kernels.demand import Demand
from torchtwin.estimator.kernels.fused import fused_demand
from torchtwin.estimator.kernels.shapes import Fused, Shape, Streaming, Tiled
from torchtwin.estimator.kernels.streaming import streaming_demand
from torchtwin.estimator.kernels.tiled import tiled_demand
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin.columns import Floats, Ints

_MODELS: dict[type, Callable[[Floats, Gpu], Demand]] = {
    Tiled: tiled_demand,
    Fused: fused_demand,
    Streaming: streaming_demand,
}


@dataclass(frozen=True, eq=False)
class KernelTable:
    """The kernels of some items, such as calls. An item may have none, or several."""

    columns: dict[type, Floats]
    owner: Ints
    items: int

    @classmethod
    def of(cls, items: Sequence[Iterable[Shape]]) -> "KernelTable":
        rows: dict[type, list[Shape]] = {kind: [] for kind in _MODELS}
        owners: dict[type, list[int]] = {kind: [] for kind in _MODELS}
        for owner, shapes in enumerate(items):
            for shape in shapes:
                rows[type(shape)].append(shape)
                owners[type(shape)].append(owner)
        columns = {
            kind: np.array(list(zip(*found, strict=True)), np.float64)
            for kind, found in rows.items()
            if found
        }
        return cls(
            columns, np.array([owner for kind in columns for owner in owners[kind]], np.int64), len(items)
        )

    def demand(self, gpu: Gpu) -> Demand:
        parts = [_MODELS[kind](columns, gpu) for kind, columns in self.columns.items()]
        return Demand(*np.concatenate(parts, axis=1) if parts else np.zeros((len(Demand._fields), 0)))

    def totals(self, values: Floats) -> Floats:
        """From a figure for each kernel, their sum for each item."""
        return np.bincount(self.owner, values, self.items).astype(np.float64)
