"""The embedding, the layer and the head: the pieces from which a stage is put together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchtwin.strategies.attention import CausalAttention
from torchtwin.strategies.config import ModelConfig
from torchtwin.strategies.groups import Groups
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.tensor_parallel import ColumnProduct, CrossEntropy, Lookup, Region, RowProduct
from torchtwin.strategies.weights import Unit, Weight, make_unit, reseed

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class MicroBatch(NamedTuple):
    tokens: Tensor  # [sequence, batch]
    targets: Tensor
    key: object = 0  # from which dropout draws its masks


@dataclass(frozen=True)
class Setting:
    """What every piece on a rank shares."""

    config: ModelConfig
    layout: Layout
    groups: Groups
    device: torch.device

    @property
    def region(self) -> Region:
        return Region(self.groups.tensor, self.layout.splits_sequence)

    def matrix(self, name: str, rows: int, columns: int, split_dim: int) -> Weight:
        return Weight(name, (rows, columns), self.groups.tensor, split_dim, self.config.initial_spread)

    def split_bias(self, name: str, length: int) -> Weight:
        return Weight(name, (length,), self.groups.tensor, split_dim=0)

    def replicated(self, name: str, *shape: int, fill: float = 0.0, spread: float = 0.0) -> Weight:
        return Weight(
            name, shape, self.groups.tensor, None, spread, fill, partial=self.layout.splits_sequence
        )

    def unit(self, *weights: Weight | None) -> Unit:
        return make_unit([weight for weight in weights if weight], self.groups.data, self.layout, self.device)

    def word_table(self, name: str) -> Unit:
        rows = self.config.padded_vocabulary(self.layout.tp)
        table = self.matrix(name, rows, self.config.hidden, split_dim=0)
        table.padding_rows = rows - self.config.vocabulary
        return self.unit(table)

    def dropout(self, hidden: Tensor, rate: float, *key: object) -> Tensor:
        if not rate:
            return hidden
        # Ranks that hold the same activation must draw the same mask.
        reseed(self.device, key, self.groups.tensor.index if self.layout.splits_sequence else 0)
        return functional.dropout(hidden, rate)


class Piece(torch.nn.Module):
    """Called with the previous piece's output and a micro-batch, while its `units` are open."""

    label: str
    units: list[Unit]


class Norm:
    def __init__(self, setting: Setting, name: str, *, of_heads: bool = False) -> None:
        config = setting.config
        self._epsilon, width = config.norm_epsilon, config.head_size if of_heads else config.hidden
        self.scale = setting.replicated(f"{name}.scale", width, fill=1.0)
        # Each tensor-parallel rank sees only its own heads.
        self.scale.partial |= of_heads and setting.layout.tp > 1
        self.shift = setting.replicated(f"{name}.shift", width) if config.norm == "layer" else None

    def __call__(self, hidden: Tensor) -> Tensor:
        scale = self.scale.tracked(hidden)
        if self.shift is None:
            return functional.rms_norm(hidden, scale.shape, scale, self._epsilon)
        return functional.layer_norm(hidden, scale.shape, scale, self.shift.tracked(hidden), self._epsilon)


class Embedding(Piece):
    """Its input is an empty tensor that only anchors the graph."""

    label = "embedding"

    def __init__(self, setting: Setting, words: Unit) -> None:
        super().__init__()
        config = setting.config
        self._setting, self._words, self.units = setting, words.weights[0], [words]
        self._positions = None
        if not config.rotary_base:
            rows = max(config.positions, setting.layout.seq)
            self._positions = setting.replicated(
                "positions", rows, config.hidden, spread=config.initial_spread
            )
            self.units.append(setting.unit(self._positions))

    def forward(self, anchor: Tensor, batch: MicroBatch) -> Tensor:
        setting = self._setting
        hidden: Tensor = Lookup.apply(anchor, batch.tokens, self._words, setting.region)
        if self._positions:
            rows = self._positions.tracked(anchor)[: setting.layout.seq, None]
            hidden = hidden + (setting.groups.tensor.share(rows) if setting.layout.splits_sequence else rows)
        return setting.dropout(hidden, setting.config.embedding_dropout, batch.key, "embedding")


