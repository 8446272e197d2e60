"""The measured training steps, each as the config, the cluster and the flags that a user would give `plan`."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin.hardware.cluster_files import PRESETS, cluster_text, load_cluster
from torchtwin.hardware.clusters import Layout
from torchtwin.hardware.network import Network

# MPT's width, heads and layers, from llm-foundry's model files. Each row's parameter count checks them.
MPT = {
    "125m": (768, 12, 12),
    "350m": (1024, 16, 24),
    "760m": (1536, 12, 24),
    "1b": (2048, 16, 24),
    "3b": (2560, 20, 32),
    "7b": (4096, 32, 32),
    "13b": (5120, 40, 40),
    "30b": (7168, 56, 48),
    "70b": (8192, 64, 80),
}
MPT_VOCABULARY = 50368
MPT_CLUSTERS = {"h100_80gb": "dgx-h100", "a100_80gb": "dgx-a100", "a100_40gb": "dgx-a100-40gb"}
CHECK_S = 0.32e-3
GPT2_VOCABULARY = 50257
CONFIG_COLUMNS = {
    "hidden_size": "hidden",
    "num_hidden_layers": "layers",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "n_routed_experts": "experts",
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_ffn",
    "first_k_dense_replace": "dense_layers",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_nope_dim",
    "qk_rope_head_dim": "qk_rope_dim",
    "v_head_dim": "v_head_dim",
}
BRIDGE_MODELS = {
    "deepseek-v3": "deepseek-ai--DeepSeek-V3",
    "kimi-k2": "moonshotai--Kimi-K2-Instruct",
    "gpt-oss-120b": "openai--gpt-oss-120b",
    "qwen3-30b-a3b": "Qwen--Qwen3-30B-A3B",
    "qwen3-235b-a22b": "Qwen--Qwen3-235B-A22B",
    "llama3-405b": "meta-llama--Meta-Llama-3.1-405B",
}
BRIDGE_CLUSTERS = {"H100": "dgx-h100", "B300": "dgx-b300", "GB200": "gb200-nvl72", "GB300": "gb300-nvl72"}
MEGATRON = {"dtype": "float16", "attention": "eager"}


class Run(NamedTuple):
    model: str
    config: dict
    cluster: str
    """A preset, one that `cluster_file` knows, or the text of a cluster file."""
    flags: dict
    measured_ms: float
    reserved_gib: float | None = None
    allocated_gib: float | None = None


def cluster_file(cluster: str, folder: Path) -> str | Path:
    """Machines that are not presets are written into the folder, as their sources describe them."""
    a100 = (PRESETS / "dgx-a100.toml").read_text()
    text = {
        "a100-800gbit": a100.replace('"23.5 GB/s"', '"23.5 GB/s"\nnode_bandwidth = "94 GB/s"'),
        "dgx-a100-40gb": a100.replace("a100-sxm4-80gb", "a100-sxm4-40gb"),
    }.get(cluster, cluster)
    if "\n" not in text:
        return cluster
    (path := folder / "cluster.toml").write_text(text)
    return path


def gpt(hidden, heads, layers, seq, **more):
    sizes = {"n_embd": hidden, "n_head": heads, "n_layer": layers, "n_positions": seq}
    return {"model_type": "gpt2", **{name: int(size) for name, size in sizes.items()}, **more}


def rows_of(data: Path, name: str):
    with (data / "cluster" / f"steps_{name}.csv").open() as file:
        return list(csv.DictReader(file))


def vtrain(data, name, cluster):
    columns = {
        "gpus": "# GPUs",
        "batch": "global batch",
        "micro_batch": "micro batch",
        "seq": "sequence length",
    }
    columns |= {"tp": "tensor parallelism", "pp": "pipeline parallelism", "dp": "data parallelism"}
    for row in rows_of(data, name):
        flags = (
            {flag: int(row[column]) for flag, column in columns.items()} | MEGATRON | {"recompute": "full"}
        )
        config = gpt(row["hidden size"], row["attention heads"], row["# layers"], flags["seq"])
        model = f"{row['hidden size']} × {row['# layers']}"
        yield Run(model, config, cluster, flags, float(row["iteration time (ms)"]))


def korthikanti(data):
    columns = {
        "gpus": "num_procs",
        "batch": "batch_size",
        "micro_batch": "microbatch_size",
        "seq": "seq_size",
    }
    columns |= {
        "tp": "tensor_par",
        "pp": "pipeline_par",
        "dp": "data_par",
        "interleave": "pipeline_interleaving",
    }
    for row in rows_of(data, "korthikanti"):
        flags = {flag: int(row[column]) for flag, column in columns.items()} | MEGATRON
        flags |= (
            {"recompute": "full"}
            if row["mode"] == "full"
            else {"recompute": "selective", "sequence_parallel": True}
        )
        config = gpt(row["hidden"], row["attn_heads"], row["num_blocks"], flags["seq"])
        yield Run(f"{row['model']} {row['mode']}", config, "dgx-a100", flags, float(row["step_s"]) * 1000)


def llm_foundry(data):
    for row in rows_of(data, "llmfoundry"):
        (hidden, heads, layers), seq, gpus = MPT[row["Model"]], int(row["SeqLen (T)"]), int(row["# GPUs"])
        parameters = layers * (12 * hidden + 13) * hidden + (MPT_VOCABULARY + seq + 2) * hidden
        batch, micro_batch = int(row["GlobalBatchSize"]), int(row["MicroBatchSize"])
        if (
            "fp8" in row["Precision"]
            or abs(parameters / int(row["NumParams"]) - 1) > 0.005
            or batch % (gpus * micro_batch)
        ):
            continue
        dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
        config = gpt(
            hidden, heads, layers, seq, vocab_size=MPT_VOCABULARY, activation_function="gelu", **dropout
        )
        flags = {
            "gpus": gpus,
            "batch": batch,
            "seq": seq,
            "tp": 1,
            "pp": 1,
            "dp": gpus,
            "micro_batch": micro_batch,
        }
        flags |= {
            "shard": "full",
            "trainer": "transformers",
            "recompute": "full" if row["Activation Checkpointing"] == "True" else "none",
        }
        yield Run(row["GPU"], config, MPT_CLUSTERS[row["GPU"]], flags, float(row["step_s_derived"]) * 1000)


def training_rows(data, name):
    with (data / "training" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def config_of(row, **more):
    """A Hugging Face config with the sizes that a row gives."""
    sizes = {key: int(row[column]) for key, column in CONFIG_COLUMNS.items() if row.get(column)}
    if row.get("shared_expert_ffn"):
        sizes["n_shared_experts"] = int(row["shared_expert_ffn"]) // int(row["expert_ffn"])
    family = "deepseek_v3" if row.get("kv_lora_rank") else "llama"
    return {"model_type": family, "tie_word_embeddings": row.get("tied") == "True", **sizes, **more}


def flags_of(row, **more):
    columns = {name: name for name in ("gpus", "tp", "pp", "dp", "cp", "ep", "micro_batch")}
    columns |= {"batch": "global_batch", "seq": "seq_len", "interleave": "vp"}
    return {flag: int(row[column]) for flag, column in columns.items() if row.get(column)} | more


def simumax(data):
    for row in training_rows(data, "simumax_b200"):
        flags = flags_of(row, shard="optimizer", sequence_parallel=True, overlap="none", cp_mode="all-to-all")
        memory = float(row["peak_reserved_gib"]), float(row["peak_allocated_gib"])
        yield Run(row["model"], config_of(row), "dgx-b200", flags, float(row["step_s"]) * 1000, *memory)


def dgxc(data):
    """Where the README and the YAML disagree, the YAML is what ran."""
    for row in training_rows(data, "dgxc_h100"):
        flags = flags_of(
            row,
            shard="optimizer",
            dtype=row["precision"],
            grad_dtype=row["grad_sync_dtype"],
            recompute=row["recompute"],
            sequence_parallel=row["sequence_parallel"] == "True",
            overlap="all" if row["tp_overlap"] == "True" else "dp",
        )
        config = {
            "llama3.1": config_of(row, vocab_size=int(row["vocab"] or GPT2_VOCABULARY)),
            "gpt3": gpt(row["hidden"], row["heads"], row["layers"], row["seq_len"]),
            "nemotron4": config_of(row, model_type="nemotron", vocab_size=256_000),
            "grok1": config_of(row, hidden_act="gelu"),
        }[row["model"].partition("-")[0]]
        flags |= {"interleave": 6} if row["model"].startswith("gpt3") else {}
        yield Run(row["model"], config, "dgx-h100", flags, float(row["step_s"]) * 1000)


def bridge(data, release="NeMo 26.08"):
    """Its runs of pre-training whose model's shape is given. The last release's presets are not published, and those
    of the same layouts in the release before stand for them."""
    rows = training_rows(data, "megatron_bridge")
    presets = {(row["gpu"], row["model"]): row for row in rows if row["software"] == "NeMo 26.06.01"}
    for row in rows:
        if (
            row["software"] != release
            or not row["layers"]
            or row["task"] != "pretrain"
            or int(row["fsdp"] or 0)
        ):
            continue
        preset = row if row["preset"] else presets.get((row["gpu"], row["model"]), row)
        config = json.loads((data / "model_configs" / f"{BRIDGE_MODELS[row['model']]}.json").read_text())
        config.pop("quantization_config", None)
        is_deep = bool(row["experts"] and preset["moe_flex_dispatcher_backend"])
        flags = flags_of(
            row,
            shard="optimizer",
            dtype=row["precision"].lower(),
            grad_dtype="bf16",
            sequence_parallel=True,
            overlap="all" if preset["moe_a2a_overlap"] == "True" or not row["experts"] else "dp",
            dispatcher="deepep" if is_deep else "all-to-all",
            cuda_graphs=preset["cuda_graph_impl"] == "full_iteration",
        )
        yield Run(
            row["model"], config, BRIDGE_CLUSTERS[row["gpu"]], flags, float(row["step_s_derived"]) * 1000
        )


def nanotron_run(row):
    """The table leaves out of a failed row what the sweep's script sets."""
    row = row | {
        "kv_heads": row["kv_heads"] or row["heads"],
        "tied": row["tied"] or str(int(row["ffn"]) < 10_000),
    }
    flags = flags_of(row, trainer="nanotron", shard="optimizer" if row["zero_stage"] == "1" else "none")
    if row["status"] != "ok":
        return Run(row["model"], config_of(row), "aws-p5", flags, None)
    measured = float(row["step_s_derived"]) * 1000, float(row["rank0_reserved_gib"])
    measured = measured[: 1 + (row["pp"] == "1")]  # In a pipeline, rank 0 need not be the fullest.
    return Run(row["model"], config_of(row), nanotron_cluster(row), flags, *measured)


