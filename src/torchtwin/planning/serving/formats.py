"""Which of a model's matrices are quantized, and what a GPU multiplies them in."""

from typing import NamedTuple

from torchtwin.hardware.gpus.spec import Spec
from torchtwin.models import Model
from torchtwin.models.quantization import BITS
from torchtwin.planning.serving.engines import Kernels
from torchtwin.planning.serving.layout import Layout

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn_x2"


class Format(NamedTuple):
    bits: float
    operands: str
    """The dtype of the product. Where that is a wide one, the weights are widened on the chip."""
    slowdown: float = 1.0
    memory_slowdown: float = 1.0
    activity: float = 1.0


class Formats(NamedTuple):
    wide: Format
    """Of activations, the embedding, the head and routers."""
    mixers: Format
    mlps: Format
    experts: Format
    attention_rows: int
    """The fewest queries in a tile of attention."""


def wide_dtype(spec: Spec, dtype: str) -> str:
    return "float16" if dtype == "float16" or "bf16" not in spec.flops_per_cycle else "bfloat16"


def formats_of(model: Model, layout: Layout, spec: Spec) -> Formats:
    """A checkpoint in the layout's dtype says what it leaves out. Otherwise it is taken to be like the published
    ones: those of expert models have 4 bits only in their experts, and scale fp8 by blocks."""
    dtype, tuning, rates = layout.dtype, layout.kernels, spec.flops_per_cycle
    wide = Format(16, wide_dtype(spec, dtype))
    rows = layout.engine.hopper_rows if spec.chip == "gh100" else 0
    if dtype not in BITS:
        return Formats(wide, wide, wide, _grouped(wide, tuning), rows)
    stored = model.quantization if model.quantization and model.quantization.format == dtype else None
    narrow = Format(BITS[dtype], wide.operands, tuning.widening_slowdown)
    if dtype == "fp8" and "fp8" in rates:
        blocks = stored.blocks if stored else bool(model.experts)
        narrow = Format(8, FP8, tuning.block_slowdown if blocks else tuning.fp8_slowdown)
    elif dtype in ("nvfp4", "mxfp4") and "fp4" in rates:
        narrow = Format(BITS[dtype], FP4 if dtype == "nvfp4" else FP8, tuning.fp4_slowdown)
    experts_only = bool(model.experts) and (stored.experts_only if stored else narrow.bits < 8)
    rest = wide if experts_only else narrow
    return Formats(wide, rest, narrow if dtype == "nvfp4" else rest, _grouped(narrow, tuning), rows)


def _grouped(form: Format, tuning: Kernels) -> Format:
    reading = {16: tuning.wide_reading, 8: tuning.fp8_reading}.get(int(form.bits), tuning.fp4_reading)
    return Format(
        form.bits, form.operands, form.slowdown * tuning.expert_slowdown, reading, tuning.expert_activity
    )
