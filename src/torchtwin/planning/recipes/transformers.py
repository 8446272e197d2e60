"""Arguments of the `transformers` Trainer, in a command for TRL's fine-tuning script."""

import json
import shlex
from pathlib import Path

from torchtwin.models import Attention, Model
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes.spelling import Launch, spelled

_ZERO_STAGES = {"none": 0, "optimizer": 1, "gradients": 2}


def recipe(model: Model, layout: Layout, launch: Launch) -> tuple[str, str]:
    needs_flash = any(isinstance(each, Attention) and (each.window or each.softcap) for each in model.mixers)
    flags: dict[str, object] = {
        "--max_length": layout.seq,
        "--packing": True,
        "--packing_strategy": "wrapped",
        "--per_device_train_batch_size": layout.micro_batch,
        "--gradient_accumulation_steps": layout.micro_batches,
        "--dtype": layout.dtype,
        "--bf16": str(layout.dtype == "bfloat16").lower(),
        "--attn_implementation": "eager"
        if layout.attention == "eager"
        else "flash_attention_2"
        if needs_flash
        else "sdpa",
        "--gradient_checkpointing": str(layout.recompute == "full").lower(),
        "--activation_offloading": layout.offload == "activations",
        "--loss_type": "nll",
    }
    if layout.shard == "full":
        offloads = {"cpu_offload": True} if layout.offload in ("optimizer", "parameters") else {}
        flags |= {"--fsdp": True, "--fsdp_config": json.dumps({"version": 2, **offloads})}
    elif layout.shard != "none" or layout.offload == "optimizer":
        zero: dict[str, object] = {"stage": max(_ZERO_STAGES[layout.shard], 1), "overlap_comm": True}
        zero |= {"offload_optimizer": {"device": "cpu"}} if layout.offload == "optimizer" else {}
        automatic = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        flags["--deepspeed"] = json.dumps(
            {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **automatic}
        )
    if layout.lora:
        flags |= {
            "--use_peft": True,
            "--lora_r": layout.lora,
            "--lora_target_modules": "all-linear",
            "--lora_dropout": 0,
        }
        if not model.quantization:
            flags |= {
                "--load_in_4bit": layout.quantize in ("nf4", "int4"),
                "--load_in_8bit": layout.quantize == "int8",
            }
    settings = spelled(flags)
    config = Path(launch.config)
    name = shlex.quote(launch.source if launch.source != launch.config else str(config.parent))
    name = name if config.name == "config.json" else "$MODEL"
    script = f"-m trl.scripts.sft --model_name_or_path {name} --dataset_name $DATASET"
    return settings, f"{launch.torchrun} {script} {settings}"
