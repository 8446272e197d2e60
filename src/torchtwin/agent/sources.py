"""Whose code a file is."""

import re
import site
import sys
import sysconfig
from contextlib import suppress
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
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return "torch"
    return "library" if is_installed(path) else "user"


def is_installed(path: Path) -> bool:
    """Whether an installer put it there: in another environment, or in a folder given to `pip install --target`."""
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return any(each.name in _installed_in(each.parent) for each in (path, *path.parents))


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and modules that the installer's records there list. An editable install lists no source."""
    names: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD") if folder.is_absolute() else ():
        with suppress(OSError):
            names.update(re.findall(r"^[^/,\n]+", record.read_text(errors="replace"), re.MULTILINE))
    return frozenset(names)


@cache
def _frameworks() -> list[Path]:
    """Our folder and PyTorch's, which is found without importing it."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None) or PathFinder.find_spec("torch")
    return [Path(__file__).parents[1], *([Path(spec.origin).parent] if spec and spec.origin else [])]
