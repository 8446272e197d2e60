"""The Python files that the user pointed to, and what their source alone shows."""

import os
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from torchtwin import progress
from torchtwin.agent.sources import is_installed
from torchtwin.diagnosis.candidates import costliest_first, find_candidates
from torchtwin.diagnosis.patch import with_diff
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import read_sources
from torchtwin.diagnosis.source.notebooks import is_notebook
from torchtwin.diagnosis.source.project import Project
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.results import DiagnoseResult
from torchtwin.results.diagnose import Finding
from torchtwin.twin.builder import without_collector

_LARGEST_PROJECT = 200
"""Files that are read together. More are read a folder at a time, to bound the memory."""
_SUFFIXES = (".py", ".ipynb")
_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")


def python_files(path: Path) -> list[Path]:
    """Their real paths. In a folder, a link that leads out of it is not followed."""
    top = Path(os.path.realpath(path))
    if not path.is_dir():
        return [top] if path.suffix.lower() in _SUFFIXES else []
    found: list[Path] = []
    for folder, inner, names in os.walk(top):
        inner[:] = [
            name
            for name in inner
            if name[0] != "."
            and name not in _NOT_SOURCE
            and not os.path.exists(f"{folder}/{name}/pyvenv.cfg")  # noqa: PTH110
            and (is_installed(top) or not is_installed(Path(folder, name)))
        ]
        # macOS leaves a "._" file beside each one that it copies.
        sources = (name for name in names if name.lower().endswith(_SUFFIXES) and name[0] != ".")
        found += (Path(os.path.realpath(Path(folder, name))) for name in sources)
    return [file for file in found if file.is_relative_to(top)]


def examine(paths: Iterable[Path]) -> DiagnoseResult:
    files = sorted(set(paths), key=lambda path: (path.parent, path))
    groups = [
        list(group) for _, group in groupby(files, lambda p: len(files) > _LARGEST_PROJECT and p.parent)
    ]
    # A notebook shares no names with its neighbours.
    groups = [[path for path in group if not is_notebook(path)] for group in groups]
    groups += [[path] for path in files if is_notebook(path)]
    findings: list[Finding] = []
    problems: list[TorchtwinError] = []
    for number, group in enumerate(groups):
        progress.report("reading folders", number, len(groups))
        with without_collector():
            readable, unreadable = read_sources(group)
            findings += map(with_diff, costliest_first(find_candidates(Facts(Project(readable)))))
            problems += unreadable
    if len(problems) == len(files):
        raise problems[0]
    warnings = [Notice("file-left-out", f"Left out: {each}") for each in problems]
    return DiagnoseResult(findings=findings, files_read=len(files) - len(problems), warnings=warnings)
