"""Printing results, warnings and progress."""

import sys
import time

from torchtwin.reporters.wording import printable
from torchtwin.results.base import Result

_PIPED_WIDTH = 120


def print_result(result: Result, *, as_json: bool) -> None:
    if as_json:
        print(result.to_json())
        return
    from rich.console import Console

    from torchtwin.reporters.terminal import render

    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    for position, block in enumerate(render(result)):
        if position:
            console.print()
        console.print(block, crop=False)
    for warning in result.warnings:
        print_message("warning", warning)


def print_message(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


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
        text = printable(f"{activity}{count}…")
        # The cursor goes back to the margin, so that a script's own output overwrites the line.
        print(f"\x1b[2K{text[:79]}\r" if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
        self._shown_at, self._visible = time.monotonic(), self._terminal

    def clear(self) -> None:
        if self._visible:
            print("\x1b[2K", end="", file=sys.stderr, flush=True)
