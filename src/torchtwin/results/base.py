"""What every result has."""

from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import msgspec
from msgspec import Struct

from torchtwin.files import PathLike, atomic_file

Provenance = Literal["measured", "replayed", "emulated", "estimated"]


class Result(Struct, kw_only=True, dict=True):
    """Field names carry their unit. An unknown is None, with the reason among the warnings.

    In a notebook, a result shows as its page.
    """

    warnings: list[str] = []

    @property
    def threshold_missed(self) -> bool:
        """Whether a limit that the user set was passed, which makes the command exit with status 1."""
        return False

    @property
    def is_printed_elsewhere(self) -> bool:
        """True in all but one of the processes that a launcher started, which all hold the same result."""
        return False

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(self.to_json(), type=dict[str, Any])

    def save_html(self, path: PathLike, *, force: bool = False) -> None:
        """Write the page that `--html` writes: one file, which works offline."""
        with atomic_file(path, force=force) as stream:
            stream.write(_pages().page(self).encode())

    def _repr_html_(self) -> str:
        return str(_pages().framed(self))


def _pages() -> ModuleType:
    # Found by name and on demand: reporters are a layer above results, which never need them otherwise.
    return import_module("torchtwin.reporters.html")
