"""The ways in which a library can carry out an operation. It takes whichever is quickest for the size.

Sizes are nccl-tests': the larger of the two buffers on one rank.

- Ring: all-reduce, all-gather, reduce-scatter, broadcast, reduce; the link inside a node, or the cards of the
  group's ranks on its emptiest node.
- Tree: all-reduce and barrier across nodes; the same links, with hops that grow as the logarithm of the nodes.
- PAT: all-gather and reduce-scatter under NCCL, with one rank on each node; three quarters of a card, with fewer
  hops than a ring.
- Switch: all-reduce inside a node; `switch_bandwidth`.
- Direct: all-to-all, gather, scatter, sends; the share that crosses each link; NCCL's channels.

Transfers that are under way together slow each other where they need more than all of a link.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torchtwin.hardware.clusters import Cluster, Layout, Link, Operation
from torchtwin.hardware.topologies import rings

# A ring has one step that only copies the rank's own share. Over NVLink that is a large part of the time.
# Read from how time grows from 2 to 8 ranks in aiconfigurator's and vTrain's tables.
_COPY_SPEEDUP, _SLOWEST_COPY = 2.2, 400e9
# What is left of NVLink's rate in a ring that also crosses nodes, and of any link's rate in a tree.
# Read from 16-rank tables in GoogleCloudPlatform/cluster-toolkit and aws-samples/aws-do-eks, and an 80-rank log.
_CROSSING_EFFICIENCY, _TREE_EFFICIENCY = 0.9, 0.87
_TREE_FILL_S = 15e-6
# What the low-latency protocol gets of cards that a node's GPUs share, as NCCL's own model has it.
_SMALL_SHARE = 0.25
# NCCL spreads sends over channels: these in all inside a node, and two to a peer on up to eight nodes.
# From NCCL's source, and the send-receive logs of xxrjun/nccl-tests-cluster.
_CHANNELS, _CHANNEL_PART_BYTES, _NODES_WITH_TWO_CHANNELS = 32, 16 * 2**20, 8
_RELAYED_CHANNEL_EFFICIENCY = 0.61
# NCCL's own figures for PAT, in src/graph/tuning.cc: its share of a ring's rate, and its time for each rank.
_PAT_EFFICIENCY, _PAT_RANK_S = 0.75, 2.8e-6

_NO_LINK = Link(bandwidth=math.inf, latency=0.0)
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")


class Route(NamedTuple):
    """Takes `latency + max(floor, size * max(intra, inter, pace)) + size * copy` seconds."""

    name: str
    latency: float
    intra: float
    """Seconds for which each byte of the size holds the link inside the node."""
    inter: float
    pace: float = 0.0
    """Seconds a byte, where the protocol cannot keep the links busy."""
    copy: float = 0.0
    floor: float = 0.0

    @property
    def slowest(self) -> float:
        return max(self.intra, self.inter, self.pace)

    def seconds(self, nbytes: float) -> float:
        return self.latency + max(self.floor, nbytes * self.slowest) + nbytes * self.copy


def bus_factor(operation: Operation, ranks: int) -> float:
    """What nccl-tests multiplies size over time by, to give the bus bandwidth."""
    if operation in ("broadcast", "reduce", "send", "recv", "send_recv"):
        return 1.0
    return (2 if operation in ("all_reduce", "barrier") else 1) * (ranks - 1) / ranks


def steps(operation: Operation, ranks: int) -> int:
    """How many messages a rank sends or takes, one after another."""
    if operation in ("broadcast", "reduce", "send", "recv", "send_recv"):
        return 1
    if operation == "barrier":
        return _depth(ranks)
    return (2 if operation == "all_reduce" else 1) * (ranks - 1)


def routes(cluster: Cluster, operation: Operation, layout: Layout) -> list[Route]:
    if layout.ranks == 1:
        return [Route("none", 0.0, 0.0, 0.0)]
    group = _Group(cluster, layout)
    if cluster.library == "gloo":
        found = list(group.gloo(operation))
    elif operation in ("all_reduce", "barrier"):
        found = [*group.ring("all_reduce"), *group.tree(), *group.switch()]
    elif operation in ("all_gather", "reduce_scatter"):
        found = [*group.ring(operation), *group.pat()]
    elif operation in ("broadcast", "reduce"):
        found = list(group.ring(operation))
    elif operation in ("all_to_all", "gather", "scatter"):
        found = list(group.direct(operation))
    else:
        found = list(group.send(in_ring=operation == "send_recv"))
    return [route._replace(latency=route.latency + cluster.launch) for route in found]


def peer_routes(cluster: Cluster, layout: Layout) -> Iterator[Route]:
    """Each rank reads all of every peer's buffer; or it adds up its own share, and then reads the others' sums."""
    if cluster.peer_all_reduce is None or layout.nodes > 1 or (link := _Group(cluster, layout).intra).is_pcie:
        return
    latency, efficiency = cluster.peer_all_reduce
    rate = link.bandwidth * efficiency
    yield Route("one-shot", latency, (layout.ranks - 1) / rate, 0.0)
    yield Route("two-shot", 2 * latency, bus_factor("all_reduce", layout.ranks) / rate, 0.0)


def _depth(count: int) -> int:
    return (count - 1).bit_length()


class _Group:
    def __init__(self, cluster: Cluster, layout: Layout) -> None:
        self.ranks, self.nodes, self.fewest, self.most, self.sharing = layout
        self.nccl = cluster.library == "nccl"
        self.intra = _NO_LINK
        if self.most > 1:
            link = cluster.link("intra_node")
            share = min(
                link.share(count, cluster.gpus_per_node) for count in (self.fewest, self.most) if count > 1
            )
            self.intra = link.at_bandwidth(link.bandwidth * share)
        self.inter = cluster.link("inter_node") if self.nodes > 1 else _NO_LINK

    def cards(self, count: int) -> float:
        """The bandwidth out of a node through the network cards of `count` of the group's ranks."""
        return min(count * self.inter.bandwidth, (self.inter.node_bandwidth or math.inf) / self.sharing)

    def ring(self, operation: Operation) -> Iterator[Route]:
        """Each rank's card carries one of several rings, so a node leaves by all of them at once."""
        laps = 2 if operation == "all_reduce" else 1
        sent = bus_factor(operation, self.ranks)
        crossings = min(self.nodes, self.ranks - 1) if self.nodes > 1 else 0
        path = (self.ranks - 1 - crossings) * self.intra.latency + crossings * self.inter.latency
        # A ring that leaves a node does not close inside it, which frees a mesh's links for one more.
        inside = sent * (1 - 1 / self.most) if self.nodes > 1 and self.intra.topology == "mesh" else sent
        intra = inside / self.intra.bandwidth
        pace = intra / _CROSSING_EFFICIENCY if self.nccl and self.nodes > 1 else 0.0
        copy = self._copy() if operation in _RINGS else 0.0
        route = Route("ring", laps * path, intra, sent / self.cards(self.fewest), pace, copy)
        # With large messages, every step waits for its slowest hop.
        bulk_s = laps * (self.ranks - 1) * self.inter.bulk_latency
        return self._protocols(route, inside, sent / self.fewest, bulk_s)

    def pat(self) -> Iterator[Route]:
        """Parallel aggregated trees, which NCCL has from 2.23 for groups with one rank on each node."""
        if self.nccl and self.most == 1:
            hop = max(self.inter.latency, self.inter.bulk_latency)
            inter = bus_factor("all_gather", self.ranks) / self.cards(1)
            latency = _depth(self.ranks) * hop + self.ranks * _PAT_RANK_S
            yield Route("pat", latency, 0.0, inter, inter / _PAT_EFFICIENCY)

    def tree(self) -> Iterator[Route]:
        """Up a chain inside each node and a double binary tree between them, and down again."""
        if self.nodes == 1:
            return
        # Until there are four nodes, none has two children, so less leaves a node than in a ring.
        sent = min(self.nodes, 4) / 2 if self.nccl and (self.fewest > 2 or self.nodes > 2) else 2.0
        intra, inter = 2 / self.intra.bandwidth, sent / self.cards(self.fewest)
        if self.intra.switch_bandwidth and self.fewest > 2:
            intra = min(intra, (1 + 1 / self.most) / self.intra.switch_bandwidth)
        inside, between = 2 * (self.most - 1), 2 * _depth(self.nodes)
        latency = inside * self.intra.latency + between * self.inter.latency
        route = Route("tree", latency, intra, inter, max(intra, inter) / _TREE_EFFICIENCY)
        bulk_s = (inside + between) * (self.inter.bulk_latency + _TREE_FILL_S)
        yield from self._protocols(route, 2.0, sent / self.fewest, bulk_s)

    def switch(self) -> Iterator[Route]:
        """Every rank sends all that it has to the switch once, and its share of the sum once more."""
        if self.nodes == 1 and self.ranks > 2 and self.intra.switch_bandwidth:
            intra = (1 + 1 / self.ranks) / self.intra.switch_bandwidth
            yield Route("switch", 4 * self.intra.latency + self.intra.bulk_latency, intra, 0.0)

    def direct(self, operation: Operation) -> Iterator[Route]:
        """A share goes straight to each peer, or from each to the root."""
        near, far = (self.most - 1) / self.ranks, (self.ranks - self.fewest) / self.ranks
        card = self.cards(self.most) / self.most if operation == "all_to_all" else self.cards(1)
        # Peers are served side by side, a node's worth at a time.
        latency = _depth(self.most) * self.intra.latency + (self.nodes - 1) * self.inter.latency
        route = Route("direct", latency, near / self.intra.bandwidth, far / card, copy=self._copy())
        return self._protocols(route, near, far, (self.nodes - 1) * self.inter.bulk_latency)

    def send(self, *, in_ring: bool) -> Iterator[Route]:
        link = self.inter if self.nodes > 1 else self.intra
        # Without a switch, a rank has only the link that leads to its one peer.
        spread = rings(self.intra.topology, self.most) if self.most > 2 else 1
        route = Route("direct", link.latency, spread / self.intra.bandwidth, 1 / self.cards(1))
        if not link.channel_bandwidth:
            yield route
        elif self.nodes > 1:
            channels: float = 2 if self.nodes <= _NODES_WITH_TWO_CHANNELS else 1
            if in_ring and channels == 1 and self.most > 1:
                # A node's last GPU sends to the next node's first, and so through another GPU's card.
                channels = _RELAYED_CHANNEL_EFFICIENCY
            yield route._replace(pace=1 / (channels * link.channel_bandwidth))
        else:
            # More channels join in only as each one's part grows past a limit.
            channels = max(1, _CHANNELS >> _depth(self.ranks))
            yield route._replace(pace=1 / (channels * link.channel_bandwidth))
            yield route._replace(floor=_CHANNEL_PART_BYTES / link.channel_bandwidth)

    def gloo(self, operation: Operation) -> Iterator[Route]:
        """One connection to each peer, so a node leaves by one card, and each step waits for the slowest."""
        if operation in ("all_to_all", "gather", "scatter"):
            yield from self.direct(operation)
            return
        # gloo scatters a reduction by reducing all of it.
        operation = "all_reduce" if operation == "reduce_scatter" else operation
        sent, count = bus_factor(operation, self.ranks), steps(operation, self.ranks)
        if operation == "broadcast":
            sent = count = _depth(self.ranks)
        latency = count * max(self.intra.latency, self.inter.latency)
        yield Route("ring", latency, sent / self.intra.bandwidth, sent / self.cards(1))

    def _copy(self) -> float:
        if not self.nccl or self.nodes > 1:
            return 0.0
        return 1 / self.ranks / max(_COPY_SPEEDUP * self.intra.bandwidth, _SLOWEST_COPY)

    def _protocols(self, route: Route, near: float, far: float, bulk_between_nodes: float) -> Iterator[Route]:
        """A protocol that starts at once, and one that reaches the links' full rate.

        `near` and `far` are the shares of the size that a rank sends inside its node, and through its card.
        """
        loads = ((near, self.intra), (far, self.inter))
        slowed = [load / link.small_bandwidth for load, link in loads if link.small_bandwidth]
        if not slowed:
            yield route
            return
        if self.inter.small_bandwidth and self.inter.node_bandwidth:
            slowed.append(far * self.most * self.sharing / (_SMALL_SHARE * self.inter.node_bandwidth))
        yield route._replace(pace=max(route.pace, *slowed))
        yield route._replace(latency=max(route.latency + self.intra.bulk_latency, bulk_between_nodes))
