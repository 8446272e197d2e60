"""Gradients that are recorded, and their graphs kept, though no backward pass will use them."""

import ast
import re
from collections.abc import Iterator

from torchtwin.diagnosis.rules import Match, Rule
from torchtwin.diagnosis.source import flow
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
                yield Match(call, f"{s.shown(call)} records gradients, and no backward pass follows")
            elif facts.in_step(call) and s.called(s.method_on(call)) == "detach":
                yield Match(call, f"{s.shown(call)} records gradients, and is detached at once")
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
    if facts.ran and facts.in_step(call) and not backward:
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
            yield Match(statement, f"{s.shown(total)} holds on to the graph of every step's `{loss.id}`")


RULE = Rule("unused-autograd", "Run it under torch.no_grad(), or detach() what you keep.", find, order=70)
