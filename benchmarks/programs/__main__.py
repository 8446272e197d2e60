"""Install pinned releases of the programs that people run, capture each with no GPU, and check its FLOPs.

python -m benchmarks.programs [--python PYTHON] [--keep FOLDER] [NAME...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import torchtwin
from benchmarks.programs.cases import CASES

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
ROOT = Path(__file__).parents[2]
TOLERANCE = 0.03


def installed(folder):
    """The Python of an environment that has the pinned releases and this torchtwin. It takes about 8 GB."""
    python, stamp = folder / "bin/python", folder / REQUIREMENTS.name
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        venv.create(folder, with_pip=True)
        for what in (["-r", REQUIREMENTS, "-e", ROOT], ["--no-deps", "torchtitan==0.3.0"]):
            subprocess.run([python, "-m", "pip", "install", "-q", *what], check=True)
        stamp.write_text(REQUIREMENTS.read_text())
    return python


def row(name, python, folder):
    """Its line in the table, and whether it passed."""
    case, began, twin = CASES[name], time.monotonic(), folder / f"{name}.twin"
    try:
        found = case.capture(twin, python).to_dict()
        estimate = torchtwin.estimate(twin, cluster="dgx-h100")
    except (torchtwin.TorchtwinError, RuntimeError) as error:
        return f"| {name} | failed: {error} |", False
    error = (found["flops"] or 0) / case.flops - 1
    cells = (
        name,
        found["ranks"],
        f"{case.flops:.3e}",
        f"{error:+.2%}",
        f"{estimate.step_ms:.1f}",
        f"{time.monotonic() - began:.0f}",
    )
    return f"| {' | '.join(map(str, cells))} |", abs(error) <= TOLERANCE and found["ranks"] == case.ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument(
        "--python", help="of an environment that has the programs (default: build/programs, made here)"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the twins")
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no program named {min(unknown)}. Choose from {', '.join(CASES)}.")
    python = os.path.abspath(args.python or installed(ROOT / "build/programs"))  # noqa: PTH100
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        rows = [row(name, python, folder) for name in args.names or CASES]
    print(
        "\n| Program | Ranks | FLOPs by hand | Error | Step on H100s, ms | Capture, s |\n|---|--:|--:|--:|--:|--:|"
    )
    print(*(line for line, _ in rows), sep="\n")
    sys.exit(not all(passed for _, passed in rows))


if __name__ == "__main__":
    main()
