"""What every result has."""

import html
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct

from torchtwin.errors import Notice
from torchtwin.files import PathLike, atomic_file
from torchtwin.files.ledger import Ledger, using_ledger

if TYPE_CHECKING:  # It needs NumPy, which `doctor` must do without.
    from torchtwin.results.step_view import StepView

Provenance = Literal["measured", "replayed", "emulated", "estimated"]


@dataclass
class Context:
    """What a result keeps beside its fields. It stays out of JSON, copies and comparisons."""

    ledger: Ledger
    """What its command read and ran."""
    make_view: "Callable[[], StepView | None]" = lambda: None

    @cached_property
    def view(self) -> "StepView | None":
        return self.make_view()


class Result(Struct, kw_only=True, dict=True):
    """Field names carry their unit. An unknown is None, with the reason among the warnings.

    In a notebook, a result shows as its page.
    """

    warnings: list[Notice] = []

    @cached_property
    def context(self) -> Context:
        with using_ledger() as ledger:  # Until the command returns, its own is in use.
            return Context(ledger)

    def showing(self, view: "StepView | Callable[[], StepView]") -> Self:
        """A function is called only if a page is drawn."""
        self.context.__dict__.pop("view", None)
        self.context.make_view = view if callable(view) else lambda: view
        return self

    @property
    def warning_codes(self) -> list[str]:
        return [getattr(each, "code", "other") for each in self.warnings]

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
        return fields | {"warning_codes": self.warning_codes}

    def save_html(self, path: PathLike, *, force: bool = False) -> None:
        """Write the page that `--html` writes: one file, which works offline."""
        self._save(path, ".html", force)

    def _save(self, path: PathLike, suffix: str, force: bool) -> None:
        with using_ledger(self.context.ledger), atomic_file(path, force=force) as stream:
            stream.write(self._as_file(suffix).encode(errors="backslashreplace"))

    def _as_file(self, suffix: str) -> str:
        from torchtwin.reporters.export import file_text  # It imports the results, and Jinja is slow.

        return file_text(self, suffix)

    def _repr_html_(self) -> str:
        """In a frame, so that a notebook's own styles and scripts do not mix with the page's."""
        frame = 'title="torchtwin" sandbox="allow-scripts" style="width:100%;height:720px;border:0;resize:vertical"'
        return f'<iframe {frame} srcdoc="{html.escape(self._as_file(".html"))}"></iframe>'


class ScriptResult(Result, kw_only=True):
    """Of a command that runs the user's script."""

    held_back: list[str] = []
    """The paths that the script wrote only in its private view, and the addresses that it did not upload to."""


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
