"""What a user should know about a run on the fake device, with the lines of the script that it concerns."""

import sys
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from types import FrameType

from torchtwin.agent.sources import owner_of
from torchtwin.errors import Notice, TorchtwinError

_MOST_LINES = 4


def script_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """Of frames from the innermost outwards: the user's own line, and the library's if one lies inside it."""
    library = None
    for frame, number in walk_stack(sys._getframe()) if frames is None else frames:
        owner, line = owner_of(frame.f_code.co_filename), f"{frame.f_code.co_filename}:{number}"
        if owner == "user":
            return f"{line} (in {library.rpartition('-packages/')[2]})" if library else line
        library = library or (line if owner == "library" else None)
    return library or "an unknown line"


class Unsupported(TorchtwinError):
    """The script has used something that the fake device lacks."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        super().__init__(f"{line or script_line()}: {reason}")


class Notices:
    def __init__(self) -> None:
        self._lines: dict[Notice, dict[str, None]] = {}
        self.stand_ins: dict[int, Notice] = {}
        """For each version of FlashAttention that is not installed, what to say if it is used."""

    def __iter__(self) -> Iterator[Notice]:
        for text, lines in self._lines.items():
            shown = list(lines)[:_MOST_LINES]
            more = f" and {len(lines) - len(shown)} more lines" if len(lines) > len(shown) else ""
            yield text.about(", ".join(shown) + more) if lines else text

    def note(self, text: Notice) -> None:
        self._lines.setdefault(text, {})

    def here(self, text: Notice) -> None:
        self._lines.setdefault(text, {})[script_line()] = None

    def read(self, value: object) -> None:
        if isinstance(value, bool):
            self.here(
                Notice(
                    "guessed-condition",
                    f"a condition depends on values that a fake run does not compute. It was taken as {value}.",
                )
            )
        elif isinstance(value, int):
            self.here(
                Notice(
                    "guessed-index",
                    "the script reads an index or a count that a fake run does not compute. It was made up.",
                )
            )
        else:
            self.here(
                Notice(
                    "guessed-numbers",
                    "the script reads numbers that a fake run does not compute, such as a loss. They were taken "
                    "as 1, which matters only if they decide what the script does.",
                )
            )

    def shaped(self, *, invented: bool) -> None:
        choice = (
            "Choices such as topk's were spread evenly, as over evenly loaded experts."
            if invented
            else "Half of a mask was taken to be set, and values to be distinct."
        )
        self.here(
            Notice("guessed-shape", f"a shape depends on values that a fake run does not compute. {choice}")
        )
