"""What a decoder-only language model is made of. It holds all that changes the work, and no name."""

from dataclasses import dataclass, field
from typing import Literal

from torchtwin.errors import Notice

Activation = Literal["silu", "gelu", "gelu_by_parts", "relu", "relu2", "clamped_silu"]


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rotary: int
    """How much of a head turns with its position."""
    window: int = 0
    """The most keys that a query looks at. 0 for all of them."""
    chunked: bool = False
    """The windows lie side by side, and do not slide."""
    packed: bool = False
    """One matrix makes queries, keys and values, whatever the trainer."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "all", "weightless"] | None = None
    value_norm: bool = False
    keys_as_values: bool = False
    gated: bool = False
    sinks: bool = False
    softcap: bool = False
    float32_softmax: bool = True
    """Where the `transformers` class attends eagerly."""
    dropout: float = 0.0


@dataclass(frozen=True)
class Indexer:
    """It picks the keys that each query attends to."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: int
    query_rank: int
    """0 where queries are not compressed."""
    kv_rank: int
    plain_size: int
    rotary: int
    value_size: int
    bias: bool = False
    indexer: Indexer | None = None
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    """Of its convolution."""


@dataclass(frozen=True, kw_only=True)
class Mamba:
    width: int
    state: int
    step_rank: int
    taps: int
    convolution_bias: bool
    bias: bool
    inner_norms: bool


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    heads: int
    head_size: int
    state: int
    groups: int
    chunk: int
    taps: int
    convolution_bias: bool
    bias: bool


Mixer = Attention | LatentAttention | DeltaNet | Mamba | Mamba2


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    expert: Mlp
    shared: Mlp | None = None
    shared_gate: bool = False
    router_bias: bool = False
    float32_router: bool = False
    reach: float = 1.0
    """The share of the experts that lie in the groups which a token may choose from."""
    latent: int = 0
    """The width of the experts' inputs, where that is not the model's."""
    own_norms: bool = False
    """The router, the experts and the shared expert each have norms of their own."""
    run_densely: bool = False
    """The `transformers` class sends every token through every expert."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    mlp: Mlp | Experts | None


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint stores the matrices of its layers."""

    format: str
    bits: float
    """For a weight, with its share of the scales."""
    experts_only: bool = False
    blocks: bool = False
    """Each block of a matrix has a scale of its own."""


@dataclass(frozen=True, kw_only=True)
class Model:
    hidden: int
    vocabulary: int
    layers: tuple[Layer, ...]
    tied: bool
    positions: int = 0
    """The rows of a learned table of them."""
    norm: Literal["rms", "rms_float32", "layer", "layer_unbiased", "layer_weightless"] = "rms"
    """`rms_float32` applies its weights before it rounds."""
    norms: Literal["before", "after", "both"] = "before"
    """Where they stand, around a mixer or an MLP."""
    parallel_norms: int = 0
    """Where mixer and MLP read the same input, whether they share a norm or have two."""
    embedding_norm: bool = False
    head_bias: bool = False
    logit_softcap: bool = False
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    prediction_depth: int = 0
    """The further tokens that it is trained to predict, each with a layer of its own."""
    quantization: Quantization | None = None
    notes: tuple[Notice, ...] = field(default=(), compare=False)

    @property
    def mixers(self) -> list[Mixer]:
        """One of each kind."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers if layer.mixer))

    @property
    def experts(self) -> Experts | None:
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)), None)
