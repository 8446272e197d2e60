"""What `plan` says that the allocator reserves, and whether a layout fits, against Megatron's and nanotron's runs.

TORCHTWIN_DATA=... python -m benchmarks.reserved [--sample N]
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.cluster.runs import llama_of, nanotron, simumax, training_rows
from torchtwin.estimator import Machine, gpu_of
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.planning.pricing import Pricer
from torchtwin.strategies.config import read_config
from torchtwin.strategies.layout import Layout


def memory_of(config, cluster, flags):
    """The peak of the tensors, what is reserved, and whether it fits. The step is not timed."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        model, described = read_config(path), load_cluster(cluster)
    layout = Layout(**{name: value for name, value in flags.items() if name != "gpus"})
    peak, memory = Pricer(model, Machine(described, gpu_of(described, None))).memory(layout)
    return peak, peak + memory.allocator_slack_bytes, memory.headroom_bytes >= 0


def out_of_memory(data):
    """nanotron's small runs with no pipeline. The table leaves out what its sweep's script sets."""
    for row in training_rows(data, "nanotron_h100"):
        is_small = row["pp"] == "1" and int(row["tp"]) <= 8 and int(row["gpus"]) <= 32
        if row["status"] == "oom" and is_small and row["ffn"] and not row["note"]:
            config, flags = llama_of(row | {"kv_heads": row["heads"], "tied": str(int(row["ffn"]) < 10_000)})
            yield config, "aws-p5", flags | {"shard": "optimizer" if row["zero_stage"] == "1" else "none"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=20, help="how many runs of each set")
    size, data = parser.parse_args().sample, Path(os.environ["TORCHTWIN_DATA"])

    def some(runs):
        return random.Random(0).sample(runs := list(runs), min(len(runs), size))

    for read in (simumax, nanotron):
        runs = some({run.reserved_gib: run for run in read(data)}.values())
        found = [memory_of(run.config, run.cluster, run.flags) for run in runs]
        for name, column in (("tensors", 0), ("reserved", 1)):
            errors = [
                each[column] / 2**30 / run.reserved_gib - 1 for each, run in zip(found, runs, strict=True)
            ]
            print(
                f"{read.__name__}, {name} against reserved: {mean(map(abs, errors)):.1%} mean absolute error, "
                f"from {min(errors):+.1%} to {max(errors):+.1%}"
            )
        print(f"{read.__name__}: {sum(fits for *_, fits in found)} of {len(runs)} that ran fit", flush=True)
    verdicts = [memory_of(*each)[2] for each in some(out_of_memory(data))]
    print(f"nanotron: {sum(verdicts)} of {len(verdicts)} that ran out of memory fit")


if __name__ == "__main__":
    main()
