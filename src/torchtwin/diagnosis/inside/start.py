"""Setting a trial's process up: its sources are watched or changed, and what it prints is kept."""

import ast
import importlib.machinery
import importlib.util
import linecache
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torchtwin.agent.link import Link
from torchtwin.agent.plan import JOB_VARIABLE
from torchtwin.agent.sources import is_installed, owner_of
from torchtwin.diagnosis.inside import values
from torchtwin.diagnosis.protocol import Line, Settings
from torchtwin.diagnosis.source import notebooks

printed: list[str] = []


def start(link: Link) -> None:
    settings, write = link.read("settings", Settings), sys.stdout.write
    vars(sys.stdout)["write"] = lambda text: printed.append(text) or write(text)  # type: ignore[func-returns-value]
    if settings.watch or settings.sources or notebooks.is_notebook(sys.argv[0]):
        compile_file = partial(_compile, settings)
        _cover_imports(compile_file)
        vars(runpy)["compile"] = lambda source, path, *_: compile_file(path)  # for the children of `spawn`
        sys.addaudithook(run_main := partial(_run_main, compile_file))
        vars(run_main)["__cantrace__"] = True


@cache
def users_file(filename: str) -> str | None:
    """Its real path; or None for a file of Python, of an installed package or of ours."""
    path = Path(os.path.realpath(filename))
    is_temporary = path.is_relative_to(os.environ.get(JOB_VARIABLE, os.devnull))
    is_users = owner_of(filename) == "user" and not is_installed(path) and not is_temporary
    return str(path) if is_users and path.is_file() else None


def calling_line(frame: FrameType | None, *, users_first: bool = False) -> Line | None:
    """The innermost one outside PyTorch and Python itself; or, with `users_first`, the user's own if there is one."""
    found = None
    while frame is not None:
        name = frame.f_code.co_filename
        if file := users_file(name):
            return (file, frame.f_lineno) if users_first or found is None else found
        if found is None and owner_of(name) == "library":
            found = os.path.realpath(name), frame.f_lineno
        frame = frame.f_back
    return found


def _compile(settings: Settings, filename: str) -> CodeType:
    real = users_file(filename)
    source = settings.sources.get(os.fsencode(real or ""), b"")
    if notebooks.is_notebook(filename):
        source = notebooks.as_script(source or Path(filename).read_bytes(), filename).encode()
    if source:  # TorchScript and tracebacks read it there
        linecache.cache[filename] = 0, None, importlib.util.decode_source(source).splitlines(True), filename
    source = source or Path(filename).read_bytes()
    if real and settings.watch:
        with suppress(RecursionError):  # Such a file is too deep for the rules too, which say so.
            tree = values.watched(ast.parse(source, filename), real)
            return compile(tree, filename, "exec", dont_inherit=True)
    return compile(source, filename, "exec", dont_inherit=True)


def _cover_imports(compile_file: Callable[[str], CodeType]) -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    original = loader.get_code

    def get_code(self: Any, name: str) -> Any:
        return (
            compile_file(self.path)
            if "-packages" not in self.path and users_file(self.path)
            else original(self, name)
        )

    loader.get_code = get_code


def _run_main(compile_file: Callable[[str], CodeType], event: str, arguments: tuple[Any, ...]) -> None:
    """Python reads a script in C, out of our reach, so the script is run from here instead."""
    if event == "cpython.run_file" and users_file(path := arguments[0]):
        names = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        names.update(__file__=path, __cached__=None, __loader__=loader)
        code = compile_file(path)
        if notebooks.is_notebook(path):  # as its kernel would run it
            os.chdir(Path(path).parent)
            names["display"] = print
        exec(code, names)
        raise SystemExit(0)
