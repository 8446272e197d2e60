"""A switch for debugging that was left on, and slows every step."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import Match, Rule
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts

ANOMALY = "anomaly detection notes a stack for every operator, and checks every gradient"
_VARIABLES: dict[tuple[object, object], str] = {
    ("CUDA_LAUNCH_BLOCKING", "1"): "the host waits for every kernel",
    (
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "1",
    ): "every tensor is allocated from the driver, and freed with a wait",
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"): "every collective is first checked across the ranks",
}


def find(facts: Facts) -> Iterator[Match]:
    written = [call for call in facts.project.all(ast.Call) if _anomaly_flag(facts, call)]
    if not facts.ran:
        yield from (Match(call, ANOMALY, partial(_turn_off, facts, call)) for call in written)
    elif facts.run.anomaly_mode_at:
        if call := next((each for each in written if facts.sighting(each)), None):
            yield Match(call, ANOMALY, partial(_turn_off, facts, call))
        elif code := facts.code_at(facts.run.anomaly_mode_at):
            yield Match(code, ANOMALY)
    for node, name, value in _variables_set(facts):
        if (effect := _VARIABLES.get((name, value))) and _is_always_on(facts, node):
            yield Match(node, f"with {name}={value}, {effect}")
    for statement in facts.project.all(ast.Assign):
        is_cudnn = any(s.qualified(each) == "torch.backends.cudnn.enabled" for each in statement.targets)
        if is_cudnn and s.is_literal(statement.value, False) and _is_always_on(facts, statement):
            yield Match(statement, "without cuDNN, convolutions and recurrent layers take slower kernels")


def _anomaly_flag(facts: Facts, call: ast.Call) -> ast.expr | None:
    """What says that it is on. Without a run, only a plain True does."""
    name = s.called(call) if s.qualified(call).startswith("torch.") else ""
    flag = (
        s.argument(call, 0, "mode")
        if name == "set_detect_anomaly"
        else s.argument(call, None, "detect_anomaly")
    )
    flag = call if name == "detect_anomaly" else flag
    if flag is None or s.is_literal(flag, False):
        return None
    return (
        flag
        if facts.ran or ((flag is call or s.is_literal(flag, True)) and _is_always_on(facts, call))
        else None
    )


def _is_always_on(facts: Facts, node: ast.AST) -> bool:
    if facts.ran:
        return any(map(facts.sighting, s.below(node, ast.expr)))
    tests = (each.test for each in s.ancestors(node) if isinstance(each, ast.If | ast.IfExp))
    # A test of the command line's words is as likely to be true as not.
    return all(s.names_in(test) <= {"__name__", "sys"} for test in tests)


def _variables_set(facts: Facts) -> Iterator[tuple[ast.expr | ast.stmt, object, object]]:
    for node in facts.project.all(ast.Subscript):
        statement = s.parent(node)
        if s.last_name(node.value) == "environ" and isinstance(statement, ast.Assign) and s.is_stored(node):
            yield statement, getattr(node.slice, "value", None), getattr(statement.value, "value", None)
    for call in facts.project.all(ast.Call):
        if s.qualified(call) in ("os.environ.setdefault", "os.putenv") and len(call.args) == 2:
            yield call, *(getattr(each, "value", None) for each in call.args)  # type: ignore[misc]


def _turn_off(facts: Facts, call: ast.Call) -> list[edits.Edit]:
    flag = _anomaly_flag(facts, call)
    edits.require(flag is not call, "it is a block, which is for you to remove")
    edits.require(s.is_literal(flag, True), "it is an option of the script")
    assert flag is not None
    return edits.replace(flag, "False")


RULE = Rule("debug-switch", "Turn it off, except while you look for a fault.", find, order=5)
