"""Verify each script in scripts/, and print the table for the docs.

python -m benchmarks.fidelity [--seconds S] [--threads-check] [NAME...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from torchtwin.api.capture import capture
from torchtwin.api.verify import verify

SCRIPTS = Path(__file__).with_name("scripts")
HOST_BOUND = "host_bound"


def run(script: Path, seconds: float, threads: int | None):
    command = [sys.executable, str(script)]
    with tempfile.TemporaryDirectory() as folder:
        twin = Path(folder, "job.twin")
        capture(command, twin)
        return verify(command, twin=twin, seconds=seconds, threads=threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in SCRIPTS.glob("*.py")))
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--threads", type=int, help="capture on one thread, and run both sides on this many")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}

    print(
        "| Script | Operators replayed | Original | Error | Noise | Error with `--no-host` | Memory error |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    errors = []
    for name in options.names:
        result = run(SCRIPTS / f"{name}.py", options.seconds, options.threads)
        print(
            f"| {name} | {result.ops_replayed:,} of {result.ops_total:,} | {result.original_ms:.1f} ms "
            f"| {result.error_percent:+.1f}% | {result.noise_percent:.1f}% "
            f"| {result.no_host_error_percent:+.1f}% | {result.memory_error_percent:+.1f}% |",
            result.original.page_faults,
            result.replay.page_faults,
            result.host_ms,
            result.warnings,
            flush=True,
        )
        errors += [abs(result.error_percent)] * (name != HOST_BOUND)
    if errors:
        print(
            f"\nLeaving out {HOST_BOUND}: {median(errors):.1f}% at the median, {max(errors):.1f}% at worst."
        )


if __name__ == "__main__":
    main()
