"""Whose code a file is."""

import site
import sysconfig
from functools import cache
from pathlib import Path
from typing import Literal

import torch


@cache
def owner_of(filename: str) -> Literal["torch", "library", "user"]:
    """Frames of PyTorch, of Python itself and of ours are never given as a source."""
    path = Path(filename)
    frameworks = (Path(torch.__file__).parent, Path(__file__).parents[1])
    if filename.startswith("<frozen") or any(map(path.is_relative_to, frameworks)):
        return "torch"
    if any(map(path.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
        return "library"
    return "torch" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"
