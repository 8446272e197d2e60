"""The commands that `plan` prints, run under `capture --fake`: that twin's estimate against the plan.

TORCHTWIN_DATA=... python -m benchmarks.cluster.printed [--python PYTHON] [--keep FOLDER] [NAME...]

All but one of the models are cut to a few layers, so that each is compiled and captured within minutes.
"""

import argparse
import json
import os
import shlex
import tempfile
from pathlib import Path

import torchtwin
from benchmarks.programs.__main__ import ROOT, installed

LLAMA, QWEN, MOE = "meta-llama--Llama-3.1-8B-Instruct", "Qwen--Qwen3-1.7B", "Qwen--Qwen3-30B-A3B"
CASES = {
    "fsdp": (LLAMA, 4, {}),
    "selective": (LLAMA, 4, {"recompute": "selective", "micro_batch": 2}),
    "recomputed": (QWEN, 6, {"recompute": "full", "micro_batch": 4, "shard": "gradients"}),
    "hsdp": (QWEN, 6, {"gpus": 16, "dp": 16, "shard": "hybrid", "micro_batch": 2}),
    "tensor": (LLAMA, 4, {"tp": 2, "dp": 4, "micro_batch": 2}),
    "context": (LLAMA, 4, {"cp": 4, "dp": 2, "seq": 32768, "batch": 2}),
    "pipeline": (LLAMA, 6, {"pp": 2, "dp": 4}),
    "interleaved": (LLAMA, 6, {"pp": 2, "dp": 4, "interleave": 2}),
    "fp8": (LLAMA, 4, {"dtype": "fp8", "micro_batch": 2}),
    "experts": (MOE, 2, {"ep": 8, "micro_batch": 4}),
    "whole": ("meta-llama--Llama-3.2-3B", 28, {"batch": 16, "seq": 8192, "recompute": "selective"}),
    "latent": ("deepseek-ai--DeepSeek-V2-Lite", 3, {"ep": 8, "micro_batch": 4}),
}
USUAL = {"gpus": 8, "batch": 32, "seq": 4096, "tp": 1, "pp": 1, "dp": 8, "micro_batch": 1, "shard": "full"}


def compared(name, python, folder):
    source, layers, flags = CASES[name]
    values = json.loads(Path(os.environ["TORCHTWIN_DATA"], "model_configs", f"{source}.json").read_text())
    (config := folder / f"{name}.json").write_text(json.dumps(values | {"num_hidden_layers": layers}))
    (planned,) = torchtwin.plan(config, "dgx-h100", trainer="torchtitan", **USUAL | flags).layouts
    launcher, *words = shlex.split(planned.command.replace("$MASTER_ADDR", "localhost"))
    if not (twin := folder / f"{name}.twin").exists():
        torchtwin.capture([str(Path(python).with_name(launcher)), *words], twin, target="h100-sxm")
    return planned, torchtwin.estimate(twin, cluster="dgx-h100")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--python", help="of an environment that has torchtitan (default: build/programs)")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="for the twins, which are then used again"
    )
    args = parser.parse_args()
    python = os.path.abspath(args.python or installed(ROOT / "build/programs"))  # noqa: PTH100
    print("| Case | Captured, ms | Plan | Captured, GiB | Plan |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in args.names or CASES:
            try:
                planned, found = compared(name, python, folder)
            except torchtwin.TorchtwinError as error:
                print(f"| {name} | failed: {error} |", flush=True)
                continue
            print(
                f"| {name} | {found.step_ms:.1f} | {planned.step_ms / found.step_ms - 1:+.1%} | "
                f"{found.peak_memory_bytes / 2**30:.1f} | "
                f"{planned.peak_memory_bytes / found.peak_memory_bytes - 1:+.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
