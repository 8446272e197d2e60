"""The time and memory that capturing and estimating a compiled Llama 3 8B under FSDP2 on 64 GPUs take.

The script builds the model on the CPU. Memory is that of all the processes, sampled four times a second.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SCRIPT = Path(__file__).parent / "scripts/llama_fsdp.py"


def run(*arguments):
    """Seconds, and the most memory that the command's processes held together."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "torchtwin", *arguments]
    with psutil.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                # Proportional sizes, since a loader's workers share most of their pages.
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, peak


def main():
    with tempfile.TemporaryDirectory() as folder:
        twin = Path(folder, "llama.twin")
        stages = {
            "capture": run(
                "capture", "-o", twin, "--fake", "--world-size", "64", "--", sys.executable, SCRIPT
            ),
            "estimate": run("estimate", twin, "--cluster", "dgx-h100"),
        }
    stages["both"] = sum(each[0] for each in stages.values()), max(each[1] for each in stages.values())
    print("| Llama 3 8B, compiled, FSDP2, 64 GPUs | Seconds | Memory, GB |\n|---|--:|--:|")
    for name, (seconds, peak) in stages.items():
        print(f"| {name} | {seconds:.1f} | {peak / 1e9:.2f} |")
