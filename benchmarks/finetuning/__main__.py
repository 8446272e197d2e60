"""Time and memory of stock Hugging Face fine-tuning on A100s, estimated from fake captures.

TORCHTWIN_DATA=... python -m benchmarks.finetuning [--keep FOLDER] [--match TEXT]

No constant is fitted to these runs. It installs the releases that they ran on into the folder, and takes about half
an hour to capture them.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

from benchmarks.finetuning import runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the twins there, and use them again"
    )
    parser.add_argument("--match", default="", help="only the runs with this in their name")
    options, errors, verdicts = parser.parse_args(), defaultdict(list), []
    print("| Run | Time | Peak allocated | nvidia-smi | Ran | Fits |\n|---|--:|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for row in runs.rows(Path(os.environ["TORCHTWIN_DATA"])):
            if options.match not in runs.name_of(row):
                continue
            result, ran = runs.estimated(row, folder), row["status"] == "ok"
            found = _errors(row, result) if ran else {}
            for name, error in found.items():
                errors[name].append(abs(error))
            verdicts.append(result.fits is ran)
            cells = [f"{error:+.1%}" for error in found.values()] or [""] * 3
            print(f"| {runs.name_of(row)} | {' | '.join(cells)} | {ran} | {result.fits} |", flush=True)
    for name, own in errors.items():
        print(
            f"{name}: {mean(own):.1%} mean absolute error and {max(own):.1%} at worst, over {len(own)} runs"
        )
    print(f"fits: right for {sum(verdicts)} of {len(verdicts)}")


def _errors(row, result):
    return {
        "time": result.step_ms / 1000 / float(row["step_s_derived"]) - 1,
        "peak allocated": result.peak_memory_bytes / 2**30 / float(row["peak_allocated_gib"]) - 1,
        "nvidia-smi": runs.used_bytes(result) / 2**20 / float(row["nvidia_smi_mib"]) - 1,
    }


if __name__ == "__main__":
    main()
