"""The line that made each DataLoader. A library may draw the batches, out of sight of the user's lines."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from torchtwin.diagnosis.inside.start import calling_line, users_file
from torchtwin.patches import replace

workers: dict[str, int] = {}
_origins: dict[int, tuple[str, int]] = {}
"""By the identities of a loader's sampler and of its dataset, which is all that a library's copy of it keeps."""


def watch_loaders() -> None:
    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        def watched(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
            initialise(loader, *args, **kwargs)
            if line := calling_line(sys._getframe(1)):
                # A library's copy of a loader goes by the original.
                line = line if users_file(line[0]) else _origins.get(id(loader.dataset), line)
                _origins[id(loader._index_sampler)] = _origins[id(loader.dataset)] = line
                workers["{}:{}".format(*line)] = loader.num_workers

        return watched

    replace(DataLoader, "__init__", wrap)


def origin_of(holder: Any) -> tuple[str, int] | None:
    """Of a loader, or of its iterator."""
    dataset = holder.dataset if isinstance(holder, DataLoader) else holder._dataset
    return _origins.get(id(holder._index_sampler)) or _origins.get(id(dataset))
