"""Distinct tensors and storages from an execution trace's ids, which are addresses and get reused."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from torchtwin.formats.traces.events import Identity, Node, Signature
from torchtwin.formats.traces.flow import Flow, Tensor, reach_bytes, with_lost_number
from torchtwin.formats.traces.names import SPARSE_CONSTRUCTOR
from torchtwin.formats.traces.outline import TracedOp
from torchtwin.ops import Atom, Call, TensorSpec, is_integer, map_atoms

_OPS_SEARCHED = 64


@dataclass(slots=True)
class _Storage:
    number: int
    made: bool
    """By an op of the step, so its size is known."""
    dtypes: set[str]
    views: dict[object, Tensor] = field(default_factory=dict)


class Identities:
    def __init__(self, flow: Flow, ops: list[TracedOp]) -> None:
        self._flow, self._ops = flow, ops
        self._storages: dict[object, _Storage] = {}
        self._sparse: dict[int, TensorSpec] = {}
        self._layouts: dict[Signature, tuple[list[TensorSpec], list[TensorSpec], Call | None]] = {}

    def bind(self, found: TracedOp) -> tuple[Call, list[Tensor]]:
        signature = found.signature
        call, identities = signature.call, signature.identities(found.tensors or b"")
        inputs, outputs, with_number = self._layout(signature)
        if with_number is not None and not self._was_made(identities[1], inputs[1]):
            call, inputs, identities = with_number, inputs[:1] + inputs[2:], identities[:1] + identities[2:]
        allocated = [pair for node in found.parts or () for pair in _results(node.signature, node.tensors)]
        if allocated and signature.schema is None and not outputs:
            # A node with no schema names no results: they are what it allocated that later ops read.
            wanted = self._read_next(found.row)
            read = {key: pair for pair in allocated if wanted.get(key := _address(*pair))}
            identities, outputs = (
                identities + [pair[0] for pair in read.values()],
                [pair[1] for pair in read.values()],
            )
            call = replace(
                call, outputs=tuple(outputs), arguments_known=call.arguments_known or bool(outputs)
            )
        if any(spec.is_sparse for spec in inputs + outputs):
            call = self._with_sparse_sizes(call, identities, [found.node, *(found.parts or ())])
            inputs, outputs = call.input_tensors, call.output_tensors

        given, taken = list(zip(identities, inputs, strict=False)), identities[len(inputs) :]
        tensors = [self._input(identity, spec) for identity, spec in given]
        addresses = {_address(*pair) for pair in given}
        for pair in allocated:
            if _address(*pair) not in addresses:
                self._storages.pop(_address(*pair), None)
        written = {(pair[0][:3], pair[1]): at for at, pair in enumerate(given) if call.writes}
        for identity, spec in zip(taken, outputs, strict=True):
            aliases = _address(identity, spec) in addresses or _views_sparse(call, inputs)
            if (same := written.get((identity[:3], spec))) is not None:
                tensors.append(tensors[same])
            else:
                tensors.append(self._output(identity, spec, aliases, signature.strides_known))
                addresses.add(_address(identity, spec))
        return call, tensors

    def _input(self, identity: Identity, spec: TensorSpec) -> Tensor:
        address, view = _address(identity, spec), (identity.offset, spec)
        storage = self._storages.get(address)
        tensor = storage and (storage.views.get((identity.tensor, view)) or storage.views.get(view))
        if not tensor:
            reach = reach_bytes(spec, identity.offset)
            # Something that the trace does not show has put another tensor at this address.
            outgrown = storage and storage.made and reach > self._flow.storage_bytes[storage.number]
            if storage is None or outgrown or spec.dtype not in storage.dtypes:
                storage = self._storages[address] = _Storage(self._flow.new_storage(0), False, {spec.dtype})
            self._flow.grow(storage.number, reach)
            tensor = self._new_view(storage, identity, spec)
        if identity.values is not None and is_integer(spec.dtype):
            return replace(tensor, values=identity.values)
        return tensor

    def _output(self, identity: Identity, spec: TensorSpec, aliases: bool, strides_known: bool) -> Tensor:
        address, reach = _address(identity, spec), reach_bytes(spec, identity.offset)
        storage = self._storages.get(address) if aliases else None
        if storage is None:
            storage = self._storages[address] = _Storage(self._flow.new_storage(reach), True, set())
        elif strides_known:
            self._flow.grow(storage.number, reach)
        storage.dtypes.add(spec.dtype)
        return self._new_view(storage, identity, spec)

    def _new_view(self, storage: _Storage, identity: Identity, spec: TensorSpec) -> Tensor:
        tensor, view = self._flow.new_tensor(storage.number, identity.offset), (identity.offset, spec)
        # Without strides, only the tensor's own id tells a square matrix from its transpose.
        storage.views[view] = storage.views[identity.tensor, view] = tensor
        return tensor

    def _was_made(self, identity: Identity, spec: TensorSpec) -> bool:
        storage = self._storages.get(_address(identity, spec))
        return (
            storage is not None
            and storage.made
            and (identity.tensor, (identity.offset, spec)) in storage.views
        )

    def _read_next(self, row: int) -> dict[object, bool]:
        """For each address that the next ops name, whether they first read it rather than make it."""
        first: dict[object, bool] = {}
        for later in self._ops[row + 1 : row + 1 + _OPS_SEARCHED]:
            if later.tensors is not None:
                inputs, outputs, _ = self._layout(later.signature)
                pairs = zip(later.signature.identities(later.tensors), inputs + outputs, strict=False)
                for at, pair in enumerate(pairs):
                    first.setdefault(_address(*pair), at < len(inputs))
        return first

    def _layout(self, signature: Signature) -> tuple[list[TensorSpec], list[TensorSpec], Call | None]:
        if signature not in self._layouts:
            call = signature.call
            self._layouts[signature] = (call.input_tensors, call.output_tensors, with_lost_number(call))
        return self._layouts[signature]

    def _with_sparse_sizes(self, call: Call, identities: list[Identity], nodes: list[Node]) -> Call:
        """The trace gives a sparse tensor's shape alone. The rest follows from what it was made of."""
        specs, count = call.input_tensors + call.output_tensors, len(call.input_tensors)
        dense = [spec for spec in specs if not spec.is_sparse]
        device = dense[0].device if dense else "cpu"
        makers = [node.signature.call for node in nodes if node.signature.name == SPARSE_CONSTRUCTOR]
        values = makers[-1].tensor("values") if makers else None
        sources: list[TensorSpec] = []
        for at, (identity, spec) in enumerate(zip(identities, specs, strict=True)):
            if not spec.is_sparse:
                continue
            known = self._sparse.get(identity.tensor)
            if at < count and known and known.shape == spec.shape:
                spec = known
            elif at >= count and sources:
                nnz = sum(source.nnz for source in sources) if call.base_name == "add" else sources[0].nnz
                coalesced = sources[0].coalesced or "coalesce" in call.name
                spec = replace(sources[0], dtype=spec.dtype, shape=spec.shape, nnz=nnz, coalesced=coalesced)
            elif at >= count and values and values.shape:
                spec = replace(spec, device=device, nnz=values.shape[0], dense_dims=len(values.shape) - 1)
            else:
                spec = replace(spec, device=device)
            specs[at] = self._sparse[identity.tensor] = spec
            sources += [spec] * (at < count)
        remaining = iter(specs)

        def completed(atom: Atom) -> Atom:
            return next(remaining) if isinstance(atom, TensorSpec) else atom

        return replace(call, args=map_atoms(call.args, completed), outputs=map_atoms(call.outputs, completed))


def _address(identity: Identity, spec: TensorSpec) -> object:
    """Sparse tensors have no storage in a trace, and all empty ones share one."""
    return ("tensor", identity.tensor) if spec.is_sparse or 0 in spec.shape else identity.storage


def _views_sparse(call: Call, inputs: list[TensorSpec]) -> bool:
    return bool(inputs) and inputs[0].is_sparse and call.base_name.lstrip("_") in ("values", "indices")


def _results(signature: Signature, recorded: bytes | None) -> list[tuple[Identity, TensorSpec]]:
    call = signature.call
    identities = signature.identities(recorded or b"")[len(call.input_tensors) :]
    return list(zip(identities, call.output_tensors, strict=False))
