"""The measured runs, each with what its source says of how it was run."""

import csv
from pathlib import Path
from typing import NamedTuple

TARGETS = {
    "h100_sxm": "h100-sxm",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
    "b300_sxm": "b300",
    "H100 80GB HBM3": "h100-sxm",
    "B200": "b200",
    "A100-SXM4-40GB": "a100-sxm4-40gb",
}
DTYPES = {"": "bfloat16", "bf16": "bfloat16", "fp4": "nvfp4"}
# ML.ENERGY gives no lengths of prompts. Its notes suggest the first; the others are assumed.
PROMPTS = {"lm-arena-chat": 500, "gpqa": 250, "sourcegraph-fim": 2000}
DISTINCT = {"lm-arena-chat": 1024, "gpqa": 198, "sourcegraph-fim": 1024}
"""A task's counts of requests are multiples of these, so its prompts are taken to repeat. vLLM caches them."""


class Run(NamedTuple):
    source: str
    model: str
    config: Path
    flags: dict
    """Of `torchtwin.serving`: those that every run has."""
    details: dict
    """Those that say how the source's own benchmark was set up."""
    measured: dict
    note: str = ""
    """Why its source doubts it."""


def read(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def configs(data):
    folder = data / "model_configs"
    return {row["model"]: folder / row["file"] for row in read(folder / "MODELS.csv") if row["file"]}


def layout(row, tp):
    ep = int(row["ep"] or 1)
    return {
        "target": TARGETS[row["gpu"]],
        "engine": row["engine"],
        "gpus": int(row["gpu_count"]),
        "tp": tp,
        "ep_size": ep,
        "concurrency": int(row["batch"]),
        "dtype": DTYPES.get(row["dtype"], row["dtype"]),
    }


def aiconfigurator(data):
    known = configs(data)
    for row in read(data / "serving" / "serving_aiconfigurator.csv"):
        # InferenceX draws its lengths from 80% to 100% of those given. NVIDIA does not say.
        share = 0.9 if row["group"].startswith("inferencex") else 1
        lengths = {name: round(share * int(row[name])) for name in ("input_len", "output_len")}
        details = {"sampling": "greedy"} | ({"max_batch_tokens": 8192} if share < 1 else {})
        measured = {"ttft_ms": float(row["ttft_ms"]), "tpot_ms": float(row["itl_ms"])}
        flags = layout(row, int(row["tp"])) | lengths
        yield Run("aiconfigurator", row["model"], known[row["model"]], flags, details, measured)


def ml_energy(data):
    """Without the runs on images and video, whose prompts and encoders are unknown."""
    known = configs(data)
    for row in read(data / "serving" / "serving_mlenergy_v3.csv"):
        if row["model"] not in known or row["task"] not in PROMPTS:
            continue
        flags = layout(row, int(row["gpu_count"]) // int(row["dp"]))
        flags |= {"input_len": PROMPTS[row["task"]], "output_len": round(float(row["output_len"]))}
        count, batch = max(int(row["requests"]), flags["concurrency"] + 1), flags["concurrency"]
        details = {
            # Among the requests that start within the measured window.
            "prefix_hit_rate": max(count - max(DISTINCT[row["task"]], batch), 0) / (count - batch),
            "output_sd": float(row["output_len_sd"]),
            "input_sd": PROMPTS[row["task"]] / 2,
            "requests": count,
            "max_batch_tokens": int(row["max_num_batched_tokens"]),
            "kv_dtype": "bfloat16",
        }
        measured = {
            "power_w": float(row["power_w_per_gpu"]),
            "energy_per_token_j": float(row["energy_j_per_output_token"]),
            "output_tokens_per_s": float(row["output_tokens_per_s"]),
        }
        # The data's notes mark these as slow for no known cause, and not to be learnt from.
        is_slow_fp8 = row["dtype"] == "fp8" and any(name in row["model"] for name in ("235B", "480B"))
        note = "suspect" if row["suspect"] == "1" or is_slow_fp8 else ""
        yield Run("ML.ENERGY", row["model"], known[row["model"]], flags, details, measured, note)


def all_runs(data):
    return [*aiconfigurator(data), *ml_energy(data)]
