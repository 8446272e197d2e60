"""A language model's structure, read from its Hugging Face config. Never imports torch."""

from torchtwin.models.description import (
    Attention,
    DeltaNet,
    Experts,
    Indexer,
    LatentAttention,
    Layer,
    Mamba,
    Mamba2,
    Mixer,
    Mlp,
    Model,
    Quantization,
)
from torchtwin.models.reading import parse_model
from torchtwin.models.sources import config_path, read_model

__all__ = [
    "Attention",
    "DeltaNet",
    "Experts",
    "Indexer",
    "LatentAttention",
    "Layer",
    "Mamba",
    "Mamba2",
    "Mixer",
    "Mlp",
    "Model",
    "Quantization",
    "config_path",
    "parse_model",
    "read_model",
]
