"""The keys that no reader asked for. Any that could change the work is a reason to refuse the config."""

import re
from collections.abc import Mapping
from typing import Any

from torchtwin.errors import TorchtwinError
from torchtwin.files.config_keys import ConfigKeys
from torchtwin.files.text import shown

CAPTURE_INSTEAD = (
    "Record your own script with `torchtwin capture --fake`, and give that to `estimate --cluster`."
)

_OTHER_PARTS = re.compile(r"(vision|audio|visual|speech)\w*_config|img_processor")
_CHANGE_NOTHING = re.compile(
    "|".join(
        (
            # Names, tokens, and how it is stored and loaded.
            r"_\w*|\w*_(version|token_ids?|token_index|dtype|path)|model_type|architectures|auto_map|dtype|unsloth\w*",
            r"transformers\W?\w*|tokenizer\w*|id2label|label2id|num_labels|problem_type|finetuning_task|prefix|torchscript",
            r"task_specific_params|summary_\w*|classifier_dropout|ignore_index|use_bfloat16|tf_legacy_loss|is_llama_config",
            r"pruned_heads|is_decoder|tie_encoder_decoder|return_dict\w*|output_\w*s|chunk_size_feed_forward",
            # The trainer decides these.
            r"use_cache|cache_implementation|gradient_checkpointing|pretraining_tp|ep_size|attn_implementation",
            r"use_flash_att\w*|use_mamba_kernels|use_mambapy|use_associative_scan|num_logits_to_keep|slow_but_exact",
            r"\w*_fusion|fused_\w*|\w*_in_fp32|reorder_and_upcast_attn|moe_shared_expert_overlap|base_model_\w*_plan",
            # Generation.
            r"do_sample|temperature|top_[kp]|typical_p|(max|min)_length|\w*_penalty|early_stopping|num_beam\w*",
            r"num_return_sequences|\w*no_repeat_ngram_size|remove_invalid_values|\w*suppress_tokens|bad_words_ids",
            # Numbers that take part in the same arithmetic whatever they are.
            r"\w*(eps|epsilon)|(\w*_)?init\w*|\w*_multipliers?|\w*_scal(e|ar|ing|ing_factor)|scale_\w*|rescale_\w*|clip_qkv",
            r"\w*(rope|rotary)_(\w*_)?(theta|base|freq|interleaved?|traditional)|use_mrope|time_step_\w*|swiglu_alpha",
            r"\w*max_position\w*|n_ctx|n_positions|max_seq\w*|seq_length|model_max_length|attn_temperature_tuning",
            r"\w*(loss|aux)_?(coef|coefficient|alpha|weight)|seq_aux|\w*jitter\w*|norm_topk_prob|scoring_func|topk_method",
            r"moe_norm_min|moe_use_aux_free|use_routing_bias|layer_norm_elementwise_affine|apply_residual_connection_post_layernorm",
            # Of the other parts of a multimodal model.
            r"(vision|image|video|audio|mm)_\w*|embd_layer",
            _OTHER_PARTS.pattern,
        )
    )
)
_NAMES_STRUCTURE = re.compile(
    r"type|method|mode|func|act|att|norm|layer|pattern|style|expert|moe|mlp|pos|impl"
)


class NotCoveredError(TorchtwinError):
    code = "model-not-covered"


def not_covered(keys: ConfigKeys, *names: str) -> NotCoveredError:
    named = ", ".join(f"{name} = {shown(keys.values[name])}" for name in names[:6]) + ", …" * (len(names) > 6)
    return NotCoveredError(
        f"{keys.source} has {named}, which may change the work and {'are' if names[1:] else 'is'} not understood. "
        f"{CAPTURE_INSTEAD} If the model does not use a key, remove it."
    )


def refuse_unread(keys: ConfigKeys, own: Mapping[str, Any]) -> None:
    """A key that is off or empty changes nothing, and nor does a remark."""
    unread = [
        name
        for name, value in own.items()
        if value
        and name not in keys.asked
        and not _CHANGE_NOTHING.fullmatch(name)
        and (not isinstance(value, str) or value[0].isdigit() or _NAMES_STRUCTURE.search(name))
    ]
    if unread:
        raise not_covered(keys, *unread)


def other_parts(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if value and _OTHER_PARTS.fullmatch(name)]
