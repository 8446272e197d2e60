"""A DataLoader that works on the training thread, one sample at a time."""

import ast
import multiprocessing
import re
from collections.abc import Iterator
from functools import partial

import psutil

from torchtwin.diagnosis.rules import HostCost, Match, Rule
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.vocabulary import CASTS, RANDOM

LEAST_SHARE = 0.1
"""Every loader takes some time. Below this share of the step, it is doing its job."""
_MOST_WORKERS = 4
_SLICED_OPTIONS = {"dataset", "batch_size", "shuffle", "drop_last", "generator", "pin_memory", "num_workers"}
_SHARES_OUT = re.compile(r"(pytorch_)?lightning|accelerate|deepspeed|ignite|composer|ray\b")
_NOT_NUMBERS = re.compile("object|str|bytes|void")


def find(facts: Facts) -> Iterator[Match]:
    """A profile gives a loader's time to the line that made it."""
    for call in facts.project.all(ast.Call):
        if s.called(call) != "DataLoader" or s.is_literal(s.argument(call, 1, "batch_size"), None):
            continue
        kind, workers = facts.kind(call), s.argument(call, 5, "num_workers")
        has_workers = (
            kind.workers if facts.ran else s.has_unpacking(call) or (workers and not s.is_literal(workers, 0))
        )
        if has_workers or (facts.ran and kind.type != "loader"):
            continue
        if _can_slice(facts, call):
            evidence = "the loader indexes its tensors one sample at a time, and then stacks the samples"
            cost = HostCost([call], 0.9, "loader")
            yield Match(call, evidence, partial(_slice, facts, call), cost, LEAST_SHARE)
        else:
            evidence = "the loader prepares every sample on the training thread, which waits for it"
            cost = HostCost([call], 0.7, "loader")
            yield Match(
                call, evidence, partial(_add_workers, facts, call), cost, LEAST_SHARE, adds_workers=True
            )


def _dataset_name(facts: Facts, call: ast.Call) -> str:
    if facts.ran:
        return facts.kind(call).name
    dataset = s.argument(call, 0, "dataset")
    stores = facts.project.stores(dataset) if dataset else []
    return s.called(getattr(s.parent(stores[0]), "value", None) if len(stores) == 1 else dataset)


def _can_slice(facts: Facts, call: ast.Call) -> bool:
    """Whether the dataset gives a whole batch when it is indexed with a list."""
    if (
        len(call.args) > 2
        or not {each.arg for each in call.keywords} <= _SLICED_OPTIONS
        or facts.kind(call).iterable_only
    ):
        return False
    name = _dataset_name(facts, call)
    getter = facts.project.method(name, "__getitem__")
    if getter is None:
        return name == "TensorDataset"
    body = [
        each
        for each in getter.body
        if not isinstance(each, ast.Expr) or not isinstance(each.value, ast.Constant)
    ]
    if len(getter.args.args) != 2 or not all(isinstance(each, ast.Assign | ast.Return) for each in body):
        return False
    rows: set[str] = set()
    for statement in body:
        if not _is_row(facts, getattr(statement, "value", None), getter.args.args[1].arg, rows):
            return False
        rows |= s.names_in(*getattr(statement, "targets", ()))
    return "self" not in rows


def _is_row(facts: Facts, node: ast.expr | None, index: str, rows: set[str]) -> bool:
    """Whether it is one row of an array, perhaps converted."""
    if isinstance(node, ast.Tuple | ast.List | ast.Dict):
        parts = node.values if isinstance(node, ast.Dict) else node.elts
        return all(_is_row(facts, part, index, rows) for part in parts)
    if isinstance(node, ast.Subscript):
        is_table = facts.kind(node.value).type in ("tensor", "array") and (
            s.dotted(node.value) or ""
        ).startswith("self.")
        return (
            is_table
            and s.dotted(node.slice) == index
            and not _NOT_NUMBERS.match(facts.kind(node.value).dtype or "")
        )
    if isinstance(node, ast.Call) and s.called(node) in {*CASTS, "astype"} and s.receiver(node):
        return _is_row(facts, s.receiver(node), index, rows)
    if isinstance(node, ast.Call) and s.library_call(node, "torch") in ("tensor", "as_tensor", "from_numpy"):
        return _is_row(facts, s.argument(node, 0), index, rows)
    return isinstance(node, ast.Name) and node.id in rows


