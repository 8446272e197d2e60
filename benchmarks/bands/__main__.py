"""The error band of each kind of job, and how often it holds a measurement that it was not taken from.

TORCHTWIN_DATA=... python -m benchmarks.bands [--keep FOLDER] [--write] [--clusters]

A band is the narrowest range around the estimate that holds 80% of a new family's cases. Each source counts
alike. To score a case, every band is taken again without that case's family of models. The last column leaves
out its whole source instead, which is nearer to a job from a new lab. It needs timm and torchao, and takes an hour.
"""

import argparse
import os
import pickle
import tempfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.bands import cases
from benchmarks.estimation.fitting.corpus import Corpus
from benchmarks.estimation.fitting.validation import Validation
from torchtwin.estimator.bands import BANDS_PATH, Factors
from torchtwin.hardware.gpus import catalog

COVERAGE = 0.8
_LEVELS = np.linspace(0.7, 1, 31)
_FULL_SOURCE = 5
"""A source with fewer families counts for less."""
_OF_CLUSTERS = ("plans", "finetuning", "titan")


def collect(data, folder, only=None):
    validation = cache(lambda: Validation(data, Corpus.read(data), catalog.shipped()))
    sources = {
        "energaizer": lambda: cases.energaizer(validation()),
        "kernels": lambda: cases.kernel_power(validation()),
        "zeus": lambda: cases.zeus(data),
        "neusight": lambda: cases.neusight_runs(data),
        "timm": lambda: cases.timm_runs(data, folder),
        "traces": lambda: cases.host_paces(data),
        "plans": lambda: cases.plans(data),
        "finetuning": lambda: cases.finetuning_runs(data, folder / "finetuning"),
        "titan": lambda: cases.titan_runs(data, folder / "titan"),
    }
    found = []
    for name in only or sources:
        if not (path := folder / f"{name}.cases").exists():
            path.write_bytes(pickle.dumps(list(sources[name]())))
        found += pickle.loads(path.read_bytes())
    return [*found, *cases.scaled(found)]


def weights_of(own):
    sizes = Counter((case.source, case.group) for case in own)
    families = Counter(source for source, _ in sizes)
    return np.array(
        [1 / sizes[case.source, case.group] / max(families[case.source], _FULL_SOURCE) for case in own]
    )


def ranges_of(logs, weights):
    """For each of the levels, the narrowest range that holds that much of the weight, and holds 0."""
    order = np.argsort(logs)
    logs, held = logs[order], np.append(0, np.cumsum(weights[order])) / weights.sum()
    lasts = np.searchsorted(held, held[:-1] + _LEVELS[:, None] - 1e-9) - 1
    lows, highs = np.minimum(logs, 0), np.maximum(np.append(logs, np.inf)[lasts], 0)
    firsts = (highs - lows).argmin(axis=1)
    return lows[firsts], highs[np.arange(len(_LEVELS)), firsts]


@cache
def band_of(own):
    """A range holds less of a new family than of those that it was taken from, so its level is raised to suit."""
    logs, weights = np.log([case.ratio for case in own]), weights_of(own)
    groups, held = np.array([case.group for case in own]), np.zeros(len(_LEVELS))
    for left in (groups == group for group in set(groups) if (groups != group).any()):
        lows, highs = ranges_of(logs[~left], weights[~left])
        held += ((lows[:, None] <= logs[left]) & (logs[left] <= highs[:, None])) @ weights[left]
    level = np.abs(held / weights.sum() - COVERAGE).argmin()
    return Factors(*(round(float(np.exp(ends[level])), 2) for ends in ranges_of(logs, weights)))


def table_of(found):
    kinds = defaultdict(list)
    for case in found:
        kinds[case.kind].append(case)
    return {kind: band_of(tuple(own)) for kind, own in sorted(kinds.items())}


def holds(case, table):
    if case.quantity == "memory":
        low, high = table[case.kind]
    else:
        low, high = (case.likeness.step if case.quantity == "time" else case.likeness.power)(table)
    return low <= case.ratio <= high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep twins and cases there, and use them again"
    )
    parser.add_argument("--write", action="store_true", help="replace the package's bands")
    parser.add_argument(
        "--clusters", action="store_true", help="only the kinds of clusters, plans and memory"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        found = collect(Path(os.environ["TORCHTWIN_DATA"]), folder, options.clusters and _OF_CLUSTERS)
    found = [case for case in found if not options.clusters or case.kind.startswith(("a cluster", "memory"))]
    table, shipped = table_of(found), msgspec.json.decode(BANDS_PATH.read_bytes(), type=dict[str, Factors])
    without = cache(lambda field, left: table_of([case for case in found if getattr(case, field) != left]))
    print("| Kind | Cases | Sources | Band | Holds, without the family | without the source |")
    print("|---|--:|---|--:|--:|--:|")
    for kind, (low, high) in table.items():
        own, shares = [case for case in found if case.kind == kind], []
        for field in ("group", "source"):
            tables = [without(field, getattr(case, field)) for case in own]
            held = [holds(case, shipped | table | each) for case, each in zip(own, tables, strict=True)]
            is_scored = all(kind in each for each in tables)
            shares.append(f"{np.average(held, weights=weights_of(own)):.0%}" if is_scored else "")
        sources = ", ".join(dict.fromkeys(case.source for case in own))
        print(
            f"| {kind} | {len(own):,} | {sources} | {low - 1:+.0%} to {high - 1:+.0%} | {' | '.join(shares)} |"
        )
    if options.write:
        rows = (
            f" {msgspec.json.encode(kind).decode()}: {list(band)}" for kind, band in (shipped | table).items()
        )
        BANDS_PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
