"""A suite: a folder with one twin for each picked job, and a manifest that gives their weights."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from torchtwin.errors import InputError
from torchtwin.files import PathLike, atomic_folder
from torchtwin.files.ledger import note_input
from torchtwin.files.text import read_text
from torchtwin.redaction.paths import short_path
from torchtwin.twin import Twin
from torchtwin.twin import file as twin_file

MANIFEST = "torchtwin-suite.json"
VERSION = 1
LEAST_REPLAYABLE_SHARE = 0.5
"""Of a job's compute time. With less, its replay says little of the machine."""

_is_file = os.path.isfile  # unlike Path.is_file, it takes a name of any length


class SuiteJob(NamedTuple):
    name: str
    weight: float
    """The share of the fleet that it stands for. A suite's weights sum to one."""
    path: Path
    """Of its twin."""


class _Entry(Struct):
    name: str
    weight: float
    file: str


class _Version(Struct):
    version: int


class _Manifest(_Version):
    jobs: list[_Entry]


def is_suite(path: PathLike) -> bool:
    return _is_file(Path(path, MANIFEST))


def read_suite(folder: PathLike) -> list[SuiteJob]:
    path, remedy = Path(folder, MANIFEST), "Write the suite again with `torchtwin fleet`."
    text = read_text(path, "the list of a suite")
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) != VERSION:
            raise InputError(
                f"{path} is in version {version} of the suite format, and this torchtwin reads version "
                f"{VERSION}. Upgrade torchtwin."
            )
        entries = msgspec.json.decode(text, type=_Manifest, strict=False).jobs
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from error
    total = sum(entry.weight for entry in entries)
    if not 0 < total < math.inf or any(entry.weight < 0 for entry in entries):
        raise InputError(f"{path} needs at least one job, and weights that are positive. {remedy}")
    for entry in entries:
        if Path(entry.file).name != entry.file or not _is_file(Path(folder, entry.file)):
            raise InputError(f"{path} lists {entry.file}, which is not a file in its folder. {remedy}")
        note_input(Path(folder, entry.file))
    return [SuiteJob(entry.name, entry.weight / total, Path(folder, entry.file)) for entry in entries]


def write_suite(folder: PathLike, jobs: Iterable[tuple[str, float, Twin]], *, force: bool) -> None:
    """Each job is its name, its weight and its twin."""
    with atomic_folder(folder, force=force, replaces=r"\d+-.*\.twin") as draft:
        entries: list[_Entry] = []
        for path, weight, twin in jobs:
            name = short_path(path)
            stem = re.sub(r"[^A-Za-z0-9]+", "-", re.sub(r"(\.(pt|trace|json|gz|twin|et))+$", "", name))
            entries.append(_Entry(name, weight, f"{len(entries) + 1:02}-{stem[-60:].strip('-')}.twin"))
            (draft / entries[-1].file).write_bytes(twin_file.encode(twin))
        manifest = msgspec.json.format(msgspec.json.encode(_Manifest(VERSION, entries)))
        (draft / MANIFEST).write_bytes(manifest + b"\n")
