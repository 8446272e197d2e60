"""Measured training steps against what `plan` predicts for them.

TORCHTWIN_DATA=... python -m benchmarks.cluster [SET...] [--rows]

Each step goes through `plan` with its model, layout and flags. The vTrain tables say only "A100", and are priced
on dgx-a100, held to 800 Gbit/s a node. llm-foundry's error grows with the sequence length, since its attention
kernel is older than those priced.

- Megatron-Bridge's runs are those of pre-training without FSDP whose model's shape is given. nanotron's leave out
  its pipelines from before a fix that its source does not describe. Each is given the bandwidth that its job
  measured.
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from itertools import combinations, pairwise
from pathlib import Path

from benchmarks.cluster.predictions import errors_of, predicted, summary
from benchmarks.cluster.runs import SETS

DEGREES = ("gpus", "tp", "pp", "dp", "micro_batch", "batch", "seq")
LEADS = (0, 2, 5, 10, 15, 25, 50)


def job_of(run):
    """Runs of one job differ only in their layout."""
    same = [run.flags.get(flag) for flag in ("gpus", "batch", "seq", "dtype")]
    return json.dumps([run.config, "\n" in run.cluster or run.cluster, same])


def report(name, runs, layouts, rows):
    errors = errors_of(runs, layouts)
    print(f"{name}\n  {'time':22}{summary(errors)}")
    for column, field in (("allocated_gib", "peak_memory_bytes"), ("reserved_gib", "reserved_memory_bytes")):
        pairs = [
            (getattr(each, field), getattr(run, column)) for run, each in zip(runs, layouts, strict=True)
        ]
        if memory := [100 * (ours / 2**30 / theirs - 1) for ours, theirs in pairs if theirs]:
            print(f"  {column.removesuffix('_gib'):22}{summary(memory)}")
    models = defaultdict(list)
    for run, each, error in zip(runs, layouts, errors, strict=True):
        models[run.model].append(error)
        if rows:
            layout = " ".join(f"{flag}={run.flags[flag]}" for flag in DEGREES)
            print(
                f"    {run.model:22} {layout:68} {run.measured_ms:9.1f} ms {each.step_ms:9.1f} ms {error:+6.1f}%"
            )
    for model in sorted(models):
        print(f"    {model:20}{summary(models[model])}")


def jobs_of(runs, layouts):
    """For each job with several layouts, their predicted and measured times."""
    jobs = defaultdict(list)
    for run, each in zip(runs, layouts, strict=True):
        jobs[job_of(run)].append((each.step_ms, run.measured_ms))
    return [sorted(job) for job in jobs.values() if job[1:]]


def report_choices(jobs):
    losses = [100 * (job[0][1] / min(measured for _, measured in job) - 1) for job in jobs]
    print(
        f"  first choice within 5% of the fastest in {sum(loss <= 5 for loss in losses)} of {len(jobs)} jobs; "
        f"median {statistics.median(losses):.1f}% slower, worst {max(losses):.1f}%"
    )
    pairs = [(100 * (b[0] / a[0] - 1), a[1] <= b[1]) for job in jobs for a, b in combinations(job, 2)]
    bins = {
        (low, high): [right for lead, right in pairs if low <= lead < high] for low, high in pairwise(LEADS)
    }
    shares = (
        f"{low}-{high}%: {statistics.mean(own):.0%} of {len(own)}" for (low, high), own in bins.items() if own
    )
    print(f"  pairs in the measured order, by the predicted lead: {', '.join(shares)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)} (default: all)")
    parser.add_argument("--rows", action="store_true", help="print every run")
    options = parser.parse_args()
    for name in options.sets or SETS:
        runs = list(SETS[name](Path(os.environ["TORCHTWIN_DATA"])))
        report(name, runs, layouts := predicted(runs), options.rows)
        if jobs := jobs_of(runs, layouts):
            report_choices(jobs)


if __name__ == "__main__":
    main()
