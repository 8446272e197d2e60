"""The higher-order operators behind `flex_attention`, and `out_dtype`, which multiplies int8 matrices."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)
from torch._higher_order_ops.out_dtype import out_dtype as out_dtype
from torch._higher_order_ops.out_dtype import out_dtype_dense as out_dtype_dense

FORWARD: Any = flex_attention
BACKWARD: Any = flex_attention_backward
UNFUSED: dict[Any, Callable[..., Any]] = {FORWARD: sdpa_dense, BACKWARD: sdpa_dense_backward}
joint_tracer = (sys.modules[sdpa_dense.__module__], "create_fw_bw_graph")
unwatched_engine = (torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)
indexing_by_tensors = TransformGetItemToIndex
"""Inside it, `table[position]` does not read the position back as a number."""
TO_BLOCKS = "_convert_mask_to_block_mask"
"""The step of `create_block_mask` that gives the partial and the full blocks of a dense mask."""


def _needs_one_graph() -> bool:
    tracer = InstructionTranslator.current_tx()
    return tracer.one_graph or bool(getattr(tracer, "error_on_graph_break", False))


needs_one_graph: Callable[[], bool] = torch.compiler.assume_constant_result(_needs_one_graph)
"""For code that Dynamo is tracing: whether a graph break would be an error."""
