"""Where a unit's weights, gradient and optimizer state lie on one rank, and in which dtype."""

from functools import cached_property

from torchtwin.ops import item_bytes
from torchtwin.planning.groups import On, replica_counts
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.tape import Tensor
from torchtwin.planning.passes.writer import Unit, UnitKey
from torchtwin.twin import Role


class UnitState:
    def __init__(self, key: UnitKey, unit: Unit, layout: Layout, of_head: bool = False) -> None:
        trainer, of_experts, wide = layout.trainer, key.holds == "experts", layout.wide_dtype
        self.key, self.unit, self.layout, self.trains = key, unit, layout, not key.frozen
        self.of_head = of_head
        self.shards, self.copies = replica_counts(layout, of_experts)
        self.among, self.across = (
            (On.EXPERT_SHARDS, On.EXPERT_COPIES) if of_experts else (On.SHARDS, On.COPIES)
        )
        is_alone = self.shards * self.copies == 1 and layout.offload != "parameters"
        self.splits_weights = trainer.always_sharded or (layout.shard in ("full", "hybrid") and not is_alone)
        self.splits_gradient = self.splits_weights or (layout.shard == "gradients" and not is_alone)
        self.splits_state = self.splits_weights or (layout.shard != "none" and not is_alone)
        self.is_fsdp2 = self.splits_weights and not trainer.accumulates
        """Shards are in float32, and are copied into and out of what travels."""
        self.whole = -(-unit.nbytes // item_bytes(wide) // self.shards) * self.shards
        self.share = self.whole // self.shards
        self.owned = self.share if self.splits_state else self.whole
        self.gradient_dtype = (
            "float32" if self.is_fsdp2 else layout.grad_dtype if wide == "bfloat16" else wide
        )
        self._on_host = layout.offload in ("optimizer", "parameters")

    @cached_property
    def weights(self) -> Tensor:
        is_widened = self.is_fsdp2 and (self.trains or self.layout.trainer.always_sharded)
        length, dtype = self.share if self.splits_weights else self.whole, self.layout.wide_dtype
        on_host = self.layout.offload == "parameters"
        return self.of_step("weights", length, "float32" if is_widened else dtype, "parameter", on_host)

    @cached_property
    def narrow_weights(self) -> Tensor | None:
        nbytes = self.unit.narrow_bytes // (self.shards if self.splits_weights else 1)
        return self.of_step("narrow weights", nbytes, "uint8") if nbytes else None

    @cached_property
    def gradient(self) -> Tensor:
        length = self.share if self.splits_gradient else self.whole
        return self.of_step(
            "gradient", length, self.gradient_dtype, "gradient", self.layout.offload == "parameters"
        )

    @cached_property
    def bucket(self) -> Tensor | None:
        is_copied = self.layout.trainer.buckets and self.shards > 1 and not self.splits_gradient
        return self.of_step("bucket", self.whole, self.layout.wide_dtype, "gradient") if is_copied else None

    @cached_property
    def master(self) -> Tensor:
        """What the optimizer updates."""
        is_wanted = self.layout.trainer.master_weights or self.splits_state or self._on_host
        is_there = self.weights.dtype == "float32" and self._on_host == (self.weights.spec.device == "cpu")
        if is_there or not is_wanted:
            return self.weights.view(self.owned)
        return self.of_step("master", self.owned, "float32", "optimizer_state", self._on_host)

    @cached_property
    def moments(self) -> list[Tensor]:
        dtype = self.master.dtype
        return [
            self.of_step(name, self.owned, dtype, "optimizer_state", self._on_host)
            for name in ("mean", "variance")
        ]

    @property
    def keeps_gradient(self) -> bool:
        """From step to step. Otherwise the first backward pass makes it."""
        trainer, layout = self.layout.trainer, self.layout
        is_summed_wider = self.gradient_dtype != layout.wide_dtype and not self.is_fsdp2
        return trainer.accumulates or is_summed_wider or layout.cuda_graphs or layout.offload == "parameters"

    def lasting_bytes(self, device: str) -> int:
        """Of all that is there for the whole of a step."""
        held = [self.weights, self.narrow_weights]
        if self.trains:
            held += [self.master, *self.moments, self.bucket]
            held += [self.gradient] * (self.keeps_gradient or self.layout.micro_batches > 1)
        return sum(
            {
                each.buffer: each.buffer.nbytes or 0 for each in held if each and each.spec.device == device
            }.values()
        )

    def of_step(
        self, name: str, length: int, dtype: str, role: Role | None = None, on_host: bool = False
    ) -> Tensor:
        place = {"device": "cpu", "pinned": True} if on_host else {}
        return Tensor.named(
            (name, self.key), (length,), dtype, depth=self.depth, per_micro_batch=False, role=role, **place
        )

    def of_micro_batch(self, name: object, length: int, dtype: str) -> Tensor:
        return Tensor.named((name, self.key, self.of_head), (length,), dtype, depth=self.depth)

    @property
    def depth(self) -> int | None:
        """The embedding and the head may share their words."""
        return None if self.key.holds == "words" else 0
