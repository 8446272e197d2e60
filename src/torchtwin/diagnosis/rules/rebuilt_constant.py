"""The same tensor, built or uploaded again in every step."""

import ast
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from torchtwin.diagnosis.rules import HostCost, Match, Rule, times
from torchtwin.diagnosis.source import edits, flow
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.constants import Constants
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import file_of, split_lines

_CACHED_SHAPES = 64
_LONGEST_RUN = 32


def find(facts: Facts) -> Iterator[Match]:
    """What a helper builds is shown there, and kept where the helper is called."""
    found = list(_matches(facts))
    by_helpers = [match for match in found if match.cost and match.node not in match.cost.nodes]
    covered = {s.scope_of(match.node) for match in by_helpers}
    yield from by_helpers
    yield from (match for match in found if s.scope_of(match.node) not in covered)


def _matches(facts: Facts) -> Iterator[Match]:
    taken: set[ast.AST] = set()
    for statement in sorted(
        facts.project.all(ast.Assign), key=lambda each: (id(file_of(each)), s.position(each))
    ):
        if (
            statement not in taken
            and facts.in_step(statement.value)
            and (found := _run_from(facts, statement))
        ):
            run, constants = found
            taken.update(node for each in run for node in ast.walk(each))
            yield _match(facts, run, constants, partial(_cache_statements, facts, run, constants))
    for node in sorted(
        facts.hot(ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare), key=lambda each: vars(each)["first"]
    ):
        constants = Constants(facts)
        if (
            node not in taken
            and facts.is_tensor(node)
            and constants.admits(node)
            and _is_finding(facts, [node], constants)
        ):
            taken.update(ast.walk(node))
            yield _match(facts, [node], constants, partial(_cache_expression, facts, node, constants))


def _run_from(facts: Facts, first: ast.Assign) -> tuple[list[ast.stmt], Constants] | None:
    """The statements from here on that build constants, if there are several."""
    block, constants = s.block_of(first), Constants(facts)
    if not facts.is_tensor(first.value) and facts.kind(first.value).type not in ("array", "list"):
        return None
    start = block.index(first)
    admitted = list(takewhile(constants.admits_statement, block[start : start + _LONGEST_RUN]))
    used = s.names_in(s.sole_target(first) or first) & s.names_in(*admitted[1:])
    for length in range(len(admitted) if used else 0, 1, -1):
        run, constants = admitted[:length], Constants(facts)
        all(map(constants.admits_statement, run))
        results = _results(facts, run)
        # What is changed afterwards was only begun here, as a zeroed accumulator is.
        begun = any(
            isinstance(s.parent(use), ast.AugAssign | ast.Subscript) and flow.may_change(facts, use)
            for uses in results.values()
            for use in uses
        )
        if results and not begun and _is_one_piece(run) and _is_finding(facts, run, constants):
            return run, constants
    return None


def _is_one_piece(run: list[ast.stmt]) -> bool:
    """Whether the last statement builds on the others, and one of them on the first."""
    made = {name.id for each in run[:-1] for name in s.below(each, ast.Name) if s.is_stored(name)}
    return bool(made & s.names_in(run[-1])) and bool(
        s.names_in(s.sole_target(run[0]) or run[0]) & s.names_in(*run[1:])
    )


def _results(facts: Facts, run: list[ast.stmt]) -> dict[str, list[ast.expr]]:
    """What the statements leave behind for later code, with its uses."""
    results = {}
    for name in (name for each in run for name in s.below(each, ast.Name) if s.is_stored(name)):
        outside = [
            use for use in facts.project.occurrences(name) if not any(s.within(use, each) for each in run)
        ]
        later = sorted(
            (use for use in outside if s.position(use) > s.position(run[-1])),
            key=lambda use: (s.position(s.statement_of(use)), s.is_stored(use)),
        )
        if later and (not s.is_stored(later[0]) or isinstance(s.parent(later[0]), ast.AugAssign)):
            results[name.id] = later
    return results


def _is_finding(facts: Facts, nodes: Sequence[ast.expr | ast.stmt], constants: Constants) -> bool:
    values = [each for node in nodes for each in s.below(node, ast.expr) if facts.is_tensor(each)]
    repeats = [seen.repeats for each in values if (seen := facts.sighting(each)) and seen.repeats is not None]
    return bool(values) and constants.is_worth_keeping and all(repeats) and not _is_cached(facts, nodes[0])


