"""Setting a trial's process up: its files are shadowed, and its sources perhaps changed."""

import ast
import importlib.machinery
import os
import runpy
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from torchtwin.agent.sources import owner_of
from torchtwin.diagnosis.inside import shadow, values

FOLDER_VARIABLE, WATCH_VARIABLE = "TORCHTWIN_TRIAL", "TORCHTWIN_TRIAL_WATCHES"


def start() -> None:
    shadow.install(os.environ[FOLDER_VARIABLE])
    _cover_imports()
    vars(runpy)["compile"] = lambda source, path, *_: _compile(path)  # for the children of `spawn`
    vars(_run_main)["__cantrace__"] = True
    sys.addaudithook(_run_main)


@cache
def users_file(filename: str) -> str | None:
    """Its real path; or None for a file of Python, of an installed package or of ours."""
    path = Path(os.path.realpath(filename))
    # Another environment's packages may be on the path too.
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_temporary = path.is_relative_to(os.environ.get(FOLDER_VARIABLE, os.devnull))
    is_users = owner_of(filename) == "user" and not is_installed and not is_temporary
    return str(path) if is_users and path.is_file() else None


def _compile(filename: str) -> CodeType:
    real = users_file(filename)
    source = Path(real or filename).read_bytes()  # A changed file lies in the shadow.
    if real and os.environ.get(WATCH_VARIABLE):
        with suppress(RecursionError):  # Such a file is too deep for the rules too, which say so.
            tree = values.watched(ast.parse(source, filename), real)
            return compile(tree, filename, "exec", dont_inherit=True)
    return compile(source, filename, "exec", dont_inherit=True)


def _cover_imports() -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    original = loader.get_code

    def get_code(self: Any, name: str) -> Any:
        return (
            _compile(self.path)
            if "-packages" not in self.path and users_file(self.path)
            else original(self, name)
        )

    loader.get_code = get_code


def _run_main(event: str, arguments: tuple[Any, ...]) -> None:
    """Python reads a script in C, out of the shadow's reach, so the script is run from here instead."""
    if event == "cpython.run_file" and users_file(path := arguments[0]):
        names = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        names.update(__file__=path, __cached__=None, __loader__=loader)
        exec(_compile(path), names)
        raise SystemExit(0)
