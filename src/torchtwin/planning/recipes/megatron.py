"""Arguments of Megatron-LM's pretrain_gpt.py."""

from torchtwin.models import Model
from torchtwin.planning.groups import replica_counts
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes.spelling import Launch, if_several, spelled

_FSDP = {"gradients": "optim_grads", "full": "optim_grads_params", "hybrid": "optim_grads_params"}
_NARROW: dict[str, dict[str, object]] = {
    "fp8": {"--fp8-format": "hybrid", "--fp8-recipe": "delayed"},
    "mxfp8": {"--fp8-format": "e4m3", "--fp8-recipe": "mxfp8"},
    "nvfp4": {"--fp4-format": "e2m1", "--fp4-recipe": "nvfp4"},
}


def recipe(model: Model, layout: Layout, launch: Launch) -> tuple[str, str]:
    overlaps, is_fused = layout.overlap != "none" and layout.dp * layout.cp > 1, layout.attention == "flash"
    is_even = len(set(layout.stage_layers)) == 1
    flags: dict[str, object] = {
        "--seq-length": layout.seq,
        "--global-batch-size": layout.batch,
        "--micro-batch-size": layout.micro_batch,
        "--tensor-model-parallel-size": layout.tp,
        "--sequence-parallel": layout.splits_sequence,
        "--tp-comm-overlap": layout.overlap == "all" and layout.splits_sequence,
        "--pipeline-model-parallel-size": layout.pp,
        "--num-virtual-stages-per-pipeline-rank": is_even and if_several(layout.interleave),
        "--pipeline-model-parallel-layout": not is_even and _stages(layout),
        "--no-overlap-p2p-communication": layout.overlap == "none" and layout.interleave > 1,
        "--context-parallel-size": if_several(layout.cp),
        "--cp-comm-type": layout.cp > 1 and ("p2p" if layout.cp_mode == "ring" else "a2a"),
        "--use-distributed-optimizer": layout.shard != "none" or layout.offload == "optimizer",
        "--overlap-grad-reduce": overlaps,
        "--overlap-param-gather": overlaps and layout.shard != "none",
        "--bf16": layout.wide_dtype == "bfloat16",
        "--fp16": layout.dtype == "float16",
        **_NARROW.get(layout.dtype, {}),
        "--grad-reduce-in-bf16": layout.grad_dtype == "bfloat16",
        "--recompute-granularity": layout.recompute != "none" and layout.recompute,
        "--transformer-impl": "transformer_engine" if is_fused else "local",
        "--cross-entropy-loss-fusion": is_fused,
        "--cross-entropy-fusion-impl": is_fused and "te",
        "--cpu-offloading-num-layers": layout.offload == "activations" and len(model.layers) - 1,
        "--cuda-graph-impl": layout.cuda_graphs and "transformer_engine",
        "--mtp-num-layers": layout.mtp or None,
    }
    if layout.recompute == "full":
        flags |= {"--recompute-method": "uniform", "--recompute-num-layers": 1}
    if layout.offload == "optimizer":
        flags |= {"--optimizer-cpu-offload": True, "--use-precision-aware-optimizer": True}
    if layout.shard in _FSDP:
        flags |= {
            "--use-megatron-fsdp": True,
            "--data-parallel-sharding-strategy": _FSDP[layout.shard],
            "--num-distributed-optimizer-instances": if_several(replica_counts(layout, False)[1]),
            "--ckpt-format": "fsdp_dtensor",
        }
    if model.experts:
        flags |= {
            "--expert-model-parallel-size": layout.ep,
            "--expert-tensor-parallel-size": layout.expert_tp,
            "--moe-token-dispatcher-type": "flex" if layout.dispatcher == "deepep" else "alltoall",
            "--moe-flex-dispatcher-backend": layout.dispatcher == "deepep" and "deepep",
            "--overlap-moe-expert-parallel-comm": layout.overlap == "all" and layout.dispatcher == "deepep",
            **dict.fromkeys(("--moe-grouped-gemm", "--moe-permute-fusion", "--moe-router-fusion"), is_fused),
        }
    settings = spelled(flags)
    # Before Blackwell, Megatron orders its tensor- and context-parallel kernels through one queue.
    queue = "CUDA_DEVICE_MAX_CONNECTIONS=1 " * (layout.tp * layout.cp > 1 and layout.shard not in _FSDP)
    return settings, f"{queue}{launch.torchrun} pretrain_gpt.py $MODEL_ARGS $DATA_ARGS {settings}"


def _stages(layout: Layout) -> str:
    chunks = [f"t*{count}" if count > 1 else "t" * count for count in layout.stage_layers]
    return f"E{'|'.join(chunks)}{'m' * layout.mtp}L"
