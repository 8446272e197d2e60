"""Showing Python the private view. Nothing here changes a file."""

import _imp
import _io
import _posixsubprocess
import builtins
import functools
import importlib._bootstrap_external
import io
import os
import posix
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from os import lstat
from typing import Any

from torchtwin.agent.view.paths import DIRECT, WRITING, Paths, mode_of
from torchtwin.patches import Function, Patches

_DATA_SET_FILES = 256
_SUPERVISED = (
    "mkdir rmdir remove unlink rename replace link symlink chmod chown utime truncate listdir scandir"
)
# They open files as Python does, with O_CLOEXEC, so the supervisor does not see them read.
_NATIVE_READERS = (
    ("safetensors._safetensors_rust", "safe_open"),
    ("tokenizers", "Tokenizer.from_file"),
    ("_ctypes", "dlopen"),
)
_SQLITE_URI = re.compile(r"(?s)(file:)?(.*?)((?(1)(?:\?.*)?))")
"""It matches any other path too, as a whole."""


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Like the function that it stands for, it does not become a method in a class, and is pickled by name."""

    def __reduce__(self) -> str:
        return self.__name__


def stand_in(name: str, wrap: Callable[[Any], Function], *modules: object) -> None:
    """In `os`, unless other modules are given."""
    modules = modules or (os, posix)
    original = getattr(modules[0], name)
    replacement = _Builtin(functools.wraps(original)(wrap(original)))
    for module in modules:
        setattr(module, name, replacement)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([replacement] if original in able else [])


def whole(view: Paths, path: Any, dir_fd: int | None = None) -> str:
    """As text, with no descriptor left to know about."""
    if isinstance(path, int):
        return view.name_of(os.readlink(f"/proc/self/fd/{path}"))
    return os.fsdecode(path) if dir_fd is None else os.path.join(whole(view, dir_fd), os.fsdecode(path))


def install(view: Paths) -> None:
    def reading(original: Function, follow: bool = True, **direct: int) -> Function:
        def read(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
            if isinstance(path, int) or not (path := os.fspath(path)):
                return original(path, *args, **kwargs)
            try:
                place = view.find(whole(view, path, dir_fd), kwargs.get("follow_symlinks", follow))
                return original(place if type(path) is str else os.fsencode(place), *args, **direct, **kwargs)
            except OSError as error:
                error.filename = path
                raise

        return read

    def opening_descriptors(original: Function) -> Function:
        readers = [reading(original, follow, dir_fd=DIRECT) for follow in (True, False)]
        return lambda path, flags, *args, **kwargs: (
            original if flags & WRITING else readers[bool(flags & os.O_NOFOLLOW)]
        )(path, flags, *args, **kwargs)

    def opening(original: Function) -> Function:
        journal_size, data_sets, plain_files = view.journal_size, view.data_sets, Counter[tuple[str, str]]()

        def is_untouched(path: str) -> bool:
            """Telling a file from a link takes a system call. That is spared once hundreds of like ones were files."""
            (folder, _, name), real = path.rpartition("/"), view.untouched(path)
            kind, home = (folder, os.path.splitext(name)[1]), view.untouched(folder)
            plain_files[kind] += (
                1 if real == f"{home}/{name}" else -(2**30) if real or os.path.islink(path) else 0
            )
            if plain_files[kind] >= _DATA_SET_FILES:
                del plain_files[kind]
                if all(os.path.dirname(each) != home for each in list(view.moved)):
                    data_sets[folder] = kind[1]
            return real is not None

        def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            path = file if type(file) is str else "" if isinstance(file, int) else os.fsdecode(file)
            if not (size := journal_size[0]) or (
                (size == view.journal_read and path.endswith(data_sets.get(path.rpartition("/")[0], "\0")))
                or is_untouched(path)
            ):
                try:
                    return original(file, mode, *args, **kwargs) if args or kwargs else original(file, mode)
                except FileNotFoundError:
                    pass
            return original(file, mode, *args, **through_os_open(args, kwargs))

        return open

    def entering(original: Function) -> Function:
        def enter(path: Any) -> None:
            original(path)
            view.forget()

        return enter

    def listing(original: Function, *, entries: bool) -> Function:
        def listed(path: Any = ".") -> Any:
            name = view.name(given := whole(view, "." if path is None else path))
            if path == "" or (view.untouched(given) and not mode_of(view.shadow(name))):
                return original(path)
            os.stat(path or ".")  # for an error that names the script's own path
            top = "" if isinstance(path, int) else os.fspath(path or ".")
            found = [_Entry(top, name, *entry) for entry in view.entries(name).items()]
            return _Entries(found) if entries else [each.name for each in found]

        return listed

    def modified(original: Function) -> Function:
        """Imports list a folder again only when its time has changed, which the real one's does not."""

        def status(path: str) -> Any:
            shadow = view.shadow(view.name(path))
            return lstat(shadow, dir_fd=DIRECT) if mode_of(shadow) else original(path)

        return status

    def loading(original: Function) -> Function:
        def load(spec: Any) -> Any:
            spec.origin = if_changed(view, spec.origin, spec.origin)
            return original(spec)

        return load

    def starting(original: Function) -> Function:
        def start(args: Any, programs: Any, close: bool, keep: Any, cwd: Any, *rest: Any) -> Any:
            here = os.fsdecode(cwd or "")
            places = [os.fsencode(if_changed(view, os.path.join(here, os.fsdecode(p)), p)) for p in programs]
            return original(args, places, close, keep, cwd and if_changed(view, cwd, cwd), *rest)

        return start

    for name in ("stat", "access", "lstat", "readlink"):
        stand_in(name, functools.partial(reading, follow=name in ("stat", "access"), dir_fd=DIRECT))
    for name in ("chdir", "statvfs", "listxattr", "getxattr"):
        stand_in(name, reading)
    stand_in("chdir", entering)
    stand_in("fchdir", entering)
    stand_in("getcwd", lambda original: lambda: view.name_of(original()))
    stand_in("listdir", functools.partial(listing, entries=False))
    stand_in("scandir", functools.partial(listing, entries=True))
    stand_in("open", opening_descriptors)
    stand_in("open", opening, builtins, io, _io)
    stand_in("fork_exec", starting, _posixsubprocess)
    stand_in("_path_stat", modified, importlib._bootstrap_external)
    stand_in("create_dynamic", loading, _imp)
    for name in _SUPERVISED.split():
        stand_in(name, _again_if_interrupted)
    for module, name in _NATIVE_READERS:
        redirect(module, name, lambda path: if_changed(view, path, path))
    # It opens a real database for writing, which the supervisor sees.
    redirect(
        "_sqlite3",
        "connect",
        lambda path: place if (place := view.find(path)).startswith(view.folder) and mode_of(place) else path,
    )


