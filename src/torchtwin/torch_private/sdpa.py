"""Reading which attention backends the script allows, as `sdpa_kernel` and its kin have set them."""

import importlib
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torchtwin.ops.sdpa import CUDNN_FIRST, USUAL_ORDER, Backend, BackendSetting
from torchtwin.patches import Function, Patches

_C: Any = torch._C
_NAMES: dict[int, Backend] = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}


_ATTENDING = ("scaled_dot_product_attention", "multi_head_attention_forward")
_of_graph = ContextVar[BackendSetting | None]("sdpa_setting", default=None)


def backend_setting(*, has_gpu: bool) -> BackendSetting:
    """With a real GPU, PyTorch may have put cuDNN first by itself."""
    if traced := _of_graph.get():
        return traced
    must_repeat = _C._get_deterministic_algorithms() and not _C._get_deterministic_algorithms_warn_only()
    allowed = {
        "flash": _C._get_flash_sdp_enabled(),
        "efficient": _C._get_mem_efficient_sdp_enabled(),
        "math": _C._get_math_sdp_enabled(),
        "cudnn": _C._get_cudnn_sdp_enabled() and not must_repeat,
    }
    order = tuple(_NAMES[number] for number in _C._get_sdp_priority_order() if number in _NAMES)
    if order == CUDNN_FIRST and has_gpu and torch.cuda.get_device_capability()[0] in (9, 10):
        order = USUAL_ORDER
    return BackendSetting(tuple(name for name in order if allowed[name]), order != USUAL_ORDER)


def keep_settings_of_graphs(patches: Patches) -> None:
    """A `sdpa_kernel` block inside compiled code is gone once it is traced. Its setting must hold for the graph."""
    from torch._dynamo.output_graph import OutputGraph, SubgraphTracer

    def noting(create: Function) -> Function:
        def created(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(target, "__name__", None) in _ATTENDING:
                setting = backend_setting(has_gpu=torch.cuda.is_initialized())
                vars(tracer.output_graph).setdefault("torchtwin_settings", set()).add(setting)
            return create(tracer, kind, target, *args, **kwargs)

        return created

    def keeping(compile_graph: Function) -> Function:
        def compiled(output: Any, *args: Any, **kwargs: Any) -> Any:
            run, settings = compile_graph(output, *args, **kwargs), vars(output).pop("torchtwin_settings", ())
            if len(settings) != 1 or BackendSetting() in settings or output.export:
                return run

            def with_setting(*inputs: Any) -> Any:
                before = _of_graph.set(*settings)
                try:
                    return run(*inputs)
                finally:
                    _of_graph.reset(before)

            return with_setting

        return compiled

    patches.wrap(SubgraphTracer, "create_proxy", noting)
    patches.wrap(OutputGraph, "call_user_compiler", keeping)


def jagged_sdpa() -> ModuleType:
    """Where attention on jagged tensors chooses its backend."""
    return importlib.import_module("torch.nested._internal.sdpa")
