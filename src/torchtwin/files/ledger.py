"""What one command has read and means to write, so that no output replaces an input.

Readers enter each file as they come to it, so one that was found in a folder, or that another file names, counts too.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from torchtwin.errors import OutputError

PathLike = str | os.PathLike[str]


class _FileSet:
    """Files that exist, under whichever name or link they are asked for."""

    def __init__(self) -> None:
        self.paths: dict[tuple[int, int], Path] = {}

    def add(self, path: PathLike) -> None:
        if identity := _identity(path):
            self.paths[identity] = Path(path).absolute()

    def __contains__(self, path: PathLike) -> bool:
        identity = _identity(path)
        # The inode of a file that has gone since may have passed to another.
        return identity in self.paths and _identity(self.paths[identity]) == identity


class Ledger:
    def __init__(self) -> None:
        self.inputs, self.outputs = _FileSet(), _FileSet()
        self.commands: list[tuple[str, ...]] = []
        """The user's own, which the command ran."""


class _OutputIsReadError(Exception):
    """No TorchtwinError yet, which a reader of many files would take for one bad file among them."""


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def using_ledger(ledger: Ledger | None = None) -> Iterator[Ledger]:
    """By default, the one that is in use already, or else a new one."""
    ledger = ledger or _current.get() or Ledger()
    token = _current.set(ledger)
    try:
        yield ledger
    except _OutputIsReadError as error:
        raise also_used(error.args[0]) from None
    finally:
        _current.reset(token)


def note_input(path: PathLike) -> None:
    """Ends the command at once if this is also its output."""
    if ledger := _current.get():
        ledger.inputs.add(path)
        if path in ledger.outputs:
            raise _OutputIsReadError(path)


def note_command(words: Sequence[str], folder: Path = Path()) -> None:
    """A command that is to run in `folder`. The files that it names are inputs."""
    if ledger := _current.get():
        ledger.commands.append(tuple(words))
        for name in filter(os.path.isfile, (folder / name for name in named_by(words))):
            note_input(name)


def note_output(path: Path) -> None:
    if ledger := _current.get():
        if path in ledger.inputs:
            raise also_used(path)
        ledger.outputs.add(path)


def check_replaceable(entry: Path) -> None:
    """For a file or a whole folder that is to make way for part of an output."""
    if ledger := _current.get():
        for path in (entry, *entry.rglob("*")):
            if path in ledger.inputs:
                raise also_used(path)


def named_by(words: Iterable[PathLike]) -> Iterator[str]:
    """The files that a command line may mean: a word, what follows its `=`, or the module after `-m`."""
    before = ""
    for each in words:
        word = os.fspath(each)
        yield from filter(None, (word, word.partition("=")[2]))
        if before == "-m":
            yield word.replace(".", os.sep) + ".py"
        before = word


def also_used(path: PathLike) -> OutputError:
    return OutputError(f"the command also uses {path}, so it cannot write there. Give another name.")


def _identity(path: PathLike) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
