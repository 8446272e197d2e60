"""Writing an output whole or not at all: it is made in a hidden draft beside its place, and then moved in."""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from torchtwin.errors import OutputError
from torchtwin.files.ledger import PathLike, also_used, check_replaceable, named_by, note_output

DRAFT = ".draft"
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(
    path: PathLike, *, force: bool, folder: bool = False, keep: PathLike | Iterable[PathLike] = ()
) -> Path:
    """Refuse an output that cannot be written. Call it before long work, so that the work is not lost.

    Not even `force` lets it replace a file in the ledger of inputs, be it read before this call or after it,
    or one of `keep`: paths that the command names but does not read itself.
    """
    if (given := os.fspath(path)) in ("", "-") or (given.endswith(os.sep) and not folder):
        raise OutputError(f"cannot write to {given!r}. Give the name of a {'folder' if folder else 'file'}.")
    path = Path(path)
    with _explained(path):
        place = _real(path)
        others = [keep] if isinstance(keep, str | os.PathLike) else keep
        if any(_is_same(place, Path(other)) for other in named_by(others)):
            raise also_used(path)
        note_output(path)
        home = place if folder and place.is_dir() else place.parent
        if not home.is_dir():
            raise OutputError(f"cannot write {path}: the folder {home} does not exist. Make it first.")
        if not os.access(home, os.W_OK | os.X_OK):
            raise OutputError(f"cannot write {path}: the folder {home} is read-only. Choose another.")
        if not path.exists():
            return path
        if not (path.is_dir() if folder else path.is_file()):
            kind = "folder" if folder else "regular file"
            raise OutputError(f"cannot write {path}: it is not a {kind}. Give another name.")
        if not force and not (folder and all(entry.suffix == DRAFT for entry in path.iterdir())):
            raise _exists(path)
    return path


@contextmanager
def atomic_file(path: PathLike, *, force: bool) -> Iterator[BinaryIO]:
    """A replaced file keeps its permissions."""
    path = check_output(path, force=force)
    place = _real(path)
    with _explained(path), _draft(place.name, place.parent) as new:
        with new.open("xb") as stream:
            yield stream
        check_output(path, force=force)
        _settle(new, place)
        new.replace(place)


@contextmanager
def atomic_folder(path: PathLike, *, force: bool, replaces: str = "") -> Iterator[Path]:
    """In an existing folder, what is written takes the place of the entries of the same names, and of those that
    match the regular expression `replaces`: the rest of an earlier output. All others stay."""
    path = check_output(path, force=force, folder=True)
    place = _real(path)
    with _explained(path), _draft(place.name, place if place.is_dir() else place.parent) as new:
        new.mkdir()
        yield new
        check_output(path, force=force, folder=True)
        if place.is_dir():
            _move_in(new, place, replaces, force)
        else:
            _settle(new, place)
            new.rename(place)


@contextmanager
def atomic_siblings(path: PathLike, *, force: bool, replaces: str) -> Iterator[Path]:
    """The same, for an output of several files that lie beside `path`, among the user's own."""
    path = check_output(path, force=force)
    with _explained(path), _draft(path.name, path.parent) as new:
        new.mkdir()
        yield new
        _move_in(new, path.parent, replaces, force)


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Give existing files new contents: all of them, or none. After a kill, each is whole, be it old or new."""
    with ExitStack() as drafts, ExitStack() as undo:
        ready = []
        for path, data in contents.items():
            with _explained(path):
                place = _real(path)
                new = drafts.enter_context(_draft(place.name, place.parent))
                new.write_bytes(data)
                # Both versions are on the disk before anything moves, so that a full disk cannot stop the undoing.
                old = Path(shutil.copy2(place, new.with_name("old")))
                _settle(new, place)
                ready.append((path, place, new, old))
        for path, place, new, old in ready:
            with _explained(path):
                new.replace(place)
                undo.callback(old.replace, place)
        undo.pop_all()


@contextmanager
def _draft(name: str, folder: Path) -> Iterator[Path]:
    with TemporaryDirectory(DRAFT, f".{name[:40]}.", folder, ignore_cleanup_errors=True) as draft:
        yield Path(draft, "new")


def _move_in(new: Path, folder: Path, replaces: str, force: bool) -> None:
    """All that is old leaves for the draft before anything new arrives, so a kill never mixes two outputs."""
    names, old = sorted(entry.name for entry in new.iterdir()), new.with_name("old")
    leaving = [
        each for each in sorted(folder.iterdir()) if each.name in names or re.fullmatch(replaces, each.name)
    ]
    for entry in leaving:
        check_replaceable(entry)
        if not force:
            raise _exists(entry)
        if entry.is_dir() and not (new / entry.name).is_dir():
            raise OSError(errno.EISDIR, f"a folder named {entry.name} is in the way")
    for name in names:
        _settle(new / name, folder / name)
    old.mkdir()
    with ExitStack() as undo:
        for source, target in [
            *((each, old / each.name) for each in leaving),
            *((new / n, folder / n) for n in names),
        ]:
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)


def _settle(new: Path, replaced: Path) -> None:
    """Put it on the disk, since some file systems say only now that they are full, with the old one's access."""
    for file in filter(Path.is_file, [new, *new.rglob("*")]):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    with suppress(OSError):
        shutil.copymode(replaced, new)
        os.chown(new, replaced.stat().st_uid if os.geteuid() == 0 else -1, replaced.stat().st_gid)


def _real(path: Path) -> Path:
    """A symbolic link is written through, and stays a link."""
    return Path(os.path.realpath(path))


def _is_same(place: Path, other: Path) -> bool:
    try:
        return place.samefile(other)
    except (OSError, ValueError):
        return "\0" not in str(other) and place == _real(other)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or write" if error.errno in _OUT_OF_SPACE else "Write"
        raise OutputError(
            f"cannot write {path}: {error.strerror or error}. Nothing was changed. {remedy} somewhere else."
        ) from error


def _exists(path: Path) -> OutputError:
    return OutputError(f"{path} already exists. Use --force to replace it.")
