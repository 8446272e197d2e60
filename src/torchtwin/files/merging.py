"""Moving an output of several files into a folder that exists, and may hold an earlier output."""

import errno
import os
import re
import shutil
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from torchtwin.files.drafts import KEEP, exchange, inherit_access, locked
from torchtwin.files.ledger import check_replaceable

_MOST_ENTRIES_LINKED = 20_000
_NOTICE = """torchtwin was killed while it replaced an output. What it had moved away is in old/,
and what it had still to move in is in new/. Delete this folder once you have what you need.
"""


def replaced_by(new: Path, folder: Path, pattern: str | None) -> list[str]:
    """The names in `folder` that make way for what is in `new`."""
    names = {entry.name for entry in new.iterdir()}
    present = sorted(entry.name for entry in folder.iterdir())
    return [name for name in present if name in names or (pattern and re.fullmatch(pattern, name))]


def merge(new: Path, folder: Path, replaces: str | None, *, unseen: bool) -> None:
    """Move the entries of `new`, which lies in a draft, into `folder`. After an error, they are moved back.

    With `unseen`, a copy made of hard links stands in for the folder meanwhile, where the system can swap the two,
    so that a kill leaves the old output whole. The folder itself then comes back, since a shell may be in it.
    Otherwise all that is old leaves before anything new arrives: a kill can leave files missing, but never mixed.
    """
    draft, real = new.parent, folder.stat()
    stand_in, old = draft / "stand-in", draft / "old"
    leaving = replaced_by(new, folder, replaces)
    for name in leaving:
        check_replaceable(folder / name)
        if (folder / name).is_dir() and not (new / name).is_dir():
            raise OSError(errno.EISDIR, f"a folder named {name} is in the way")
        inherit_access(new / name, folder / name)
    old.mkdir()
    (draft / KEEP).write_text(_NOTICE)
    moves: list[tuple[Path, Path]] = []

    def is_away() -> bool:
        return not os.path.samestat(real, folder.stat())

    def finish() -> None:
        if is_away():
            exchange(stand_in, folder)
            _rescue_newcomers(stand_in, folder, leaving)
        (draft / KEEP).unlink()

    with ExitStack() as locks:
        try:
            if unseen and _is_small(folder):
                with suppress(OSError):
                    shutil.copytree(folder, stand_in, symlinks=True, copy_function=os.link)
                    locks.enter_context(locked(stand_in, wait=True))
                    exchange(stand_in, folder)
            place = stand_in if is_away() else folder
            planned = [(place / name, old / name) for name in leaving]
            planned += [(entry, place / entry.name) for entry in sorted(new.iterdir())]
            for source, target in planned:
                moves.append((source, target))
                source.rename(target)
        except BaseException:
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    target.rename(source)
            finish()
            raise
        finish()


def _is_small(folder: Path) -> bool:
    return not any(islice(folder.rglob("*"), _MOST_ENTRIES_LINKED, None))


def _rescue_newcomers(stand_in: Path, folder: Path, leaving: list[str]) -> None:
    """What another program wrote into the stand-in belongs in the folder."""
    for source in sorted(stand_in.rglob("*")):
        relative = source.relative_to(stand_in)
        target = folder / relative
        if relative.parts[0] in leaving or not os.path.lexists(source):
            continue
        if not os.path.lexists(target) or (source.is_file() and _modified(source) > _modified(target)):
            source.replace(target)


def _modified(path: Path) -> int:
    return path.lstat().st_mtime_ns
