"""The code of a strategy: its script and the modules of the user's own that it imports."""

import ast
import importlib.util
import io
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from complexipy import code_complexity

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import read_text

_DEFINITIONS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Code:
    lines: Counter[str]
    """Without indentation, comments, docstrings and empty lines."""
    models: frozenset[str]
    """The syntax of every class that has a `forward`."""
    complexity: int


def source_files(words: Iterable[str], folder: Path) -> list[Path]:
    """Found by reading, not by running. Installed packages count only if the command runs one with -m."""
    found = _entry(list(words), folder)
    if found is None:
        return []
    entry, root, package = found
    files = [entry]
    for file in files:
        for module in _imports(file, root):
            known = _module_file(root, module) if module[: len(package)] == package else None
            files += [known] if known and known not in files else []
    return files


def read_code(files: Iterable[Path]) -> Code:
    lines, models, complexity = Counter[str](), set[str](), 0
    for file in files:
        text = read_text(file, "a script", 16)
        try:
            tree = ast.parse(text)
            lines.update(_code_lines(text, tree))
            complexity += code_complexity(
                text, check_script=True, no_ignore=True, with_plans=False
            ).complexity
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError) as error:
            raise TorchtwinError(f"{file} is not Python that can be read: {error}") from None
        models.update(
            ast.dump(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.ClassDef)
            and any(getattr(part, "name", "") == "forward" for part in node.body)
        )
    return Code(lines, frozenset(models), complexity)


def _entry(words: list[str], folder: Path) -> tuple[Path, Path, list[str]] | None:
    """The first file to run, the folder that imports start from, and the package to stay within."""
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            name = word.split(".")
            for root, package in ((folder, []), (_installed_root(name[0]), name)):
                if root and (file := _module_file(root, [*name, "__main__"]) or _module_file(root, name)):
                    return file, root, package if file.stem == "__main__" else package[:-1] or package
        elif word.endswith(".py") and _is_file(folder / word):
            return (folder / word).resolve(), (folder / word).resolve().parent, []
    return None


def _installed_root(package: str) -> Path | None:
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    return None


def _module_file(root: Path, module: list[str]) -> Path | None:
    place = root.joinpath(*module)
    return next(filter(_is_file, [place / "__init__.py", Path(f"{place}.py")]), None) if module else None


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False


def _imports(file: Path, root: Path) -> Iterator[list[str]]:
    try:
        tree = ast.parse(read_text(file, "a script", 16))
    except (SyntaxError, ValueError, RecursionError, TorchtwinError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = list(file.relative_to(root).parts[: -node.level]) if node.level else []
            module = [*package, *(node.module.split(".") if node.module else ())]
            yield from (module, *([*module, alias.name] for alias in node.names))


def _code_lines(text: str, tree: ast.Module) -> list[str]:
    """It also takes the docstrings out of `tree`."""
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            docstring = node.body.pop(0)
            for number in range(docstring.lineno - 1, docstring.end_lineno or docstring.lineno):
                lines[number] = ""
    return [line.strip() for line in lines if line.strip()]
