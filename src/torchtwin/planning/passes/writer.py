"""What the passes of one piece are written with: its tape, its sizes, and the count of its weights."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torchtwin.models import Model
from torchtwin.models.quantization import BITS
from torchtwin.ops import item_bytes
from torchtwin.planning.blocks import Buffer
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.tape import Tape, Tensor


class Site(NamedTuple):
    """What of the hardware decides which kernels and transfers there are."""

    gpus_per_node: int = 8
    transposes_fp8: bool = True
    """Before Blackwell, tensor cores take 8 bits in only one order."""


class UnitKey(NamedTuple):
    """Weights that are gathered and reduced together. Lines call its buffers ("weights", key) and ("gradient", key)."""

    holds: str
    """"layer", "experts", or the "words" that a head may share with the embedding."""
    frozen: bool


@dataclass
class Unit:
    elements: int = 0
    nbytes: int = 0
    """As they are computed with, or as they are stored if they are quantized."""
    narrow_bytes: int = 0
    """Of the copies in 8 or 4 bits that are kept for a step."""


class Weight(NamedTuple):
    value: Tensor
    gradient: Tensor | None
    bits: float = 0
    """If it is quantized."""


class Writer:
    def __init__(self, model: Model, layout: Layout, site: Site) -> None:
        self.model, self.layout, self.site, self.trainer = model, layout, site, layout.trainer
        self.tape, self.dtype = Tape(), layout.wide_dtype
        self.units = defaultdict[UnitKey, Unit](Unit)
        self.flops = 0
        """Those that count towards MFU."""
        self.length = layout.seq // layout.cp
        self.tokens = layout.micro_batch * self.length
        self.own_tokens = self.tokens // layout.tp if layout.splits_sequence else self.tokens
        self.is_eager = self.trainer.kernels == "eager"

    def weight(
        self, *shape: int, holds: str = "layer", adapter: bool = False, quantizable: bool = False
    ) -> Weight:
        layout, stored = self.layout, self.model.quantization
        key = UnitKey(holds, bool(layout.lora) and not adapter)
        is_spared = stored and stored.format == layout.quantize and stored.experts_only and holds != "experts"
        bits = BITS.get(layout.quantize, 0) if quantizable and not is_spared else 0
        unit, elements = self.units[key], math.prod(shape)
        unit.elements += elements
        unit.nbytes += math.ceil(elements * bits / 8) or elements * item_bytes(self.dtype)
        value = Tensor.named(("weights", key), shape, self.dtype)
        dtype = layout.grad_dtype if self.trainer.accumulates and self.dtype == "bfloat16" else self.dtype
        return Weight(value, None if key.frozen else Tensor.named(("gradient", key), shape, dtype), bits)

    def vector(self, width: int, holds: str = "layer") -> Tensor:
        """Weights whose gradient is too small to follow."""
        weight = self.weight(width, holds=holds)
        weight.value.needs_grad = weight.gradient is not None
        return weight.value

    def constant(self, name: object, shape: tuple[int, ...], dtype: str) -> Tensor:
        """One that all pieces of a stage share."""
        return Tensor.named((name, shape, dtype), shape, dtype, depth=None, per_micro_batch=False)


def is_local(buffer: Buffer) -> bool:
    """Whether a piece's own passes make it and use it up."""
    return isinstance(buffer.name, int)
