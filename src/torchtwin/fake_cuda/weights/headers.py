"""Checkpoints of which only the names, dtypes and shapes are read. The rest of the file need not be there."""

import importlib
import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor

from torchtwin.fake_cuda.gpus import installed_gpus
from torchtwin.fake_cuda.placement import Layout
from torchtwin.patches import Function
from torchtwin.torch_private.modes import no_dispatch, no_torch_function

_LARGEST_HEADER = 10**8
_SMALL_FILE_BYTES, _SMALL_TENSOR = 2**28, 2**16
_LARGEST_SETTINGS_BYTES = 2**10

REMOTE: dict[str, Callable[[int, int], bytes]] = {}
"""By the path of a file that holds only a hub file's header: what reads so many bytes at a place in the whole."""


def without_values(shape: Any, dtype: torch.dtype) -> Tensor:
    """On the host, where it takes no memory."""
    with no_dispatch(), no_torch_function():
        layout = Layout.of(torch.empty(tuple(shape), dtype=dtype, device="meta"))
        return installed_gpus().memory.unbacked(layout, None)


def header_in(file: BinaryIO) -> bytes | None:
    """That of a safetensors file, with its length before it. None for another file, such as a Git LFS pointer."""
    size = int.from_bytes(start := file.read(8), "little")
    text = file.read(size) if size <= _LARGEST_HEADER else b""
    return start + text if text.startswith(b"{") and len(text) == size else None


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    names = {dtype: name for name, dtype in _dtypes().items()}
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.itemsize
        entries[key] = {
            "dtype": names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def opening_headers(safe_open: Function) -> Function:
    def opened(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if framework in ("pt", "torch", "pytorch") and Path(filename).is_file():
            with Path(filename).open("rb") as file:
                if header := header_in(file):
                    return _Checkpoint(
                        os.fspath(filename), header, "cpu" if device is None else device, safe_open
                    )
        return safe_open(filename, framework, device, **options)

    return opened


class _Checkpoint:
    """As safetensors' `safe_open`. Whatever may steer the script keeps its values, if the file has them."""

    def __init__(self, path: str, header: bytes, device: Any, safe_open: Function) -> None:
        self._path, self._device, self._open, self._start = path, device, safe_open, len(header)
        self._entries = json.loads(header[8:])
        self._metadata = self._entries.pop("__metadata__", None)
        self._data_bytes = max((each["data_offsets"][1] for each in self._entries.values()), default=0)
        self._is_whole = Path(path).stat().st_size >= self._start + self._data_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).pop("_whole", None)

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def offset_keys(self) -> list[str]:
        return sorted(self._entries, key=lambda key: self._entries[key]["data_offsets"])

    def metadata(self) -> Any:
        return self._metadata

    def get_tensor(self, name: str) -> Any:
        return self._on_host(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(
            self._entry(name), lambda index: self._on_host(name)[index].contiguous().to(self._device)
        )

    @cached_property
    def _whole(self) -> Any:
        return self._open(self._path, "pt")

    def _entry(self, name: str) -> Any:
        if name not in self._entries:
            raise importlib.import_module("safetensors").SafetensorError(
                f"File does not contain tensor {name}"
            )
        return self._entries[name]

    def _on_host(self, name: str) -> Any:
        entry = self._entry(name)
        (start, end), dtype = entry["data_offsets"], _dtypes().get(entry["dtype"])
        if dtype is None:
            return self._whole.get_tensor(name)
        is_small = self._data_bytes <= _SMALL_FILE_BYTES or end - start <= _SMALL_TENSOR * dtype.itemsize
        if self._is_whole and (is_small or not dtype.is_floating_point):
            return self._whole.get_tensor(name)
        # bitsandbytes keeps a quantized weight's settings as text in a tensor.
        if self._path in REMOTE and dtype is torch.uint8 and 0 < end - start <= _LARGEST_SETTINGS_BYTES:
            data = bytearray(REMOTE[self._path](self._start + start, end - start))
            return torch.frombuffer(data, dtype=dtype).view(entry["shape"])
        return without_values(entry["shape"], dtype)


class _Slice:
    def __init__(self, entry: Any, read: Callable[[Any], Tensor]) -> None:
        self._entry, self._read = entry, read

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> Tensor:
        return self._read(index)


def _dtypes() -> dict[str, torch.dtype]:
    listed = vars(importlib.import_module("safetensors.torch"))["_TYPES"]
    return {"F8_E8M0": torch.float8_e8m0fnu, **listed}
