"""Where the kernel allows no supervisor, Python makes its own changes in the shadow. Landlock refuses the rest."""

import _io
import builtins
import io
import os
from functools import partial
from typing import Any

from torchtwin.agent.view.changes import Changes
from torchtwin.agent.view.paths import WRITING
from torchtwin.agent.view.python_reads import redirect, stand_in, through_os_open, whole
from torchtwin.patches import Function


def install(view: Changes) -> None:
    def at(path: Any, kwargs: dict[str, Any], key: str = "dir_fd") -> str:
        return whole(view, path, kwargs.pop(key, None))

    def making(original: Function) -> Function:
        return lambda path, *args, **kwargs: original(view.to_make(at(path, kwargs)), *args, **kwargs)

    def changing(original: Function) -> Function:
        return lambda path, *args, **kwargs: original(
            view.to_change(at(path, kwargs), kwargs.get("follow_symlinks", True)), *args, **kwargs
        )

    def on_two(change: Function, _: Function) -> Function:
        return lambda src, dst, **kwargs: change(at(src, kwargs, "src_dir_fd"), at(dst, kwargs, "dst_dir_fd"))

    def removing(_: Function, *, folder: bool) -> Function:
        return lambda path, **kwargs: view.remove(at(path, kwargs), folder=folder)

    def opening_descriptors(original: Function) -> Function:
        return lambda path, flags, *args, **kwargs: original(
            view.to_open(at(path, kwargs), flags) if flags & WRITING else path, flags, *args, **kwargs
        )

    def opening(original: Function) -> Function:
        def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            return original(
                file, mode, *args, **(through_os_open(args, kwargs) if mode.strip("rbt") else kwargs)
            )

        return open

    for names, wrap in (
        ("mkdir mkfifo", making),
        ("truncate chmod chown utime setxattr removexattr", changing),
        ("rename replace", partial(on_two, view.move)),
        ("link", partial(on_two, view.hard_link)),
        ("remove unlink", partial(removing, folder=False)),
        ("rmdir", partial(removing, folder=True)),
        ("symlink", lambda make: lambda src, dst, *_, **kwargs: make(src, view.to_make(at(dst, kwargs)))),
        ("open", opening_descriptors),
    ):
        for name in names.split():
            stand_in(name, wrap)
    stand_in("open", opening, builtins, io, _io)

    def place_for(path: str, flags: int = os.O_TRUNC) -> str:
        return path if path == ":memory:" else view.to_open(path, flags | os.O_CREAT)

    redirect("torch", "UntypedStorage.from_file", view.find)
    redirect("torch", "_C.PyTorchFileWriter", place_for)
    redirect("safetensors._safetensors_rust", "serialize_file", place_for, 1)
    redirect("_sqlite3", "connect", partial(place_for, flags=os.O_RDWR))
