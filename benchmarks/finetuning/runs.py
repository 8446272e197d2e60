"""Fake captures of the measured runs, each with the releases of transformers and PEFT that it ran on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torchtwin
from benchmarks.cluster.runs import training_rows
from torchtwin.estimator.workspaces import driver_bytes
from torchtwin.hardware.gpus import catalog

BOARD, CLUSTER = "a100-sxm4-80gb", "dgx-a100"
_BESIDE = {
    "4.45.2": ("accelerate==0.34.2", "tokenizers==0.20.3"),
    "4.48.1": ("accelerate==1.0.1", "tokenizers==0.21.0"),
}
_TYPES = {"mistral-7b": "mistral", "mixtral-8x7b": "mixtral", "llama2-70b": "llama", "llama3-8b": "llama"}
_KEYS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "vocab_size": "vocab",
    "num_local_experts": "experts",
    "num_experts_per_tok": "top_k",
}
# The table has no shapes for these. Their parameters agree with its `resting_allocated_gib`.
_CONFIGS = {
    "gpt_bigcode-santacoder": {
        "model_type": "gpt_bigcode",
        "n_embd": 2048,
        "n_layer": 24,
        "n_head": 16,
        "n_positions": 2048,
        "vocab_size": 49280,
    },
    "PowerLM-3b": {
        "model_type": "granite",
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 40,
        "num_attention_heads": 36,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "attention_dropout": 0.1,
    },
}


def rows(data):
    """Those that ran come first."""
    stock = [row for row in training_rows(data, "fms_acceleration_a100") if row["kernels"] == "none"]
    return sorted(stock, key=lambda row: row["status"] != "ok")


def name_of(row):
    return f"{row['model']}-{row['task']}-{row['gpus']}x{row['micro_batch']}"


def twin_path(row, folder: Path):
    path = folder / f"{name_of(row)}.twin"
    if not path.exists():
        script = [str(Path(__file__).with_name("train.py")), "--config", json.dumps(_config(row))]
        script += ["--batch", row["micro_batch"], "--seq", row["seq_len"]]
        if rank := int(row["lora_rank"] or 0):
            lora = {"r": rank, "lora_alpha": rank, "lora_dropout": float(row["lora_dropout"])}
            script += ["--lora", json.dumps(lora | {"target_modules": row["lora_targets"].split()})]
        capture = [sys.executable, "-m", "torchtwin", "capture", "--fake", "--target", BOARD, "-o", str(path)]
        capture += ["--skip", "1", *["--world-size", row["gpus"]] * (row["gpus"] != "1")]
        places = [str(_releases(row, folder)), *filter(None, [os.environ.get("PYTHONPATH")])]
        done = subprocess.run(
            [*capture, "--", sys.executable, *script],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(places)},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{name_of(row)} was not captured:\n{done.stderr[-4000:]}")
    return path


def estimated(row, folder: Path):
    path = twin_path(row, folder)
    return (
        torchtwin.estimate(path, BOARD) if row["gpus"] == "1" else torchtwin.estimate(path, cluster=CLUSTER)
    )


def used_bytes(result):
    """As nvidia-smi counts them."""
    return result.memory.capacity_bytes - result.memory.headroom_bytes - driver_bytes(catalog.boards()[BOARD])


def _config(row):
    if row["model"] in _CONFIGS:
        return _CONFIGS[row["model"]]
    config = {key: int(row[column]) for key, column in _KEYS.items() if row[column]}
    config["intermediate_size"] = int(row["ffn"] or row["expert_ffn"])
    return config | {"model_type": _TYPES[row["model"]], "max_position_embeddings": int(row["seq_len"])}


def _releases(row, folder):
    words = row["software"].split()
    versions = dict(zip(words[::2], words[1::2], strict=True))
    place = folder / f"transformers-{versions['transformers']}-peft-{versions['peft']}"
    if not place.exists():
        pinned = [f"{name}=={versions[name]}" for name in ("transformers", "peft")]
        pinned += [*_BESIDE[versions["transformers"]], "huggingface_hub==0.27.1", "requests"]
        pinned += ["urllib3", "certifi", "charset_normalizer", "idna"]
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(place)]
        subprocess.run([*install, *pinned], check=True)
    return place.resolve()
