"""Inductor on the fake device. It lowers, fuses and plans memory as for CUDA, but writes no Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import compile_fx, output_code, scheduler
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.fx_passes import pad_mm
from torch._inductor.virtualized import V
from torch.utils import _triton

from torchtwin.patches import Function, Patches, returning
from torchtwin.torch_private.compiler.loops import buffers_in
from torchtwin.torch_private.compiler.marks import as_cuda_graph, mark_kernel

# These choose by timing kernels. Without them, GEMMs and convolutions stay with the libraries.
_TIMED = ("max_autotune", "max_autotune_gemm", "benchmark_fusion", "benchmark_combo_kernel", "cpp_wrapper")
_FLOPS_PER_ELEMENT_TO_PAD = 75
"""Inductor pads a GEMM only from half of the GPU's ratio of FLOPs to bytes. This is that of an A100."""


def answer_for_inductor(patches: Patches) -> None:
    common.init_backend_registration()
    patches.set(common.device_codegens["cuda"], "scheduling", _Scheduling)
    patches.set(common.device_codegens["cpu"], "scheduling", _Scheduling)
    for module in (scheduler, pad_mm):
        patches.set(module, "has_triton", returning(True))
    patches.set(_triton, "triton_hash_with_backend", returning("fake"))
    patches.wrap(compile_fx, "compile_fx", _untimed)
    patches.set(pad_mm, "_should_pad", _pays_to_pad)
    patches.set(torch._C, "_cuda_cudaCachingAllocator_is_enabled", returning(True))
    patches.set(compile_fx, "cudagraphify", lambda run, *_, **__: as_cuda_graph(run, run))
    patches.set(output_code, "maybe_handle_backward_generation", returning(None))


def _untimed(compile_graph: Function) -> Function:
    def compiled(*args: Any, config_patches: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        # It calls itself once the patches are in force.
        if config_patches or any(getattr(torch._inductor.config, name) for name in _TIMED):
            config_patches = {**(config_patches or {}), **dict.fromkeys(_TIMED, False)}
        return compile_graph(*args, config_patches=config_patches, **kwargs)

    return compiled


def _pays_to_pad(match: Any, left: Any, right: Any, *_: Any, **__: Any) -> bool:
    """Inductor times both forms. A misaligned GEMM that is bound by arithmetic is nearly always the slower."""
    m, k, n = pad_mm.hint_symbols((*left.shape[-2:], right.shape[-1]))
    return bool(m * n * k > _FLOPS_PER_ELEMENT_TO_PAD * (m * k + k * n + m * n))


class _Scheduling(TritonScheduling):
    def codegen_node(self, node: Any) -> None:
        self._launch(node.get_nodes())

    codegen_combo_kernel = codegen_mix_order_reduction = codegen_nested_reduction = codegen_node

    def _launch(self, nodes: Sequence[Any]) -> None:
        graph: Any = V.graph
        fused, mutated = {node.get_name() for node in nodes}, graph.scheduler.mutation_real_name
        for buffer in (buffer for node in nodes for buffer in node.get_outputs()):
            is_alone = graph.scheduler.can_buffer_be_removed_through_fusion(buffer.get_name(), fused)
            if is_alone and not buffer.get_aliases() and not buffer.get_mutations():
                graph.removed_buffers.add(buffer.get_name())
        with V.set_kernel_handler(kernel := common.Kernel(increase_kernel_count=False)):
            for node in nodes:
                node.decide_inplace_update()
            for node in nodes:
                node.mark_run()
        names = dict.fromkeys(mutated.get(name, name) for node in nodes for name, _ in buffers_in(node._body))
        gone = {*graph.removed_buffers, *kernel.inplace_update_buffers.values()}
        mark_kernel([name for name in names if name not in gone], lambda: None)
        self.free_buffers_in_scheduler()
