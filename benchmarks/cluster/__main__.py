"""Measured training steps against what `plan` predicts for them.

TORCHTWIN_DATA=... python -m benchmarks.cluster [SET...] [--sample N] [--rows]

Each step goes through `plan` with its model, layout and flags. The vTrain tables say only "A100", and are priced
on dgx-a100, held to 800 Gbit/s a node. vTrain's published errors are for its whole sets, of which these are parts.
llm-foundry's error grows with the sequence length, which points to slower attention kernels than those priced.
torchtitan's 8B runs recompute some products, for which `plan` has no flag, and two of them are not compiled. Its
H100s are unusual (500 W, HBM2e), and are described by a target file.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.cluster.runs import SETS, write_clusters
from torchtwin.api.plan import plan

TARGETS = {
    "single": "target 8%; vTrain 8.37%",
    "multi": "target 10%; vTrain 14.73%",
    "korthikanti": "target 8% for each; Calculon 3.65%",
}
DEGREES = ("tp", "pp", "dp", "micro_batch")
ROWS_ALWAYS_SHOWN = 8


def planned(run, folder, cluster=None):
    (folder / "config.json").write_text(json.dumps(run.config))
    own = folder / ("own.toml" if "\n" in run.cluster else f"{run.cluster}.toml")
    if "\n" in run.cluster:
        own.write_text(run.cluster)
    return plan(folder / "config.json", cluster or (own if own.exists() else run.cluster), **run.flags)


def predict_ms(run, folder, cluster=None):
    return planned(run, folder, cluster).layouts[0].step_ms


def job_of(run):
    """Runs of one job differ only in their layout."""
    return json.dumps([run.config, run.cluster, run.flags["gpus"], run.flags["batch"]])


def sampled(runs, size, seed):
    """Whole jobs where that leaves several of them, so that first choices can still be judged."""
    jobs, whole = defaultdict(list), len(set(map(job_of, runs))) > 10
    for number, run in enumerate(runs):
        jobs[job_of(run) if whole else number].append(run)
    chosen = []
    for job in random.Random(seed).sample(list(jobs.values()), len(jobs)):
        chosen += job if len(chosen) < size else []
    return chosen


def summary(errors):
    absolute = [abs(error) for error in errors]
    return (
        f"{len(errors):4} runs  mean {statistics.mean(absolute):5.1f}%  median {statistics.median(absolute):5.1f}%  "
        f"worst {max(absolute):5.1f}%  bias {statistics.mean(errors):+5.1f}%"
    )


def report(name, everything, runs, predicted, rows):
    errors = [100 * (ms / run.measured_ms - 1) for run, ms in zip(runs, predicted, strict=True)]
    print(f"{name}: {len(runs)} of {len(everything)} runs ({TARGETS.get(name, 'no target')})")
    print(f"  {'all':14}{summary(errors)}")
    if rows or len(runs) <= ROWS_ALWAYS_SHOWN:
        for run, ms, error in zip(runs, predicted, errors, strict=True):
            layout = " ".join(f"{flag}={run.flags[flag]}" for flag in (*DEGREES, "batch", "seq"))
            print(f"  {run.model:30} {layout:58} {run.measured_ms:9.1f} ms {ms:9.1f} ms {error:+6.1f}%")
    parts, jobs = defaultdict(list), defaultdict(list)
    for run, ms, error in zip(runs, predicted, errors, strict=True):
        jobs[job_of(run)].append((ms, run.measured_ms))
        for part in (run.model, *(f"{flag}={run.flags[flag]:2}" for flag in ("tp", "pp"))):
            parts[part].append(error)
    for part in sorted(parts) if len(runs) > ROWS_ALWAYS_SHOWN else ():
        if len(parts[part]) < len(runs):
            print(f"  {part:14}{summary(parts[part])}")
    regrets = [
        100 * (min(job)[1] / min(measured for _, measured in job) - 1) for job in jobs.values() if job[1:]
    ]
    if regrets:
        close = sum(regret <= 5 for regret in regrets)
        print(
            f"  first choice within 5% of the fastest in {close} of {len(regrets)} jobs; "
            f"mean {statistics.mean(regrets):.1f}% slower, worst {max(regrets):.1f}%"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)} (default: all)")
    parser.add_argument("--sample", type=int, metavar="N", help="about this many runs of each set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", help="a cluster file in place of each set's own")
    parser.add_argument("--rows", action="store_true", help="print every run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_clusters(Path(folder))
        for name in options.sets or SETS:
            everything = list(SETS[name](Path(os.environ["TORCHTWIN_DATA"])))
            runs = sampled(everything, options.sample, options.seed) if options.sample else everything
            predicted = [predict_ms(run, Path(folder), options.cluster) for run in runs]
            report(name, everything, runs, predicted, options.rows)


if __name__ == "__main__":
    main()
