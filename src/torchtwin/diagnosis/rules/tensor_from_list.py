"""`torch.tensor` of a list of arrays, which PyTorch converts one element at a time."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.protocol import MIXED
from torchtwin.diagnosis.rules import HostCost, Match, Rule, times
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.syntax import argument, called, library_call, qualified, shown
from torchtwin.diagnosis.source.vocabulary import CONSTRUCTORS, LEGACY_CONSTRUCTORS

_MANY_NUMBERS = 2048
_NUMPY_TYPES = {*LEGACY_CONSTRUCTORS.values(), "int8"}


def find(facts: Facts) -> Iterator[Match]:
    for call in facts.hot(ast.Call):
        if library_call(call, "torch") not in CONSTRUCTORS and not qualified(call).startswith("torch.cuda."):
            continue
        data = argument(call, 0, "data")
        kind = facts.kind(data)
        if data is None or called(call) not in CONSTRUCTORS or kind.type != "list":
            continue
        rewrite, size = partial(_rewrite, facts, call, data), kind.numel or 1
        how_many = f" ({size:,} elements)" if kind.numel else ""
        weight = size * (facts.count(call) or 1)
        if kind.leaf == "array":
            evidence = f"{shown(data)} is a list of NumPy values{how_many}, converted one element at a time"
            share = 0.97 if kind.ndim != 1 else 0.6
            yield Match(
                call, evidence + times(facts.count(call)), rewrite, HostCost([call], share, "call", weight)
            )
        elif kind.leaf in ("int", "float", "bool") and size >= _MANY_NUMBERS:
            evidence = f"{shown(data)} is a list of Python numbers{how_many}, which NumPy converts faster"
            yield Match(call, evidence, rewrite, HostCost([call], 0.55, "call", weight), least_share=0.02)


def _rewrite(facts: Facts, call: ast.Call, data: ast.expr) -> list[edits.Edit]:
    """`np.array` copies, so the tensor shares memory with nothing, as before."""
    name, given, made = called(call), facts.kind(data), facts.kind(call).dtype
    edits.require(library_call(call, "torch"), "it uses a constructor of torch.cuda")
    edits.require(not facts.project.changes_defaults, "the script changes PyTorch's default type or device")
    edits.require(given.dtype != MIXED, "the list holds values of several types")
    edits.require({made, given.dtype} <= {None, *_NUMPY_TYPES}, "NumPy or PyTorch lacks its type")
    edits.require(
        given.dtype != "float64" or given.leaf != "array" or made != "float16", "it would round twice"
    )
    numpy, changes = edits.imported(call, "numpy", "np")
    dtype = LEGACY_CONSTRUCTORS.get(name)
    if given.leaf == "float" and not dtype and not argument(call, None, "dtype"):
        dtype = "float32"  # what PyTorch makes of Python's floats
    typed = "" if dtype is None else ", dtype=bool" if dtype == "bool" else f", dtype={numpy}.{dtype}"
    changes += edits.wrap(data, f"{numpy}.array(", f"{typed})")
    if name in LEGACY_CONSTRUCTORS or (len(call.args) == 1 and not call.keywords):
        edits.require(len(call.args) == 1 and not call.keywords, "its arguments are unusual")
        torch, more = edits.imported(call, "torch")
        changes += more + edits.replace(call.func, f"{torch}.from_numpy")
    return changes


RULE = Rule("tensor-from-list", "Stack the list in NumPy, then call torch.from_numpy.", find, order=20)
