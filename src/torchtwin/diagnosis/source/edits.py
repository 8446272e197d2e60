"""Changes to a file, as splices into its text, so that every other byte stays as it was."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, count, pairwise
from typing import NamedTuple

from torchtwin.diagnosis.source.files import Located, SourceFile, file_of, split_lines
from torchtwin.diagnosis.source.syntax import ancestors, has_unpacking, lines_of, position, text

_AFTER, _IMPORT, _DEFINITION = -2_000_000, -1_000_001, -1_000_000


class UnsafeError(Exception):
    """Why a pattern is left as it is."""


class Edit(NamedTuple):
    file: SourceFile
    start: int
    end: int
    order: int
    """Among the edits at one offset."""
    text: str

    def overlaps(self, other: "Edit") -> bool:
        return self.file is other.file and self != other and self.start < other.end and other.start < self.end


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsafeError(reason)


def replace(node: Located, code: str) -> list[Edit]:
    return [Edit(file_of(node), *_bounds(node), 0, code)]


def wrap(node: ast.expr, prefix: str, suffix: str) -> list[Edit]:
    start, end = _bounds(node)
    file = file_of(node)
    return [Edit(file, start, start, start - end, prefix), Edit(file, end, end, end - start - 10**6, suffix)]


def keep_only(outer: ast.expr | ast.stmt, inner: ast.expr, prefix: str = "", suffix: str = "") -> list[Edit]:
    """Replace what stands around `inner`, which other edits remain free to change."""
    (start, end), (inner_start, inner_end), file = _bounds(outer), _bounds(inner), file_of(outer)
    require("#" not in file.text[start:inner_start] + file.text[inner_end:end], "a comment stands within it")
    if not prefix and inner.lineno != inner.end_lineno:
        prefix, suffix = "(", f"){suffix}"
    return [Edit(file, start, inner_start, 0, prefix), Edit(file, inner_end, end, 0, suffix)]


def between(nodes: Sequence[ast.expr], code: str) -> list[Edit]:
    """Replace the commas between them."""
    edits = []
    for left, right in pairwise(nodes):
        file, start, end = file_of(left), _bounds(left)[1], _bounds(right)[0]
        require(file.text[start:end].strip() == ",", "its indices are in brackets of their own")
        edits.append(Edit(file, start, end, 0, code))
    return edits


def add_keyword(call: ast.Call, code: str) -> list[Edit]:
    require(not has_unpacking(call), "its arguments are unpacked from a dictionary")
    file, (_, end) = file_of(call), _bounds(call)
    arguments: list[Located] = [*call.args, *call.keywords]
    if not arguments:
        return [Edit(file, end - 1, end - 1, 0, code)]
    last = max(arguments, key=position)
    last_end = file.bounds(last)[1]
    require(last_end < end, "its only argument is a generator")
    tail = re.sub(r"#[^\r\n]*", lambda comment: " " * len(comment[0]), file.text[last_end : end - 1])
    at = last_end + tail.rfind(")") + 1  # The argument may be in brackets of its own.
    margin = file.text[file.line_starts[last.lineno - 1] : file.bounds(last)[0]]
    closes_alone = not file.text[file.line_starts[(call.end_lineno or 0) - 1] : end - 1].strip()
    if "," in tail and closes_alone and not margin.strip():
        at = file.line_starts[(call.end_lineno or 0) - 1]
        return [Edit(file, at, at, 0, f"{margin}{code},{file.newline}")]
    return [Edit(file, at, at, 0, f", {code}")]


def remove_keyword(call: ast.Call, keyword: ast.keyword) -> list[Edit]:
    """With the comma before it; or, where it has a line to itself, with that line."""
    file, (start, end) = file_of(call), _bounds(keyword)
    line = file.lines[keyword.lineno - 1]
    if line.strip().rstrip(",") == text(keyword):
        at = file.line_starts[keyword.lineno - 1]
        return (
            [Edit(file, at, at + len(line), 0, "")]
            if "," in line
            else replace(keyword, f"{keyword.arg}=False")
        )
    comma = re.search(r",\s*$", file.text[file.bounds(call)[0] : start])
    if comma and not any("#" in each for each in file.lines[call.lineno - 1 : keyword.lineno - 1]):
        return [Edit(file, start - len(comma[0]), end, 0, "")]
    return replace(keyword, f"{keyword.arg}=False")


def before(statement: ast.stmt, *lines: str) -> list[Edit]:
    """Above the statement and the comments that lead it."""
    file, first = file_of(statement), _first_line(statement)
    at = file.line_starts[first - 1]
    return [Edit(file, at, at, 0, _indented(statement, lines))]


def after(statement: ast.stmt, *lines: str) -> list[Edit]:
    file = file_of(statement)
    at = file.line_starts[statement.end_lineno or 0]
    unfinished = "" if file.text[:at].endswith(("\n", "\r")) else file.newline
    return [Edit(file, at, at, _AFTER - statement.col_offset, unfinished + _indented(statement, lines))]


def inside_block(statement: ast.stmt, head: str) -> list[Edit]:
    """Indent the statement under a new line."""
    file, margin, unit = file_of(statement), margin_of(statement), indent_unit(statement)
    rest = file.text[file.bounds(statement)[1] : file.line_starts[statement.end_lineno or 0]].strip()
    require(not rest or rest.startswith("#"), "it shares its line with another statement")
    first, *others = (file.line_starts[line - 1] for line in lines_of(statement))
    opening = Edit(file, first, first, 1, f"{margin}{head}{file.newline}{unit}")
    return [opening, *(Edit(file, at, at, 1, unit) for at in others)]


def replace_statements(statements: Sequence[ast.stmt], *lines: str, keep_comments: bool = True) -> list[Edit]:
    """The comments among them are kept, above the new lines."""
    file, last = file_of(statements[0]), statements[-1]
    start, end = file.line_starts[statements[0].lineno - 1], file.line_starts[last.end_lineno or 0]
    rest = file.text[file.bounds(last)[1] : end].strip()
    require(not rest or rest.startswith("#"), "it shares its line with another statement")
    comments = _comments(file.text[start:end]) if keep_comments else []
    if lines and rest and keep_comments:
        lines = (*lines[:-1], f"{lines[-1]}  {comments.pop()}")
    return [Edit(file, start, end, 0, _indented(statements[0], [*comments, *lines]))]


def define(near: ast.AST, *lines: str) -> list[Edit]:
    """Put a definition at the top level, just before the statement that holds `near`."""
    top = [near, *ancestors(near)][-2]
    assert isinstance(top, ast.stmt)
    file, first = file_of(top), _first_line(top)
    spaced = first == 1 or not file.lines[first - 2].strip()
    [edit] = before(top, *([] if spaced else ["", ""]), *lines, "", "")
    return [edit._replace(order=_DEFINITION)]


def imported(near: ast.AST, module: str, alias: str = "") -> tuple[str, list[Edit]]:
    """The name that a module goes by in this file, and the import if one has to be added."""
    file, top = file_of(near), [near, *ancestors(near)][-2]
    earlier = file.tree.body[: file.tree.body.index(top)]  # type: ignore[arg-type]
    imports = [each for each in earlier if isinstance(each, ast.Import | ast.ImportFrom)]
    for entry in (entry for each in imports if isinstance(each, ast.Import) for entry in each.names):
        if entry.name == module or (not entry.asname and entry.name.startswith(f"{module}.")):
            return entry.asname or module, []
    name = alias or module
    if file.imports.get(name) != module and any(each.id == name for each in file.all(ast.Name)):
        name = invent(near, f"{module}_module")
    code = f"import {module}" if name == module else f"import {module} as {name}"
    plain = [each for each in imports if getattr(each, "module", "") != "__future__"]
    edits = before(plain[0], code) if plain else after(imports[-1], code) if imports else define(near, code)
    if plain:  # below any comment, which may be the line that names the encoding
        at = file.line_starts[plain[0].lineno - 1]
        edits = [edits[0]._replace(start=at, end=at)]
    return name, [edits[0]._replace(order=_IMPORT)]


def invent(near: ast.AST, wanted: str, key: object = None) -> str:
    """A name that the file does not use. The same wish and key get the same name."""
    file = file_of(near)
    if (wanted, key) not in file.invented:
        names = chain([wanted], (f"{wanted}_{number}" for number in count(2)))
        file.invented[wanted, key] = name = next(name for name in names if name not in file.words)
        file.words.add(name)
    return file.invented[wanted, key]


def indent_unit(near: ast.AST) -> str:
    found = re.search(r":[ \t]*(?:#[^\r\n]*)?[\r\n]+([ \t]+)\S", file_of(near).text)
    return found[1] if found and len(found[1]) <= 4 else "    "


def margin_of(statement: ast.stmt) -> str:
    file = file_of(statement)
    margin = file.text[file.line_starts[statement.lineno - 1] : file.bounds(statement)[0]]
    is_elif = isinstance(statement, ast.If) and text(statement).startswith("elif")
    require(not margin.strip() and not is_elif, "it shares its line with another statement")
    return margin


def apply(file: SourceFile, edits: Iterable[Edit]) -> str:
    pieces, at = [], 0
    for edit in _in_order(file, edits):
        pieces += [file.text[at : edit.start], edit.text]
        at = max(at, edit.end)
    return "".join([*pieces, file.text[at:]])


def new_offset(file: SourceFile, edits: Iterable[Edit], offset: int, *, past_insertions: bool) -> int:
    """Where an offset that no edit straddles lies once they are applied."""
    passed = (e for e in _in_order(file, edits) if e.end <= offset and (past_insertions or e.start < offset))
    return offset + sum(len(edit.text) - (edit.end - edit.start) for edit in passed)


def _in_order(file: SourceFile, edits: Iterable[Edit]) -> list[Edit]:
    own = dict.fromkeys(edit for edit in edits if edit.file is file)
    return sorted(own, key=lambda edit: (edit.start, edit.end, edit.order))


def _bounds(node: Located) -> tuple[int, int]:
    # Before Python 3.12, positions inside an f-string are not always right.
    if any(isinstance(above, ast.JoinedStr) for above in ancestors(node)):
        with suppress(SyntaxError):
            if ast.dump(ast.parse(f"({text(node)})", mode="eval").body) == ast.dump(node):
                return file_of(node).bounds(node)
        raise UnsafeError("it is used inside a formatted string of several lines")
    return file_of(node).bounds(node)


def _first_line(statement: ast.stmt) -> int:
    file, margin = file_of(statement), margin_of(statement)
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    while first > 3 and file.lines[first - 2].startswith(f"{margin}#"):
        first -= 1
    return first


def _indented(statement: ast.stmt, lines: Iterable[str]) -> str:
    margin, newline = margin_of(statement), file_of(statement).newline
    return "".join(f"{margin}{line}{newline}" if line else newline for line in lines)


def _comments(code: str) -> list[str]:
    flat = "".join(line.strip() + "\n" for line in split_lines(code))
    tokens = tokenize.generate_tokens(io.StringIO(flat).readline)
    try:
        return [token.string for token in tokens if token.type == tokenize.COMMENT]
    except (tokenize.TokenError, SyntaxError) as error:
        raise UnsafeError("its comments cannot be told from its code") from error
