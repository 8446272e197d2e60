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
CASES = {
    "one layout, 175B on 512 GPUs (target 20 s)": (
        gpt(12288, 96, 96, 2048),
        "--cluster dgx-a100 --gpus 512 --batch 1536 --seq 2048 --tp 8 --pp 8 --dp 8 --micro-batch 1 "
        "--interleave 3 --recompute full --attention eager --dtype float16",
    ),
    "full search, 7B on 64 GPUs (target 120 s)": (
        LLAMA_7B,
        "--cluster dgx-h100 --gpus 64 --batch 1024 --seq 4096",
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
            counts = f"{result['considered']:,} considered, {len(result['layouts'])} simulated"
            print(f"{name}: {time.perf_counter() - began:.1f} s; {counts}")
