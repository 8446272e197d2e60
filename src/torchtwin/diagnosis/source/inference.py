"""What an expression gives, going by the source alone. Where it cannot tell, it says "other"."""

import ast
import re
from bisect import bisect_right
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace

from torchtwin.diagnosis.protocol import Kind, KindName
from torchtwin.diagnosis.source import vocabulary as known
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.source.syntax import (
    ancestors,
    argument,
    below,
    builtin,
    called,
    dotted,
    function_name,
    has_unpacking,
    indices,
    is_literal,
    last_name,
    library_call,
    method_on,
    parent,
    position,
    qualified,
    receiver,
    scope_of,
    sole_target,
    statement_of,
    unpacked,
    within,
)

OTHER, TENSOR, INT = Kind(), Kind("tensor"), Kind("int")

_PLAIN: dict[str, KindName] = {"int": "int", "float": "float", "bool": "bool", "str": "str", "len": "int"}
_ATTRIBUTES: dict[str, KindName] = {"shape": "size", "device": "device", "dtype": "dtype", "ndim": "int"}
_COUNTS = known.words("dim numel nelement ndimension element_size get_device data_ptr stride")
_MODULE = re.compile(r"(^|_)(model|net|network|criterion|loss_fn|loss_func|loss_function)$")
_ACTION = re.compile(r"_?(is|has|get|load|save|build|create|make|init|wrap|unwrap)_")
_DEVICE = re.compile(r"(^|_)(dev|device)$", re.IGNORECASE)
_DEEPEST = 40
_MOST_CONSULTED = 6


