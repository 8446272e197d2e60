"""Each program's command, and its FLOPs on one rank, counted by hand.

Training costs 6 for each weight and token: 2 forward, 2 for the input's gradient and 2 for the weight's. Fused
attention costs 14 x width for each pair of a query and a key in each layer, and unfused attention 12.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torchtwin

SCRIPTS = Path(__file__).with_name("scripts")
WIDTH, LENGTH, TOKENS = 1024, 1024, 4 * 1024
HEAD, ATTENTION = 32000 * WIDTH, 14 * WIDTH * LENGTH
LLAMA_WEIGHTS = 4 * (4 * WIDTH**2 + 3 * WIDTH * 4096) + HEAD
LLAMA = TOKENS * (6 * LLAMA_WEIGHTS + 4 * ATTENTION)
ADAPTERS = 4 * 16 * (4 * 2 * WIDTH + 3 * (WIDTH + 4096))
# Frozen weights get no gradient, and neither does the input of the first layer's three projections.
LORA = TOKENS * (4 * LLAMA_WEIGHTS - 2 * 3 * WIDTH**2 + 6 * ADAPTERS + 4 * ATTENTION)
# 8 texts of 2,048 tokens, whose causal masks leave 136 blocks each. Every second GEMM of a layer is recomputed.
TITAN_LAYER = 2048 * (6 * (4 * 256**2 + 3 * 256 * 768) + 2 * (256**2 + 256 * 768)) + 14 * 256 * 136 * 128**2
TITAN = 8 * (6 * TITAN_LAYER + 2048 * 6 * 2048 * 256)
ACCELERATE = "accelerate launch --num_processes 8 --mixed_precision bf16"
FSDP = "--use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --fsdp_version"
DEEPSPEED = "deepspeed --num_gpus 8 deepspeed_zero.py --stage"


def experts(count, chosen, width):
    return TOKENS * (
        6 * (2 * (4 * WIDTH**2 + count * WIDTH + chosen * 3 * WIDTH * width) + HEAD) + 2 * ATTENTION
    )


class Case(NamedTuple):
    command: str
    flops: int
    ranks: int = 1

    def capture(self, output, python=sys.executable):
        """A launcher is the one beside `python`."""
        first, *rest = (
            str(SCRIPTS / word) if word.endswith(".py") else word for word in self.command.split()
        )
        program = python if first == "python" else Path(python).with_name(first)
        ranks = self.ranks if first == "python" and self.ranks > 1 else None
        return torchtwin.capture(
            [str(program), *rest], output, target="h100-sxm", world_size=ranks, force=True
        )


CASES = {
    # The loss computes the head again in the backward pass.
    "trl": Case("python trl_sft.py", LLAMA + TOKENS * 2 * HEAD),
    "lora": Case("python peft_lora.py", LORA),
    "qlora": Case("python peft_lora.py --4bit", LORA),
    "accelerate-fsdp": Case(f"{ACCELERATE} {FSDP} 1 accelerate_loop.py", LLAMA, 8),
    "accelerate-fsdp2": Case(f"{ACCELERATE} {FSDP} 2 accelerate_loop.py", LLAMA, 8),
    "zero-1": Case(f"{DEEPSPEED} 1 --fp16", LLAMA, 8),
    "zero-2-offload": Case(f"{DEEPSPEED} 2 --offload", LLAMA, 8),
    "zero-3": Case(f"{DEEPSPEED} 3", LLAMA, 8),
    "zero-3-trainer": Case(f"{DEEPSPEED} 3 --trainer", LLAMA, 8),
    "lightning": Case(
        "python lightning_fsdp.py", TOKENS * (6 * (2 * 12 * WIDTH**2 + HEAD) + 2 * ATTENTION), 8
    ),
    "torchtitan": Case("python titan_llama.py --module llama3 --config llama3_debugmodel", TITAN, 8),
    "megatron": Case(
        "python megatron_core.py", TOKENS * (6 * (4 * 12 * WIDTH**2 + HEAD) + 4 * 12 * WIDTH * LENGTH) // 2, 8
    ),
    # 8 images of 1,024 patches. Each layer also embeds each image's time, and makes six vectors of that.
    "diffusers": Case(
        "python diffusers_dit.py", 8 * 4 * (LENGTH * (6 * 12 * WIDTH**2 + ATTENTION) + 6 * 7 * WIDTH**2)
    ),
    # 32 images of 196 patches and a class token. The pixels get no gradient.
    "timm": Case(
        "python timm_vit.py", 32 * (197 * 12 * (6 * 12 * 768**2 + 14 * 768 * 197) + 196 * 4 * 768**2)
    ),
    "mixtral": Case("python experts.py", experts(8, 2, 4096)),
    "qwen3-moe": Case("python experts.py --qwen", experts(16, 4, 512)),
}
