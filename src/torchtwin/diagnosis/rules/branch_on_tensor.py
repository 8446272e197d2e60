"""A decision that Python takes on a device's value, for which the host has to wait."""

import ast
from collections.abc import Iterator

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts


def find(facts: Facts) -> Iterator[Match]:
    tests = [vars(node)["test"] for node in facts.project.all(ast.If, ast.While, ast.IfExp, ast.Assert)]
    for test in filter(facts.in_step, tests):
        if tensor := next(_deciding(facts, test), None):
            yield Match(
                tensor, f"the host waits for {s.shown(tensor)} to choose a branch{times(facts.count(tensor))}"
            )
    for call in facts.hot(ast.Call):
        if s.builtin(call) in ("max", "min") and len(call.args) > 1 and not facts.is_logging(call):
            compared = [facts.read_back(each) or each for each in call.args]
            if tensor := next(filter(facts.on_device, compared), None):
                evidence = (
                    f"Python's {s.called(call)}() waits for {s.shown(tensor)}{times(facts.count(call))}"
                )
                yield Match(call, evidence)


def _deciding(facts: Facts, test: ast.expr) -> Iterator[ast.expr]:
    """The device's values that a test needs."""
    if facts.ran and not facts.in_step(test):  # An earlier part of the test mostly decides.
        return
    if facts.on_device(test):
        # Without a run, a bare name is more likely a flag that was annotated loosely.
        yield from [test] if facts.ran or not s.dotted(test) else []
    elif facts.on_device(facts.read_back(test)):
        yield test
    elif isinstance(test, ast.Call):
        compares = s.library_call(test, "torch") in ("equal", "allclose") or s.builtin(test) in (
            "bool",
            "any",
            "all",
        )
        if compares and any(map(facts.on_device, test.args)):
            yield test
        elif s.library_call(test, "math") or s.library_call(test, "numpy") in ("isnan", "isfinite"):
            yield from (found for each in test.args for found in _deciding(facts, each))
    elif isinstance(test, ast.BoolOp | ast.UnaryOp | ast.BinOp | ast.Compare) and not _is_by_identity(test):
        parts = (each for each in ast.iter_child_nodes(test) if isinstance(each, ast.expr))
        yield from (found for part in parts for found in _deciding(facts, part))


def _is_by_identity(test: ast.expr) -> bool:
    return any(isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in getattr(test, "ops", ()))


RULE = Rule(
    "branch-on-tensor",
    "Use torch.where or torch.maximum, or check only every N steps. `where` computes both sides, NaNs included.",
    find,
    order=45,
    device="waits",
)
