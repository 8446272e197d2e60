"""Whether `plan` says that a layout fits, against nanotron's runs that ran and that ran out of memory.

TORCHTWIN_DATA=... python -m benchmarks.cluster.fits [--sample N]

Runs with more stages than layers are left out, since `plan` refuses them.
"""

import argparse
import os
import random
from pathlib import Path

from benchmarks.cluster.predictions import predicted
from benchmarks.cluster.runs import nanotron_rows, nanotron_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, metavar="N")
    rows = [row for row in nanotron_rows(Path(os.environ["TORCHTWIN_DATA"])) if row["status"] != "other"]
    rows = [row for row in rows if int(row["pp"]) <= int(row["layers"])]
    runs = list(map(nanotron_run, random.Random(0).sample(rows, parser.parse_args().sample or len(rows))))
    verdicts = [(bool(run.measured_ms), each.fits) for run, each in zip(runs, predicted(runs), strict=True)]
    print(f"{sum(ran == fits for ran, fits in verdicts) / len(runs):.1%} of {len(runs)} verdicts are right")
    print(f"  {verdicts.count((False, True))} are said to fit and ran out of memory")
    print(f"  {verdicts.count((True, False))} are said not to fit and ran")


if __name__ == "__main__":
    main()