def nanotron_cluster(row):
    """aws-p5, changed to give the all-gathers of 1 GiB that the row's job measured, on one node and on all.

    In most jobs, that over all ranks took 0.32 ms for each rank, however few nodes they spanned. Those jobs also
    measured 8% less on one node, where the GPUs' own 3.6 ms would hide such a cost of the host's. In the others, what
    the preset lacks is taken for latency between nodes.
    """
    ranks, preset = int(row["gpus"]), load_cluster("aws-p5")

    def measured_s(count, column):
        return 2**30 * (count - 1) / count / (float(row[column]) * 1e9)

    def modelled_s(cluster, count):
        return Network(cluster).transfer("all_gather", 2**30, Layout.packed(count, 8)).seconds

    on_one, on_all = measured_s(8, "node_all_gather_GB_s"), measured_s(ranks, "all_gather_GB_s")
    is_checked = 3.8e-3 < on_one < 4.2e-3 or (ranks > 16 and on_all / ranks > 0.9 * CHECK_S and on_one < 5e-3)
    on_one -= 0.33e-3 * is_checked
    cluster = preset.with_bandwidth(
        "intra_node", preset.intra_node.bandwidth * modelled_s(preset, 8) / on_one
    )
    if is_checked:
        cluster = replace(cluster, host_per_peer=CHECK_S)
    elif ranks > 8 and (excess_s := on_all - modelled_s(cluster, ranks)) > 0:
        link = cluster.inter_node
        cluster = replace(cluster, inter_node=replace(link, latency=link.latency + excess_s / (ranks // 8)))
    return cluster_text(cluster)


def nanotron_rows(data):
    return [row for row in training_rows(data, "nanotron_h100") if row["ffn"] and not row["note"]]


def nanotron(data, mended=True):
    """Its pipelines ran several times slower before a fix that the source does not describe."""
    for row in nanotron_rows(data):
        if row["status"] == "ok" and mended == (row["pp"] == "1" or row["after_pp_fix"] == "True"):
            yield nanotron_run(row)


SETS = {
    "single": lambda data: vtrain(data, "vtrain_single_node", "dgx-a100"),
    "multi": lambda data: vtrain(data, "vtrain_multi_node", "a100-800gbit"),
    "korthikanti": korthikanti,
    "llm-foundry": llm_foundry,
    "simumax": simumax,
    "dgxc": dgxc,
    "nanotron": nanotron,
    "bridge": bridge,
    "bridge-26.06": lambda data: bridge(data, "NeMo 26.06"),
}
