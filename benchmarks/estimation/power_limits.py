"""Training under a power limit, against the epochs that Zeus (ml-energy/zeus) measured. No fit reads them.

TORCHTWIN_DATA=... python -m benchmarks.estimation.power_limits

An epoch's length in steps is not given, so times are compared as slowdowns from the highest limit. The models
are fake captures of ResNet-50 at 224 pixels and of BERT-base at 384 tokens, with the defaults of PyTorch 1.10
(TF32 where there is any, and attention spelled out). An epoch also loads data and validates, which they do not.
"""

import os
from functools import partial
from pathlib import Path
from statistics import mean

import torch

from benchmarks.estimation.fitting.tables import read_rows
from benchmarks.estimation.gpu.workloads import ADAM, RESNET, Workload, images, text
from torchtwin.estimator import for_cuda, price
from torchtwin.estimator.power import settle
from torchtwin.hardware.gpus import catalog
from torchtwin.recorder.fake.in_process import record_rank

BOARDS = {"A40": "a40", "V100": "v100-pcie-32gb", "P100": "p100"}
BERT = text("BertForSequenceClassification", 32, 384, "classes", attn_implementation="eager")
JOBS = {
    ("resnet50", "imagenet", "128"): Workload(images(RESNET, 128), "tf32", torch.optim.Adadelta),
    ("bert_base_uncased", "squad", "32"): Workload(BERT, "tf32", ADAM),
}


def sweeps(data):
    """Each job on each GPU, with its limits from the highest down, and its time and power at each."""
    rows = list(read_rows(data / "gpu" / "power_limit_sweep.csv"))
    for job, workload in JOBS.items():
        twin = record_rank(partial(workload.prepare, "cuda"), skip=1)
        own = [row for row in rows if (row["network"], row["dataset"], row["batch_size"]) == job]
        for name, board in BOARDS.items():
            keys = ("power_limit_w", "time_per_epoch_s", "power_w")
            if points := [[float(row[key]) for key in keys] for row in own if row["gpu"] == name]:
                yield job[0], twin, catalog.gpu(board), sorted(points, reverse=True)


def main():
    print(
        "| Model | GPU | Limit, W | Slowdown | Estimated | Power, W | Estimated |\n|---|---|--:|--:|--:|--:|--:|"
    )
    time_errors, power_errors = [], []
    for model, twin, gpu, points in sweeps(Path(os.environ["TORCHTWIN_DATA"])):
        step = price(for_cuda(twin, twin.rank().typical_step), gpu)
        fastest_us = settle(step, None, points[0][0]).step_us
        for limit_w, seconds, power_w in points:
            outcome = settle(step, None, limit_w)
            real, ours = seconds / points[0][1], outcome.step_us / fastest_us
            time_errors += [abs(ours / real - 1)] * (limit_w < points[0][0])
            power_errors.append(abs(outcome.power_w / power_w - 1))
            figures = f"{real:.2f} | {ours:.2f} | {power_w:.0f} | {outcome.power_w:.0f}"
            print(f"| {model} | {gpu.name} | {limit_w:.0f} | {figures} |")
    print(
        f"\n{len(power_errors)} runs: slowdown off by {mean(time_errors):.1%}, power by {mean(power_errors):.1%}"
    )


if __name__ == "__main__":
    main()
