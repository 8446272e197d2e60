"""From the words of a command line to one command's options, or to what was probably meant."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from torchtwin.cli.commands import COMMANDS, GROUPS
from torchtwin.cli.commands.improving import DIAGNOSE
from torchtwin.cli.options import COMPLETING, USER_COMMAND, Command
from torchtwin.errors import TorchtwinError
from torchtwin.version import __version__

_HELP = {"-h", "--help"}
_OTHER_WORDS = {
    "capture": ("record", "trace", "profile"),
    "show": ("info", "inspect", "summary", "diff"),
    "report": ("html", "view"),
    "convert": ("import", "export", "anonymize"),
    "replay": ("run", "bench", "benchmark"),
    "estimate": ("predict", "simulate"),
    "targets": ("gpus", "devices"),
    "diagnose": ("lint", "analyze"),
    "fix": ("optimize",),
    "doctor": ("check",),
}


def parse(arguments: Sequence[str]) -> tuple[Command, dict[str, Any]] | str:
    """A command and the options that were given; or a text, where help was asked for."""
    if COMPLETING in os.environ or list(arguments[:1]) == ["completion"]:
        from torchtwin.cli import completion

        return completion.answer() if COMPLETING in os.environ else completion.script(arguments[1:])
    words = [*arguments[1:], "--help"] if list(arguments[:1]) == ["help"] else list(arguments)
    split = words.index("--") if "--" in words else len(words)
    own, rest = sorted(words[:split], key=lambda word: word == "--json"), words[split:]
    if own[:1] in (["--version"], ["version"]):
        return f"torchtwin {__version__}\n"
    if not own or own[0] in {*_HELP, "--json"}:
        return _overview(GROUPS)
    command = next((each for each in COMMANDS if each.words == own[: len(each.words)]), None)
    if command is None:
        kinds = [each for each in COMMANDS if each.words[0] == own[0]]
        if kinds and _HELP & set(own):
            return _overview({"Commands": kinds})
        raise _no_such_command(own, kinds)
    if _HELP & set(own):
        return (
            command.get_help(
                click.Context(command, info_name=f"torchtwin {command.name}", max_content_width=110)
            )
            + "\n"
        )
    return command, _options(command, own[len(command.words) :], rest)


def _options(command: Command, own: list[str], rest: list[str]) -> dict[str, Any]:
    """`rest` is `--` and what follows it. For a command that runs no script, that only ends the options."""
    needs_script = USER_COMMAND in command.params
    runs_script = needs_script or command is DIAGNOSE
    try:
        # A flag after a stray word is likely that word's own, as in `python train.py --batch 8`.
        options = command.make_context(
            command.name, [*own, *([] if runs_script else rest)], allow_interspersed_args=not needs_script
        ).params
    except click.UsageError as error:
        raise TorchtwinError(f"{error.format_message()} See `torchtwin {command.name} --help`.") from None
    if needs_script and (options["command"] or not rest[1:]):
        example = " ".join(options["command"]) or "python train.py"
        raise TorchtwinError(f"put your command after `--`, as in: torchtwin {command.name} ... -- {example}")
    against = max((at for at, word in enumerate(own) if word == "--against"), default=len(own))
    for stray in set(own[against + 2 : against + 3]) & set(options.get("inputs", ())[1:]):
        raise TorchtwinError(
            f"which run is {stray} of? Put the inputs first, and --against before each other file."
        )
    options["command"] = rest[1:] if runs_script else None
    return {name: value for name, value in options.items() if value not in (None, (), [], {})}


def _overview(groups: Mapping[str, Sequence[Command]]) -> str:
    lines = [
        "usage: torchtwin COMMAND [options]",
        "",
        "Record one step of a PyTorch job as a twin, and put the twin to work.",
    ]
    for title, commands in groups.items():
        lines += [
            "",
            f"{title}:",
            *(f"  {each.name:<19}{each.summary}\n{'':21}$ {each.example}" for each in commands),
        ]
    lines += ["", "`torchtwin COMMAND --help` lists a command's options. Each takes --json."]
    lines += ["`torchtwin completion bash|zsh|fish` prints a script for your shell to source."]
    return "\n".join([*lines, "`torchtwin --version` prints the version.", ""])


def _no_such_command(words: list[str], kinds: list[Command]) -> TorchtwinError:
    if kinds:
        return TorchtwinError(
            f"say what to {words[0]}: {' or '.join(f'`torchtwin {each.name}`' for each in kinds)}."
        )
    first, names = words[0].lower(), list(dict.fromkeys(each.words[0] for each in COMMANDS))
    meanings = {word: name for name in names for word in (name, *_OTHER_WORDS.get(name, ()))}
    close = [
        word for word in meanings if len(first) > 2 and word.startswith(first)
    ] or difflib.get_close_matches(first, meanings, 1, 0.7)
    meant = meanings[close[0]] if close else None
    if Path(first).name.startswith(("python", "torchrun")):
        meant = f"capture -o job.twin -- {' '.join(words)}"
    elif first.endswith((".twin", ".json", ".gz", ".et")):
        meant = f"show {words[0]}"
    hint = f"Did you mean `torchtwin {meant}`?" if meant else f"The commands are {', '.join(names)}."
    return TorchtwinError(f"there is no command {words[0]!r}. {hint}")
