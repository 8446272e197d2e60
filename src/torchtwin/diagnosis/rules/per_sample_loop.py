"""A Python loop that runs tiny operators on one sample of the batch at a time."""

import ast
import re
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import HostCost, Match, Rule, times
from torchtwin.diagnosis.source import gather
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.vocabulary import CONCATENATIONS, VIEWS

_FEWEST_SAMPLES = 6
_LARGE = 2**17
_BATCH = re.compile(r"len\(|\.size\(0\)|\.shape\[0\]|\.size\(\)\[0\]|batch|\bbsz?\b|\bB\b")


def find(facts: Facts) -> Iterator[Match]:
    found: list[ast.AST] = []
    for loop in sorted(facts.project.for_loops, key=s.position):
        if any(outer in found for outer in s.loops_around(loop)) or not _is_over_batch(facts, loop):
            continue
        samples = list(_samples(facts, loop))
        if (
            not samples
            or facts.project.trains(loop)
            or loop in facts.project.step_loops
            or _carries_state(facts, loop)
            or _has_work_of_its_own(facts, loop)
        ):
            continue
        found.append(loop)
        evidence = f"the loop takes {s.shown(samples[0])} one sample at a time{times(facts.passes(loop))}"
        cost = HostCost(gather.extent(facts, loop), 0.9, "callees")
        yield Match(loop, evidence, partial(gather.rewrite, facts, loop), cost)


def _has_work_of_its_own(facts: Facts, loop: s.Loop) -> bool:
    """Each pass has its own module or weights, as over tables, heads or experts; or tensors that dwarf Python."""
    pairs = list(s.unpacked(*s.headers(loop)[0]))
    counters = s.names_in(*(target for target, _ in pairs))
    if any(facts.kind(source).type == "module" or facts.kind(source).leaf == "module" for _, source in pairs):
        return True
    calls = [call for part in s.repeated_parts(loop) for call in s.below(part, ast.Call)]
    if any(facts.kind(call.func).type == "module" and s.names_in(call.func) & counters for call in calls):
        return True
    picked = (each for part in s.repeated_parts(loop) for each in s.below(part, ast.Subscript))
    weights = (each for each in picked if s.dotted(getattr(each.value, "value", None)) == "self")
    if any(s.names_in(each.slice) & counters and facts.kind(each.value).has_grad for each in weights):
        return True
    made = [facts.kind(call) for call in calls if s.called(call) not in VIEWS and facts.is_tensor(call)]
    return bool(made) and all((kind.numel or 0) >= _LARGE for kind in made)


def _is_over_batch(facts: Facts, loop: s.Loop) -> bool:
    iterable = s.headers(loop)[0][1]
    if not facts.in_step(iterable):
        return False
    if facts.ran:
        return (facts.passes(loop) or 0) >= _FEWEST_SAMPLES * (facts.count(iterable) or 1)
    sources = [source for _, source in s.unpacked(*s.headers(loop)[0]) if source]
    return any(_counts_samples(facts, source) or _is_batch(facts, source) for source in sources)


def _is_batch(facts: Facts, source: ast.expr) -> bool:
    """What looks like a tensor is often a list of them, unless its shape is asked for."""
    attributes = {s.last_name(s.parent(use) or use) for use in facts.project.reads(source)}
    has_shape = isinstance(source, ast.Name) and bool(attributes & {"shape", "size", "view", "device"})
    return has_shape and facts.is_tensor(source) and facts.kind(source).ndim != 1


def _counts_samples(facts: Facts, source: ast.expr) -> bool:
    counted = [call for call in s.below(source, ast.Call) if s.called(call) in ("range", "arange")]
    if not counted or len(counted[0].args) != 1:
        return False
    bound = counted[0].args[0]
    if s.builtin(bound) == "len" and isinstance(bound, ast.Call):
        return facts.is_tensor(s.argument(bound, 0))
    values = [s.parent(store) for store in facts.project.stores(bound)] if isinstance(bound, ast.Name) else []
    simple = [each for each in values if isinstance(each, ast.Assign)]
    return any(_BATCH.search(ast.unparse(each)) for each in (bound, *(each.value for each in simple)))


def _samples(facts: Facts, loop: s.Loop) -> Iterator[ast.expr]:
    """The tensors that it takes apart along their first dimension, to compute with the parts."""
    pairs = list(s.unpacked(*s.headers(loop)[0]))
    for target, source in pairs:
        uses = (use for use in facts.project.reads(target) if s.within(use, loop))
        has_rows = facts.is_tensor(source) and facts.kind(source).ndim != 1
        if source and has_rows and any(_is_computed_with(facts, use) for use in uses):
            yield source
    counters = s.names_in(*(target for target, _ in pairs))
    regions: list[tuple[ast.AST, set[str]]] = [(part, counters) for part in s.repeated_parts(loop)]
    for call in (call for part in s.repeated_parts(loop) for call in s.below(part, ast.Call)):
        for helper in gather.helpers(facts, call):
            parameters = [each.arg for each in helper.args.args if each.arg != "self"]
            passed = {
                name
                for name, value in zip(parameters, call.args, strict=False)
                if s.names_in(value) & counters
            }
            regions.append((helper, passed))
    for region, names in regions:
        for node in s.below(region, ast.Subscript):
            first = s.indices(node)[0]
            by_sample = not isinstance(first, ast.Slice) and bool(s.names_in(first) & names)
            if (
                by_sample
                and not s.is_stored(node)
                and facts.is_tensor(node.value)
                and _is_computed_with(facts, node)
            ):
                yield node.value


def _is_computed_with(facts: Facts, part: ast.expr) -> bool:
    """As opposed to being read out as numbers, which is another rule's concern."""
    while isinstance(above := s.parent(part), ast.Subscript) and above.value is part:
        part = above
    kind = facts.kind(part)
    if s.called(s.method_on(part)) in ("item", "tolist", "numpy", "cpu") or isinstance(
        above, ast.For | ast.comprehension
    ):
        return False
    if s.builtin(above) in ("int", "float", "len", "range", "zip", "enumerate") or isinstance(
        above, ast.Slice
    ):
        return False
    return not facts.ran or bool(kind.has_grad) or (bool(kind.ndim) and not _only_indexed(facts, part))


def _only_indexed(facts: Facts, part: ast.expr) -> bool:
    target = s.sole_target(s.parent(part))
    uses = facts.project.reads(target) if isinstance(target, ast.Name) else []
    return bool(uses) and all(facts.kind(s.parent(use)).ndim in (0, None) for use in uses)


def _carries_state(facts: Facts, loop: s.Loop) -> bool:
    """Whether a pass computes from what the last one gave, as a recurrence does. Sums do not count."""
    for statement in s.below(loop, ast.Assign):
        joins = any(s.called(call) in CONCATENATIONS for call in s.below(statement.value, ast.Call))
        adds = isinstance(value := statement.value, ast.BinOp) and isinstance(value.op, ast.Add)
        for target in (
            name for each in statement.targets for name in s.below(each, ast.Name) if s.is_stored(name)
        ):
            if joins or (adds and isinstance(value, ast.BinOp) and s.dotted(value.left) == target.id):
                continue
            first = min(
                s.mentions(loop, target.id),
                key=lambda use: (s.position(s.statement_of(use)), s.is_stored(use)),
            )
            if not s.is_stored(first) and facts.is_tensor(first):
                return True
    return False


RULE = Rule(
    "per-sample-loop",
    "Work on the whole batch: index it once, or broadcast; pad and mask what is ragged.",
    find,
    order=10,
)
