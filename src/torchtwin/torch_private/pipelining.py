"""`torch.distributed.pipelining`'s stages, which ask their neighbours for shapes unless they were given them.

Up to torch 2.11 the shapes travel forward as meta tensors. Later releases send records, in both directions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchtwin.ops import TensorSpec, tensor_spec
from torchtwin.patches import Function, Patches

_MODULE = "torch.distributed.pipelining.stage"


def answer_for_absent_stages(
    patches: Patches, is_absent: Callable[[int], bool], inputs_from: Callable[[int], list[TensorSpec]]
) -> None:
    def inputs(rank: int) -> list[torch.Tensor]:
        specs = [(spec.shape, spec.actual_strides, getattr(torch, spec.dtype)) for spec in inputs_from(rank)]
        return [torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in specs]

    def answering_with_records(receive: Function) -> Function:
        def answered(stage: Any, source: int) -> Any:
            from torch.distributed.pipelining import _utils

            records: Any = _utils
            rank = stage._resolve_peer_global_rank(source)
            if not is_absent(rank):
                return receive(stage, source)
            if source > stage.stage_index:
                return records._StageBackwardMeta(records._derive_grad_metas(stage._stage_meta.outputs))
            metas = (
                records._TensorMeta(t.shape, t.stride(), t.dtype, t.is_floating_point()) for t in inputs(rank)
            )
            return records._StageForwardMeta(tuple(metas))

        return answered

    def answering_with_tensors(receive: Function) -> Function:
        def answered(objects: list[object], src: int, **named: Any) -> None:
            if is_absent(src):
                objects[0] = tuple(inputs(src))
            else:
                receive(objects, src=src, **named)

        return answered

    def inferring(infer: Function) -> Function:
        def inferred(*args: Any, **kwargs: Any) -> Any:
            with Patches() as meanwhile:
                meanwhile.wrap(dist, "recv_object_list", answering_with_tensors)
                return infer(*args, **kwargs)

        return inferred

    def patch(stages: Any) -> None:
        if hasattr(stages.PipelineStage, "_recv_meta"):
            patches.wrap(stages.PipelineStage, "_recv_meta", answering_with_records)
        else:
            patches.wrap(stages.PipelineStage, "_shape_inference", inferring)

    patches.when_imported(_MODULE, patch)


def watch_stage_outputs(patches: Patches, found: Callable[[list[TensorSpec]], None]) -> None:
    """`found` gets the shapes of a stage's outputs, each time that one has worked them out."""

    def noting(method: Function) -> Function:
        def noted(stage: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
            if metas := message if type(message) is tuple else getattr(message, "forward_metas", None):
                found([tensor_spec(str(meta.dtype).removeprefix("torch."), meta.shape) for meta in metas])
            return method(stage, message, *args, **kwargs)

        return noted

    def patch(stages: Any) -> None:
        name = "_send_meta" if hasattr(stages.PipelineStage, "_send_meta") else "_configure_outputs_meta"
        patches.wrap(stages.PipelineStage, name, noting)

    patches.when_imported(_MODULE, patch)