class Sublayer:
    """A norm, a GEMM into the tensor-parallel region, and a GEMM out of it."""

    def __init__(
        self, setting: Setting, name: str, widths: tuple[int, int], biases: tuple[bool, bool]
    ) -> None:
        hidden = setting.config.hidden
        self.name, self._setting, self._norm = name, setting, Norm(setting, f"{name}.norm")
        self._inward = setting.matrix(f"{name}.inward", widths[0], hidden, split_dim=0)
        self._inward_bias = setting.split_bias(f"{name}.inward_bias", widths[0]) if biases[0] else None
        self._outward = setting.matrix(f"{name}.outward", hidden, widths[1], split_dim=1)
        self._outward_bias = setting.replicated(f"{name}.outward_bias", hidden) if biases[1] else None
        products = self._inward, self._inward_bias, self._outward, self._outward_bias
        self.weights = self._norm.scale, self._norm.shift, *products

    def __call__(self, hidden: Tensor, between: Callable[[Tensor], Tensor], batch: MicroBatch) -> Tensor:
        setting = self._setting
        inside = between(
            ColumnProduct.apply(self._norm(hidden), self._inward, self._inward_bias, setting.region)
        )
        update = RowProduct.apply(inside, self._outward, setting.region)
        if self._outward_bias:
            update = update + self._outward_bias.tracked(hidden)
        return hidden + setting.dropout(update, setting.config.residual_dropout, batch.key, self.name)


class Layer(Piece):
    label = "layer"

    def __init__(self, setting: Setting, number: int, attend: CausalAttention) -> None:
        super().__init__()
        config = setting.config
        self._setting, self._attend = setting, attend
        self._attention = Sublayer(
            setting,
            f"layers.{number}.attention",
            (config.qkv_width, config.heads * config.head_size),
            (config.qkv_bias, config.output_bias),
        )
        self._feed_forward = Sublayer(
            setting,
            f"layers.{number}.feed_forward",
            (config.expanded_width, config.feed_forward),
            (config.feed_forward_bias, config.feed_forward_bias),
        )
        normed = ("queries", "keys") if config.head_norms else ()
        self._head_norms = [Norm(setting, f"layers.{number}.{name}.norm", of_heads=True) for name in normed]
        scales = (norm.scale for norm in self._head_norms)
        self.units = [setting.unit(*self._attention.weights, *self._feed_forward.weights, *scales)]

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        key = batch.key, self._attention.name, "heads", self._setting.groups.tensor.index
        hidden = self._attention(
            hidden, partial(self._attend, dropout_key=key, norms=self._head_norms), batch
        )
        return self._feed_forward(hidden, self._activate, batch)

    def _activate(self, expanded: Tensor) -> Tensor:
        config = self._setting.config
        if not config.gated:
            return _ACTIVATIONS[config.activation](expanded)
        # Gates and values alternate, so that every split keeps each pair on one rank.
        gate, value = torch.unflatten(expanded, -1, (-1, 2)).unbind(-1)
        return _ACTIVATIONS[config.activation](gate) * value


class Head(Piece):
    """Gives the micro-batch's part of the mean loss of its pipeline."""

    label = "head"

    def __init__(self, setting: Setting, words: Unit) -> None:
        super().__init__()
        self._setting, self._words, self._norm = setting, words.weights[0], Norm(setting, "norm")
        self.units = [setting.unit(self._norm.scale, self._norm.shift), words]

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        setting = self._setting
        logits = ColumnProduct.apply(self._norm(hidden), self._words, None, setting.region)
        losses: Tensor = CrossEntropy.apply(
            logits, batch.targets, setting.config.vocabulary, setting.groups.tensor
        )
        return losses.mean() / setting.layout.micro_batches
