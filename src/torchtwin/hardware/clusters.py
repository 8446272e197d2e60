"""A cluster: nodes of like GPUs, and the links inside and between them."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import suggestion
from torchtwin.hardware.topologies import Topology, rings
from torchtwin.ops import CollectiveKind

Operation = Literal[CollectiveKind, "send_recv"]
"""A twin's kinds of collective, and nccl-tests' ring in which every rank sends to the next."""

Library = Literal["textbook", "nccl", "gloo"]
Side = Literal["intra_node", "inter_node"]
Curve = tuple[tuple[float, float], ...]
"""Points of (size, value), in ascending order."""

NVLINK_AT_LEAST = 100e9
USUAL_GPUS_PER_NODE = 8
_STEEPEST_TREND = 2.0


class Link(Struct, frozen=True, kw_only=True):
    """Bandwidths are bytes a second for one GPU in one direction, and times are seconds."""

    bandwidth: float
    latency: float
    """One hop of a small message."""
    small_bandwidth: float | None = None
    """Of the protocol that has that latency. None where one protocol serves every size."""
    bulk_latency: float = 0.0
    """Of the protocol that reaches `bandwidth`: its start inside a node, and each step between nodes."""
    channel_bandwidth: float | None = None
    """Of one of the channels over which NCCL spreads a send."""
    switch_bandwidth: float | None = None
    """Into a switch that adds up what it is sent (NVLink SHARP)."""
    node_bandwidth: float | None = None
    """Of all of a node's GPUs together, where they share network cards."""
    burst: float = 0.0
    """Bytes that a rate limiter lets through at once after a pause."""
    topology: Topology = "switch"
    """Without a switch, the rates are those of a group that has the whole node."""
    share_at: Curve = ()
    """By a group's ranks on a node, the share of the rates that it gets, in place of the topology's."""

    @property
    def is_even(self) -> bool:
        """Whether a group of any size gets the same rates."""
        return self.topology == "switch" and not self.share_at

    @property
    def is_pcie(self) -> bool:
        return self.bandwidth < NVLINK_AT_LEAST

    def share(self, ranks: int, gpus_per_node: int) -> float:
        """Beyond the sizes in `share_at`, the trend of the nearest two goes on for one doubling."""
        if not self.share_at:
            return rings(self.topology, ranks) / rings(self.topology, gpus_per_node)
        points = self.share_at
        if len(points) > 1:
            below, above = (
                _one_doubling_on(points[1], points[0], 0.5),
                _one_doubling_on(points[-2], points[-1], 2),
            )
            points = (below, *points, above)
        return interpolate(points, ranks)

    def at_bandwidth(self, bandwidth: float) -> "Link":
        """The same link, with all its rates scaled alike."""
        rates = ("small_bandwidth", "channel_bandwidth", "switch_bandwidth", "node_bandwidth")
        scale = bandwidth / self.bandwidth
        scaled = {name: rate * scale for name in rates if (rate := getattr(self, name))}
        return replace(self, bandwidth=bandwidth, **scaled)


def interpolate(curve: Curve, size: float) -> float:
    """Straight between points on logarithmic axes, and level beyond the ends."""
    position = bisect_left(curve, (size,))
    if position in (0, len(curve)):
        return curve[min(position, len(curve) - 1)][1]
    (low, first), (high, second) = curve[position - 1], curve[position]
    share = math.log(max(size, 1) / max(low, 1)) / math.log(max(high, 2) / max(low, 1))
    return math.exp(math.log(first) + share * math.log(second / first))


def _one_doubling_on(inner: tuple[float, float], end: tuple[float, float], by: float) -> tuple[float, float]:
    slope = math.log(end[1] / inner[1]) / math.log(end[0] / inner[0])
    return end[0] * by, end[1] * by ** max(-_STEEPEST_TREND, min(slope, _STEEPEST_TREND))


