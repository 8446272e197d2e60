"""A result as a file that may be passed on, without secrets and personal paths. The terminal shows it as it is."""

import os
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.redaction.paths import short_path
from torchtwin.redaction.text import Redactor
from torchtwin.reporters.markdown import markdown_text
from torchtwin.reporters.page import page_text
from torchtwin.reporters.reports import document_of
from torchtwin.reporters.spreadsheet import csv_text
from torchtwin.results import Result

_DIFF_HEADER = re.compile(r"^(--- a/|\+\+\+ b/)([^\t\n]+)", re.MULTILINE)


def file_text(result: Result, suffix: str) -> str:
    # Redacted first, because layout may cut or wrap a secret so that it is no longer known for one.
    public = _mapped(result, Redactor(result.context.ledger.commands))
    public.context = result.context
    if suffix == ".json":
        return f"{public.to_json()}\n"
    if suffix == ".csv":
        return csv_text(public)
    return (markdown_text if suffix == ".md" else page_text)(document_of(public), public.warnings)


def _mapped(value: Any, change: Callable[[str], str], field: str = "") -> Any:
    if isinstance(value, Notice):
        return Notice(value.code, change(value))
    if isinstance(value, str):
        if field == "file":
            return short_path(value)
        return change(_DIFF_HEADER.sub(_short_header, value) if field == "diff" else value)
    if isinstance(value, Struct):
        fields = value.__struct_fields__
        return replace(value, **{name: _mapped(getattr(value, name), change, name) for name in fields})
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change) for each in value)
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(each, change) for key, each in value.items()}
    return value


def _short_header(match: re.Match[str]) -> str:
    """A diff names a file outside the working directory by its whole path, less the first slash."""
    is_whole = os.path.isfile(f"/{match[2]}")  # noqa: PTH113 (this never raises)
    return match[1] + short_path(f"/{match[2]}") if is_whole else match[0]
