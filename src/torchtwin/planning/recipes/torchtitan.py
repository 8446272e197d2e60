"""Flags of torchtitan 0.3."""

import shlex

from torchtwin.models import Model
from torchtwin.models.torchtitan import torchtitan_family
from torchtwin.planning.cuts import usual_cuts
from torchtwin.planning.groups import replica_counts
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes.spelling import Launch, if_several, spelled

_SCHEDULES = {
    ("gpipe", False): "GPipe",
    ("1f1b", False): "1F1B",
    ("1f1b", True): "Interleaved1F1B",
}


def recipe(model: Model, layout: Layout, launch: Launch) -> tuple[str, str | None]:
    copies, pp = replica_counts(layout, False)[1], layout.pp
    copies //= layout.cp if copies > layout.dp else 1  # Context-parallel ranks always share their shards.
    parallelism: dict[str, object] = {
        "data_parallel_shard_degree": layout.dp // copies,
        "data_parallel_replicate_degree": if_several(copies),
        "fsdp_reshard_after_forward": layout.shard == "gradients" and "never",
        "tensor_parallel_degree": if_several(layout.tp),
        "no-enable_sequence_parallel": layout.tp > 1 and not layout.sequence_parallel,
        "context_parallel_degree": if_several(layout.cp),
        "expert_parallel_degree": if_several(layout.ep),
    }
    if pp > 1:
        parallelism |= {
            "pipeline_parallel_degree": pp,
            "pipeline_parallel_schedule": _SCHEDULES[layout.schedule, layout.interleave > 1],
            "pipeline_parallel_microbatch_size": layout.micro_batch,
            "pipeline_parallel_layers_per_stage": layout.interleave > 2
            and -(-(len(model.layers) + 2) // (pp * layout.interleave)),
        }
    settings = spelled(
        {
            "--training.seq_len": layout.seq,
            "--training.global_batch_size": layout.batch,
            "--training.local_batch_size": layout.batch // layout.dp if pp > 1 else layout.micro_batch,
            "--training.mixed_precision_param": layout.dtype == "float32" and "float32",
            "--training.enable_cpu_offload": layout.offload == "parameters",
            "--training.disable_cuda_graphs": not layout.cuda_graphs,
            **{f"--parallelism.{name}": value for name, value in parallelism.items()},
            "--compile.enable": True,
            "--compile.enable_async_tensor_parallel": layout.overlap == "all" and layout.splits_sequence,
            f"activation-checkpoint:{layout.recompute}": True,
        }
    )
    if not torchtitan_family(model) or layout.stage_layers != usual_cuts(model, layout):
        return settings, None
    # These are choices of torchtitan's Python config, which has no flags for them.
    ours = {
        "--dtype": layout.dtype in ("fp8", "mxfp8") and layout.dtype,
        "--dispatcher": layout.dispatcher == "deepep" and "deepep",
    }
    words = (launch.torchrun, "-m torchtwin.titan", shlex.quote(launch.source), spelled(ours), settings)
    return settings, " ".join(filter(None, words))
