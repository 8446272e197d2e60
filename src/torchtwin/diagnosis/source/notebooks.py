"""A Jupyter notebook as one script, and the way back."""

import ast
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from torchtwin.errors import TorchtwinError

_CELL = re.compile(r"^# torchtwin: cell (\d+)\n\n", re.MULTILINE)
_KEPT = "  # torchtwin: was "
_MAGIC = re.compile(r"(\s*)(?:([\w, ]+?)\s*=\s*(?=[%!]))?(?:([%!?])(\w*)\s*(.*)|[\w.]+\?\??\s*)")
_RUN_THEIR_BODY = ("%%time", "%%capture", "%%prun")
_RUNNERS = ("jupyter", "jupyter-nbconvert", "jupyter-execute", "ipython")


def is_notebook(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".ipynb")


def runnable(words: list[str]) -> list[str]:
    """A command that runs a notebook, as one that runs it without a kernel, where its lines can be watched."""
    found = list(filter(is_notebook, words))
    is_run = found and (is_notebook(words[0]) or Path(words[0]).name in _RUNNERS)
    return [sys.executable, found[0]] if is_run else words


def as_script(data: bytes, name: str | Path) -> str:
    """Each line of a cell stays one line. A magic becomes what it does to the run, and is kept in a comment."""
    cells = _parsed(data, name)["cells"]
    return "".join(
        f"# torchtwin: cell {number}\n\n{_as_python(''.join(cell['source']))}\n"
        for number, cell in enumerate(cells, 1)
        if cell["cell_type"] == "code"
    )


def with_script(data: bytes, script: str) -> bytes:
    """The notebook whose script this is, with all else as it is in `data`."""
    notebook, parts = _parsed(data, "the notebook"), _CELL.split(script)
    for number, code in zip(parts[1::2], parts[2::2], strict=True):
        cell, lines = notebook["cells"][int(number) - 1], code.removesuffix("\n").split("\n")
        text = "\n".join(json.loads(line.rpartition(_KEPT)[2]) if is_magic(line) else line for line in lines)
        if text != "".join(cell["source"]):
            cell["source"] = text if isinstance(cell["source"], str) else text.splitlines(keepends=True)
    indent = re.match(rb"\s*\{\r?\n( *)", data)
    options: dict[str, Any] = {"indent": len(indent[1])} if indent else {"separators": (",", ":")}
    text = json.dumps(notebook, ensure_ascii=data.isascii(), **options) + "\n" * data.endswith(b"\n")
    return text.replace("\n", "\r\n" if b"\r\n" in data else "\n").encode()


def is_magic(line: str) -> bool:
    return _KEPT in line


def cell_of(script: str, line: int) -> tuple[int, int]:
    """The cell that holds a line of the script, and the line's number in it. Both count from 1."""
    starts = ((script.count("\n", 0, found.end()), int(found[1])) for found in _CELL.finditer(script))
    start, number = max((each for each in starts if each[0] < line), default=(0, 1))
    return number, line - start


def _parsed(data: bytes, name: str | Path) -> dict[str, Any]:
    try:
        notebook: dict[str, Any] = json.loads(data)
        for cell in notebook["cells"]:
            _ = cell["cell_type"], "".join(cell["source"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise TorchtwinError(
            f"{name} is not a notebook in Jupyter's format 4 ({error!r}). Open it in Jupyter, and save it again."
        ) from error
    return notebook


def _as_python(cell: str) -> str:
    lines = cell.split("\n")
    first = next((line.split()[0] for line in lines if line.strip()), "")
    if first.startswith("%%") and first not in _RUN_THEIR_BODY:
        return "\n".join(f"#{_KEPT}{json.dumps(line)}" for line in lines)
    # Only a line that Python stops at can be a magic: `% size` may continue an expression.
    while (number := _first_error(lines)) and (magic := _MAGIC.fullmatch(lines[number - 1].rstrip())):
        lines[number - 1] = f"{magic[1]}{_effect_of(magic)}{_KEPT}{json.dumps(lines[number - 1])}"
    return "\n".join(lines)


def _first_error(lines: list[str]) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines))
    except (ValueError, RecursionError, MemoryError):
        pass
    return None


def _effect_of(magic: re.Match[str]) -> str:
    _, target, sign, name, rest = magic.groups()
    assigned = f"{target} = " if target else ""
    if (sign, name) == ("%", "time"):
        return f"{assigned}{rest}"
    if (sign, name) == ("%", "env") and (setting := re.fullmatch(r"(\w+)[= ]\s*(.*)", rest)):
        return f"__import__('os').environ[{setting[1]!r}] = {setting[2]!r}"
    if (sign, name) == ("%", "cd") and rest:
        return f"__import__('os').chdir({rest.strip(chr(34) + chr(39))!r})"
    return f"{assigned}[]" if target else "pass"
