"""Printing results, warnings and progress."""

import sys
import time
from typing import TYPE_CHECKING

from torchtwin.cli.streams import write_message, write_output
from torchtwin.reporters.wording import one_line, printable

if TYPE_CHECKING:
    from torchtwin.results.base import Result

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

    from torchtwin.reporters.terminal import render

    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    # Captured, because rich answers a closed pipe by exiting with status 1, which means a missed threshold.
    texts = []
    for block in render(result):
        with console.capture() as captured:
            console.print(block, crop=False)
        texts.append(captured.get())
    return "\n".join(texts)


class ProgressLine:
    """Progress on stderr: one line rewritten on a terminal, and a line now and then in a log.

    It has no thread of its own, which would disturb the timings that it reports on.
    """

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._interval_s = 0.2 if self._terminal else 10.0
        self._shown_at = time.monotonic()
        self._visible = False

    def __call__(self, activity: str, done: int | None, total: int | None) -> None:
        # An activity without a count is reported once, so on a terminal it must not be passed over.
        due = time.monotonic() - self._shown_at >= self._interval_s or (self._terminal and done is None)
        if not due:
            return
        count = "" if done is None else f" {done:,}" if total is None else f" {done:,}/{total:,}"
        text = one_line(f"{activity}{count}…")
        # The cursor goes back to the margin, so that a script's own output overwrites the line.
        write_message(f"\x1b[2K{text[:77]}\r" if self._terminal else f"{text}\n")
        self._shown_at, self._visible = time.monotonic(), self._terminal

    def clear(self) -> None:
        if self._visible:
            write_message("\x1b[2K")
