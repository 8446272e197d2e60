"""Inductor on the fake device. It lowers, fuses and plans memory as for CUDA, but writes no Triton."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import compile_fx, config, ir, output_code, scheduler
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.constant_folding import ConstantFolder
from torch._inductor.fx_passes import pad_mm
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils import _triton

from torchtwin.fake_cuda.flex import FUSED
from torchtwin.fake_cuda.tracing import on_the_device
from torchtwin.patches import Function, Patches, returning
from torchtwin.torch_private.compiler.loops import buffers_in
from torchtwin.torch_private.compiler.marks import as_cuda_graph, mark_kernel, write_call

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
    patches.callback(setattr, config, "compile_threads", config.compile_threads)
    config.compile_threads = 1  # Or it would start workers, which have nothing to compile.
    patches.set(_triton, "triton_hash_with_backend", returning("fake"))
    patches.set(triton_helpers, "get_backend_options", returning({}))  # For AMD, it would ask the driver.
    patches.wrap(compile_fx, "compile_fx", _untimed)
    patches.wrap(GraphLowering, "__init__", _with_fused_flex_attention)
    patches.wrap(ConstantFolder, "run", on_the_device)
    patches.set(ir.UserDefinedTritonKernel, "codegen", _write_launch)
    patches.set(pad_mm, "_should_pad", _pays_to_pad)
    patches.set(torch._C, "_cuda_cudaCachingAllocator_is_enabled", returning(True))
    patches.set(compile_fx, "cudagraphify", lambda run, *_, **__: as_cuda_graph(run, run))
    patches.set(output_code, "maybe_handle_backward_generation", returning(None))


def _untimed(compile_graph: Function) -> Function:
    def compiled(*args: Any, config_patches: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        # It calls itself once the patches are in force.
        if config_patches or any(getattr(config, name) for name in _TIMED):
            config_patches = {**(config_patches or {}), **dict.fromkeys(_TIMED, False)}
        return compile_graph(*args, config_patches=config_patches, **kwargs)

    return compiled


def _with_fused_flex_attention(initialise: Function) -> Function:
    def initialised(lowering: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        for node in [node for node in gm.graph.nodes if node.op == "call_function" and node.target in FUSED]:
            _inline(gm, node, FUSED[node.target])
        initialise(lowering, gm, *args, **kwargs)

    return initialised


def _inline(gm: Any, node: Any, function: Function) -> None:
    """Put the operators that a function calls in the place of a node."""
    inputs = [each for each in node.all_input_nodes if "val" in each.meta]

    def called(*values: Any) -> Any:
        known = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda each: known[each] if each in known else getattr(gm, str(each.target)),
        )
        return function(*args, **kwargs)

    def replace(old: Any, new: Any) -> None:
        for user in list(old.users) if isinstance(new, tuple | list) else ():
            replace(user, new[user.args[1]])
        for user in list(old.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda each: new if each is old else each
            )
        gm.graph.erase_node(old)

    with V.fake_mode:
        traced = make_fx(called)(*(each.meta["val"] for each in inputs)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with gm.graph.inserting_before(node):
        results = gm.graph.graph_copy(traced, copies)
    for copy in set(copies.values()) - set(inputs):
        copy.meta = node.meta | copy.meta
    replace(node, results)


def _write_launch(node: Any, wrapper: Any) -> None:
    """The script's own Triton kernel is launched as it would be with no compiler."""
    kernel: Any = kernel_side_table.get_kernel(node.kernel_idx)
    configs = node.get_kernel_and_metadata()[1]
    given = {name: node.get_kwargs_value(name) for name in node.ordered_kwargs_for_cpp_kernel}
    varying = {name: each for name, each in given.items() if isinstance(each, ir.IRNode | sympy.Expr)}
    fixed = {name: each for name, each in given.items() if name not in varying}

    def launch(grids: list[tuple[int, ...]], **arguments: Any) -> None:
        def grid(chosen: dict[str, Any]) -> tuple[int, ...]:
            pairs = zip(configs, grids, strict=False)
            return next((sizes for each, sizes in pairs if each.kwargs.items() <= chosen.items()), grids[0])

        kernel[grid](**fixed, **arguments)

    def text(value: Any) -> Any:
        return (
            value.codegen_reference()
            if isinstance(value, ir.IRNode)
            else wrapper.codegen_python_sizevar(value)
        )

    grids = "".join(f"({', '.join(text(sympy.sympify(size)) for size in grid)},), " for grid in node.grid)
    write_call(launch, [f"[{grids}]", *(f"{name}={text(each)}" for name, each in varying.items())])


def _pays_to_pad(match: Any, left: Any, right: Any, *_: Any, **__: Any) -> bool:
    """Inductor times both forms. A misaligned GEMM that is bound by arithmetic is nearly always the slower."""
    m, k, n = (
        size if type(size) is int else size.node.hint or 0 for size in (*left.shape[-2:], right.shape[-1])
    )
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
