"""Telling a fault of ours from the script's, when an exception ends the script. It needs only the standard library.

Our code lies round most of what a script calls, so that our frames are in a traceback says nothing. What counts is
the innermost of them, and whether it was only passing the script's own call on.
"""

import ast
import linecache
import traceback
from pathlib import Path
from types import FrameType

from torchtwin.agent.sources import owner_of
from torchtwin.errors import TorchtwinError

_OURS = Path(__file__).parents[1]
_SCRIPTS = ("strategies", "examples", "calibration/doctor")
_STAND_INS = ("fake_cuda", "emulation", "agent/view")
"""They take the script's arguments unchecked, so most of their errors are those that the real thing would raise."""
_SLIPS = (AttributeError, NameError, LookupError, AssertionError, ZeroDivisionError)
_NEVER_OURS = (TorchtwinError, OSError, MemoryError, RecursionError, SyntaxError, Warning)


def is_our_fault(error: BaseException) -> bool:
    """A library may have raised its own error from ours."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return any(map(_is_ours, causes))


def _is_ours(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _NEVER_OURS) or "out of memory" in str(error):
        return False
    frames = zip(
        traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False
    )
    for (frame, _), place in reversed(list(frames)):
        if _lies_in(place, ""):
            is_suspect = not _lies_in(place, *_STAND_INS) or (
                isinstance(error, _SLIPS) and not isinstance(error, IndexError)
            )
            return is_suspect and not _lies_in(place, *_SCRIPTS) and not _is_deliberate(frame, place)
        if owner_of(place.filename) != "torch":
            return False
    return False


def _lies_in(place: traceback.FrameSummary, *folders: str) -> bool:
    return any(Path(place.filename).is_relative_to(_OURS / folder) for folder in folders)


def _is_deliberate(frame: FrameType, place: traceback.FrameSummary) -> bool:
    """Whether the code there raises on purpose, or calls what it wraps or was handed."""
    span, code = (place.lineno, place.colno, place.end_lineno, place.end_colno), frame.f_code
    handed = (*code.co_freevars, *code.co_varnames[: code.co_argcount])
    for node in ast.walk(ast.parse("".join(linecache.getlines(place.filename)))):
        if isinstance(node, ast.Raise) and node.lineno == place.lineno:
            return True
        if (
            isinstance(node, ast.Call)
            and (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset) == span
        ):
            forwards = any(isinstance(each, ast.Starred) for each in node.args) or any(
                not each.arg for each in node.keywords
            )
            return forwards or (
                isinstance(node.func, ast.Name) and node.func.id in (*handed, "next", "getattr")
            )
    return False
