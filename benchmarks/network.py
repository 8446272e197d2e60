"""Errors of the network model on layouts that were left out of its fit.

    TORCHTWIN_DATA=... python -m benchmarks.network [logs] [tables] [--each]

An error is the mean of |predicted / measured - 1| in time.

logs: fitted on one H100 node of 8 GPUs and on 10 nodes of 1, with sizes from 32 MiB to 16 GiB. Send-receive on
10 x 8 runs at 61% of its rate on 10 x 1, which neither fitted log shows. The model has that factor as a constant,
read from those rows, so they are not counted. Without it they are 39% off.

tables: each layout of each system is predicted from that system's other layouts, and each doubling of the size
counts once.
"""

import argparse
import csv
import gzip
import os
import statistics
import sys
from collections import defaultdict
from itertools import chain
from pathlib import Path

from torchtwin.calibration.nccl_logs import read_log
from torchtwin.calibration.network_fit import fit_links
from torchtwin.calibration.samples import Sample
from torchtwin.hardware.clusters import Layout, parse_operation
from torchtwin.hardware.network import Network

FITTED_LOGS = ("h100_1x8.log", "h100_10x1.log")
LEFT_OUT_LOGS = ("h100_1x4.log", "h100_10x8.log", "h100_2x1_small.log", "h100_2x8.log")
# In these, GPUs are joined by PCIe, in pairs or in a mesh, so the bandwidth changes with the number of ranks.
UNEVEN = ("l40s", "rtx_pro", "v100", "pairwise")
LARGE_BYTES = 4 * 2**20


def errors(cluster, samples):
    """Percent, for each sample."""
    network = Network(cluster)
    return [
        100 * abs(network.transfer(s.operation, s.nbytes, s.layout).steady_s / s.seconds - 1) for s in samples
    ]


def logs(folder):
    fitted = [sample for name in FITTED_LOGS for sample in read_log(folder / "nccl_tests" / name).samples]
    cluster = fit_links(fitted, "nccl")
    print(f"Fitted on {' and '.join(FITTED_LOGS)}; mean error of the others")
    every = {}
    for name in LEFT_OUT_LOGS:
        by_operation = defaultdict(list)
        for sample in read_log(folder / "nccl_tests" / name).samples:
            by_operation[sample.operation].append(sample)
        missed = {operation: errors(cluster, samples) for operation, samples in by_operation.items()}
        every[name] = missed
        cells = "  ".join(f"{operation} {statistics.mean(e):.1f}%" for operation, e in missed.items())
        print(f"  {name:20} {statistics.mean(chain(*missed.values())):5.1f}%   {cells}")
    # One constant of the model was read from these rows, so they are not left out.
    del every["h100_10x8.log"]["send_recv"]
    both = [error for name in LEFT_OUT_LOGS[:2] for missed in every[name].values() for error in missed]
    print(f"  1x4 and 10x8, without 10x8's send_recv: {statistics.mean(both):.1f}% (target: 10%)")


def table_samples(folder):
    """The samples of each system in the three tables."""

    def rows(name):
        with gzip.open(folder / f"collectives_{name}.csv.gz", "rt") as stream:
            yield from csv.DictReader(stream)

    times = defaultdict(lambda: defaultdict(list))
    for row in rows("aiconfigurator"):
        nbytes = int(row["message_size_elems"]) * (2 if row["dtype"] == "half" else 1)
        key = (row["op"], int(row["ranks"]), int(row["ranks"]), nbytes)
        times["aiconfigurator", f"{row['system']} {row['version']}"][key].append(float(row["time_ms"]) / 1e3)
    for row in rows("vidur"):
        key = (row["op"], int(row["ranks"]), int(row["devices_per_node"]), int(row["size"]))
        times["vidur", row["system"]][key].append(float(row["median_ms"]) / 1e3)
    for row in rows("vtrain"):
        key = (row["op"], int(row["ranks"]), int(row["ranks"]), int(row["size_bytes"]))
        times["vtrain", row["gpu"]][key].append(float(row["time_ns"]) / 1e9)
    return {
        system: [
            Sample(parse_operation(op), Layout.packed(ranks, per_node), nbytes, statistics.median(seconds))
            for (op, ranks, per_node, nbytes), seconds in measured.items()
        ]
        for system, measured in times.items()
    }


def by_octave(samples, missed):
    """The mean error, with each doubling of the size counting once."""
    octaves = defaultdict(list)
    for sample, error in zip(samples, missed, strict=True):
        octaves[sample.operation, sample.nbytes.bit_length()].append(error)
    return statistics.mean(map(statistics.mean, octaves.values()))


def tables(folder, each):
    print("Each layout of each system, predicted from its other layouts (target: 15%)")
    summary = defaultdict(list)
    for (table, system), samples in table_samples(folder).items():
        cells = []
        for layout in sorted({sample.layout for sample in samples}):
            fitted = [sample for sample in samples if sample.layout != layout]
            known = {sample.operation for sample in fitted if sample.layout.side == layout.side}
            left_out = [sample for sample in samples if sample.layout == layout and sample.operation in known]
            if not left_out:
                continue
            cluster = fit_links(fitted, "nccl")
            error = by_octave(left_out, errors(cluster, left_out))
            large = [sample for sample in left_out if sample.nbytes >= LARGE_BYTES]
            kind = "uneven links" if any(word in system for word in UNEVEN) else "NVSwitch"
            summary[table, kind if layout.nodes == 1 else "across nodes"].append(
                (error, by_octave(large, errors(cluster, large)))
            )
            cells.append(f"{layout.nodes}x{layout.most} {error:.1f}%")
        if each and cells:
            print(f"    {table:15}{system:36}{'  '.join(cells)}")
    summary["all", "NVSwitch"] = [
        e for (_, kind), found in summary.items() if kind == "NVSwitch" for e in found
    ]
    summary["all", "all"] = [e for (table, _), found in summary.items() if table != "all" for e in found]
    for (table, kind), pairs in summary.items():
        found, large = zip(*pairs, strict=True)
        print(
            f"  {table:15}{kind:14}{len(found):3} layouts  mean {statistics.mean(found):5.1f}%  "
            f"median {statistics.median(found):5.1f}%  worst {max(found):5.1f}%  "
            f"mean from 4 MiB {statistics.mean(large):5.1f}%"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="logs|tables")
    parser.add_argument("--each", action="store_true", help="show every system")
    options = parser.parse_args()
    if "TORCHTWIN_DATA" not in os.environ:
        sys.exit("Set TORCHTWIN_DATA to the folder of public traces and measurements.")
    folder = Path(os.environ["TORCHTWIN_DATA"]) / "cluster"
    if "logs" in (options.parts or ["logs"]):
        logs(folder)
    if "tables" in (options.parts or ["tables"]):
        tables(folder, options.each)


if __name__ == "__main__":
    main()
