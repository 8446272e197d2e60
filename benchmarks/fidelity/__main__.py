"""Verify each script in scripts/, and print the table for the docs.

python -m benchmarks.fidelity [--seconds S] [--threads N] [--gpu] [--from-traces] [--steady] [--held-out | NAME...]

The scripts in HELD_OUT had no part in any choice of method or constant. With --steady, glibc keeps what it has,
so that neither side takes page faults.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torchtwin
from benchmarks.fidelity.gpu_jobs import JOBS

SCRIPTS = Path(__file__).with_name("scripts")
HOST_BOUND = ("host_bound", "neural_ode", "unrolled_cell")
HELD_OUT = ("diffusion_unet", "gan", "physics_informed", "point_cloud", "two_towers", "unrolled_cell")
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def run(name, options):
    script = [SCRIPTS.with_name("gpu_jobs.py"), name] if options.gpu else [SCRIPTS / f"{name}.py"]
    command = [sys.executable, *script]
    timing = {"seconds": options.seconds, "threads": options.threads, "runs": options.runs}
    if not options.from_traces:
        return torchtwin.verify(command, **timing)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, Path(__file__).with_name("trace.py"), folder, *script], check=True)
        return torchtwin.verify(command, twin=folder, skip=3, **timing)


def change(value, reference):
    return f"{value / reference - 1:+.1%}" if value and reference else "unknown"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu", action="store_true", help="run the jobs of gpu_jobs.py instead")
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--threads", type=int, help="capture on one thread, and run both sides on this many")
    parser.add_argument(
        "--from-traces", action="store_true", help="replay PyTorch's own traces, not a capture"
    )
    parser.add_argument("--runs", type=int, help="fresh runs of each script")
    parser.add_argument("--steady", action="store_true")
    parser.add_argument("--held-out", action="store_const", const=HELD_OUT, default=())
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error", "KINETO_LOG_LEVEL": "6"}
    os.environ |= STEADY if options.steady else {}

    print(
        "| Script | Operators replayed | Original | Error | Noise | Each run | Page faults | Memory error |"
        + " Kernel time | Power |" * options.gpu
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|" + "--:|--:|" * options.gpu)
    errors = []
    for name in (
        options.names
        or options.held_out
        or (JOBS if options.gpu else sorted(path.stem for path in SCRIPTS.glob("*.py")))
    ):
        result = run(name, options)
        original, replay = result.original, result.replay
        gpu = (
            f" {change(replay.kernel_ms, original.kernel_ms)} | {change(replay.power_w, original.power_w)} |"
        )
        print(
            f"| {name} | {result.ops_replayed:,} of {result.ops_total:,} | {result.original_ms:.1f} ms "
            f"| {result.error_percent:+.1f}% | {result.noise_percent:.1f}% "
            f"| {' '.join(f'{each:+.0f}' for each in result.run_errors_percent)} "
            f"| {original.page_faults:,} and {replay.page_faults:,} | {result.memory_error_percent:+.1f}% |"
            + gpu
            * options.gpu,
            flush=True,
        )
        errors += [abs(result.error_percent)] * (name not in HOST_BOUND)
    if errors:
        print(
            f"\nLeaving out those bound by the host: {median(errors):.1f}% at the median, {max(errors):.1f}% at worst."
        )


if __name__ == "__main__":
    main()
