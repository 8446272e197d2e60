"""How long `plan` takes, from the command line and with nothing cached.

python -m benchmarks.cluster.speed
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cluster.runs import gpt

LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008}
LLAMA_7B |= {"num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32000}
QWEN3_235B = {"model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "head_dim": 128}
QWEN3_235B |= {
    "num_attention_heads": 64,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
CASES = {
    "one layout, 7B on 64 GPUs (target 1 s)": (
        LLAMA_7B,
        "--cluster dgx-h100 --gpus 64 --batch 1024 --seq 4096 --tp 2 --pp 2 --dp 16 --micro-batch 1",
    ),
    "one layout, 175B on 512 GPUs (target 1 s)": (
        gpt(12288, 96, 96, 2048),
        "--cluster dgx-a100 --gpus 512 --batch 1536 --seq 2048 --tp 8 --pp 8 --dp 8 --micro-batch 1 "
        "--interleave 3 --recompute full --attention eager --dtype float16",
    ),
    "full search, 7B on 64 GPUs (target 10 s)": (
        LLAMA_7B,
        "--cluster dgx-h100 --gpus 64 --batch 1024 --seq 4096",
    ),
    "full search, Qwen3-235B on 512 GPUs (target 60 s)": (
        QWEN3_235B,
        "--cluster dgx-h100 --gpus 512 --batch 4096 --seq 4096",
    ),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, (config, flags) in CASES.items():
            (path := Path(folder, "config.json")).write_text(json.dumps(config))
            command, began = (
                [sys.executable, "-m", "torchtwin", "plan", path, *flags.split(), "--json"],
                time.perf_counter(),
            )
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            counts = f"{result['considered']:,} considered, {len(result['layouts'])} listed"
            print(f"{name}: {time.perf_counter() - began:.2f} s; {counts}")
