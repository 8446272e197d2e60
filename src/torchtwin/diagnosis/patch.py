"""The files that a set of rewrites gives: as a diff, for a trial, or on disk."""

import difflib
import os
import re
import stat
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile
from operator import eq
from pathlib import Path

from torchtwin.agent.script import shown_path
from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source.files import SourceFile, split_lines
from torchtwin.errors import TorchtwinError
from torchtwin.files import replace_files
from torchtwin.results.diagnose import Finding

_CONTEXT = 3


class Patch:
    def __init__(self, fixes: Iterable[Candidate]) -> None:
        self._edits = [edit for fix in fixes for edit in fix.edits]
        files = sorted({edit.file for edit in self._edits}, key=lambda file: file.path)
        self._texts = {file: edits.apply(file, self._edits) for file in files}

    def contents(self) -> dict[Path, bytes]:
        """Raises TorchtwinError if one is not valid Python in its file's encoding."""
        return {file.path: _encoded(file, text) for file, text in self._texts.items()}

    def diff(self) -> str:
        lines: list[str] = []
        for file, text in self._texts.items():
            name = shown_path(file.path).lstrip("/")
            name += "\t" * (" " in name)  # or `patch` would end the name at its first space
            mark = "\ufeff" * (file.encoding == "utf-8-sig")
            old, new = split_lines(mark + file.text), split_lines(mark + text)
            if file.is_notebook:
                old, new = (
                    split_lines(each.decode(errors="replace")) for each in (file.data, file.encoded(text))
                )
            lines += _differences(old, new, name)
        return "".join(
            line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"
            for line in lines
        )

    def new_lines(self, file: SourceFile, lines: range) -> range:
        """What these lines become, with anything that is inserted at their edges."""
        starts = list(accumulate(map(len, split_lines(self._texts.get(file, file.text))), initial=0))
        first = edits.new_offset(file, self._edits, file.line_starts[lines.start - 1], past_insertions=False)
        last = edits.new_offset(file, self._edits, file.line_starts[lines.stop - 1], past_insertions=True)
        return range(bisect_right(starts, first), bisect_right(starts, last - 1) + 1)

    def write(self) -> list[str]:
        """All of the files, or none."""
        for file in self._texts:
            check_writable(file)
        replace_files(self.contents())
        return [shown_path(file.path) for file in self._texts]


def with_diff(candidate: Candidate) -> Finding:
    finding = candidate.finding()
    finding.diff = Patch([candidate]).diff() or None
    return finding


def compatible(fixes: Sequence[Candidate]) -> list[Candidate]:
    """Where two rewrites touch the same text, the earlier has it."""
    chosen: list[Candidate] = []
    for fix in fixes:
        if not any(ours.overlaps(theirs) for other in chosen for theirs in other.edits for ours in fix.edits):
            chosen.append(fix)
    return chosen


def check_writable(file: SourceFile) -> None:
    path = file.path
    try:
        unchanged, mode = path.read_bytes() == file.data, path.stat().st_mode
    except OSError as error:
        raise TorchtwinError(f"cannot write {path}: {error.strerror}. No file was changed.") from error
    if not unchanged:
        raise TorchtwinError(
            f"{path} was edited while its fixes were being proved. No file was changed; run it again."
        )
    if not mode & stat.S_IWUSR or not os.access(path, os.W_OK) or not os.access(path.parent, os.W_OK):
        raise TorchtwinError(
            f"{path} is read-only, or its folder is. No file was changed. Make it writable, or leave out --write."
        )


def _differences(old: list[str], new: list[str], name: str) -> list[str]:
    """difflib takes quadratic time, so it is spared the ends that are the same."""
    head, tail = (max(sum(takewhile(bool, map(eq, old[::way], new[::way]))) - _CONTEXT, 0) for way in (1, -1))
    tail = min(tail, max(min(len(old), len(new)) - head - 2 * _CONTEXT, 0))
    lines = difflib.unified_diff(
        old[head : len(old) - tail], new[head : len(new) - tail], f"a/{name}", f"b/{name}", n=_CONTEXT
    )
    return [
        re.sub(r"(?<=[-+])\d+", lambda at: str(int(at[0]) + head), line) if line[0] == "@" else line
        for line in lines
    ]


def _encoded(file: SourceFile, text: str) -> bytes:
    if file.encoded(file.text) != file.data:
        raise TorchtwinError(f"{file.path} would not come back byte for byte from {file.encoding}")
    return SourceFile(file.path, file.encoded(text)).data  # which parses it
