"""Gradients that are recorded, and their graphs kept, though no backward pass will use them."""

import ast
import re
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import Match, Rule
from torchtwin.diagnosis.source import edits, flow
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.project import is_backward

_NO_GRAD = re.compile(r"no_grad|inference_mode|set_grad_enabled")
_EVALUATES = re.compile(
    r"(^|_)(eval|evaluate|evaluation|validate|validation|test|predict|infer|inference)($|_)"
)


def find(facts: Facts) -> Iterator[Match]:
    backward = [call for call in facts.project.all(ast.Call) if is_backward(call)]
    for call in facts.project.all(ast.Call):
        if facts.kind(call.func).type == "module" and _records(facts, call):
            if _is_evaluation(facts, call, backward):
                evidence = f"{s.shown(call)} records gradients, and no backward pass follows"
                yield Match(call, evidence, partial(_without_grad, facts, call))
            elif facts.in_step(call) and s.called(s.method_on(call)) == "detach":
                evidence = f"{s.shown(call)} records gradients, and is detached at once"
                yield Match(call, evidence, partial(_detached_without_grad, facts, call))
    for call in filter(facts.in_step, backward):
        yield from _kept_graphs(facts, call)


def _records(facts: Facts, call: ast.Call) -> bool:
    if seen := facts.sighting(call):
        return bool(seen.kind.has_grad)
    return not _is_switched_off(facts, call) and not facts.project.says("set_grad_enabled(False)")


def _is_switched_off(facts: Facts, node: ast.AST, depth: int = 3) -> bool:
    for above in s.ancestors(node):
        marks = [*getattr(above, "items", ()), *getattr(above, "decorator_list", ())]
        if any(_NO_GRAD.search(ast.unparse(mark)) for mark in marks):
            return True
    function = s.scope_of(node)
    callers = facts.project.callers(function) if isinstance(function, ast.FunctionDef) and depth else []
    return any(_is_switched_off(facts, caller, depth - 1) for caller in callers)


def _is_evaluation(facts: Facts, call: ast.Call, backward: list[ast.Call]) -> bool:
    """A model that is put in evaluation mode and called in a loop; or a run that never trains."""
    loops, scope = s.loops_around(call), s.scope_of(call)
    if s.function_name(call) == "forward" or (loops and facts.project.trains(loops[0])):
        return False
    if facts.ran and facts.in_step(call) and not (backward or facts.run.trains):
        return (
            not facts.project.says("optim")
            and facts.project.method(facts.kind(call.func).name, "forward") is not scope
        )
    is_function = isinstance(scope, ast.FunctionDef)
    if (is_function and facts.project.trains(scope)) and not loops:
        return False
    modes = [
        each for each in s.below(scope, ast.Call) if s.called(each) in ("eval", "train") and s.receiver(each)
    ]
    earlier = [each for each in modes if s.position(each) < s.position(call) and s.scope_of(each) is scope]
    last = max(earlier, key=s.position, default=None)
    if last is not None:
        return (
            s.called(last) == "eval"
            and s.dotted(s.receiver(last)) == s.dotted(call.func)
            and (bool(loops) or is_function)
        )
    return bool(facts.sighting(call) and _EVALUATES.search(s.function_name(call)))


def _kept_graphs(facts: Facts, backward: ast.Call) -> Iterator[Match]:
    """`total += loss` after `loss.backward()` keeps every step's graph alive."""
    loss, loops = s.receiver(backward), s.loops_around(backward)
    if not isinstance(loss, ast.Name) or not loops:
        return
    for use in s.mentions(loops[0], loss.id):
        statement, term = s.statement_of(use), use
        while isinstance(above := s.parent(term), ast.BinOp):
            term = above
        total = (
            s.receiver(above)
            if s.called(above) == "append"
            else getattr(statement, "target", None) or s.sole_target(statement)
        )
        adds = (
            isinstance(above, ast.AugAssign)
            or s.called(above) == "append"
            or (above is statement and s.mentions(term, s.dotted(total) or ""))
        )
        if total is None or not adds or s.is_stored(use) or facts.kind(use).has_grad is False:
            continue
        if s.dotted(total) not in map(s.dotted, flow.sources(facts, loss, 0)):
            evidence = f"{s.shown(total)} holds on to the graph of every step's `{loss.id}`"
            yield Match(statement, evidence, partial(_detach, facts, use, total))


def _detach(facts: Facts, use: ast.expr, total: ast.expr) -> list[edits.Edit]:
    edits.require(not _feeds_a_backward_pass(facts, total), "a later backward pass may need the graphs")
    return edits.wrap(use, "", ".detach()")


def _detached_without_grad(facts: Facts, call: ast.Call) -> list[edits.Edit]:
    statement, detached = s.statement_of(call), s.method_on(call)
    edits.require(getattr(statement, "value", None) is detached, "its statement computes other things too")
    return _under_no_grad(facts, call, statement)


def _without_grad(facts: Facts, call: ast.Call) -> list[edits.Edit]:
    statement = s.statement_of(call)
    results = [each for each in s.below(statement, ast.expr) if s.is_stored(each)]
    needed = any(_feeds_a_backward_pass(facts, each) for each in (call, *results))
    scope = s.scope_of(call)
    if isinstance(scope, ast.FunctionDef) and not facts.project.callers(scope):
        given = (each.value for each in s.below(scope, ast.Return) if each.value)
        with_grad = [each for each in given if facts.kind(each).has_grad or facts.kind(each).type != "tensor"]
        leaves = any(call in flow.sources(facts, each, 0) for each in with_grad)
        edits.require(
            not leaves or _EVALUATES.search(scope.name), "its result goes to a caller that is not known"
        )
    edits.require(not needed and not facts.project.trains(statement), "a backward pass may need it")
    return _under_no_grad(facts, call, statement)


def _feeds_a_backward_pass(facts: Facts, value: ast.expr) -> bool:
    same = {value, *facts.project.occurrences(value)}
    if s.dotted(value):  # A name that training uses too stands for another value there.
        same = {each for each in same if s.position(each) >= s.position(value) or not s.loops_around(each)}
    passes = (call for call in facts.project.all(ast.Call) if is_backward(call))
    return any(not same.isdisjoint(flow.sources(facts, call)) for call in passes)


def _under_no_grad(facts: Facts, call: ast.Call, statement: ast.stmt) -> list[edits.Edit]:
    edits.require(not facts.ran or facts.sighting(call), "it did not run in the steps that were watched")
    edits.require(not hasattr(statement, "body"), "it stands in the head of a block")
    edits.require(
        not any(isinstance(each, ast.GeneratorExp | ast.Lambda) for each in s.ancestors(call)),
        "it runs later",
    )
    texts = (each for each in s.below(statement, ast.expr) if isinstance(each, ast.Constant | ast.JoinedStr))
    edits.require(all(each.lineno == each.end_lineno for each in texts), "it holds a string of several lines")
    torch, changes = edits.imported(call, "torch")
    return changes + edits.inside_block(statement, f"with {torch}.no_grad():")


RULE = Rule(
    "unused-autograd",
    "Run it under torch.no_grad(), or detach() what you keep.",
    find,
    order=70,
    saves_memory=True,
)
