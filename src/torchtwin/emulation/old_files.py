"""Keeping a run whose weights mean nothing from overwriting, moving or deleting what was there before it.

The script cannot tell: what it writes over such a file goes to a scratch folder, and is read back from there.
"""

import builtins
import io
import itertools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchtwin.agent.link import SETTINGS_NAME
from torchtwin.agent.patches import Function, Patches


class OldFiles:
    """With `binary_only`, logs and results in text may be replaced. `kept` is called for each file kept."""

    def __init__(self, job_folder: Path, kept: Callable[[Path], None], *, binary_only: bool = False) -> None:
        self.made: set[Path] = set()
        """The files and folders that the run has made."""
        self._scratch, self._kept, self._binary_only = job_folder, kept, binary_only
        self._began = (job_folder / SETTINGS_NAME).stat().st_ctime
        self._diverted: dict[Path, Path] = {}
        self._numbers = itertools.count()
        self._open = builtins.open

    def install(self, patches: Patches) -> None:
        patches.wrap(os, "mkdir", self._making)
        patches.wrap(builtins, "open", self._opening)
        patches.set(io, "open", builtins.open)
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.wrap(owner, name, self._removing)
        for name in ("rename", "replace"):
            patches.wrap(os, name, self._moving)
        wrap_savers(patches, self._saving)

    def to_read(self, file: Any) -> Any:
        return self._diverted.get(path_of(file), file)

    def divert(self, file: Any) -> Path:
        self._diverted[path_of(file)] = self._scratch / f"written-{os.getpid()}-{next(self._numbers)}"
        return self._diverted[path_of(file)]

    def _to_write(self, file: Any) -> Any:
        target = self._diverted.get(path_of(file))
        if target and target.parent == self._scratch:
            return target
        return self.divert(file) if target or self._is_kept(file) else file

    def _making(self, mkdir: Function) -> Function:
        def made(path: Any, *args: Any, **kwargs: Any) -> None:
            mkdir(path, *args, **kwargs)
            if kwargs.get("dir_fd") is None:
                self.made.add(path_of(path))

        return made

    def _opening(self, open: Function) -> Function:
        def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            target = self._to_write(file) if "w" in mode else self.to_read(file)
            if "w" in mode and target is file:
                self.made.add(path_of(file))
            return open(target, mode, *args, **kwargs)

        return opened

    def _removing(self, remove: Function) -> Function:
        def removed(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = kwargs.get("dir_fd") is None and (
                path_of(path) in self._diverted or self._is_kept(path)
            )
            return None if is_ours else remove(path, *args, **kwargs)

        return removed

    def _moving(self, move: Function) -> Function:
        def moved(src: Any, dst: Any, **kwargs: Any) -> Any:
            if any(kwargs.values()):
                return move(src, dst, **kwargs)
            if path_of(src) in self._diverted or self._is_kept(src):
                self._diverted[path_of(dst)] = path_of(self.to_read(src))
                return None
            if self._is_kept(dst) and Path(src).is_file():
                shutil.copyfile(src, self._to_write(dst))
                return Path(src).unlink()
            if path_of(src) in self.made:
                self.made.add(path_of(dst))
            return move(src, dst)

        return moved

    def _saving(self, save: Function) -> Function:
        """These write from C++ and Rust."""

        def saved(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs.keys() & {"f", "filename"}:
                kwargs[name] = self._to_write(kwargs[name])
            return save(*args[:1], *map(self._to_write, args[1:2]), *args[2:], **kwargs)

        return saved

    def _is_kept(self, file: Any) -> bool:
        """Whether it is, or holds, a file with contents from before the run."""
        path = path_of(file)
        with suppress(OSError):
            for each in path.rglob("*") if path != Path() and path.is_dir() else (path,):
                is_old = each.is_file() and (status := each.stat()).st_size and status.st_ctime <= self._began
                if is_old and (not self._binary_only or self._is_binary(each)):
                    self._kept(path)
                    return True
        return False

    def _is_binary(self, path: Path) -> bool:
        with self._open(path, "rb") as opened:
            return b"\0" in opened.read(4096)


def wrap_savers(patches: Patches, wrap: Callable[[Function], Function]) -> None:
    """Those that take an object and then a file."""
    for module in (torch, torch.serialization):
        patches.wrap(module, "save", wrap)
    patches.when_imported("safetensors.torch", lambda module: patches.wrap(module, "save_file", wrap))


def path_of(file: Any) -> Path:
    """An empty path for a descriptor or an open file."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    return Path(os.path.abspath(os.fsdecode(file))) if is_path else Path()  # noqa: PTH100
