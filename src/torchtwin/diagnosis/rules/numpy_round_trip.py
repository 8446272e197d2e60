"""A value that leaves the device for NumPy and comes back within the step."""

import ast
from collections.abc import Iterator

from torchtwin.diagnosis.rules import HostCost, Match, Rule, times
from torchtwin.diagnosis.source import flow
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.vocabulary import CONSTRUCTORS


def find(facts: Facts) -> Iterator[Match]:
    ways_back: dict[ast.Call, list[ast.Call]] = {}
    for call in facts.hot(ast.Call):
        if s.library_call(call, "torch") in CONSTRUCTORS or s.called(call) == "new_tensor":
            for source in flow.sources(facts, call):
                if isinstance(source, ast.Call) and _leaves(facts, source):
                    ways_back.setdefault(source, []).append(call)
    for out, backs in ways_back.items():
        moves = [
            above
            for back in backs
            for above in s.ancestors(back)
            if isinstance(above, ast.Call) and facts.moved(above)
        ]
        evidence = f"{s.shown(out)} goes to NumPy, and its result comes back on line {backs[0].lineno}"
        yield Match(out, evidence + times(facts.count(out)), None, HostCost([out], 0.2, "call"), also=moves)


def _leaves(facts: Facts, call: ast.Call) -> bool:
    tensor = s.receiver(call) if s.called(call) == "numpy" else None
    if s.library_call(call, "numpy") in ("array", "asarray"):
        tensor = s.argument(call, 0)
    if tensor is None or not facts.in_step(call):
        return False
    chain = [tensor]
    while inner := s.receiver(chain[-1]):
        chain.append(inner)
    return any(map(facts.on_device, chain)) or (not facts.ran and "cpu" in map(s.called, chain))


RULE = Rule(
    "numpy-round-trip",
    "Do the same in torch, on the device. Keep a detach() where NumPy was cutting the gradient, and mind float64.",
    find,
    order=42,
    device="waits",
)