class Inference:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[ast.AST, Kind] = {}
        self._depth = 0

    def kind(self, node: ast.AST | None) -> Kind:
        if node is None or (node not in self._known and self._depth > _DEEPEST):
            return OTHER
        if node not in self._known:
            self._known[node] = OTHER  # for a value that depends on itself
            self._depth += 1
            self._known[node] = self._infer(node)
            self._depth -= 1
        return self._known[node]

    def _infer(self, node: ast.AST) -> Kind:
        match node:
            case ast.Constant(value=value):
                return Kind(_PLAIN.get(type(value).__name__, "none" if value is None else "other"))
            case ast.Name() | ast.Attribute():
                return self._named(node)
            case ast.Call():
                return self._call(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.BinOp(left=left, right=right):
                return _combined([self.kind(left), self.kind(right)])
            case ast.UnaryOp(op=op, operand=operand):
                return Kind("bool") if isinstance(op, ast.Not) else self.kind(operand)
            case ast.Compare(ops=[op], left=left, comparators=[right]):
                result = _combined([self.kind(left), self.kind(right)])
                by_value = not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn)
                by_value &= {self.kind(left).type, self.kind(right).type}.isdisjoint(("str", "none"))
                elementwise = by_value and result.type in ("tensor", "array")
                return replace(result, dtype="bool") if elementwise else Kind("bool")
            case ast.IfExp(body=body, orelse=orelse):
                return _common([self.kind(body), self.kind(orelse)])
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return _list_of(_common([self.kind(item) for item in items[:4]]))
            case ast.ListComp(elt=item):
                return _list_of(self.kind(item))
        return OTHER

    def _named(self, node: ast.Name | ast.Attribute) -> Kind:
        if isinstance(node, ast.Attribute):
            if node.attr in _ATTRIBUTES:
                return Kind(_ATTRIBUTES[node.attr])
            if node.attr in ("T", "mT", "data", "grad", "weight") and dotted(node.value) != "self":
                base = self.kind(node.value)
                return (
                    TENSOR if base.type == "module" else base if base.type in ("tensor", "array") else OTHER
                )
            if qualified(node):
                return (
                    Kind("dtype")
                    if re.search(r"\.(b?float|u?int|long|bool|half)", qualified(node))
                    else OTHER
                )
        found = self._bound(node) if isinstance(node, ast.Name) or dotted(node.value) == "self" else OTHER
        if found.type == "list" and found.leaf is None:
            appends = self._project.method_calls(node).get("append", [])[:_MOST_CONSULTED]
            return _list_of(_common([self.kind(argument(call, 0)) for call in appends]))
        if found.type not in ("other", "str"):
            return found
        if _DEVICE.search(last_name(node)):
            return Kind("device")
        if _MODULE.search(last_name(node)) and not (qualified(node) or _ACTION.match(last_name(node))):
            return Kind("module")
        if last_name(node).lower().endswith("loader"):
            return Kind("loader")
        is_loss = isinstance(node, ast.Name) and "backward" in self._project.method_calls(node)
        return Kind("tensor", ndim=0) if is_loss else found

    def _bound(self, node: ast.expr) -> Kind:
        """By the last assignment before it in its function, or else by all that there are."""
        stores, scope, statement = self._project.stores(node), scope_of(node), statement_of(node)
        for place in reversed(
            range(bisect_right(stores, statement.end_lineno or 0, key=attrgetter("lineno")))
        ):
            if scope_of(stores[place]) is scope and _reaches(stores[place], node):
                return self._assigned(stores[place])
        if parameter := self._project.parameter(node):
            return self._parameter(parameter)
        elsewhere = (store for store in stores if scope_of(store) is not scope)
        return _common(list(map(self._assigned, islice(elsewhere, _MOST_CONSULTED))))

    def _assigned(self, target: ast.expr) -> Kind:
        holder = parent(target)
        if isinstance(holder, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return self.kind(holder.value)
        if isinstance(holder, ast.AugAssign):
            return _combined([self.kind(target), self.kind(holder.value)])
        while isinstance(holder, ast.Tuple | ast.List):
            holder = parent(holder)
        if isinstance(holder, ast.For | ast.comprehension):
            source = next(s for part, s in unpacked(holder.target, holder.iter) if within(target, part))
            return INT if source is None or builtin(source) == "range" else _item_of(self.kind(source))
        group = sole_target(holder)
        if isinstance(holder, ast.Assign) and isinstance(group, ast.Tuple) and target in group.elts:
            return self._part(holder.value, group.elts.index(target), len(group.elts))
        return OTHER

    def _part(self, value: ast.expr | None, place: int, count: int) -> Kind:
        if isinstance(value, ast.Tuple) and len(value.elts) == count:
            return self.kind(value.elts[place])
        if isinstance(value, ast.Call) and (results := self._results(value)):
            tuples = [each for each in results if isinstance(each, ast.Tuple)]
            return _common([self._part(each, place, count) for each in tuples])
        whole = self.kind(value)
        return whole if whole.type == "tensor" and whole.ndim is None else _item_of(whole)

    def _parameter(self, parameter: ast.arg) -> Kind:
        if parameter.annotation:
            spelled = re.sub(r"Optional\[(.*)\]|(.*) \| None", r"\1\2", ast.unparse(parameter.annotation))
            if re.fullmatch(r"'?(torch\.)?\w*Tensor'?", spelled):
                return Kind("tensor", dtype="bool" if "Bool" in spelled else None)
            return (
                Kind("array")
                if spelled.endswith("ndarray") and "|" not in spelled
                else Kind(_PLAIN.get(spelled, "other"))
            )
        function = scope_of(parameter)
        if not isinstance(function, ast.FunctionDef) or parameter not in function.args.args:
            return OTHER
        place = function.args.args.index(parameter)
        given = [
            self.kind(argument(call, place - (receiver(call) is not None), parameter.arg))
            for call in self._project.callers(function)[:_MOST_CONSULTED]
            if place or receiver(call) is None
        ]
        if (found := _common(given)).type != "other":
            return found
        methods = {called(method_on(use)) for use in self._project.variable(function, parameter.arg)}
        is_input = function.name == "forward" and place > 0 and not function.args.defaults
        is_input = is_input and not _DEVICE.search(parameter.arg)
        return TENSOR if is_input or methods & (known.TENSOR_ONLY_METHODS | {"size", "view"}) else OTHER

    def _results(self, call: ast.Call) -> list[ast.expr | None]:
        functions = self._project.callees(call)[:3]
        return [each.value for f in functions for each in below(f, ast.Return) if scope_of(each) is f]

    def _call(self, call: ast.Call) -> Kind:
        name, full, target = called(call), qualified(call), receiver(call)
        if builtin(call) in _PLAIN:
            return Kind(_PLAIN[name])
        if builtin(call) in ("list", "tuple", "sorted", "range"):
            return _list_of(INT if name == "range" else _item_of(self.kind(argument(call, 0))))
        if name == "DataLoader":
            return Kind("loader")
        if full.startswith("numpy.") and name not in known.REDUCTIONS:
            return OTHER if name in ("load", "default_rng", "RandomState", "seed") else Kind("array")
        if library_call(call, "torch"):
            return self._torch_call(call, name)
        if full.startswith("torch.nn.") and name != "Parameter":
            return TENSOR if ".functional." in full else Kind("module", name=name)
        if name == "Parameter" or self.kind(call.func).type == "module":
            return TENSOR
        if name in self._project.classes and target is None:
            return Kind("module" if self._project.method(name, "forward") else "other", name=name)
        if target is not None and (found := self._method(call, name, self.kind(target))) != OTHER:
            return found
        return _common([self.kind(result) for result in self._results(call)])

    def _torch_call(self, call: ast.Call, name: str) -> Kind:
        if name in known.NOT_TENSORS or name.startswith(("_", "is_", "get_", "set_", "are_", "sym_")):
            return Kind("device") if name == "device" else OTHER
        if name in known.FACTORIES | known.RANDOM_FACTORIES | known.CONSTRUCTORS and "_like" not in name:
            dtype = (dotted(argument(call, None, "dtype")) or "").removeprefix("torch.")
            inherits = name in known.CONSTRUCTORS and self.kind(argument(call, 0)).type not in (
                "list",
                "array",
            )
            placed = None if argument(call, None, "device") or has_unpacking(call) else False
            placed = None if inherits and name in ("as_tensor", "asarray") else placed
            return Kind("tensor", dtype=dtype if dtype.isalnum() else None, on_device=placed)
        first = self.kind(argument(call, 0))
        alone = first.type == "tensor" and not argument(call, None, "device") and name != "where"
        return _tensor_result(call, name, first if alone else TENSOR, 1)

    def _method(self, call: ast.Call, name: str, base: Kind) -> Kind:
        if base.type == "module":
            return base if name in ("to", "cuda", "train", "eval", "float", "half") else OTHER
        if name == "item":
            return INT if base.is_integral else Kind("float")
        if name == "tolist":
            return Kind("list", leaf="int" if base.is_integral else "float")
        if name == "size" or name in _COUNTS:
            return INT if call.args or call.keywords or name != "size" else Kind("size")
        if name == "numpy" or (base.type == "array" and name not in known.REDUCTIONS):
            return Kind("array")
        if name in ("to", "cuda", "cpu") and base.type in ("tensor", "other"):
            moves = self.kind(argument(call, 0, "dtype")).type != "dtype" or argument(call, None, "device")
            placed = False if name == "cpu" or is_literal(argument(call, 0), "cpu") else base.on_device
            return replace(base, type="tensor", on_device=None if moves and name != "cpu" else placed)
        if base.type == "tensor" and not name.startswith(("is_", "register_", "has_", "get")):
            return _tensor_result(call, name, base, 0)
        is_tensor = base.type == "other" and name in known.TENSOR_ONLY_METHODS
        return _tensor_result(call, name, TENSOR, 0) if is_tensor else OTHER

    def _subscript(self, node: ast.Subscript) -> Kind:
        base, parts = self.kind(node.value), indices(node)
        if base.type in ("size", "list") and isinstance(node.slice, ast.Slice):
            return base
        if base.type == "module" and base.name in ("ModuleList", "ModuleDict", "Sequential"):
            return Kind("module")
        if base.type not in ("tensor", "array"):
            return _item_of(base) if base.type in ("size", "list") else OTHER
        if self.kind(node.slice).type == "str":
            return OTHER
        picks = all(self.kind(part).type == "int" for part in parts)
        ndim = base.ndim - len(parts) if picks and base.ndim else None
        in_dataset = function_name(node) == "__getitem__"
        return replace(base, ndim=ndim, on_device=False if in_dataset else base.on_device)


def _reaches(store: ast.expr, use: ast.expr) -> bool:
    """Not from a branch that the use is the alternative to, or that leaves before it."""
    for branch in (above for above in ancestors(store) if isinstance(above, ast.If)):
        if any(within(store, each) for each in branch.body) and not any(
            within(use, each) for each in branch.body
        ):
            leaves = isinstance(branch.body[-1], ast.Return | ast.Raise)
            if leaves or within(use, branch):
                return False
    return _comes_before(store, use)


def _comes_before(store: ast.expr, use: ast.expr) -> bool:
    statement = statement_of(store)
    if statement is not statement_of(use):
        return position(store) < position(use)
    return any(isinstance(above, ast.comprehension | ast.NamedExpr) for above in ancestors(store))


def _tensor_result(call: ast.Call, name: str, base: Kind, own_arguments: int) -> Kind:
    if name in known.SEVERAL_RESULTS:
        return Kind("list", leaf="tensor")
    whole = name in known.REDUCTIONS and len(call.args) == own_arguments and not call.keywords
    tests = name in ("isnan", "isinf", "isfinite", "eq", "ne", "gt", "lt", "ge", "le", "any", "all", "isin")
    keeps = name in known.VIEWS and name not in ("to", "type", "type_as")
    dtype = (
        "bool"
        if tests or name.startswith("logical_")
        else known.CASTS.get(name, base.dtype if keeps else None)
    )
    ndim = 0 if whole else base.ndim if name in ("detach", "clone", *known.CASTS) else None
    return Kind("tensor", ndim=ndim, dtype=dtype, on_device=base.on_device)


def _combined(kinds: list[Kind]) -> Kind:
    """Of arithmetic between them."""
    for name in ("tensor", "array", "list", "other", "float"):
        if alike := [kind for kind in kinds if kind.type == name]:
            if name != "tensor":
                return alike[0] if name == "list" else Kind(alike[0].type)
            scalar = all(kind.ndim == 0 or kind.type in ("int", "float") for kind in kinds)
            return Kind(
                "tensor",
                ndim=0 if scalar else None,
                dtype="bool" if all(kind.dtype == "bool" for kind in kinds) else None,
                on_device=False if all(kind.on_device is False for kind in alike) else None,
            )
    return kinds[0]


def _common(kinds: list[Kind]) -> Kind:
    kinds = [kind for kind in kinds if kind.type != "none"]
    if not kinds or any(kind.type != kinds[0].type for kind in kinds):
        return OTHER
    return kinds[0] if len(set(kinds)) == 1 else Kind(kinds[0].type)


def _list_of(item: Kind) -> Kind:
    return Kind(
        "list", leaf=item.leaf if item.type == "list" else None if item.type == "other" else item.type
    )


def _item_of(whole: Kind) -> Kind:
    if whole.type == "loader":
        return Kind("tensor", on_device=False)
    if whole.type in ("tensor", "array"):
        return replace(whole, ndim=whole.ndim - 1 if whole.ndim else None)
    return INT if whole.type == "size" else Kind(whole.leaf or "other") if whole.type == "list" else OTHER
