"""The error of weight-only GEMMs against TensorRT-LLM's on an A100. None of them is in the fit."""

import csv
import gzip
import os
from pathlib import Path

import numpy as np

from torchtwin.estimator.kernels.prices import Prices
from torchtwin.hardware.gpus import catalog
from torchtwin.ops import Call, Cuda, kernels_of, tensor_spec

WEIGHTS_IN_A_BYTE = {"int4_wo": 2, "int8_wo": 1}


def call_for(row):
    m, n, k = (int(row[name]) for name in "mnk")
    weight = tensor_spec("int8", (n, k // WEIGHTS_IN_A_BYTE[row["gemm_dtype"]]), device="cuda")
    source, result = (tensor_spec("float16", (m, width), device="cuda") for width in (k, n))
    return Call("mslk::bf16i4bf16_rowwise", "", (source, weight), (result,))


def main():
    gpu = catalog.gpu("a100-sxm4-80gb")
    with gzip.open(Path(os.environ["TORCHTWIN_DATA"], "serving/kernels/gemm_quantized.csv.gz"), "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["gemm_dtype"] in WEIGHTS_IN_A_BYTE]
    kernels = [kernels_of(call_for(row), Cuda(gpu.spec.flops_per_cycle)) for row in rows]
    estimated_us = Prices.of(kernels, gpu).at(gpu.spec.clock_mhz).time_us[: len(rows)]
    errors = 100 * (estimated_us / [1000 * float(row["latency_ms"]) for row in rows] - 1)
    is_large = np.array([int(row["n"]) * int(row["k"]) >= 4096**2 for row in rows])
    for name, own in (("at least 4,096² weights", errors[is_large]), ("fewer", errors[~is_large])):
        print(f"{name}: {len(own)} GEMMs, median {np.median(own):+.0f}%, absolute {np.median(abs(own)):.0f}%")


if __name__ == "__main__":
    main()
