"""Writing outputs so that a failure, a kill or a second writer never damages or loses a file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchtwin.errors import TorchtwinError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, *, force: bool, folder: bool = False) -> Path:
    """Refuse an output that cannot be written. Call it before long work, so that the work is not lost."""
    path = Path(path)
    if not path.parent.is_dir():
        raise TorchtwinError(f"cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise TorchtwinError(f"cannot write {path}: the folder {path.parent} is read-only.")
    if not path.exists():
        return path
    if not (path.is_dir() if folder else path.is_file()):
        raise TorchtwinError(f"cannot write {path}: it is not a {'folder' if folder else 'regular file'}.")
    if not force and not (folder and not any(path.iterdir())):
        raise _exists(path)
    return path


@contextmanager
def atomic_file(path: PathLike, *, force: bool) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` whole, or not at all."""
    path = check_output(path, force=force)
    draft = _draft_beside(path)
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        _publish(draft, path, force)
    except OSError as error:
        raise TorchtwinError(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: PathLike, *, force: bool) -> Iterator[Path]:
    """A draft folder that becomes `path`. In an existing folder, only the files of the same name change."""
    path = check_output(path, force=force, folder=True)
    draft = _draft_beside(path.resolve())
    try:
        draft.mkdir()
        yield draft
        if path.exists():
            check_output(path, force=force, folder=True)
            for file in sorted(entry for entry in draft.rglob("*") if entry.is_file()):
                target = path / file.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        else:
            draft.rename(path)
    except OSError as error:
        raise TorchtwinError(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, path: Path, force: bool) -> None:
    if not force:
        try:
            # Unlike a rename, a link fails if another writer got there first.
            os.link(draft, path)
            return
        except FileExistsError:
            raise _exists(path) from None
        except OSError:  # a file system without links
            check_output(path, force=False)
    draft.replace(path)


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")


def _exists(path: Path) -> TorchtwinError:
    return TorchtwinError(f"{path} already exists. Use --force to replace it.")
