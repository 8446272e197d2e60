"""Custom operators whose Python code launches Triton kernels are run as that code, so that their work is seen."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from torch.library import Library

from torchtwin.fake_cuda.operations import tensors_in
from torchtwin.fake_cuda.placement import index_of
from torchtwin.ops import operator_named
from torchtwin.ops.triton import OVERLOAD
from torchtwin.patches import Function, Patches
from torchtwin.torch_private import modes
from torchtwin.torch_private.operators import DispatchKey, OpOverload, kernel_of, schema_of
from torchtwin.torch_private.triton import custom_op_functions

_KEYS = {"CUDA": DispatchKey.CUDA, "CompositeExplicitAutograd": DispatchKey.CompositeExplicitAutograd}
_DEEPEST_CALL = 6


class CustomOps:
    def __init__(self, patches: Patches) -> None:
        self._registered: dict[str, dict[str, Any]] = {}
        self._keys: dict[Any, DispatchKey | None] = {}
        patches.wrap(Library, "impl", self._remembering)
        modes.openers.append(self._opened)
        patches.callback(modes.openers.remove, self._opened)

    def _remembering(self, impl: Function) -> Function:
        def remember(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
            name = op_name if isinstance(op_name, str) else getattr(op_name, "name", str)()
            name = name if "::" in name else f"{library.ns}::{name}"
            self._registered.setdefault(name, {})[dispatch_key or library.dispatch_key] = fn
            return impl(library, op_name, fn, dispatch_key, **options)

        return remember

    def _opened(self, operator: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if operator not in self._keys:
            self._keys[operator] = self._key_of(operator) if isinstance(operator, OpOverload) else None
        if (key := self._keys[operator]) is None or all(index_of(each) is None for each in tensors_in(args)):
            return None

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return kernel_of(operator, key)(*args, **kwargs)
            except Exception:  # it also calls compiled code, say. Its fake rule still gives its results.
                self._keys[operator] = None
            return operator(*args, **kwargs)

        return run

    def _key_of(self, operator: Any) -> DispatchKey | None:
        schema = schema_of(operator)
        if "triton" not in sys.modules or operator.namespace == "aten" or schema.overload_name == OVERLOAD:
            return None
        functions = custom_op_functions(operator.name()) or self._registered.get(operator.name(), {})
        key = next((each for each in _KEYS if each in functions), None)
        is_unknown = operator_named(schema.name).opaque
        return _KEYS[key] if key and is_unknown and _reaches_a_kernel(functions[key]) else None


def _reaches_a_kernel(function: Any) -> bool:
    kernel_type = getattr(sys.modules["triton"], "KernelInterface", ())
    level, seen = [function], dict[int, Any]()
    for _ in range(_DEEPEST_CALL):
        if any(issubclass(type(each), kernel_type) for each in level):
            return True
        seen |= {id(each): each for each in level}
        level = list(
            {
                id(named): named for each in level for named in _named_by(each) if id(named) not in seen
            }.values()
        )
    return False


def _named_by(item: Any) -> Iterator[Any]:
    """What calling it could call."""
    kind = type(item)
    if kind is partial:
        yield from (item.func, *item.args)
    elif kind in (staticmethod, classmethod) or inspect.ismethod(item):
        yield item.__func__
    elif kind in (dict, list, tuple):
        yield from filter(callable, item.values() if kind is dict else item)
    elif issubclass(kind, type):
        yield from () if _is_plumbing(item.__module__) else vars(item).values()
    elif inspect.isfunction(item):
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                yield cell.cell_contents
        if not _is_plumbing(item.__module__):
            yield from _globals_of(item)
    elif callable(item) and (wrapped := inspect.getattr_static(item, "__wrapped__", None)):
        yield wrapped


def _globals_of(function: Any) -> Iterator[Any]:
    names, codes = set(), [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    scopes = [function.__globals__, sys.modules]  # the function may import what it needs
    for scope in scopes:
        for found in (scope[name] for name in names if name in scope):
            if not issubclass(type(found), ModuleType):
                yield found
            elif not _is_plumbing(found.__name__) and all(vars(found) is not each for each in scopes):
                scopes.append(vars(found))


def _is_plumbing(module: object) -> bool:
    return str(module).partition(".")[0] in (
        "torch",
        "torchtwin",
        "triton",
        "numpy",
        *sys.stdlib_module_names,
    )
