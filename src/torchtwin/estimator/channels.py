"""Who talks to whom, and which ranks are so alike that one can be simulated for them all."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.hardware.clusters import Cluster, Layout
from torchtwin.ops import Collective
from torchtwin.twin import Group, Interned

PAIRED = ("send", "recv")


class Port(NamedTuple):
    """A channel, as a program names it."""

    group: int
    direction: str = ""
    """"send" or "recv", and empty for a collective of the whole group."""
    peer: int | None = None

    @classmethod
    def of(cls, collective: Collective) -> "Port":
        paired = collective.kind in PAIRED
        return cls(collective.group, collective.kind, collective.peer) if paired else cls(collective.group)


class Member(NamedTuple):
    """A rank, as far as the network is concerned."""

    rank: int
    kind: Hashable
    """Equal for ranks that do the same work at the same speed."""
    ports: tuple[Port, ...]
    groups: tuple[Group, ...]


class End(NamedTuple):
    cohort: int
    ports: tuple[int, ...]
    """Positions in the member's ports. There are several if groups of the same ranks cannot be told apart."""


@dataclass(frozen=True, eq=False)
class Channel:
    """Its transfers run one after another, and each begins when every end has reached it."""

    ranks: tuple[int, ...]
    """The group, or the sender and the receiver."""
    layout: Layout
    ends: tuple[End, ...]
    paired: bool

    def __str__(self) -> str:
        if self.paired:
            return f"from rank {self.ranks[0]} to rank {self.ranks[1]}"
        shown = ", ".join(map(str, self.ranks[:8]))
        return f"in the group of ranks {shown}{f', … ({len(self.ranks)} in all)' if self.ranks[8:] else ''}"


class Topology(NamedTuple):
    cohorts: list[list[Member]]
    """Ranks that do the same at every moment. The first of each stands for the others."""
    channels: list[Channel]
    """Those of the ranks that stand for others."""
    notes: list[Notice]


class _Wire(NamedTuple):
    ranks: tuple[int, ...]
    paired: bool
    users: dict[tuple[int, str], list[int]]
    """For a member's position and a direction, its ports."""


def topology(members: Sequence[Member], cluster: Cluster, world_size: int) -> Topology:
    wires, notes = _wires(members, world_size)
    layouts = [cluster.layout(wire.ranks, world_size) for wire in wires]
    wires_of: list[list[tuple[list[int], int]]] = [[] for _ in members]
    for number, wire in enumerate(wires):
        for (member, _), ports in wire.users.items():
            wires_of[member].append((ports, number))
    for own in wires_of:
        own.sort()

    # Split the ranks until those of one colour see the same colours at the far ends of all their channels.
    kinds = Interned[Hashable]()
    colours, count = [kinds.number(member.kind) for member in members], 0
    while True:
        sorts = Interned[tuple[Layout, tuple[End, ...]]]()
        ends = ({End(colours[member], tuple(ports)) for (member, _), ports in w.users.items()} for w in wires)
        sort = [
            sorts.number((layout, tuple(sorted(each)))) for layout, each in zip(layouts, ends, strict=True)
        ]
        if count == len(kinds.values):
            break
        count, kinds = len(kinds.values), Interned[Hashable]()
        seen = (tuple(sort[wire] for _, wire in own) for own in wires_of)
        colours = [kinds.number(pair) for pair in zip(colours, seen, strict=True)]

    cohorts: list[list[Member]] = [[] for _ in range(count)]
    for position, colour in enumerate(colours):
        cohorts[colour].append(members[position])
    channels: dict[int, Channel] = {}
    for wire, number in zip(wires, sort, strict=True):
        channels.setdefault(number, Channel(wire.ranks, *sorts.values[number], wire.paired))
    return Topology(cohorts, list(channels.values()), notes)


def _wires(members: Sequence[Member], world_size: int) -> tuple[list[_Wire], list[Notice]]:
    everyone, sets = tuple(range(world_size)), Interned[tuple[int, ...]]()
    numbers: dict[int, int] = {}

    def number_of(group: Group) -> int:
        # Hashing the ranks of a large group once for each of its members would be quadratic.
        if id(group) not in numbers:
            numbers[id(group)] = sets.number(group.ranks or everyone)
        return numbers[id(group)]

    uses = [
        (at, port, member.groups[port.group]) for at, member in enumerate(members) for port in member.ports
    ]
    whole = {(at, number_of(group), group.name) for at, port, group in uses if not port.direction}
    users = Counter(ranks for _, ranks in {(at, ranks) for at, ranks, _ in whole})
    holders = Counter((ranks, name) for _, ranks, name in whole)
    # Some traces name a group by its address, which differs from rank to rank.
    unnamed = {ranks for (ranks, _), count in holders.items() if count != users[ranks]}
    anonymous = any(port.direction and (port.peer is None or not group.ranks) for _, port, group in uses)

    wires: dict[Hashable, _Wire] = {}
    for at, member in enumerate(members):
        for position, port in enumerate(member.ports):
            group = member.groups[port.group]
            ranks = sets.values[number := number_of(group)]
            key: Hashable = (number, None if number in unnamed else group.name)
            if port.direction:
                ranks = _pair(member.rank, port, group, world_size)
                key = (number, ranks, port.direction if anonymous else None, at if anonymous else None)
            wire = wires.setdefault(key, _Wire(ranks, bool(port.direction), {}))
            wire.users.setdefault((at, port.direction), []).append(position)

    notes = []
    guessed = {number_of(group) for _, _, group in uses if not group.ranks}
    if guessed:
        notes.append(
            Notice(
                "group-guessed",
                "The input does not say who is in some process groups. They are taken to hold every rank.",
            )
        )
    if anonymous:
        notes.append(
            Notice(
                "peers-unknown",
                "The input does not say whom sends and receives are with, so no pipeline bubble is shown.",
            )
        )
    present = {member.rank for member in members}
    for wire in wires.values():
        silent = present.intersection(wire.ranks) - {members[at].rank for at, _ in wire.users}
        if silent and not (anonymous if wire.paired else sets.number(wire.ranks) in guessed):
            channel = Channel(wire.ranks, Layout(1), (), wire.paired)
            raise mismatch(f"rank {min(silent)} takes no part in the communication {channel}")
    return list(wires.values()), notes


def _pair(rank: int, port: Port, group: Group, world_size: int) -> tuple[int, ...]:
    if port.peer is None or not group.ranks:
        other = (rank + max(world_size // 2, 1)) % world_size  # Stages usually lie far apart.
    elif 0 <= port.peer < len(group.ranks):
        other = group.ranks[port.peer]
    else:
        raise mismatch(
            f"a {port.direction} of rank {rank} names member {port.peer} of a group of {len(group.ranks)}"
        )
    return (rank, other) if port.direction == "send" else (other, rank)


def mismatch(problem: str) -> TorchtwinError:
    return TorchtwinError(
        f"the ranks' communication does not match: {problem}. A real job would hang here. Check that the "
        "inputs are of the same step of one run, and that every rank of a group makes the same calls."
    )
