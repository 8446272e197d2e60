"""Time and reserved memory of torchtitan's published runs, estimated from fake captures.

TORCHTWIN_DATA=... python -m benchmarks.titan [--keep FOLDER] [--match TEXT]

The runs are of several years of torchtitan, so train.py stands for it, with the defaults that it had at each run's
date. No constant is fitted to them. Left out are runs whose source contradicts itself or omits a setting, and those
with pipelines, context parallelism, asynchronous tensor parallelism or MX formats. It needs torchao.
"""

import argparse
import csv
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

import torchtwin
from torchtwin.hardware.cluster_files import PRESETS

# The GPU that the script sees, the cluster, and the power limit.
MACHINES = {
    "H100 96GB HBM2e 500W": ("h100-sxm", "h100-500w.toml", 500),
    "H100": ("h100-sxm", "h100-500w.toml", 500),  # torchao's team ran on the same cluster
    "H200": ("h200", "dgx-h200", None),
    "A100 80GB": ("a100-sxm4-80gb", "dgx-a100", None),
    "MI300X": ("mi300x", "amd-mi300x", None),
}
SIZES = "layers hidden ffn heads kv_heads head_dim vocab seq_len local_batch dp tp"


def rows(data):
    with (data / "training/torchtitan_torchao.csv").open() as file:
        for row in csv.DictReader(file):
            is_plain = row["pp"] == row["cp"] == "1" and row["async_tp"] != "True" and not row["note"]
            if is_plain and row["gpu"] in MACHINES:
                yield row


def settings_of(row):
    is_from_2024, is_before_spring = "2024" in row["software"], re.search(r"2024|2\.7\.0", row["software"])
    return {name: int(row[name]) for name in SIZES.split()} | {
        "precision": {"fp8": "tensorwise"}.get(row["precision"], row["precision"].removeprefix("fp8 ")),
        "recompute": row["recompute"],
        "compile": row["compile"] == "True",
        "fused_norm": "2024-12" not in row["software"],
        "fused_optimizer": not is_from_2024,
        "compiled_loss": not is_before_spring,
    }


def name_of(row):
    words = f"{row['gpus']} {row['gpu'].split()[0]}, {row['model']}, {row['local_batch']} × {row['seq_len']}"
    return f"{words}, {row['precision']}, {row['recompute']}" + ", compiled" * (row["compile"] == "True")


def estimated(row, folder):
    target, cluster, power_limit = MACHINES[row["gpu"]]
    twin = folder / (re.sub(r"\W+", "-", name_of(row)) + ".twin")
    if not twin.exists():
        command = [sys.executable, str(Path(__file__).with_name("train.py")), json.dumps(settings_of(row))]
        torchtwin.capture(command, twin, fake=True, target=target, world_size=int(row["gpus"]))
    if cluster.endswith(".toml"):
        (folder / "hbm2e.toml").write_text(
            'base = "h100-sxm"\nmemory = "95 GiB"\nmemory_bandwidth = "2.4 TB/s"\n'
        )
        (cluster := folder / cluster).write_text(
            (PRESETS / "dgx-h100.toml").read_text().replace("h100-sxm", "hbm2e.toml")
        )
    return torchtwin.estimate(twin, cluster=cluster, power_limit=power_limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the twins there, and use them again"
    )
    parser.add_argument("--match", default="", help="only the runs with this in their name")
    options, errors = parser.parse_args(), defaultdict(list)
    print("| Run | Time | Reserved | Ran | Fits |\n|---|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for row in rows(Path(os.environ["TORCHTWIN_DATA"])):
            if not re.search(options.match, name_of(row)):
                continue
            result, cells = estimated(row, folder), []
            for name, ours, theirs in (
                ("time", result.step_ms / 1000, row["step_s_derived"]),
                ("reserved", result.reserved_memory_bytes / 2**30, row["peak_reserved_gib"]),
            ):
                errors[name] += [ours / float(theirs) - 1] if theirs else []
                cells.append(f"{errors[name][-1]:+.1%}" if theirs else "")
            print(
                f"| {name_of(row)} | {' | '.join(cells)} | {row['status'] == 'ok'} | {result.fits} |",
                flush=True,
            )
    for name, own in errors.items():
        if own:
            size, worst = mean(map(abs, own)), max(own, key=abs)
            print(
                f"{name}: {size:.1%} mean absolute error, bias {mean(own):+.1%}, worst {worst:+.1%}, {len(own)} runs"
            )


if __name__ == "__main__":
    main()
