"""A checkpoint's quantization_config."""

import re
from typing import Any

from torchtwin.files.config_keys import ConfigKeys, UnknownWordError
from torchtwin.files.text import shown
from torchtwin.models.description import Quantization

BITS = {"nf4": 4.127, "int4": 4.25, "mxfp4": 4.25, "nvfp4": 4.5, "int8": 8.0, "fp8": 8.0}
"""With the scales of each format's usual blocks."""

_METHODS = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "mxfp8": "fp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "eetq": "int8",
}
_LEFT_OUT = ("modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules")
_ALL_ATTENTION = re.compile(r".*\*.*self_attn\W*")


def quantization_of(value: Any) -> Quantization | None:
    if not value:
        return None
    keys = ConfigKeys(value if isinstance(value, dict) else {}, "quantization_config")
    if (found := _format(keys)) not in BITS:
        method = keys.values.get("quant_method", value)
        raise UnknownWordError(f"{shown(method)} is a quantization that is not understood.")
    left_out = keys.each(" ".join(_LEFT_OUT), str) or []
    experts_only = any(map(_ALL_ATTENTION.fullmatch, left_out))
    return Quantization(found, BITS[found], experts_only, bool(keys.values.get("weight_block_size")))


def _format(keys: ConfigKeys) -> str:
    method = str(keys.values.get("quant_algo") or keys.values.get("quant_method")).lower()
    if keys.switch("load_in_4bit"):
        return "nf4"
    if keys.switch("load_in_8bit"):
        return "int8"
    if method in ("awq", "gptq"):
        return f"int{keys.count('bits', default=4)}"
    groups = keys.values.get("config_groups")
    weights = (
        next((each.get("weights") for each in groups.values() if isinstance(each, dict)), None)
        if isinstance(groups, dict)
        else None
    )
    if method not in _METHODS and isinstance(weights, dict):
        bits = weights.get("num_bits")
        return f"int{bits}" if weights.get("type") != "float" else "nvfp4" if bits == 4 else f"fp{bits}"
    return _METHODS.get(method, "")
