"""A user's command, with how it is to be run, and what its runs have shown so far."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike

Command = str | Sequence[PathLike]
AllowWrites = PathLike | Sequence[PathLike]


@dataclass
class History:
    """A command may start the script many times, and speaks of them all at its end."""

    answers: dict[str, list[str]] = field(default_factory=dict)
    held_back: dict[str, None] = field(default_factory=dict)
    """Paths, and the addresses of uploads."""
    warnings: dict[Notice, None] = field(default_factory=dict)
    busy: set[str] = field(default_factory=set)
    """The kinds of read by native code that were many enough for the private view to slow the script."""
    needed: set[str] = field(default_factory=set)
    """Those that have read back what it held back. Later runs leave the other busy ones to the kernel."""


@dataclass(frozen=True)
class Script:
    words: list[str]
    skip: int | None = None
    """None leaves the choice of step to us."""
    step_on: str | None = None
    allow_writes: tuple[str, ...] = ()
    private: bool = True
    """False for a run whose writes are all real."""
    cwd: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    history: History = field(default_factory=History)

    @classmethod
    def of(
        cls,
        command: Command,
        skip: int | None = None,
        step_on: str | None = None,
        allow_writes: AllowWrites = (),
    ) -> "Script":
        if (skip or 0) < 0:
            raise TorchtwinError(f"--skip cannot be {skip}. Give 0 or more.")
        return cls(command_words(command), skip, step_on, allowed_paths(allow_writes))

    def __str__(self) -> str:
        return f"`{shlex.join(self.words)}`"


def command_words(command: Command) -> list[str]:
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise TorchtwinError("the command is empty. Give one such as: python train.py")
    return words


def allowed_paths(allow_writes: AllowWrites) -> tuple[str, ...]:
    paths = [allow_writes] if isinstance(allow_writes, str | os.PathLike) else allow_writes
    if "" in paths:  # an unset variable, which would mean the whole working directory
        raise TorchtwinError("--allow-writes was given an empty path. Name a file or a folder.")
    return tuple(str(Path(path).expanduser().absolute()) for path in paths)


def shown_path(path: PathLike) -> str:
    """From the working directory, if it lies there."""
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)
