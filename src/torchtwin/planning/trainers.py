"""What sets one training framework apart from another: its kernels, its state, and the layouts that it can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    name: str
    kernels: Literal["fused", "compiled", "eager"]
    """Of norms, activations and rotary positions: written by hand, generated, or PyTorch's own operators."""
    loss: Literal["fused", "chunked", "float32"]
    host_us: float | None = None
    """Its host's time for a kernel, with all the Python around that. None: the target's figure for plain PyTorch."""
    plain_host_us: float | None = None
    """The same with eager attention, if that means another stack."""
    packs_qkv: bool = True
    packs_gate: bool = True
    fuses_activation: bool = True
    regathers: bool = False
    """Under sequence parallelism it saves a rank's own part, and gathers that again for backward."""
    accumulates: bool = False
    """A weight's gradient is added into a lasting buffer by its GEMM."""
    native_attention: bool = True
    vocabulary_multiple: int = 1
    gradients: str = "float32"
    master_weights: bool = True
    """Where the optimizer is not sharded. It always has them where it is."""
    buckets: bool = False
    """Replicas reduce a copy of their gradients."""
    coalesces: bool = False
    """With a sharded optimizer, it reduces and gathers in one call each, which nothing overlaps."""
    always_sharded: bool = False
    """FSDP holds the weights in float32 and casts them for each use, even on one rank."""
    waits_for_input: bool = False
    """Its host waits for the device before each pass: for a batch, for a receive, or to check the loss."""
    stage_rule: Literal["even", "ends", "cost"] = "even"
    expandable_segments: bool = False
    predicts_ahead: bool = False
    """It trains a model's multi-token heads."""
    splits_sequence: bool = False
    """Its tensor parallelism is sequence parallel unless told otherwise."""
    captures_graphs: bool = False
    """It runs each pass as a CUDA graph where it can."""
    lacks: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """For fields of a layout, the values that it cannot run. An empty tuple allows only the default."""


_MEGATRON = Trainer(
    name="megatron",
    kernels="fused",
    loss="fused",
    host_us=170.0,
    plain_host_us=72.0,
    regathers=True,
    accumulates=True,
    vocabulary_multiple=128,
    waits_for_input=True,
    predicts_ahead=True,
    lacks={"schedule": ("gpipe", "zero-bubble"), "lora": (), "offload": ("parameters",)},
)
_TORCHTITAN = Trainer(
    name="torchtitan",
    kernels="compiled",
    loss="chunked",
    packs_gate=False,
    always_sharded=True,
    stage_rule="ends",
    expandable_segments=True,
    splits_sequence=True,
    captures_graphs=True,
    lacks={
        "shard": ("optimizer",),
        "cp_mode": ("all-to-all",),
        "offload": ("optimizer", "activations"),
        "overlap": ("none",),
        "attention": ("eager",),
        "dtype": ("float16", "nvfp4"),
        "grad_dtype": ("bfloat16",),
        "schedule": ("zero-bubble",),  # Its compiled layers cannot split their backward pass.
        "lora": (),  # In 0.3 its frozen weights thaw when the model is parallelized.
        "quantize": (),
        "mtp": (),
        "expert_tp": (),
    },
)
_TRANSFORMERS = Trainer(
    name="transformers",
    kernels="eager",
    loss="float32",
    packs_qkv=False,
    packs_gate=False,
    gradients="bfloat16",
    master_weights=False,
    buckets=True,
    lacks={
        **dict.fromkeys(("tp", "pp", "cp", "ep", "mtp", "cuda_graphs"), ()),
        "shard": ("hybrid",),
        "recompute": ("selective",),
        "overlap": ("none", "all"),
        "dtype": ("fp8", "mxfp8", "nvfp4"),
        "quantize": ("fp8", "mxfp4", "nvfp4"),
    },
)
_NANOTRON = Trainer(
    name="nanotron",
    kernels="fused",
    loss="float32",
    host_us=170.0,
    native_attention=False,
    fuses_activation=False,
    coalesces=True,
    buckets=True,
    waits_for_input=True,
    stage_rule="cost",
    splits_sequence=True,
    lacks={
        **dict.fromkeys(
            ("cp", "ep", "interleave", "lora", "offload", "mtp", "cuda_graphs", "dtype", "attention"), ()
        ),
        "shard": ("gradients", "full", "hybrid"),
        "schedule": ("zero-bubble",),
        "recompute": ("selective",),
        "overlap": ("none", "all"),
    },
)
TRAINERS = {each.name: each for each in (_MEGATRON, _TORCHTITAN, _TRANSFORMERS, _NANOTRON)}
