"""A fake run's checkpoints. It has no weights, so a placeholder is written in their place."""

import io
import os
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from pickle import Pickler
from typing import Any

import torch

from torchtwin.errors import Notice
from torchtwin.fake_cuda.notices import Notices
from torchtwin.fake_cuda.placement import index_of, knowledge_of
from torchtwin.fake_cuda.weights.headers import REMOTE, header_for, without_values
from torchtwin.patches import Function, Patches

_PLACEHOLDER = b"torchtwin: a fake run has no weights to save."


class Checkpoints:
    def __init__(self, notices: Notices, is_real: Callable[[str], bool]) -> None:
        """A real file, in a cache or under --allow-writes, gets no placeholder: a real run might load it."""
        self._notices, self._is_real = notices, is_real
        self._last_saved: object = None
        self._saved_to: set[object] = set()

    def install(self, patches: Patches) -> None:
        def skip_sharded(saver: Any) -> None:
            for name in ("save", "async_save"):
                patches.wrap(saver, name, self._skipping)

        patches.when_imported(
            "safetensors.torch", lambda module: patches.wrap(module, "save_file", self._saving)
        )
        for module in (torch, torch.serialization):
            patches.wrap(module, "save", self._saving)
            patches.wrap(module, "load", self._loading)
        patches.when_imported("torch.distributed.checkpoint.state_dict_saver", skip_sharded)

    def _saving(self, save: Function) -> Function:
        def saved(*args: Any, **kwargs: Any) -> Any:
            names = ("obj", "tensors", "f", "filename")
            value, file = (*args, *(kwargs[name] for name in names if name in kwargs))[:2]
            if not _holds_fake_tensors(value):
                return save(*args, **kwargs)
            self._last_saved = value
            self._note_unsaved()
            content = _PLACEHOLDER
            if save.__name__ == "save_file":  # Its header is all that a fake run needs to load it again.
                content = header_for(value, args[2] if args[2:] else kwargs.get("metadata"))
            if hasattr(file, "write"):
                file.write(content)
            elif not self._is_real(os.fsdecode(file)):
                Path(file).write_bytes(content)
            else:
                self._saved_to.add(os.fspath(file))
            return None

        return saved

    def _loading(self, load: Function) -> Function:
        def loaded(f: Any, *args: Any, **kwargs: Any) -> Any:
            """Ranks often load what one of them has just saved."""
            is_unwritten = isinstance(f, str | os.PathLike) and os.fspath(f) in self._saved_to
            if self._last_saved is not None and (is_unwritten or _is_placeholder(f)):
                return self._last_saved
            if isinstance(f, str | os.PathLike) and os.fspath(f) in REMOTE:
                return _load_outline(load, f, *args, **kwargs)
            if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f) and kwargs.get("mmap") is None:
                kwargs["mmap"] = True  # so that weights which are never read take no memory
            return load(f, *args, **kwargs)

        return loaded

    def _skipping(self, save: Function) -> Function:
        def skipped(*args: Any, **kwargs: Any) -> Any:
            self._note_unsaved()
            done = Future[None]()
            done.set_result(None)
            return done if save.__name__ == "async_save" else None

        return skipped

    def _note_unsaved(self) -> None:
        self._notices.here(
            Notice(
                "checkpoint-skipped",
                "the script saves tensors. They were not written, since they have no values.",
            )
        )


def _load_outline(load: Function, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Of a file on the hub, which was fetched without its tensors' data."""
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"

    def filled(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return without_values(value.shape, value.dtype).to(device)
        if isinstance(value, dict):
            value.update({key: filled(item) for key, item in value.items()})
        return type(value)(map(filled, value)) if type(value) in (list, tuple) else value

    return filled(load(file, "meta", *args, **kwargs | {"mmap": False}))


def _is_placeholder(file: Any) -> bool:
    if not hasattr(file, "read"):
        with Path(file).open("rb") as opened:
            return _is_placeholder(opened)
    position, head = file.tell(), file.read(len(_PLACEHOLDER))
    file.seek(position)
    return bool(head == _PLACEHOLDER)


def _holds_fake_tensors(value: object) -> bool:
    """It walks the script's own object as `torch.save` would. Nothing is ever unpickled."""
    found = False

    class Search(Pickler):
        def persistent_id(self, item: object) -> int | None:
            nonlocal found
            if isinstance(item, torch.Tensor):
                found = found or index_of(item) is not None or bool(knowledge_of(item))
            return 0 if isinstance(item, torch.Tensor | torch.UntypedStorage | torch.TypedStorage) else None

    with suppress(Exception):  # what cannot be pickled is for torch.save to report
        Search(io.BytesIO()).dump(value)
    return found
