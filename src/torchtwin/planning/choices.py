"""From the choices that a user gives, to whole layouts: the one that they name, or all that a search may try."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from torchtwin.models import Model
from torchtwin.planning.cuts import usual_cuts
from torchtwin.planning.layout import Layout, Recompute, clashes

_MOST_TOKENS = 1 << 16
"""In a micro-batch. Kernels gain nothing from more."""
_SHORTEST_CONTEXT = 4096
"""Of a rank's part of a sequence. A ring's hops outlast the attention of a shorter one."""
MOST_CHUNKS, _WIDEST_TP = 4, 16


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


class Choices:
    """`given` are fields of `Layout`, with the trainer among them."""

    def __init__(self, model: Model, given: Mapping[str, Any], gpus: int, gpus_per_node: int) -> None:
        self.model, self.given, self.gpus, self.gpus_per_node = model, given, gpus, gpus_per_node
        self._trainer = given["trainer"]

    def layout(self, **chosen: Any) -> Layout:
        """What is neither given nor chosen is as its trainer has it."""
        model, trainer, values = self.model, self._trainer, {**chosen, **self.given}
        tp, pp, dp, cp, ep = (values.get(name, 1) for name in ("tp", "pp", "dp", "cp", "ep"))
        stored, own_ranks = model.quantization, max(self.gpus_per_node // tp, 1)
        splits_experts = ep == 1 or "expert_tp" not in trainer.lacks
        is_static = pp == ep == 1 and values.get("offload", "none") == "none"
        usual = {
            "sequence_parallel": tp > 1 and (trainer.splits_sequence or bool(model.experts)),
            "expert_tp": tp // (ep // math.gcd(ep, dp * cp)) or 1 if model.experts and splits_experts else 1,
            "grad_dtype": trainer.gradients,
            "mtp": model.prediction_depth * trainer.predicts_ahead * (not values.get("lora")),
            "quantize": stored.format if stored and values.get("lora") else "none",
            "cuda_graphs": trainer.captures_graphs and is_static,
        }
        if values.get("shard") == "hybrid":
            usual["shard_size"] = (
                math.gcd(own_ranks, dp * cp) if own_ranks > 1 else max(divisors(dp * cp)[-2:][0], 1)
            )
        if values.get("overlap") == "all" and ep > 1 and values.get("expert_tp", usual["expert_tp"]) == 1:
            usual["dispatcher"] = "all-to-all" if trainer.always_sharded else "deepep"
        layout = Layout(**usual | values)
        return (
            layout
            if layout.stage_layers or clashes(model, layout)
            else replace(layout, stage_layers=usual_cuts(model, layout))
        )

    def degrees(self) -> Iterator[dict[str, int]]:
        """Every split of the GPUs. Tensor parallelism between nodes is left to those who ask for it."""
        gpus, given = self.gpus, self.given
        is_implied = "pp" in given and "dp" in given
        tps = [tp for tp in divisors(gpus) if tp <= min(self.gpus_per_node, _WIDEST_TP) or is_implied]
        cps = [cp for cp in divisors(gpus) if cp == 1 or given["seq"] >= cp * _SHORTEST_CONTEXT]
        for tp, cp, pp in product(
            self._among("tp", tps), self._among("cp", cps), self._among("pp", divisors(gpus))
        ):
            if tp * cp * pp * (dp := given.get("dp", gpus // (tp * cp * pp))) == gpus:
                yield {"tp": tp, "cp": cp, "pp": pp, "dp": dp}

    def splits(self) -> Iterator[Layout]:
        """Every layout that divides, with its most thorough sharding and one chunk on each stage."""
        experts, batch, seq = self.model.experts, self.given["batch"], self.given["seq"]
        for degrees in (each for each in self.degrees() if batch % each["dp"] == 0):
            tp, cp, dp = degrees["tp"], degrees["cp"], degrees["dp"]
            sizes = [size for size in divisors(batch // dp) if size == 1 or size * seq <= _MOST_TOKENS * cp]
            eps = divisors(math.gcd(experts.count, tp * cp * dp)) if experts else [1]
            splitting = (
                [False, True] if tp > 1 and not experts and not self._trainer.splits_sequence else [tp > 1]
            )
            shard = self._shards(degrees["pp"], dp * cp)[-1]
            for size, ep, sequence_parallel in product(
                self._among("micro_batch", sizes),
                self._among("ep", eps),
                self._among("sequence_parallel", splitting),
            ):
                for expert_tp in (
                    self._among("expert_tp", [1, tp][: 1 + (tp > 1)]) if ep > 1 else [tp if experts else 1]
                ):
                    chosen = {
                        "micro_batch": size,
                        "ep": ep,
                        "expert_tp": expert_tp,
                        "sequence_parallel": sequence_parallel,
                    }
                    if (layout := self.layout(**degrees, **chosen, shard=shard)).stage_layers and not clashes(
                        self.model, layout
                    ):
                        yield layout

    def variants(self, split: Layout) -> Iterator[Layout]:
        """With each sharding and each interleaving."""
        kept = ("tp", "cp", "pp", "dp", "ep", "expert_tp", "micro_batch", "sequence_parallel", "recompute")
        most = min(MOST_CHUNKS, len(self.model.layers) // split.pp) if split.pp > 1 else 1
        for shard, chunks in product(
            self._shards(split.pp, split.dp * split.cp),
            self._among("interleave", list(range(1, max(most, 1) + 1))),
        ):
            layout = self.layout(
                **{name: getattr(split, name) for name in kept}, shard=shard, interleave=chunks
            )
            if not clashes(self.model, layout):
                yield layout

    def recomputing_more(self, layout: Layout) -> Layout | None:
        """That never saves time or energy. Where only attention would be recomputed, flash keeps nothing to drop."""
        selects = layout.attention == "eager" or self._trainer.kernels == "compiled"
        levels: list[Recompute] = self._among(
            "recompute", ["none", "selective", "full"] if selects else ["none", "full"]
        )
        later = levels[levels.index(layout.recompute) + 1 :]
        return replace(layout, recompute=later[0]) if later else None

    def _shards(self, pp: int, replicas: int) -> list[str]:
        """From the least thorough."""
        if self.given.get("offload") == "parameters":
            return self._among("shard", ["full"])
        found = ["none", "optimizer", *["gradients"] * (not self._trainer.accumulates)]
        if pp == 1 or self._trainer.always_sharded:  # Megatron's FSDP runs in no pipeline.
            found += [*["hybrid"] * (replicas > self.gpus_per_node), "full"]
        if pp > 1 and self._trainer.always_sharded:
            found.remove("gradients")  # Its pipelines keep their gathered weights anyway.
        return self._among("shard", found if replicas > 1 or self.model.experts else ["none"])

    def _among(self, name: str, values: list[Any]) -> list[Any]:
        if name in self.given:
            return [self.given[name]]
        lacks = self._trainer.lacks.get(name)
        return (
            values
            if lacks is None
            else [each for each in values if each not in lacks]
            if lacks
            else values[:1]
        )
