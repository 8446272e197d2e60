"""The code behind a twin's lines. A twin may name any path, so only files that the user gave are opened."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.errors import TorchtwinError
from torchtwin.twin import Source


class Quotes:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_name: dict[str, set[Path]] = {}
        for path in paths:
            self._by_name.setdefault(path.name, set()).add(path)
        self._file = cache(self._find)
        self._read = cache(SourceFile)

    def code(self, source: Source) -> str | None:
        file = self._file(source.file)
        return file.lines[source.line - 1].strip() if file and 0 < source.line <= len(file.lines) else None

    def ignores(self, source: Source, rule: str) -> bool:
        file = self._file(source.file)
        return file is not None and file.ignores(rule, range(source.line, source.line + 1))

    def _find(self, recorded: str) -> SourceFile | None:
        path = closest(recorded, self._by_name.get(parts_of(recorded)[-1], ()))
        with suppress(TorchtwinError):
            return self._read(path) if path else None
        return None


def closest(recorded: str, paths: Iterable[Path]) -> Path | None:
    """The one whose path ends most like it, since the run may have been on another machine."""
    parts = parts_of(recorded)
    alike = {path: shared_ending(parts, path.parts) for path in paths}
    best = [path for path, length in alike.items() if length == max(alike.values())]
    if best and alike[best[0]] == len(parts):
        # A twin names a file from its project's root, so train.py is not old/train.py.
        depth = min(len(path.parts) for path in best)
        best = [path for path in best if len(path.parts) == depth]
    return best[0] if len(best) == 1 else None


def parts_of(recorded: str) -> tuple[str, ...]:
    """With either kind of slash."""
    return PureWindowsPath(recorded).parts or ("",)


def shared_ending(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
