"""What every result has."""

import json
import math
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from msgspec import Struct

from torchtwin.files import PathLike, atomic_file
from torchtwin.files.ledger import Ledger, using_ledger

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
        """What `--json` prints. It is ASCII, so it survives any locale and holds nothing for a terminal to obey."""
        return json.dumps(self.to_dict(), separators=(",", ":"), allow_nan=False)

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = _plain(self)
        return fields

    def save_html(self, path: PathLike, *, force: bool = False) -> None:
        """Write the page that `--html` writes: one file, which works offline."""
        with using_ledger(ledger_of(self)), atomic_file(path, force=force) as stream:
            stream.write(_pages().page(self).encode())

    def _repr_html_(self) -> str:
        return str(_pages().framed(self))


def ledger_of(result: Result) -> Ledger:
    """What its command read and ran. It is no field, so it stays out of JSON, copies and comparisons."""
    with using_ledger(
        vars(result).get("ledger")
    ) as ledger:  # Until the command returns, it is the one in use.
        return ledger


def _plain(value: Any) -> Any:
    """With only what JSON has. NaN and infinity are unknowns."""
    if isinstance(value, Struct):
        return {name: _plain(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, str):
        # A file's name can hold bytes that are no text, and that other JSON readers refuse.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {_plain(str(key)): _plain(each) for key, each in value.items()}
    return _plain(value.item()) if hasattr(value, "item") else value  # NumPy's scalars


def _pages() -> ModuleType:
    # Found by name and on demand: reporters are a layer above results, which never need them otherwise.
    return import_module("torchtwin.reporters.html")
