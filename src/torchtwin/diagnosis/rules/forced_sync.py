"""`synchronize` or `empty_cache` in every step, with no timer that needs it."""

import ast
import re
from collections.abc import Iterator

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts

_TIMER = re.compile(r"\b(time|perf_counter|monotonic|process_time|default_timer|elapsed_time|now)(_ns)?\(")


def find(facts: Facts) -> Iterator[Match]:
    for call in facts.hot(ast.Call):
        name, target = s.called(call), s.receiver(call)
        whole = re.match(r"torch\.(cuda|accelerator|xpu|mps)\.", s.qualified(target or call))
        if whole and name == "empty_cache":
            evidence = (
                f"the device's cached memory is given back{times(facts.count(call))}, and allocated again"
            )
            yield Match(call, evidence)
        elif whole and name == "synchronize" and not _serves_a_timer(facts, call):
            yield Match(
                call, f"the host waits for the device{times(facts.count(call))}, and no timer needs it"
            )


def _serves_a_timer(facts: Facts, call: ast.Call, depth: int = 1) -> bool:
    """Whether a clock is read next."""
    statement = s.statement_of(call)
    while s.block_of(statement)[-1] is statement and isinstance(
        above := s.parent(statement), ast.If | ast.With
    ):
        statement = above
    block = s.block_of(statement)
    following = block[block.index(statement) + 1 :][:1]
    if following:
        return bool(_TIMER.search(ast.unparse(following[0]).partition("\n")[0]))
    function = s.parent(statement)
    callers = facts.project.callers(function) if isinstance(function, ast.FunctionDef) and depth else []
    return any(_serves_a_timer(facts, caller, depth - 1) for caller in callers)


RULE = Rule(
    "forced-sync", "Remove it. To time the device, use torch.cuda.Event.", find, order=65, device="waits"
)
