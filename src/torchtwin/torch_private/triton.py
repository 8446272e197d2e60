"""Triton's front end and its launch arguments, and the Python code behind custom operators."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._library.triton import set_wrap_triton_enabled

from torchtwin.patches import Function, Patches
from torchtwin.torch_private.modes import in_fake_tensor_mode

Argument = Tensor | float
_PASSES = """common.add_inliner ttir.add_rewrite_tensor_pointer ttir.add_rewrite_tensor_descriptor_to_pointer
    common.add_canonicalizer common.add_licm common.add_cse common.add_symbol_dce"""
"""They leave only plain pointers. A release that lacks one does that work in its front end."""


def ir_of(source: Any, target: Any, options: dict[str, Any]) -> str | None:
    """The first stage of `triton.compile`, which needs no GPU."""
    if getattr(source, "ext", None) != "ttir" or not hasattr(source, "fn"):
        return None
    native = importlib.import_module("triton._C.libtriton")
    backend = importlib.import_module("triton.compiler").make_backend(target)
    settings, context = backend.parse_options(options), native.ir.context()
    native.ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(settings)
    module = source.make_ir(target, settings, functions, backend.get_module_map(), context)
    manager = native.ir.pass_manager(context)
    for group, _, name in (each.partition(".") for each in _PASSES.split()):
        if add := getattr(getattr(native.passes, group), name, None):
            add(manager)
    manager.run(module, "torchtwin")
    return str(module.str_nodebug())


def parameters_of(source: Any, arguments: Sequence[Any]) -> list[Argument]:
    """What a launch gives to each parameter of that IR."""
    kinds = getattr(source, "signature", {})
    names = source.fn.arg_names if kinds else ()
    found = [kinds.get(name, "constexpr") for name in names] or [""] * len(arguments)
    return list(_flattened(found, arguments))


def _flattened(kinds: Sequence[Any], arguments: Sequence[Any]) -> Iterator[Argument]:
    for kind, argument in zip(kinds, arguments, strict=False):
        if isinstance(kind, tuple):
            yield from _flattened(kind, argument)
        elif kind.startswith("tensordesc"):
            flags = [False] * (1 + hasattr(argument, "round_f32_to_tf32"))
            sizes = [*argument.shape, *argument.strides]
            yield from (_tensor_in(argument.base), *sizes, *flags, *sizes)
        elif kind != "constexpr":
            yield _tensor_in(argument)


def _tensor_in(argument: Any) -> Any:
    """`triton.reinterpret` wraps a tensor."""
    return argument if isinstance(argument, Tensor) else getattr(argument, "base", argument)


def custom_op_functions(name: str) -> dict[str, Any]:
    """Of an operator made by `custom_op` or `triton_op`: the function that a GPU runs, by its dispatch key."""
    functions = OPDEFS[name]._backend_fns if name in OPDEFS else {}
    keys = {"cuda": "CUDA", None: "CompositeExplicitAutograd"}
    return {keys[device]: function for device, function in functions.items() if device in keys}


def launch_wrapped_kernels_plainly(patches: Patches) -> None:
    """Outside a `triton_op`, `wrap_triton` goes through a higher-order operator, which only a tracer needs."""

    def plainly(launch: Function) -> Function:
        def launched(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if in_fake_tensor_mode() else set_wrap_triton_enabled(False):
                return launch(*args, **kwargs)

        return launched

    module = importlib.import_module("torch._higher_order_ops.triton_kernel_wrap")
    for name in ("run", "__call__"):
        patches.wrap(module.TraceableTritonKernelWrapper, name, plainly)
