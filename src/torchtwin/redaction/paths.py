"""Paths without the part that tells whose files they are, or where they are kept. None is ever opened."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Parts = tuple[str, ...]

_OUTSIDE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\.\.[/\\]|[a-z][a-z0-9+]*://")
_LIBRARIES = re.compile(r"(site|dist)-packages|python3\.\d+t?")
_HOMES = ("home", "homes", "Users", "users")
_DEEPEST_ROOT = 64
_MOST_FOLDERS_ADDED = 3


def short_path(path: str) -> str:
    """From site-packages or the working directory if it lies there, and otherwise its last name."""
    return short_paths([path])[path]


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """The same for the files of one program, where a folder that holds one of them also counts as its root."""
    split = {path: _parts(path) for path in paths}
    roots = {parts[:-1] for path, parts in split.items() if _OUTSIDE.match(path)}
    with suppress(OSError):  # The working directory may have been deleted.
        roots.add(Path.cwd().parts[1:])
    roots.discard(())
    names, least, starts = _own_names(), {}, {}
    for path, parts in split.items():
        is_outside = bool(_OUTSIDE.match(path))
        least[path] = starts[path] = _private_length(parts, names, is_outside=is_outside)
        libraries = [at + 1 for at, part in enumerate(parts[:-1]) if _LIBRARIES.fullmatch(part)]
        if libraries:
            least[path] = starts[path] = libraries[-1]
        elif is_outside:
            root = next(
                (at for at in range(len(parts))[:_DEEPEST_ROOT] if parts[:at] in roots), len(parts) - 1
            )
            starts[path] = max(least[path], root)
    # Two files of one name stay two.
    for _ in range(_MOST_FOLDERS_ADDED):
        namesakes = defaultdict(list)
        for path, parts in split.items():
            namesakes[parts[starts[path] :]].append(path)
        for path in (path for group in namesakes.values() if len(group) > 1 for path in group):
            starts[path] = max(least[path], starts[path] - 1)
    return {
        path: "/".join(parts[starts[path] :]) or "~" if starts[path] or _OUTSIDE.match(path) else path
        for path, parts in split.items()
    }


def _parts(path: str) -> Parts:
    return tuple(part for part in re.split(r"[/\\]", path) if part not in ("", ".", ".."))


def _own_names() -> Parts:
    home = Path(os.path.expanduser("~")).name  # noqa: PTH111 (this never raises)
    return tuple(filter(None, (home, os.environ.get("USER"), os.environ.get("LOGNAME"))))


def _private_length(parts: Parts, names: Parts, *, is_outside: bool) -> int:
    """How many parts lead up to the last that is a home folder, a server, or a folder named after this user."""
    for at in reversed(range(len(parts))):
        part, before = parts[at], parts[at - 1] if at else ""
        is_last = at == len(parts) - 1
        if is_last and (part.endswith(".py") or not is_outside):
            continue
        if before in _HOMES or re.fullmatch("[a-z][a-z0-9+]+:", before):
            return at + 1
        if not is_outside or (is_last and "." in part and part not in names):
            continue
        is_named = any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", part) for name in names)
        if is_named or (at == 0 and (part == "root" or part.startswith("~"))):
            return at + 1
    return 0
