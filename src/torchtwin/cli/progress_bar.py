"""Progress on stderr: a bar on a terminal's last row, and a plain line now and then anywhere else."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torchtwin import progress
from torchtwin.cli.console import write_message
from torchtwin.reporters.wording import one_line

_TICK_S = 0.5
_QUIET_S, _QUIET_ON_TERMINAL_S = 2.0, 0.9
_BETWEEN_LINES_S, _SAME_STAGE_AGAIN_S = 2.0, 10.0
_SAVE, _RESTORE, _ERASE_ROW = "\x1b7", "\x1b8", "\x1b[2K"

_drawing = threading.Lock()
# A child that was forked in the middle of a write would find stderr locked for good.
os.register_at_fork(
    before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release
)


class Stage(NamedTuple):
    activity: str
    began: float
    first: int = 0
    """How much was done by then."""
    done: int | None = None
    total: int | None = None
    counted_at: float = 0.0

    def after(self, activity: str, done: int | None, total: int | None, now: float) -> "Stage":
        # Work can outlast its forecast.
        total = total if total and done is not None and done <= total else None
        if activity != self.activity or (done or 0) < (self.done or 0):
            return Stage(activity, now, done or 0, done, total, now)
        return self._replace(done=done, total=total, counted_at=self.counted_at if done == self.done else now)

    @property
    def title(self) -> str:
        return one_line(self.activity[:1].upper() + self.activity[1:])

    def figures(self, now: float) -> str:
        timing = f"{_spelled(now - self.began)} so far"
        if self.done is None:
            return timing
        if self.total is None:
            return f"{self.done:,}, {timing}"
        if self.first < self.done < self.total:
            pace = (self.counted_at - self.began) / (self.done - self.first)
            if (left := pace * (self.total - self.done) - (now - self.counted_at)) > 0:
                timing = f"{_spelled(left)} left"
        return f"{self.done:,}/{self.total:,}, {timing}"


def _spelled(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} min"


class _Lines:
    quiet_s = _QUIET_S

    def __init__(self) -> None:
        self._activity, self._written_at = "", -_SAME_STAGE_AGAIN_S

    def draw(self, stage: Stage, now: float) -> None:
        pause_s = _SAME_STAGE_AGAIN_S if stage.activity == self._activity else _BETWEEN_LINES_S
        if now - self._written_at >= pause_s:
            write_message(f"{stage.title}: {stage.figures(now)}\n")
            self._activity, self._written_at = stage.activity, now

    def close(self) -> None:
        pass


class _Bar:
    """The last row is kept from scrolling, so a script's output and its prompts go on above it, untouched."""

    quiet_s = _QUIET_ON_TERMINAL_S

    def __init__(self) -> None:
        self._rows = 0

    def draw(self, stage: Stage, now: float) -> None:
        from rich.console import Console
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        columns, rows = os.get_terminal_size(sys.stderr.fileno())
        columns, rows = columns or 80, rows or 24
        row = Table.grid(Column(no_wrap=True), Column(), Column(no_wrap=True), padding=(0, 1))
        figures = stage.figures(now)
        width = max(min(columns - len(stage.title) - len(figures) - 3, 30), 5)
        row.add_row(Text(stage.title), ProgressBar(stage.total, stage.done or 0, width), Text(figures))
        console = Console(stderr=True, width=columns - 1)
        with console.capture() as captured:
            console.print(row)
        # The cursor may be on the last row: down and up again makes room.
        room = "\x1bD\x1b[A" * (rows != self._rows)
        text = captured.get().partition("\n")[0]
        write_message(f"{room}{_SAVE}\x1b[1;{rows - 1}r\x1b[{rows};1H{_ERASE_ROW}{text}{_RESTORE}")
        self._rows = rows

    def close(self) -> None:
        if self._rows:
            write_message(f"{_SAVE}\x1b[r\x1b[{self._rows};1H{_ERASE_ROW}{_RESTORE}")


@contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    """`activity` stands until the work says what it is doing. Of the ranks of a launcher, the first speaks."""
    stage, is_over = Stage(activity, time.monotonic()), threading.Event()
    view = _Bar() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else _Lines()

    def listen(activity: str, done: int | None, total: int | None) -> None:
        nonlocal stage
        stage = stage.after(activity, done, total, time.monotonic())

    def tick() -> None:
        pause_s = view.quiet_s
        while not is_over.wait(pause_s) and os.environ.get("RANK", "0") == "0":
            with _drawing, suppress(OSError):  # The terminal may have been closed.
                view.draw(stage, time.monotonic())
            pause_s = _TICK_S

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        with progress.listening(listen):
            yield
    finally:
        is_over.set()
        ticker.join()
        view.close()
