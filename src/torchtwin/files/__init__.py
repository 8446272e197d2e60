"""Writing outputs so that a full disk, a kill or a second writer never damages, mixes or loses them.

An output is made in a hidden draft beside its place, put on the disk, and only then moved in.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from torchtwin.errors import TorchtwinError
from torchtwin.files.drafts import draft_for, inherit_access, is_draft, locked, sync
from torchtwin.files.ledger import also_used, named_by, note_output
from torchtwin.files.merging import merge, replaced_by

PathLike = str | os.PathLike[str]

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(
    path: PathLike, *, force: bool, folder: bool = False, keep: PathLike | Iterable[PathLike] = ()
) -> Path:
    """Refuse an output that cannot be written. Call it before long work, so that the work is not lost.

    Not even `force` lets it replace a file in the ledger of inputs, be it read before this call or after it,
    or one of `keep`: paths that the command names but does not read itself.
    """
    if (given := os.fspath(path)) in ("", "-") or (given.endswith(os.sep) and not folder):
        raise TorchtwinError(
            f"cannot write to {given!r}. Give the name of a {'folder' if folder else 'file'}."
        )
    path = Path(path)
    with _explained(path):
        place = _place_of(path)
        others = [keep] if isinstance(keep, str | os.PathLike) else keep
        if any(_is_same(place, Path(other)) for other in named_by(others)):
            raise also_used(path)
        note_output(path)
        home = place if folder and place.is_dir() else place.parent
        if not home.is_dir():
            raise TorchtwinError(f"cannot write {path}: the folder {home} does not exist. Make it first.")
        if not os.access(home, os.W_OK | os.X_OK):
            raise TorchtwinError(f"cannot write {path}: the folder {home} is read-only. Choose another.")
        if not path.exists():
            return path
        if not (path.is_dir() if folder else path.is_file()):
            kind = "folder" if folder else "regular file"
            raise TorchtwinError(f"cannot write {path}: it is not a {kind}. Give another name.")
        if not force and not (folder and all(is_draft(entry.name) for entry in path.iterdir())):
            raise _exists(path)
    return path


@contextmanager
def atomic_file(path: PathLike, *, force: bool) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` whole, or not at all. A replaced file keeps its permissions."""
    path = check_output(path, force=force)
    place = _place_of(path)
    with _explained(path), draft_for(place.name, place.parent) as draft:
        new = draft / "new"
        with new.open("xb") as stream:
            yield stream
        sync(new)
        inherit_access(new, place)
        if not force:
            try:
                # Unlike a rename, a link fails if another writer got there first.
                os.link(new, place)
                return
            except FileExistsError:
                raise _exists(path) from None
            except OSError:  # a file system without links
                check_output(path, force=False)
        new.replace(place)


@contextmanager
def atomic_folder(path: PathLike, *, force: bool, replaces: str | None = None) -> Iterator[Path]:
    """An empty folder whose content appears in `path` all at once, or not at all.

    In an existing folder it takes the place of the entries of the same names, and of those whose names match the
    regular expression `replaces`: the rest of an earlier output. All others stay.
    """
    path = check_output(path, force=force, folder=True)
    place = _place_of(path)
    # The draft must go inside a mounted volume, and inside a folder whose parent is read-only.
    is_closed = place.is_dir() and (place.is_mount() or not os.access(place.parent, os.W_OK))
    with _explained(path), draft_for(place.name, place if is_closed else place.parent) as draft:
        new = draft / "new"
        new.mkdir()
        yield new
        sync(new)
        if not place.exists():
            try:
                new.rename(place)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another writer got there first
                    raise
        with locked(place, wait=True):
            check_output(path, force=force, folder=True)
            merge(new, place, replaces, unseen=not is_closed)


@contextmanager
def atomic_siblings(path: PathLike, *, force: bool, replaces: str) -> Iterator[Path]:
    """Like `atomic_folder`, for an output of several files that lie beside `path`, among the user's own."""
    path = check_output(path, force=force)
    home = _place_of(path.parent)
    with _explained(path), draft_for(path.name, home) as draft:
        new = draft / "new"
        new.mkdir()
        yield new
        sync(new)
        with locked(home, wait=True):
            if not force and (taken := replaced_by(new, home, replaces)):
                raise _exists(path.with_name(taken[0]))
            merge(new, home, replaces, unseen=False)


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Give existing files new contents: all of them, or none. After a kill, each is whole, be it old or new."""
    with ExitStack() as drafts, ExitStack() as undo:
        prepared = {}
        for path, data in contents.items():
            with _explained(path):
                place = _place_of(path)
                draft = drafts.enter_context(draft_for(place.name, place.parent))
                # Both versions are on the disk before anything moves, so that a full disk cannot stop the undoing.
                (draft / "new").write_bytes(data)
                shutil.copy2(place, draft / "old")
                sync(draft)
                for version in draft.iterdir():
                    inherit_access(version, place)
                prepared[path] = place, draft
        for path, (place, draft) in prepared.items():
            with _explained(path):
                undo.callback(_put_back, draft, place)
                (draft / "new").replace(place)
        undo.pop_all()


def _put_back(draft: Path, place: Path) -> None:
    if not (draft / "new").exists():
        (draft / "old").replace(place)


def _place_of(path: Path) -> Path:
    """A symbolic link is written through, and stays a link."""
    return Path(os.path.realpath(path))


def _is_same(place: Path, other: Path) -> bool:
    try:
        return place.samefile(other)
    except (OSError, ValueError):
        return "\0" not in str(other) and place == _place_of(other)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or write" if error.errno in _OUT_OF_SPACE else "Write"
        raise TorchtwinError(
            f"cannot write {path}: {error.strerror or error}. Nothing was changed. {remedy} somewhere else."
        ) from error


def _exists(path: Path) -> TorchtwinError:
    return TorchtwinError(f"{path} already exists. Use --force to replace it.")