def _is_cached(facts: Facts, node: ast.AST) -> bool:
    """Without a run, going by a decorator, or by a test of the attribute that it is stored in."""
    if facts.ran:
        return False
    if any("cache" in ast.unparse(each) for each in getattr(s.scope_of(node), "decorator_list", ())):
        return True
    function = s.scope_of(node)
    keeps = any(
        s.is_stored(each) and s.dotted(each.value) == "self" for each in s.below(function, ast.Attribute)
    )
    if keeps and any(
        s.position(each) < s.position(s.statement_of(node)) for each in s.below(function, ast.Return)
    ):
        return True
    for choice in (above for above in s.ancestors(node) if isinstance(above, ast.If)):
        kept = [
            each
            for each in s.below(choice, ast.expr)
            if s.is_stored(each) and not isinstance(each, ast.Name | ast.Tuple)
        ]
        owners = {s.dotted(each.value if isinstance(each, ast.Subscript) else each) or "" for each in kept}
        if any(
            owner.startswith("self.") or s.mentions(choice.test, owner) for owner in owners
        ) or "register_buffer" in ast.unparse(choice):
            return True
    return False


def _match(
    facts: Facts,
    nodes: Sequence[ast.expr | ast.stmt],
    constants: Constants,
    rewrite: "partial[list[edits.Edit]]",
) -> Match:
    calls = [call for node in nodes for call in s.below(node, ast.Call)]
    subject = (
        s.shown(s.sole_target(nodes[-1]) or nodes[-1])
        if len(nodes) == 1
        else f"what these {len(nodes)} statements make"
    )
    given = f" from {', '.join(f'`{text}`' for text in constants.keys)}" if constants.keys else ""
    verb = "built and uploaded" if any(map(facts.moved, calls)) else "built"
    count = facts.count(calls[0]) if len(nodes) == 1 and calls else None
    evidence = f"{subject} is {verb} anew{given}{times(count) or ' in every step'}, with the same values"
    alone = isinstance(nodes[0], ast.stmt) or getattr(s.statement_of(nodes[0]), "value", None) is nodes[0]
    cost = HostCost(nodes, 0.97, "callees") if alone or constants.helpers else HostCost(nodes, 0.6)
    inner = [each for helper in constants.helpers for each in s.below(helper, ast.Call)]
    built = sorted((each for each in inner if facts.kind(each).type in ("tensor", "array")), key=s.position)
    return Match(built[0] if built else nodes[0], evidence, rewrite, cost, also=[*calls, *inner])


def _cache_expression(facts: Facts, node: ast.expr, constants: Constants) -> list[edits.Edit]:
    edits.require(not flow.may_change(facts, node), "it may be changed later")
    statement = s.statement_of(node)
    target = s.sole_target(statement) if getattr(statement, "value", None) is node else None
    code = constants.spelled(node)
    body = _dedented(
        f"return ({code})" if "\n" in code and not _parses(code) else f"return {code}", statement
    )
    call, changes = _define(facts, node, s.last_name(target or node) or "constant", constants, body)
    return changes + edits.replace(node, call)


def _cache_statements(facts: Facts, run: list[ast.stmt], constants: Constants) -> list[edits.Edit]:
    results = _results(facts, run)
    for name, uses in results.items():
        edits.require(not any(flow.may_change(facts, use) for use in uses), f"`{name}` may be changed later")
    names = ", ".join(results)
    body = [*_dedented(constants.spelled(*run), run[0]), f"return {names}"]
    call, changes = _define(facts, run[0], list(results)[-1], constants, body)
    return changes + edits.replace_statements(run, f"{names} = {call}", keep_comments=False)


def _define(
    facts: Facts, near: ast.AST, word: str, constants: Constants, body: list[str]
) -> tuple[str, list[edits.Edit]]:
    """A function that keeps its result for each set of sizes, types and devices; and the call of it."""
    edits.require(not facts.project.says("jit.script"), "TorchScript cannot call a cached function")
    edits.require(not facts.project.changes_defaults, "the script changes PyTorch's default type or device")
    edits.require(not constants.obstacle, constants.obstacle)
    functools, changes = edits.imported(near, "functools")
    name = edits.invent(near, f"_cached_{word.strip('_')}", near)
    decorators = [f"@{functools}.lru_cache(maxsize={_CACHED_SHAPES}, typed=True)"]
    if facts.project.says("inference_mode"):  # A tensor made under it could not be used in training.
        torch, more = edits.imported(near, "torch")
        changes, decorators = changes + more, [*decorators, f"@{torch}.inference_mode(False)"]
    unit, keys = edits.indent_unit(near), constants.keys
    header = f"def {name}({', '.join(keys.values())}):"
    changes += edits.define(near, *decorators, header, *(unit + line if line else "" for line in body))
    return f"{name}({', '.join(keys)})", changes


def _dedented(code: str, statement: ast.stmt) -> list[str]:
    lines = [line.rstrip("\r\n") for line in split_lines(edits.margin_of(statement) + code)]
    return textwrap.dedent("\n".join(lines)).split("\n")


def _parses(code: str) -> bool:
    try:
        return bool(ast.parse(code))
    except SyntaxError:
        return False


RULE = Rule(
    "rebuilt-constant",
    "Build it once, and keep it by shape, type and device.",
    find,
    order=5,
    device="uploads",
)
