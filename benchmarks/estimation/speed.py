"""How long an estimate of 1,000 operators takes in process, reading the file included.

python -m benchmarks.estimation.speed
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from torchtwin.api.estimate import estimate


def layer(tokens):
    def product(batch, m, n, k):
        return [{"batch": batch, "dimM": m, "dimN": n, "dimK": k, "precM": "bf16"}, ["gemm"]]

    def pointwise(op, width):
        return [{"dim": tokens * width, "op": op, "prec": "bf16"}, ["elementwise"]]

    return [
        [{"batch": tokens, "dim": 1024, "prec": "bf16"}, ["layernorm"]],
        product(1, tokens, 3072, 1024),
        product(16, tokens, tokens, 64),
        [{"batch": 16 * tokens, "dim": tokens, "prec": "bf16"}, ["softmax"]],
        product(16, tokens, 64, tokens),
        product(1, tokens, 1024, 1024),
        product(1, tokens, 4096, 1024),
        pointwise("gelu", 4096),
        product(1, tokens, 1024, 4096),
        pointwise("pointwise_add", 1024),
    ]


def main() -> None:
    workloads = {"100 like layers": [2048] * 100, "1,000 different operators": range(1024, 1824, 8)}
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in workloads.items():
            path = Path(folder, "ops.json")
            path.write_text(json.dumps([entry for tokens in sizes for entry in layer(tokens)]))
            samples = []
            for _ in range(11):
                started = time.perf_counter()
                estimate(path, "a100-pcie-40gb")
                samples.append(time.perf_counter() - started)
            print(f"{name}: {median(samples) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