def _again_if_interrupted(original: Function) -> Function:
    """A signal can interrupt a call before the supervisor has taken it up, and Python expects that of few."""

    def call(*args: Any, **kwargs: Any) -> Any:
        while True:
            with suppress(InterruptedError):
                return original(*args, **kwargs)

    return call


def through_os_open(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `open`. With an opener, the file keeps the name that the script gave."""
    has_opener = len(args) > 5 or kwargs.get("opener")
    return kwargs if has_opener else {**kwargs, "opener": lambda path, flags: os.open(path, flags, 0o666)}


def if_changed(view: Paths, path: Any, otherwise: Any) -> Any:
    if view.untouched(text := os.fsdecode(path)) or not mode_of(place := view.find(text)):
        return otherwise
    # The supervisor would take the old path of a renamed file for one that is gone.
    return place if place.startswith(view.folder) else f"/proc/self/root{place}"


def redirect(module: str, name: str, place_for: Function, position: int = 0) -> None:
    """Once the module is imported, the path that its function or class is given goes through `place_for`."""

    def patch(loaded: object) -> None:
        *outer, last = name.split(".")
        owner = attrgetter(*outer)(loaded) if outer else loaded
        original = getattr(owner, last)

        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position and isinstance(args[position], str | os.PathLike) and args[position]:
                scheme, path, options = _SQLITE_URI.fullmatch(os.fsdecode(args[position])).groups("")  # type: ignore[union-attr]
                args = (*args[:position], f"{scheme}{place_for(path)}{options}", *args[position + 1 :])
            return original(*args, **kwargs)

        # A class stays one, for annotations.
        maker = {"__new__": lambda _, *args, **kwargs: call(*args, **kwargs)}
        with suppress(TypeError):  # a release in which the owner cannot be changed
            setattr(owner, last, type(last, (), maker) if isinstance(original, type) else _Builtin(call))

    Patches().when_imported(module, patch)


class _Entry:
    """An `os.DirEntry` of a folder that the script has changed."""

    def __init__(self, top: Any, folder: str, name: str, kind: int) -> None:
        self.name = os.fsencode(name) if isinstance(top, bytes) else name
        self.path, self._kind = os.path.join(top, self.name), kind
        self.stat = functools.partial(os.stat, os.path.join(folder, name))

    def __fspath__(self) -> Any:
        return self.path

    def _is(self, kind: int, *, follow_symlinks: bool = True) -> bool:
        if self._kind != stat.S_IFLNK or not follow_symlinks:
            return self._kind == kind
        with suppress(FileNotFoundError):
            return stat.S_IFMT(self.stat().st_mode) == kind
        return False

    is_dir, is_file = (functools.partialmethod(_is, stat.S_IFDIR), functools.partialmethod(_is, stat.S_IFREG))
    is_symlink = functools.partialmethod(_is, stat.S_IFLNK, follow_symlinks=False)
    is_junction = functools.partialmethod(_is, 0)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries(Iterator[Any]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing is open."""

    close = __exit__
