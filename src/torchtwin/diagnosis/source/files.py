"""A Python file: its exact bytes, its text and its tree."""

import ast
import platform
import re
import tokenize
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from torchtwin.diagnosis.source import notebooks
from torchtwin.errors import TorchtwinError
from torchtwin.files.ledger import note_input

N = TypeVar("N", bound=ast.AST)
Located = ast.expr | ast.stmt | ast.keyword

LARGEST_BYTES = 2 * 2**20
DEEPEST = 200
"""Levels of the tree. Each `elif`, and each term of a sum, is one. Rules and `ast.unparse` recurse into them."""

MOST_ASSIGNMENTS = 1000
"""Of one variable. Following a value takes time that grows with their square."""

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_IGNORE = re.compile(r"#\s*torchtwin:\s*ignore(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


class SourceFile:
    """Every node of its tree knows its parent and its file: see `syntax.parent` and `file_of`."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self.path = path
        self.data = _read(path) if data is None else data
        self.is_notebook = notebooks.is_notebook(path)
        self.encoding, self.text = (
            ("utf-8", notebooks.as_script(self.data, path)) if self.is_notebook else _decode(path, self.data)
        )
        self.tree = _parse(path, self.text)
        self.lines = split_lines(self.text)
        self.newline = found[0] if (found := re.search(r"\r\n|\r|\n", self.text)) else "\n"
        self.invented: dict[object, str] = {}
        self._by_type: dict[type, list[ast.AST]] = {}
        self.nodes: list[ast.AST] = []
        """Each is followed by those under it, which makes a subtree a slice."""
        self._index()

    def all(self, *types: type[N]) -> Iterator[N]:
        for kind in types:
            yield from self._by_type.get(kind, ())  # type: ignore[misc]

    @cached_property
    def imports(self) -> dict[str, str]:
        """What each imported name stands for, such as "F": "torch.nn.functional"."""
        names = {}
        for plain in self.all(ast.Import):
            for alias in plain.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        for statement in self.all(ast.ImportFrom):
            for alias in statement.names:
                names[alias.asname or alias.name] = f"{statement.module or ''}.{alias.name}"
        return names

    @cached_property
    def words(self) -> set[str]:
        """Those of its text, and the names that rewrites have made up."""
        return set(re.findall(r"\w+", self.text))

    @cached_property
    def line_starts(self) -> list[int]:
        return list(accumulate(map(len, self.lines), initial=0))

    def encoded(self, text: str) -> bytes:
        """The file that holds another text."""
        return notebooks.with_script(self.data, text) if self.is_notebook else text.encode(self.encoding)

    def place(self, line: int) -> tuple[int | None, int]:
        """In a notebook, the cell and the line within it."""
        return notebooks.cell_of(self.text, line) if self.is_notebook else (None, line)

    def is_magic(self, start: int, end: int) -> bool:
        """Whether these offsets lie within a line that only stands for one of a notebook's."""
        line = bisect_right(self.line_starts, start) - 1
        is_before = start == end == self.line_starts[line]
        return self.is_notebook and not is_before and notebooks.is_magic(self.lines[line])

    def code_at(self, line: int) -> ast.expr | ast.stmt | None:
        """The simple statement that begins on a line; or else the largest expression that does."""
        found = [each for each in self.nodes if isinstance(each, ast.expr | ast.stmt) and each.lineno == line]
        whole = (each for each in found if not hasattr(each, "body") and isinstance(each, ast.stmt))
        return next(whole, None) or max(
            found[1:] or found, key=lambda each: len(ast.dump(each)), default=None
        )

    def bounds(self, node: Located) -> tuple[int, int]:
        """Offsets into `text`."""
        last = node.end_lineno or node.lineno
        return self._offset(node.lineno, node.col_offset), self._offset(last, node.end_col_offset or 0)

    def ignores(self, rule: str, lines: range) -> bool:
        """Whether one of these lines, or a line of comment just above them, has an ignore comment."""
        above = self.lines[max(lines.start - 2, 0) : lines.start - 1]
        texts = [text for text in above if text.lstrip().startswith("#")]
        for text in (*texts, *self.lines[lines.start - 1 : lines.stop - 1]):
            match = _IGNORE.search(text)
            if match and (
                match[1] is None or rule in re.split(r"[,\s]+", match[1].lower().replace("_", "-"))
            ):
                return True
        return False

    def _index(self) -> None:
        nodes, by_type, stores = self.nodes, self._by_type, Counter[tuple[ast.AST, str]]()

        def visit(node: ast.AST, holder: ast.AST | None, scope: ast.AST, depth: int) -> None:
            if depth > DEEPEST:
                raise _too_deep(f"{self.path}, line {getattr(node, 'lineno', '?')},")
            own = vars(node)
            own.update(parent=holder, file=self, first=len(nodes))
            nodes.append(node)
            by_type.setdefault(type(node), []).append(node)
            if type(node) is ast.Name and type(node.ctx) is ast.Store:
                stores[scope, node.id] += 1
            scope = node if type(node) is ast.FunctionDef else scope
            for name in node._fields:
                value = own.get(name)
                for child in value if type(value) is list else (value,):
                    # Operators and contexts have no fields, and are shared between trees.
                    if isinstance(child, ast.AST) and (child._fields or isinstance(child, ast.stmt)):
                        visit(child, node, scope, depth + 1)
            own["last"] = len(nodes) - 1

        visit(self.tree, None, self.tree, 0)
        for (_, name), count in stores.most_common(1):
            if count > MOST_ASSIGNMENTS:
                raise TorchtwinError(
                    f"{self.path} assigns `{name}` {count:,} times in one function, and at most "
                    f"{MOST_ASSIGNMENTS:,} can be followed. Split the function."
                )

    def _offset(self, line: int, column: int) -> int:
        # The tree counts columns in bytes of UTF-8.
        return self.line_starts[line - 1] + len(
            self.lines[line - 1].encode()[:column].decode(errors="ignore")
        )


def read_sources(paths: Iterable[Path]) -> tuple[list[SourceFile], list[TorchtwinError]]:
    """Those that can be read, and what is wrong with the others."""
    files, problems = [], []
    for path in paths:
        try:
            files.append(SourceFile(path))
        except TorchtwinError as error:
            problems.append(error)
    return files, problems


def file_of(node: ast.AST) -> SourceFile:
    file: SourceFile = vars(node)["file"]
    return file


def split_lines(text: str) -> list[str]:
    """As Python counts them, which `str.splitlines` does not."""
    return _LINE.findall(text)


def _read(path: Path) -> bytes:
    note_input(path)
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise TorchtwinError(f"cannot read {path}: it is not a regular file.")
        with path.open("rb") as stream:
            data = stream.read(-1 if notebooks.is_notebook(path) else LARGEST_BYTES + 1)
    except OSError as error:
        raise TorchtwinError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > LARGEST_BYTES and not notebooks.is_notebook(path):  # whose pictures are not code
        raise TorchtwinError(
            f"{path} is over {LARGEST_BYTES >> 20} MiB, the most that is read of a Python file. "
            "Move its data into a file of its own."
        )
    return data


def _decode(path: Path, data: bytes) -> tuple[str, str]:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data:
        raise TorchtwinError(f"{path} is UTF-16 or binary, which Python cannot run. Save it as UTF-8.")
    try:
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)[:2]).__next__)
        return encoding, data.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise TorchtwinError(
            f"{path} is not in the encoding that Python expects of it ({error}). "
            "Save it as UTF-8, or name its encoding on the first line: # coding: latin-1"
        ) from error


def _parse(path: Path, text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text, str(path))
    except SyntaxError as error:
        where = f"line {error.lineno}"
        if notebooks.is_notebook(path):
            where = "cell {}, line {}".format(*notebooks.cell_of(text, error.lineno or 1))
        raise TorchtwinError(
            f"{path}, {where}: syntax error: {error.msg}. Correct it; or, if it is written for a "
            f"Python newer than {platform.python_version()}, run torchtwin with that one."
        ) from error
    except (RecursionError, MemoryError, ValueError) as error:
        raise _too_deep(str(path)) from error


def _too_deep(place: str) -> TorchtwinError:
    return TorchtwinError(
        f"{place} is nested over {DEEPEST} levels deep. Split its longest expression or chain of elif."
    )
