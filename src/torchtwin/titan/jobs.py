"""A description of a model, as a config of torchtitan's. It starts from the family's debug model."""

from argparse import Namespace
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from torchtwin.models import Attention, Experts, LatentAttention, Mlp, Model
from torchtwin.models.torchtitan import torchtitan_family

current: Any = None


def planned() -> Any:
    """torchtitan asks for its config by the name of a function."""
    return current


def job_for(model: Model, options: Namespace, assets: Path) -> Any:
    name = torchtitan_family(model)
    family, registry = (import_module(f"torchtitan.models.{name}{part}") for part in ("", ".config_registry"))
    flavors = next(each for key, each in vars(family).items() if key.endswith("_configs"))

    def flavor(**choices: Any) -> Any:
        stock, sizes = flavors["debugmodel"](**choices), {"dim": model.hidden, "vocab_size": model.vocabulary}
        attention = stock.layers[0].attention
        rope = replace(attention.rope, dim=getattr(model.mixers[0], "rotary", 0), max_seq_len=options.seq)
        return replace(
            stock,
            **sizes,
            enable_weight_tying=model.tied,
            tok_embeddings=replace(
                stock.tok_embeddings, num_embeddings=model.vocabulary, embedding_dim=model.hidden
            ),
            norm=replace(stock.norm, normalized_shape=model.hidden),
            lm_head=replace(stock.lm_head, in_features=model.hidden, out_features=model.vocabulary),
            layers=_layers(family, model, options, rope=rope, attn_backend="flex"),
        )

    flavors["planned"] = flavor
    job = getattr(registry, f"{name}_debugmodel")()
    job.model_spec = family.model_registry("planned", converters=_converters(model, options))
    job.loss.loss_fn.global_vocab_size, job.training.seq_len = model.vocabulary, options.seq
    job.hf_assets_path, job.dataloader.dataset_path = str(assets), str(assets / "texts")
    # One word over and over would go to the same experts.
    job.debug.moe_force_load_balance = bool(model.experts)
    job.metrics.log_freq = 10
    return job


def _layers(family: Any, model: Model, options: Namespace, **sizes: Any) -> Any:
    mixer, experts = model.mixers[0], model.experts
    dense = [layer.mlp.width for layer in model.layers if isinstance(layer.mlp, Mlp)]
    sizes |= {"n_layers": len(model.layers), "dim": model.hidden}
    if experts:
        sizes |= {"num_experts": experts.count, "moe_comm_backend": options.dispatcher}
    if isinstance(mixer, LatentAttention) and experts and experts.shared:
        return family._build_dsv3_layers(
            **sizes,
            n_dense_layers=len(dense),
            n_heads=mixer.heads,
            q_lora_rank=mixer.query_rank,
            kv_lora_rank=mixer.kv_rank,
            qk_nope_head_dim=mixer.plain_size,
            qk_rope_head_dim=mixer.rotary,
            v_head_dim=mixer.value_size,
            mscale=1.0,
            dense_hidden_dim=max(dense, default=0),
            moe_hidden_dim=experts.expert.width,
            num_shared_experts=experts.shared.width // experts.expert.width,
            router_top_k=experts.top_k,
            router_score_func="sigmoid",
            non_blocking_capacity_factor=None,
        )
    assert isinstance(mixer, Attention)
    if isinstance(experts, Experts) and mixer.sinks:
        return family._build_gptoss_layers(
            **sizes, hidden_dim=experts.expert.width, top_k=experts.top_k, load_balance_coeff=1e-3
        )
    sizes |= {"n_heads": mixer.heads, "n_kv_heads": mixer.kv_heads}
    if not mixer.qk_norm:
        return family._build_llama3_layers(**sizes, hidden_dim=dense[0])
    sizes["head_dim"] = mixer.head_size
    if experts:
        return family._build_qwen3_moe_layers(
            **sizes, moe_hidden_dim=experts.expert.width, top_k=experts.top_k
        )
    return family._build_qwen3_layers(**sizes, hidden_dim=dense[0])


def _converters(model: Model, options: Namespace) -> list[Any]:
    quantization = import_module("torchtitan.components.quantization")
    found, compiled = [], {"model_compile_enabled": True}
    if options.dtype == "fp8":
        found.append(
            quantization.Float8LinearConverter.Config(filter_fqns=["lm_head", "router.gate"], **compiled)
        )
        found += [quantization.Float8GroupedExpertsConverter.Config(**compiled)] if model.experts else []
    elif options.dtype == "mxfp8":
        found.append(
            quantization.MXFP8LinearConverter.Config(fqns=["attention", "feed_forward", "shared"], **compiled)
        )
        found += [quantization.MXFP8GroupedExpertsConverter.Config(**compiled)] if model.experts else []
    return found
