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
        elif (download := _download_in(facts, tensor)) and _is_kept(facts, call):
            evidence = (
                f"{s.shown(download)} waits for the device{times(facts.count(call))}, for a running figure"
            )
            yield Match(download, evidence, _stays_on_the_host)


def _download_in(facts: Facts, tensor: ast.expr) -> ast.Call | None:
    """As in `(guesses.cpu() == labels).sum().item()`."""
    calls = (each for each in s.below(tensor, ast.Call) if s.called(each) == "cpu")
    return next((each for each in calls if facts.on_device(s.receiver(each))), None)


def _stays_on_the_host() -> list[edits.Edit]:
    raise edits.UnsafeError("the figure is computed on the host, from tensors that would have to move")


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
    while isinstance(above, ast.IfExp) and not s.within(term, above.test):
        above = s.parent(above)
    target = s.sole_target(above)
    if target is None:
        return (
            isinstance(above, ast.Return | ast.Tuple) and depth > 0 and _is_kept_by_caller(facts, term, depth)
        )
    if any(ast.unparse(each) == ast.unparse(target) for each in s.below(term, ast.expr)):
        return _outlives_step(facts, target)
    if isinstance(choice := s.parent(term), ast.IfExp) and s.mentions(choice.test, s.dotted(target) or ""):
        return False  # It only starts the total.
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
    edits.require(kind.ndim in (0, None) and "complex" not in (kind.dtype or ""), "it is not a real scalar")
    is_plain = s.called(call) in ("item", "tolist") or s.builtin(call) == "float"
    edits.require(is_plain or (s.builtin(call) == "int" and kind.is_integral), "it is converted too")
    edits.require(not facts.ran or _is_number(facts, term), "it is combined with a tensor or with NumPy")
    total, loop = _total_and_loop(facts, call)
    others = [use for use in s.mentions(loop, total.id) if not s.within(use, statement)]
    is_list = s.called(s.parent(term)) == "append"
    # Python adds in double precision or in whole numbers, and so does this.
    is_whole = facts.kind(term).is_integral if facts.ran else kind.is_integral and term is call
    if is_list:
        _check_list(facts, total, loop, others)
        edits.require(kind.dtype != "bool", "it is a truth value")
    else:
        is_whole &= all(type(number) is int for number in _starts(facts, total, loop))
    convert = "int" if is_whole else "float"
    cast = ".double()" if not is_whole else "" if kind.dtype == "int64" else ".long()"
    copy = ".clone()" * (is_list and kind.dtype in ("int64", "float64", None))
    is_atom = s.is_atom(tensor)
    suffix = ")" * (not is_atom) + ".detach()" * (kind.has_grad is not False) + cast + copy
    changes = edits.keep_only(call, tensor, "(" * (not is_atom), suffix)
    if is_list:
        return changes + edits.after(loop, f"{total.id}[:] = map({convert}, {total.id})")
    for use in others:
        changes += _read_in_loop(facts, use, loop, convert)
    return changes + edits.after(loop, f"{total.id} = {convert}({total.id})")


def _is_number(facts: Facts, term: ast.expr) -> bool:
    """Of Python's own."""
    return facts.kind(term).type in ("int", "float", "bool") and facts.kind(term).dtype is None


def _total_and_loop(facts: Facts, call: ast.Call) -> tuple[ast.Name, ast.For | ast.While]:
    """Nothing but that loop may see the total while it is a tensor."""
    term, statement = _term_of(call), s.statement_of(call)
    above, total = s.parent(term), s.sole_target(statement)
    if s.called(above) == "append" and s.parent(above or term) is statement:
        total = s.receiver(above)
    elif isinstance(above, ast.AugAssign) and isinstance(above.op, ast.Add | ast.Sub):
        total = above.target
    elif above is not statement or not s.mentions(term, s.dotted(total) or ""):
        total = None
    loops = [loop for loop in s.loops_around(call) if isinstance(loop, ast.For | ast.While)]
    if not isinstance(total, ast.Name) or not loops:
        raise edits.UnsafeError("it is not added straight to a local total in a loop")
    edits.require(not loops[0].orelse, "the loop has an else branch")
    uses = facts.project.occurrences(total)
    edits.require(all(s.scope_of(use) is s.scope_of(call) for use in uses), "other code can read the total")
    edits.require(not s.is_seen_after_a_failure(loops[0], uses), "an exception could skip reading it back")
    return total, loops[0]


def _check_list(facts: Facts, total: ast.Name, loop: ast.stmt, others: list[ast.expr]) -> None:
    """All that it holds is converted after the loop, so it may hold nothing else, and have no other name."""
    edits.require(not others, "the list is read in the loop")
    starts = [_value_of(store) for store in facts.project.stores(total)]
    uses = [use for use in facts.project.reads(total) if not s.within(use, loop)]
    edits.require(
        starts
        and all(isinstance(each, ast.List) and not each.elts for each in starts)
        and not any(s.position(use) < s.position(loop) or s.method_on(use) for use in uses),
        "it is not clear what else the list holds, or who else holds it",
    )


def _starts(facts: Facts, total: ast.Name, loop: ast.stmt) -> list[object]:
    """The numbers that it is set to. Whenever the loop begins, it must hold one of them, or an earlier total."""
    outside = [_value_of(store) for store in facts.project.stores(total) if not s.within(store, loop)]
    last = max(
        (each for each in outside if s.position(each) < s.position(loop)), key=s.position, default=None
    )
    is_next = last is not None and _is_constant(last) and s.statement_of(last) in s.block_of(loop)
    edits.require(is_next or (outside and all(map(_is_constant, outside))), "it may not start as a number")
    values = map(_value_of, facts.project.stores(total))
    return [each.value for each in values if isinstance(each, ast.Constant)]


def _value_of(store: ast.expr) -> ast.expr:
    """What it is assigned, also where several names are assigned at once. Itself, where that is not known."""
    group, statement = s.parent(store), s.statement_of(store)
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    if isinstance(group, ast.Tuple) and isinstance(value, ast.Tuple) and len(group.elts) == len(value.elts):
        return value.elts[group.elts.index(store)]
    return value if value and group is statement else store


def _is_constant(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and type(value.value) in (int, float)


def _read_in_loop(facts: Facts, use: ast.expr, loop: ast.AST, convert: str) -> list[edits.Edit]:
    """The total may be read now and then, for a log, and be set back to zero."""
    if s.is_stored(use):
        edits.require(_is_constant(_value_of(use)), "something else is added to the total")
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