def _slice(facts: Facts, call: ast.Call) -> list[edits.Edit]:
    """The samplers are those that the loader made itself, so the batches and the seeds stay the same."""
    dataset, size = s.argument(call, 0, "dataset"), s.argument(call, 1, "batch_size")
    if dataset is None or size is None:
        raise edits.UnsafeError("it has no batch size")
    shared_out = any(
        _SHARES_OUT.match(name) for file in facts.project.files for name in file.imports.values()
    )
    edits.require(not shared_out, "a library may share its batches out among ranks, going by its sampler")
    users = [
        use for name in ("batch_size", "sampler", "batch_sampler") for use in facts.project.attributes(name)
    ]
    asked = any("loader" in (s.dotted(each.value) or "").lower() for each in users)
    edits.require(not asked, "the script asks the loader for its batch size or its sampler")
    torch, changes = edits.imported(call, "torch")
    data, name = f"{torch}.utils.data", s.text(dataset)
    if not s.dotted(dataset):
        statement = s.statement_of(call)
        edits.require(
            not any(s.within(loop, statement) for loop in s.loops_around(call)),
            "it is made in a comprehension",
        )
        name = edits.invent(call, "dataset", call)
        changes += edits.before(statement, f"{name} = {s.text(dataset)}") + edits.replace(dataset, name)
    shuffle, generator = s.argument(call, None, "shuffle"), s.argument(call, None, "generator")
    order = f"{data}.RandomSampler({name}{f', generator={s.text(generator)}' if generator else ''})"
    if shuffle is None or s.is_literal(shuffle, False, None):
        order = f"range(len({name}))"
    elif not s.is_literal(shuffle, True):
        order = f"{order} if {s.operand(shuffle)} else range(len({name}))"
    drop_last = s.argument(call, None, "drop_last")
    batches = edits.invent(call, "batches", call)
    sampler = f"{batches} = {data}.BatchSampler({order}, {s.text(size)}, {s.text(drop_last) if drop_last else False})"
    changes += edits.before(s.statement_of(call), sampler) + edits.replace(size, "None")
    for keyword in (each for each in call.keywords if each.arg in ("shuffle", "drop_last")):
        changes += edits.remove_keyword(call, keyword)
    return changes + edits.add_keyword(call, f"sampler={batches}")


def _add_workers(facts: Facts, call: ast.Call) -> list[edits.Edit]:
    kind, name = facts.kind(call), _dataset_name(facts, call)
    getter = facts.project.method(name, "__getitem__")
    edits.require(
        not kind.iterable_only and not facts.project.method(name, "__iter__"),
        "each worker would repeat an iterable dataset",
    )
    edits.require(
        getter or name == "TensorDataset",
        "the dataset's code is not the project's, and may draw random numbers",
    )
    collate = s.argument(call, 7, "collate_fn")
    named = [
        f
        for f in facts.project.all(ast.FunctionDef)
        if collate and f.name in {s.last_name(each) for each in ast.walk(collate)}
    ]
    for function in facts.project.reached_from(*filter(None, [getter, collate]), *named):
        for node in ast.walk(function):
            draws = (
                s.called(node) in RANDOM
                or "random" in s.last_name(node).lower()
                or "transform" in s.last_name(node)
            )
            edits.require(not draws, "workers would draw other random numbers")
            keeps = s.is_stored(node) and "self" in s.names_in(node)
            edits.require(
                not keeps and not isinstance(node, ast.Global),
                "the dataset keeps state, which workers would not share",
            )
            edits.require(not (facts.used_device and facts.on_device(node)), "the dataset uses the device")
    guarded = facts.project.says("__main__") or multiprocessing.get_all_start_methods()[0] == "fork"
    edits.require(guarded, 'workers need the script to have an `if __name__ == "__main__"` guard')
    cores = (
        len(psutil.Process().cpu_affinity())
        if hasattr(psutil.Process, "cpu_affinity")
        else psutil.cpu_count()
    )
    count = str(min(_MOST_WORKERS, cores or 1))
    workers = s.argument(call, 5, "num_workers")
    edits.require(
        workers is None or isinstance(workers, ast.Constant),
        "the number of workers is an option of the script",
    )
    return edits.replace(workers, count) if workers else edits.add_keyword(call, f"num_workers={count}")


RULE = Rule(
    "slow-loader", "Slice whole batches from the tensors, or give the loader workers.", find, order=35
)
