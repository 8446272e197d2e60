"""The lists that a profiler trace leaves out: every list of indices, and any of more than 30 tensors.

What the operator called in turn shows most of them, and an optimizer's follow from the step's gradients.
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from torchtwin.formats.traces.events import Node, Signature
from torchtwin.formats.traces.loose_json import is_shape
from torchtwin.formats.traces.outline import TracedOp
from torchtwin.ops import Argument, Call, Symbol, TensorSpec, Unknown, tensor_spec

_TENSORS, _INDICES = Unknown("Tensor[]"), Unknown("Tensor?[]")
_LONGEST_KEPT = 30

Specs = tuple[TensorSpec, ...]


class LostLists:
    def __init__(self, gradients: Sequence[Node], completed: dict[tuple[Signature, Call], Signature]) -> None:
        """`gradients` are the step's AccumulateGrad events. The steps of a trace share `completed`."""
        self._gradients, self._completed = gradients, completed
        self._latest: Specs = ()
        self._counted = 0
        """The length of the list of step counters with which an optimizer has just begun a group."""
        self._untaken: list[TensorSpec] = []

    def completed(self, found: TracedOp) -> Signature:
        signature, call = found.signature, found.signature.call
        if _INDICES in call.args:
            call = _with_indices(call, found.parts or [])
        elif _TENSORS in call.args:
            call = self._with_tensors(call, [node for node in found.parts or () if node.parent is found.node])
        if (key := (signature, call)) not in self._completed:
            self._completed[key] = copy.copy(signature)
            self._completed[key].call = call
        return self._completed[key]

    def _with_tensors(self, call: Call, children: list[Node]) -> Call:
        name, first = call.base_name, call.argument("self")
        if isinstance(first, tuple):  # Its lists are equally long, so the others are empty.
            return replace(call, args=tuple(() if value == _TENSORS else value for value in call.args))
        specs = _listed_by(name, [node.signature.call for node in children], call.argument("dim"))
        if specs and not any(spec.shape for spec in specs):
            self._counted = len(specs)
        elif name != "stack":
            specs = specs or (
                self._take(self._counted) if self._counted else self._latest or self._parameters()
            )
            self._latest, self._counted = specs, 0
        if len(specs) <= _LONGEST_KEPT:
            return call
        found: dict[Argument, Argument] = {_TENSORS: specs, Unknown("list"): (Unknown("float"),) * len(specs)}
        args = [found.get(value, value) for value in call.args]
        if name.startswith("_fused_adam") and len(args) > 11:
            args[4:6] = specs * (args[11] is True), (TensorSpec("float32", ()),) * len(specs)
        elif name.startswith("_fused_adagrad") and len(args) > 3:
            args[3] = (TensorSpec("float32", ()),) * len(specs)
        elif name.startswith("_fused_sgd") and len(args) > 4 and not args[4]:
            args[2] = ()
        return replace(call, args=tuple(args))

    def _parameters(self) -> Specs:
        """Each once, though several batches may have added to their gradients."""
        counts = Counter(spec for node in self._gradients for spec in node.signature.call.input_tensors[:1])
        batches = math.gcd(*counts.values())
        return tuple(spec for spec, count in counts.items() for _ in range(count // batches))

    def _take(self, count: int) -> Specs:
        """For one of the optimizer's groups. Most often the matrices decay and are one, and the rest another."""
        if len(self._untaken) < count:
            self._untaken = sorted(self._parameters(), key=lambda spec: -len(spec.shape))
        vectors = sum(len(spec.shape) < 2 for spec in self._untaken)
        start = len(self._untaken) - count if vectors == count != len(self._untaken) - vectors else 0
        taken = tuple(self._untaken[start : start + count])
        del self._untaken[start : start + count]
        return taken


def _listed_by(name: str, children: list[Call], dim: Argument) -> Specs:
    """An operator runs its namesake on each of its tensors, checks the type of each, or allocates one like it."""
    namesake = {"_foreach_norm": "linalg_vector_norm", "stack": "unsqueeze"}.get(
        name, name[len("_foreach_") :]
    )
    for each in (namesake, "result_type", "empty_like"):
        specs = tuple(spec for call in children if call.base_name == each for spec in call.input_tensors[:1])
        if len(specs) > _LONGEST_KEPT:
            return specs
    made = [
        (call.argument("dtype"), _sizes(call.argument("size")))
        for call in children
        if call.base_name == "empty_strided"
    ]
    if len(made) > _LONGEST_KEPT and name != "_foreach_norm":
        return tuple(tensor_spec(dtype.name, shape) for dtype, shape in made if isinstance(dtype, Symbol))
    views = [call for call in children if call.base_name == "view"]
    if name == "stack" and views and type(dim) is int and (x := views[0].tensor("self")):
        shape = _sizes(views[0].argument("size"))
        if -len(shape) <= dim < len(shape) and shape[dim] <= 1 << 12:
            count = shape.pop(dim)
            return (tensor_spec(x.dtype, shape),) * count
    return ()


def _with_indices(call: Call, parts: list[Node]) -> Call:
    x, values = call.tensor("self"), call.tensor("values")
    own = [node.signature.call for node in parts if node.parent and "index" in node.parent.signature.name]
    indices = x and (_masked(x, own) or _reshaped(x, own) or (values and _from_values(x.shape, values.shape)))
    return call.with_arguments(indices=indices) if indices else call


def _masked(x: TensorSpec, children: list[Call]) -> Specs:
    """`x[mask] = number` runs as a fill."""
    mask = next((call.tensor("mask") for call in children if call.base_name == "masked_fill_"), None)
    if mask is None:
        return ()
    kept = next(
        (at for at, sizes in enumerate(zip(mask.shape, x.shape, strict=False)) if sizes[0] != sizes[1]), None
    )
    return (tensor_spec("bool", mask.shape[:kept]),) if kept != 0 else ()


def _reshaped(x: TensorSpec, children: list[Call]) -> tuple[TensorSpec | None, ...]:
    """PyTorch moves the indexed dimensions together, restrides the tensor, and reshapes each index to match."""
    reshaped = [spec for call in children if call.base_name == "reshape" for spec in call.input_tensors[:1]]
    count = sum(spec.dtype in ("int64", "int32") for spec in reshaped)
    sizes = {call.base_name: _sizes(call.argument("size", "shape", "dims")) for call in children}
    if not 0 < count == len(reshaped) <= len(x.shape) or "sort" in sizes:
        return ()
    index, result = tensor_spec("int64", reshaped[0].shape), tuple(sizes.get("as_strided", ()))
    fitting = (
        at
        for at in range(len(x.shape) - count + 1)
        if (*x.shape[:at], *index.shape, *x.shape[at + count :]) == result
    )
    first = next(fitting, 0)
    moved = sizes.get("permute", [])[:count]
    places = moved if len(set(moved)) == count and max(moved) < len(x.shape) else range(first, first + count)
    return tuple(index if dim in places else None for dim in range(max(places) + 1))


def _from_values(x: tuple[int, ...], values: tuple[int, ...]) -> tuple[TensorSpec | None, ...]:
    """The dimensions that the values share with the tensor at either end were not indexed."""
    if not x or not values:
        return ()
    most = min(len(x), len(values)) - 1
    after = next((at for at in range(most) if x[-1 - at] != values[-1 - at]), most)
    before = next((at for at in range(most - after) if x[at] != values[at]), most - after)
    index = tensor_spec("int64", values[before : len(values) - after])
    return (None,) * before + (index,) * (len(x) - before - after)


def _sizes(value: Argument) -> list[int]:
    return list(value) if isinstance(value, tuple) and is_shape(list(value)) else []  # type: ignore[arg-type]
