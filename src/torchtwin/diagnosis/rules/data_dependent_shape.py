"""An operator whose result's shape depends on values, which the host must read before it can go on."""

import ast
from collections.abc import Iterator

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.vocabulary import words

_OPERATORS = words("nonzero unique unique_consecutive masked_select argwhere")


def find(facts: Facts) -> Iterator[Match]:
    for call in facts.hot(ast.Call):
        name = s.library_call(call, "torch")
        tensor = s.argument(call, 0, "input") if name else s.receiver(call)
        selects = s.called(call) in _OPERATORS or (
            name == "where" and len(call.args) + len(call.keywords) == 1
        )
        unsure = name and not facts.ran and facts.kind(tensor).type == "other"
        if selects and (facts.on_device(tensor) or unsure):
            yield Match(
                call, f"the size of {s.shown(call)} has to be read from the device{times(facts.count(call))}"
            )
    for node in facts.hot(ast.Subscript):
        masks = [
            part for part in s.indices(node) if facts.on_device(part) and facts.kind(part).dtype == "bool"
        ]
        if masks and not s.is_stored(node) and facts.kind(node.value).type in ("tensor", "other"):
            yield Match(
                node,
                f"the host waits to learn how much {s.shown(masks[0])} selects{times(facts.count(node))}",
            )


RULE = Rule(
    "data-dependent-shape",
    "Keep the shape fixed and multiply by the mask. Divide a mean by the mask's sum.",
    find,
    order=55,
    device="waits",
)
