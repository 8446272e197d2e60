"""What a user asks of `serving`, and the layouts that it leaves open."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

from torchtwin.estimator import Machine
from torchtwin.hardware.clusters import Cluster
from torchtwin.models import Model
from torchtwin.planning.serving.engines import Host
from torchtwin.planning.serving.layout import Layout, clashes
from torchtwin.planning.serving.loads import Lengths, Requests
from torchtwin.planning.serving.outcomes import Limits
from torchtwin.planning.serving.replica import Replica

Objective = Literal["gpu", "cost", "energy"]

_WIDEST_TP, _WIDEST_EP, _DEEPEST = 16, 16, 16


class Place(NamedTuple):
    machine: Machine
    price_per_hour: float | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Question:
    """What is None is left to the search, or to the engine's defaults. At most one of the three loads is given."""

    model: Model
    source: str
    usual: Layout
    """On one GPU."""
    host: Host
    lengths: Lengths
    limits: Limits
    concurrency: int | None = None
    rate_per_s: float | None = None
    arrivals: Requests | None = None
    requests: int | None = None
    """Of a closed loop."""
    gpus: int | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: bool | None = None
    ep_size: int | None = None
    max_batch: int | None = None
    max_tokens: int | None = None

    @property
    def is_open(self) -> bool:
        return self.rate_per_s is not None or self.arrivals is not None

    @property
    def is_one_layout(self) -> bool:
        return self.tp is not None and (self.is_open or self.concurrency is not None)

    def replica(self, layout: Layout, machine: Machine) -> Replica:
        max_tokens = self.max_tokens or layout.engine.usual_limits(machine.gpu.spec)[1]
        return Replica(self.model, replace(layout, max_tokens=max_tokens), self.host, machine, self.lengths)

    def layouts(self, machine: Machine) -> Iterator[Layout]:
        """They need not divide."""
        cluster, gpus = machine.cluster, self.gpus
        sizes = [size for size in range(1, _DEEPEST + 1) if (gpus % size if gpus else size & size - 1) == 0]
        tps = (
            [self.tp]
            if self.tp
            else [size for size in sizes if size <= min(cluster.gpus_per_node, _WIDEST_TP)]
        )
        pps = [self.pp or 1] if self.pp or self.is_one_layout else sizes
        for tp, pp in product(tps, pps):
            yield from (replace(self.usual, tp=tp, pp=pp, ep=ep) for ep in self._eps(tp, pp, sizes))

    def clashes(self, layout: Layout, cluster: Cluster) -> list[str]:
        found, (tp, pp) = clashes(self.model, layout), (layout.tp, layout.pp)
        split = f"--tp {tp}" + f" × --pp {pp}" * (pp > 1)
        if self.gpus and self.dp and tp * pp * self.dp != self.gpus:
            found.insert(0, f"{split} × --dp {self.dp} does not make --gpus {self.gpus}")
        elif self.gpus and self.gpus % layout.gpus:
            split = f"--ep-size {layout.ep}" if layout.dp > 1 else split
            found.insert(0, f"{split} does not divide --gpus {self.gpus}")
        if layout.gpus > cluster.gpus_per_node and not cluster.inter_node:
            found.append(
                f"{layout.gpus} GPUs are more than {cluster.source} has, and need a --cluster with [inter_node]"
            )
        return found

    def _eps(self, tp: int, pp: int, sizes: list[int]) -> list[int]:
        if (
            self.ep_size
            or self.ep is False
            or (self.ep is None and (self.is_one_layout or not self.model.experts))
        ):
            return [self.ep_size or 1]
        if self.is_one_layout:
            return [tp if pp > 1 else self.gpus or tp]
        # Attention is either split or data parallel, as engines' recipes have it.
        wider = [size for size in sizes if tp < size <= _WIDEST_EP and pp == 1 and (tp == 1 or self.tp)]
        return list(dict.fromkeys([*[1] * (not self.ep), *[tp] * (tp > 1 or not wider), *wider]))
