"""Whose code a file is."""

import site
import sys
import sysconfig
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal


@cache
def owner_of(filename: str) -> Literal["torch", "library", "user"]:
    """Frames of PyTorch, of Python itself and of ours are never given as a source."""
    path = Path(filename)
    if filename.startswith("<frozen") or any(map(path.is_relative_to, _frameworks())):
        return "torch"
    if any(map(path.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
        return "library"
    return "torch" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


@cache
def _frameworks() -> list[Path]:
    """Our folder and PyTorch's, which is found without importing it."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None) or PathFinder.find_spec("torch")
    return [Path(__file__).parents[1], *([Path(spec.origin).parent] if spec and spec.origin else [])]
