"""Watching the functions of installed packages that a step runs.

They were imported as they are, since watching whole packages would take minutes. Their code is swapped afterwards.
"""

import ast
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType, FunctionType

from torchtwin.agent.sources import owner_of
from torchtwin.diagnosis.inside import values

_MOST_FILES = 40


class Libraries:
    """Make it before a step, and call `watch` after."""

    def __init__(self) -> None:
        self._calls: dict[str, int] = {}
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)

    def watch(self) -> list[str]:
        """The real paths of the files that use torch, the most often called first."""
        sys.settrace(self._previous)
        names = [
            name for name in sorted(self._calls, key=lambda n: -self._calls[n]) if owner_of(name) == "library"
        ]
        codes: dict[tuple[str, str, int], CodeType] = {}
        watched: list[str] = []
        for name in names:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                if len(watched) < _MOST_FILES and b"torch" in (source := Path(name).read_bytes()):
                    tree = values.watched(ast.parse(source, name), os.path.realpath(name))
                    codes |= {
                        _key(each): each for each in _within(compile(tree, name, "exec", dont_inherit=True))
                    }
                    watched.append(os.path.realpath(name))
        for function in (each for each in gc.get_objects() if type(each) is FunctionType) if codes else ():
            code = codes.get(_key(function.__code__))
            if code and code.co_freevars == function.__code__.co_freevars:
                function.__code__ = code
        return watched

    def _on_call(self, frame: FrameType, *_: object) -> None:
        name = frame.f_code.co_filename
        self._calls[name] = self._calls.get(name, 0) + 1


def _key(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _within(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _within(each)
