"""Watching what each expression of the user's files gives. It may run before torch is imported."""

import ast
import builtins
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from msgspec.structs import replace

from torchtwin.diagnosis.protocol import MIXED, Kind, KindName, Sighting, Span

_HOOK = "_torchtwin_saw_"
_WATCHED = (
    ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.List,
    ast.Tuple, ast.ListComp,
)  # fmt: skip
_PREPARERS = ("_BaseDataLoaderIter.__next__", "Thread._bootstrap")
_LOOKS_IN_A_STEP = 3
_ITEMS_LOOKED_AT = {4: 16, 3: 6, 2: 3, 1: 2}
"""In a nested list, by the levels that are left."""
_LARGEST_DIGESTED = 2**22
_PLAIN: dict[type, KindName] = {
    int: "int", float: "float", bool: "bool", str: "str", type(None): "none", dict: "dict"
}  # fmt: skip


class _Site:
    __slots__ = (
        "count",
        "digests",
        "file",
        "kind",
        "looks",
        "prepares",
        "repeats",
        "span",
        "steps",
        "total",
        "types",
    )

    def __init__(self, file: str, node: ast.expr) -> None:
        self.file = file
        self.span: Span = (node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)
        self.kind: Kind | None = None
        self.count = self.total = self.steps = 0
        self.looks, self.prepares = 1, False
        self.types: set[type] = set()
        self.digests: dict[object, object] | None = {} if isinstance(node, ast.Call | ast.BinOp) else None
        self.repeats: bool | None = None


_sites: list[_Site] = []
_files: list[str] = []
_watching = False


def watched(tree: ast.Module, file: str) -> ast.Module:
    """The same code, with each expression passed through `_saw`."""
    setattr(builtins, _HOOK, _saw)
    _files.append(file)
    changed: ast.Module = _Watcher(file).visit(tree)
    return ast.fix_missing_locations(changed)


def begin_step() -> None:
    global _watching
    _watching = True
    for site in _sites:
        site.count, site.looks = 0, _LOOKS_IN_A_STEP


def end_step() -> None:
    global _watching
    _watching = False
    for site in _sites:
        site.total, site.steps, site.looks = site.total + site.count, site.steps + bool(site.count), 0


def sightings() -> dict[str, list[tuple[Span, Sighting]]]:
    found: dict[str, list[tuple[Span, Sighting]]] = {file: [] for file in _files}
    for site in _sites:
        if site.kind is not None:
            found[site.file].append(
                (
                    site.span,
                    Sighting(
                        site.kind,
                        site.total,
                        site.steps,
                        site.repeats,
                        _is_always_tensor(site),
                        site.prepares,
                    ),
                )
            )
    return found


def _is_always_tensor(site: _Site) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    return len({issubclass(each, tensor) for each in site.types - {type(None)}}) < 2


def _saw(number: int, value: Any) -> Any:
    site = _sites[number]
    site.count += 1
    site.types.add(type(value))
    if site.looks:
        site.looks -= 1
        with suppress(Exception):  # The user's objects can do anything, and the script must go on.
            kind = describe(value)
            is_first = site.kind is None or (_watching and not site.steps and site.count == 1)
            site.kind = kind if is_first or site.kind is None else _merged(site.kind, kind)
            site.prepares = site.prepares or (site.count == 1 and _is_preparing())
            if _watching and site.count == 1 and kind.type == "tensor" and not kind.has_grad:
                _note_values(site, value)
    return value


def _is_preparing() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_qualname not in _PREPARERS:
        frame = frame.f_back
    return frame is not None


def describe(value: Any) -> Kind:
    if type(value) in _PLAIN:
        return Kind(_PLAIN[type(value)])
    torch, numpy, name = sys.modules.get("torch"), sys.modules.get("numpy"), type(value).__name__
    if type(value) in (list, tuple, range):
        return _describe_list(value)
    if numpy and isinstance(value, numpy.ndarray):
        return Kind("array", value.ndim, value.dtype.name, value.size)
    if numpy and isinstance(value, numpy.number | numpy.bool_):
        return Kind("float" if isinstance(value, numpy.floating) else "int", 0, value.dtype.name, 1)
    if torch is None:
        return Kind(name=name)
    if isinstance(value, torch.Tensor):
        on_device, dtype = value.device.type != "cpu", str(value.dtype).removeprefix("torch.")
        pinned = not on_device and not value.is_sparse and value.is_pinned()
        return Kind("tensor", value.dim(), dtype, value.numel(), on_device, value.requires_grad, pinned)
    if isinstance(value, torch.utils.data.DataLoader):
        dataset = value.dataset
        while isinstance(dataset, torch.utils.data.Subset):
            dataset = dataset.dataset
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        on_device = any(each.device.type != "cpu" for each in getattr(dataset, "tensors", ()))
        details: dict[str, Any] = {
            "identity": id(value),
            "iterable_only": streams,
            "workers": value.num_workers,
        }
        return Kind("loader", on_device=on_device or None, name=type(dataset).__name__, **details)
    types: dict[KindName, type] = {
        "size": torch.Size,
        "device": torch.device,
        "dtype": torch.dtype,
        "module": torch.nn.Module,
    }
    return Kind(next((kind for kind, each in types.items() if isinstance(value, each)), "other"), name=name)


