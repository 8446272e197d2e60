"""The runs that an unfinished `compare` has done, kept so that it can resume."""

import hashlib
import os
import platform
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from torchtwin.agent import link
from torchtwin.errors import TorchtwinError
from torchtwin.files import atomic_file
from torchtwin.scoring.runs import Outcome, Run
from torchtwin.version import __version__


class Journal:
    """An entry is found only while its run, its settings and its files are as they were."""

    def __init__(self, suite: Path) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()).absolute()
        self.folder = cache / "torchtwin" / "compare" / _digest(os.fsencode(suite))

    def entry(self, run: Run, settings: object, files: Iterable[Path]) -> Path:
        stamps = []
        for file in files:
            with suppress(OSError):
                if file.is_file():
                    stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
        return self.folder / _digest(repr((__version__, platform.node(), run, settings, stamps)).encode())

    def recall(self, entry: Path) -> Outcome | None:
        with suppress(OSError, msgspec.DecodeError):
            return link.decode(entry.read_bytes(), Outcome)
        return None

    def keep(self, entry: Path, outcome: Outcome) -> bool:
        """Whether it could."""
        with suppress(OSError, TorchtwinError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_file(entry, force=True) as stream:
                stream.write(link.encode(outcome))
            return True
        return False

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
