"""Shell completion, which click does for a tree of the commands."""

import os
from collections.abc import Sequence

import click
from click.shell_completion import ShellComplete, get_completion_class

from torchtwin.cli.commands import COMMANDS
from torchtwin.cli.options import COMPLETING
from torchtwin.errors import TorchtwinError

_SHELLS = ("bash", "zsh", "fish")


def script(words: Sequence[str]) -> str:
    """What a shell sources."""
    if len(words) != 1 or words[0] not in _SHELLS:
        raise TorchtwinError('name your shell, bash, zsh or fish, as in: eval "$(torchtwin completion bash)"')
    return _completer(words[0]).source() + "\n"


def answer() -> str:
    """To that script, which asks through the environment."""
    return _completer(os.environ[COMPLETING].removesuffix("_complete")).complete() + "\n"


def _completer(shell: str) -> ShellComplete:
    if (kind := get_completion_class(shell)) is None:
        raise TorchtwinError(f"{COMPLETING} names no shell. Unset it.")
    root = click.Group()
    for command in COMMANDS:
        *outer, name = command.words
        group = root.commands.setdefault(outer[0], click.Group()) if outer else root
        assert isinstance(group, click.Group)
        group.add_command(command, name)
    return kind(root, {}, "torchtwin", COMPLETING)
