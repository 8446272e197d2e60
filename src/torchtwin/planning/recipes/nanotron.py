"""The parts of nanotron's YAML config that a layout decides."""

from torchtwin.models import Model
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes.spelling import Launch


def recipe(model: Model, layout: Layout, launch: Launch) -> tuple[str, str]:
    sections = {
        "parallelism": {
            **{name: getattr(layout, name) for name in ("dp", "tp", "pp")},
            "pp_engine": "afab" if layout.schedule == "gpipe" else "1f1b",
            "tp_mode": "REDUCE_SCATTER" if layout.sequence_parallel else "ALL_REDUCE",
            "tp_linear_async_communication": layout.sequence_parallel,
            "tp_recompute_allgather": False,
            "recompute_layer": layout.recompute == "full",
        },
        "tokens": {
            "sequence_length": layout.seq,
            "micro_batch_size": layout.micro_batch,
            "batch_accumulation_per_replica": layout.micro_batches,
        },
        "optimizer": {
            "zero_stage": int(layout.shard == "optimizer"),
            "accumulate_grad_in_fp32": layout.grad_dtype == "float32",
        },
    }
    lines = []
    for section, values in sections.items():
        lines.append(f"{section}:")
        lines += (
            f"  {key}: {str(value).lower() if isinstance(value, bool) else value}"
            for key, value in values.items()
        )
    return "\n".join(lines), f"{launch.torchrun} run_train.py --config-file config.yaml"
