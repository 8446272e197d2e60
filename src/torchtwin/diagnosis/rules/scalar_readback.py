"""`.item()` in every step to keep a running total, which makes the host wait for the device."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def find(facts: Facts) -> Iterator[Match]:
    for call in facts.hot(ast.Call):
        tensor = facts.read_back(call) or _through_numpy(facts, call)
        if tensor is None or facts.is_logging(call):
            continue
        tensor = _on_device(tensor)
        unsure = not facts.ran and facts.kind(tensor).type == "other"
        if (facts.on_device(tensor) or unsure) and _is_kept(facts, call):
            evidence = f"{s.shown(tensor)} is read back from the device{times(facts.count(call))} for a running figure"
            yield Match(call, evidence, partial(_rewrite, facts, call, tensor))


def _through_numpy(facts: Facts, call: ast.Call) -> ast.expr | None:
    source = s.receiver(call)
    is_scalar = facts.is_tensor(source) and facts.kind(source).ndim == 0
    return source if s.called(call) in ("numpy", "tolist") and is_scalar else None


def _on_device(tensor: ast.expr) -> ast.expr:
    while s.called(tensor) in ("cpu", "detach") and (inner := s.receiver(tensor)):
        tensor = inner
    return tensor


def _term_of(node: ast.expr) -> ast.expr:
    """With the arithmetic around it."""
    while isinstance(above := s.parent(node), ast.BinOp) and isinstance(above.op, _ARITHMETIC):
        node = above
    return node


def _is_kept(facts: Facts, read: ast.expr, depth: int = 2) -> bool:
    """Whether it joins a total, a list or a meter."""
    term = _term_of(read)
    above = s.parent(term)
    if isinstance(above, ast.AugAssign):
        return _outlives_step(facts, above.target)
    if isinstance(above, ast.Call):
        container = s.receiver(above)
        collects = s.called(above) in ("append", "update", "add") and term in above.args[:2]
        if collects and container:
            return _outlives_step(facts, container)
        return s.builtin(above) in ("float", "int") and _is_kept(facts, above, depth)
    target = s.sole_target(above)
    if target is None:
        return (
            isinstance(above, ast.Return | ast.Tuple) and depth > 0 and _is_kept_by_caller(facts, term, depth)
        )
    if any(ast.unparse(each) == ast.unparse(target) for each in s.below(term, ast.expr)):
        return _outlives_step(facts, target)
    uses = facts.project.reads(target) if isinstance(target, ast.Name) and depth else []
    return any(_is_kept(facts, use, depth - 1) for use in uses)


def _is_kept_by_caller(facts: Facts, term: ast.expr, depth: int) -> bool:
    function = s.scope_of(term)
    if not isinstance(s.statement_of(term), ast.Return) or not isinstance(function, ast.FunctionDef):
        return False
    for call in facts.project.callers(function):
        target = s.sole_target(s.parent(call))
        parts = target.elts if isinstance(target, ast.Tuple) else []
        uses = [call, *(use for part in parts for use in facts.project.reads(part))]
        if any(_is_kept(facts, use, depth - 1) for use in uses):
            return True
    return False


def _outlives_step(facts: Facts, total: ast.expr) -> bool:
    """A local of a forward pass is a size or an offset, and no running figure."""
    return not (isinstance(total, ast.Name) and not s.loops_around(total)) and (
        facts.ran
        or isinstance(total, ast.Attribute)
        or bool(set(s.loops_around(total)) & facts.project.step_loops)
    )


def _rewrite(facts: Facts, call: ast.Call, tensor: ast.expr) -> list[edits.Edit]:
    kind, term, statement = facts.kind(tensor), _term_of(call), s.statement_of(call)
    edits.require(kind.dtype not in ("bfloat16", "float16"), f"a total in {kind.dtype} would lose precision")
    edits.require(kind.ndim in (0, None), "it is not a scalar")
    edits.require(
        s.called(call) == "item" or s.builtin(call) == "float" or kind.is_integral, "it is converted too"
    )
    above = s.parent(term)
    is_list = s.called(above) == "append" and s.parent(above or term) is statement
    total = s.receiver(above) if is_list else getattr(statement, "target", None) or s.sole_target(statement)
    accumulates = (
        is_list
        or isinstance(above, ast.AugAssign)
        or (above is statement and s.mentions(term, s.dotted(total) or ""))
    )
    loops = [loop for loop in s.loops_around(call) if isinstance(loop, ast.For | ast.While)]
    if not isinstance(total, ast.Name) or not accumulates or not loops:
        raise edits.UnsafeError("it is not added straight to a local total in a loop")
    loop = loops[0]
    edits.require(not loop.orelse, "the loop has an else branch")
    shared = any(s.scope_of(use) is not s.scope_of(call) for use in facts.project.occurrences(total))
    edits.require(not shared, "other code can read the total")
    # Python adds in double precision, and so does this, so the total is the same to the last bit.
    is_whole = kind.is_integral and term is call and s.builtin(call) != "float" and kind.dtype != "bool"
    detached = ".detach()" if kind.has_grad is not False else ""
    opening, closing = (
        ("", "") if isinstance(tensor, ast.Name | ast.Call | ast.Attribute | ast.Subscript) else "()"
    )
    copy = ".clone()" if is_list and (is_whole or kind.dtype == "float64") else ""
    changes = edits.keep_only(
        call, tensor, opening, closing + detached + ("" if is_whole else ".double()") + copy
    )
    others = [use for use in s.mentions(loop, total.id) if not s.within(use, statement)]
    if is_list:
        edits.require(not others, "the list is read in the loop")
        convert = "int" if is_whole else "float"
        edits.require(
            _starts_with(facts, total, loop, ast.List), "it is not clear what the list already holds"
        )
        return changes + edits.after(loop, f"{total.id}[:] = map({convert}, {total.id})")
    edits.require(
        _starts_with(facts, total, loop, ast.Constant), "it is not clear that the total starts as a number"
    )
    constants = (
        each for store in facts.project.stores(total) for each in s.below(_value_of(store), ast.Constant)
    )
    starts_whole = not any(isinstance(each.value, float) for each in constants)
    edits.require(
        starts_whole or not is_whole or isinstance(above, ast.AugAssign), "it mixes whole numbers and floats"
    )
    convert = (
        "int"
        if kind.is_integral and term is call and starts_whole and s.builtin(call) != "float"
        else "float"
    )
    if is_whole and convert == "float":
        changes = edits.keep_only(call, tensor, opening, f"{closing}{detached}.double()")
    for use in others:
        changes += _read_in_loop(facts, use, loop, convert)
    return changes + edits.after(loop, f"{total.id} = {convert}({total.id})")


def _value_of(store: ast.expr) -> ast.AST:
    """Its own part, where several names are assigned at once."""
    group, value = s.parent(store), getattr(s.statement_of(store), "value", store)
    if isinstance(group, ast.Tuple) and isinstance(value, ast.Tuple) and len(group.elts) == len(value.elts):
        return value.elts[group.elts.index(store)]
    return value


def _starts_with(facts: Facts, total: ast.Name, loop: ast.AST, literal: type[ast.expr]) -> bool:
    stores = [each for each in facts.project.stores(total) if not s.within(each, loop)]
    values = [getattr(s.statement_of(store), "value", None) for store in stores]
    parts = (part for value in values for part in (value.elts if isinstance(value, ast.Tuple) else [value]))
    return any(isinstance(part, literal) for part in parts)


def _read_in_loop(facts: Facts, use: ast.expr, loop: ast.AST, convert: str) -> list[edits.Edit]:
    """The total may be read now and then, for a log, and be set back to zero."""
    if s.is_stored(use):
        resets = not any(s.below(getattr(s.statement_of(use), "value", use), ast.Name))
        edits.require(resets, "something else is added to the total")
        return []
    tests = [getattr(above, "test", None) for above in s.ancestors(use) if s.within(above, loop)]
    edits.require(not any(test and s.within(use, test) for test in tests), "the total steers control flow")
    edits.require(any(tests) and not facts.in_step(use), "the total is read in every step")
    return edits.wrap(use, f"{convert}(", ")")


RULE = Rule(
    "scalar-readback",
    "Add the detached value to a total on the device, and read that when you log.",
    find,
    order=50,
    device="waits",
)