def _describe_list(items: Any, depth: int = 4) -> Kind:
    name = type(items).__name__
    chosen = items[:: len(items) // _ITEMS_LOOKED_AT[depth] + 1] if depth else ()
    kinds = [
        _describe_list(item, depth - 1) if type(item) in (list, tuple) else describe(item) for item in chosen
    ]
    if not kinds:
        return Kind("list", name=name)
    leaves = {
        kind.leaf
        if kind.type == "list"
        else "array"
        if kind.ndim == 0 and kind.type != "tensor"
        else kind.type
        for kind in kinds
    }
    dtypes = {
        kind.dtype or {"int": "int64", "float": "float64", "bool": "bool"}.get(kind.type) for kind in kinds
    }
    leaves, dtypes = leaves - {None}, dtypes - {None}
    # Python's floats are doubles to NumPy, but not to PyTorch.
    is_mixed = len(dtypes) > 1 or (len(leaves) > 1 and dtypes != {"int64"})
    leaf = (
        "array"
        if "array" in leaves
        else "float"
        if leaves == {"int", "float"}
        else leaves.pop()
        if len(leaves) == 1
        else None
    )
    numel = len(items) * sum(kind.numel or 1 for kind in kinds) // len(kinds)
    return Kind(
        "list",
        (kinds[0].ndim or 0) + 1,
        MIXED if is_mixed else next(iter(dtypes), None),
        numel,
        any(kind.on_device for kind in kinds) if leaf == "tensor" else None,
        leaf=leaf,
        name=name,
    )


def _merged(old: Kind, new: Kind) -> Kind:
    if old.type != new.type:
        numbers = {old.type, new.type} <= {"int", "float"}
        return (
            new
            if old.type == "none" or new.type == "tensor"
            else old
            if new.type == "none" or old.type == "tensor"
            else Kind("float" if numbers else "other")
        )
    if old.type == "list" and None in (old.ndim, new.ndim):  # One of them was empty.
        return old if new.ndim is None else new
    return replace(
        old,
        ndim=old.ndim if old.ndim == new.ndim else None,
        dtype=old.dtype
        if old.dtype == new.dtype
        else MIXED
        if MIXED in (old.dtype, new.dtype) or old.leaf != new.leaf
        else None,
        numel=None if old.numel is None else max(old.numel, new.numel or 0),
        on_device=old.on_device or new.on_device,
        has_grad=old.has_grad or new.has_grad,
    )


def _note_values(site: _Site, tensor: Any) -> None:
    if (
        site.digests is None
        or site.repeats is False
        or tensor.is_sparse
        or tensor.numel() > _LARGEST_DIGESTED
    ):
        return
    flat = tensor.reshape(-1)
    digest = repr((flat[:: len(flat) // 509 + 1].tolist(), flat.sum().item()))
    if tuple(tensor.shape) in site.digests:
        site.repeats = site.digests[tuple(tensor.shape)] == digest
    site.digests[tuple(tensor.shape)] = digest


class _Watcher(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._left: set[ast.AST] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern | ast.arg):
            return node
        for name in ("annotation", "returns"):
            self._left.update(ast.walk(getattr(node, name, None) or ast.Pass()))
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
            self._left.add(node.slice)  # It may hold slices, which cannot be an argument.
        self.generic_visit(node)
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not isinstance(node, _WATCHED) or not is_read or node in self._left:
            return node
        _sites.append(_Site(self._file, node))
        call = ast.Call(ast.Name(_HOOK, ast.Load()), [ast.Constant(len(_sites) - 1), node], [])
        return ast.copy_location(call, node)
