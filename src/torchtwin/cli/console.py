"""Printing results and warnings, on streams that may be closed or full."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from torchtwin.errors import TorchtwinError
from torchtwin.reporters.wording import one_line, printable

_IN_ASCII = str.maketrans({"µ": "u", "×": "x", "–": "-", "−": "-", "…": "...", "→": "->", "±": "+-"})

if TYPE_CHECKING:
    from torchtwin.results import Result

_PIPED_WIDTH = 120
_SHOWN_PATHS = 4


def print_result(result: "Result", *, as_json: bool) -> None:
    try:
        write_output(result.to_json() + "\n" if as_json else _as_text(result))
    finally:
        for warning in [] if as_json else result.warnings:
            print_message("warning", warning)
        if paths := getattr(result, "held_back", None):
            print_message("held back", _held_back(paths))


def _held_back(paths: list[str]) -> str:
    more = f" and {len(paths) - _SHOWN_PATHS:,} more" if len(paths) > _SHOWN_PATHS else ""
    return one_line(
        f"the script's changes to {', '.join(paths[:_SHOWN_PATHS])}{more}. "
        "--allow-writes PATH lets writes to files through."
    )


def print_message(kind: str, message: str) -> None:
    # Later lines are indented, so that text from a file cannot pass for a message of its own.
    write_message(f"{kind}: " + printable(message).replace("\n", "\n  ") + "\n")


def _as_text(result: "Result") -> str:
    from rich.console import Console

    from torchtwin.reporters.reports import document_of
    from torchtwin.reporters.terminal import render

    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    # Captured, because rich answers a closed pipe by exiting with status 1, which means a missed threshold.
    texts = []
    for block in render(document_of(result)):
        with console.capture() as captured:
            console.print(block, crop=False)
        texts.append(captured.get())
    return "\n".join(texts)


class ReaderGoneError(Exception):
    """Whatever read standard output has closed it, as `head` does."""


def prepare_streams() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            # Or the next file that is opened would get its number, and with it what is printed.
            _point_at_nothing(descriptor)
        if getattr(sys, name) is None:
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115
    codecs.register_error("plain", _spell_plainly)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="plain")


def _spell_plainly(error: UnicodeError) -> tuple[str, int]:
    """Escaped, "±12%" would read as 112%."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def write_output(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except BrokenPipeError:
        raise ReaderGoneError from None
    except OSError as error:
        raise TorchtwinError(
            f"cannot print the result: {error.strerror}. Send standard output somewhere else."
        ) from error


def write_message(text: str) -> None:
    """There is nowhere to report that this failed, and the work is worth more than the message."""
    with suppress(OSError):
        _write(sys.stderr, text)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Done on the descriptor, so that it also holds for the user's script and for native libraries."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with suppress(OSError):
            _write(sys.stdout, "")
        os.dup2(saved, 1)
        os.close(saved)


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # What is still in its buffer would fail again as Python exits.
        _point_at_nothing(stream.fileno())
        stream.flush()
        raise


def _point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)
    os.set_inheritable(descriptor, True)
