"""Indexing a device's tensor with a list, an array or a tensor on the host, which is uploaded each time."""

import ast
from collections.abc import Iterator

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts


def find(facts: Facts) -> Iterator[Match]:
    for node in facts.project.all(ast.Subscript):
        if not facts.on_device(node.value) or not facts.in_step(node.value):
            continue
        for part in s.indices(node):
            kind = facts.kind(part)
            is_tuple = kind.name == "tuple" or isinstance(part, ast.Tuple) or s.builtin(part) == "tuple"
            listed = kind.type == "list" and kind.leaf in ("int", "bool", "array") and not is_tuple
            if (
                kind.dtype == "bool" and not facts.ran
            ):  # The source does not show where a comparison's other side is.
                continue
            if listed or ((kind.type == "array" or facts.on_host(part)) and kind.ndim != 0):
                evidence = f"{s.shown(part)} is on the host, and is uploaded to index {s.shown(node.value)}"
                yield Match(node, evidence + times(facts.count(part)))
                break


RULE = Rule("host-index", "Keep the indices in a tensor on the device.", find, order=58, device="uploads")