class Layout(NamedTuple):
    """How the ranks of a group lie on the nodes."""

    ranks: int
    nodes: int = 1
    fewest: int = 1
    """Ranks on the node that has fewest, whose network cards are the group's narrowest way."""
    most: int = 1
    sharing: float = 1.0
    """How many groups like it use each node at once."""

    @classmethod
    def packed(cls, ranks: int, per_node: int) -> "Layout":
        """Alone on the cluster, with each node filled before the next, as nccl-tests runs."""
        return cls(ranks, -(-ranks // per_node), ranks % per_node or per_node, min(ranks, per_node))

    @property
    def busy(self) -> int:
        """The GPUs of a node that communicate at once, in this group and in those like it."""
        return round(self.most * self.sharing)

    @property
    def side(self) -> Side:
        return "inter_node" if self.nodes > 1 else "intra_node"


class Correction(Struct, frozen=True):
    """Measured time over modelled time, for one operation on one layout."""

    operation: Operation
    nodes: int
    per_node: int
    ratios: Curve

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @property
    def side(self) -> Side:
        return "inter_node" if self.nodes > 1 else "intra_node"

    def covers(self, nbytes: int) -> bool:
        """Whether sizes near this one were measured. A first ratio of 1 only fades the others out."""
        least = self.ratios[len(self.ratios) > 1 and self.ratios[0][1] == 1][0]
        return (least <= 2**12 or least / 2 <= nbytes) and nbytes <= 2 * self.ratios[-1][0]


class PeerAllReduce(NamedTuple):
    """A serving engine's own all-reduce inside a node, in which ranks read each other's buffers."""

    latency: float
    """Seconds for each time that the ranks meet."""
    efficiency: float
    """Its share of the link's bandwidth."""


class Cluster(Struct, frozen=True, kw_only=True):
    gpus_per_node: int
    intra_node: Link | None = None
    inter_node: Link | None = None
    target: str | None = None
    """The name or file of its GPU."""
    library: Library = "textbook"
    """Whose algorithms the collectives follow."""
    launch: float = 0.0
    """Seconds that every collective takes before its first hop."""
    host_per_peer: float = 0.0
    """Seconds that the host spends on a collective for each other rank, as when it checks that they agree."""
    peer_all_reduce: PeerAllReduce | None = None
    """Used wherever it is quicker than the library's. No file holds it."""
    corrections: tuple[Correction, ...] = ()
    cores: float | None = None
    """Of one rank, where its compute and its transfers compete for them."""
    cpu_us: dict[Operation, Curve] = {}
    """The CPU time that a rank spends on a step of an operation, by the bytes that it sends in that step."""
    lag_us: Curve = ()
    """How far the slowest rank falls behind, by the microseconds that the ranks have computed on their CPUs."""
    source: str = "the cluster"
    """What messages call it."""

    def link(self, side: Side) -> Link:
        link = self.inter_node if side == "inter_node" else self.intra_node
        if link is None:
            where = "on different nodes" if side == "inter_node" else "on one node"
            raise TorchtwinError(
                f"{self.source} has no [{side}] section, so it cannot time ranks {where} (gpus_per_node = "
                f"{self.gpus_per_node}). Add the section with a bandwidth and a latency, or calibrate with "
                f"ranks {where}."
            )
        return link

    def corrections_for(self, operation: Operation, side: Side) -> list[Correction]:
        operation = "send" if operation == "recv" else operation
        return [each for each in self.corrections if (each.operation, each.side) == (operation, side)]

    def layout(self, ranks: Iterable[int], world_size: int | None = None) -> Layout:
        """Where some global ranks lie. With `world_size`, the nodes' other ranks are taken to be in groups
        like this one, which communicate at the same moment."""
        counts: dict[int, int] = {}
        for rank in ranks:
            counts[rank // self.gpus_per_node] = counts.get(rank // self.gpus_per_node, 0) + 1
        fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
        sharing = max(1.0, min(world_size or 0, self.gpus_per_node) / most)
        return Layout(max(1, sum(counts.values())), max(1, len(counts)), fewest, most, sharing)

    def with_bandwidth(self, side: Side, bandwidth: float) -> "Cluster":
        return replace(self, **{side: self.link(side).at_bandwidth(bandwidth)})


_BY_LETTERS: dict[str, Operation] = {name.replace("_", ""): name for name in get_args(Operation)}


def operation_named(name: str) -> Operation | None:
    return _BY_LETTERS.get(re.sub(r"[-_\s]", "", name.lower()).removesuffix("perf"))


def parse_operation(name: str) -> Operation:
    operation = operation_named(name)
    if operation is None:
        raise TorchtwinError(f"there is no operation {name}. {suggestion(name, get_args(Operation))}")
    return operation
