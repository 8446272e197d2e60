"""The transfers of each channel: whether its ends agree on them, and what each one costs."""

from collections.abc import Sequence

import numpy as np

from torchtwin.estimator.channels import Channel, Port, mismatch
from torchtwin.estimator.fabric import KINDS, Traffic
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.hardware.network import Network, Transfer
from torchtwin.twin import NONE, Ints, Program

_SAME_SIZE = [KINDS.index(kind) for kind in ("all_reduce", "broadcast", "send")]


def places_of_each(values: Ints) -> list[Ints]:
    """For each distinct value, from the least, where it stands."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else []


def ports_of(program: Program) -> tuple[Port, ...]:
    return tuple(
        dict.fromkeys(Port.of(call.collective) for call, _ in program.counted_calls() if call.collective)
    )


class Messages:
    """A rank's transfers."""

    def __init__(self, priced: PricedStep, ports: Sequence[Port]) -> None:
        collectives = [call.collective for call in priced.step.program.calls]
        numbers = {port: number for number, port in enumerate(ports)}
        # A receive is the same transfer as its send.
        rows = [
            (
                numbers.get(Port.of(each), NONE),
                KINDS.index("send" if each.kind == "recv" else each.kind),
                each.message_bytes,
            )
            if each
            else (NONE, 0, 0)
            for each in collectives
        ]
        self.priced, self._rows = priced, np.array(rows, np.int64).reshape(-1, 3)
        self._by_port = [
            priced.transfers[at] for at in places_of_each(self._rows[priced.call[priced.transfers], 0])
        ]

    def ops_of(self, ports: Sequence[int]) -> Ints:
        return np.sort(np.concatenate([self._by_port[port] for port in ports]))

    def kinds_and_sizes(self, ops: Ints) -> Ints:
        return self._rows[self.priced.call[ops], 1:].T


def traffic_on(
    channel: Channel, messages: Sequence[Messages], ranks: Sequence[int], network: Network | None
) -> Traffic:
    """`messages` and `ranks` are those of the cohorts. With no network, a transfer takes the least that any of
    its ranks recorded: the last to arrive waited for nobody."""
    ends = [messages[end.cohort] for end in channel.ends]
    ops = [each.ops_of(end.ports) for each, end in zip(ends, channel.ends, strict=True)]
    described = [each.kinds_and_sizes(own) for each, own in zip(ends, ops, strict=True)]
    for end, other in zip(channel.ends[1:], described[1:], strict=True):
        _check(channel, (ranks[channel.ends[0].cohort], ranks[end.cohort]), described[0], other)
    kind, nbytes = described[0][0], np.max([sizes for _, sizes in described], axis=0)
    if network is None:
        times = [each.priced.recorded_us[own] for each, own in zip(ends, ops, strict=True)]
        costs = [Transfer(least * 1e-6) for least in np.min(times, axis=0).tolist()]
        return Traffic(channel, ops, kind, nbytes, costs, np.arange(len(costs)))
    distinct, cost = np.unique(nbytes * len(KINDS) + kind, return_inverse=True)
    pairs = (divmod(key, len(KINDS)) for key in distinct.tolist())
    costs = [network.transfer(KINDS[code], size, channel.layout) for size, code in pairs]
    return Traffic(channel, ops, kind, nbytes, costs, cost)


def _check(channel: Channel, ranks: tuple[int, int], one: Ints, other: Ints) -> None:
    """Each end has a row of kinds and a row of sizes."""
    shared = min(len(one[0]), len(other[0]))
    kinds, sizes = (np.stack([a[:shared], b[:shared]]) for a, b in zip(one, other, strict=True))
    unequal = (sizes[0] != sizes[1]) & sizes.all(axis=0) & np.isin(kinds[0], _SAME_SIZE)
    for at in np.flatnonzero((kinds[0] != kinds[1]) | unequal)[:1].tolist():
        first, second = (
            f"{'a message' if channel.paired else KINDS[kind]} of {size:,} bytes on rank {rank}"
            for kind, size, rank in zip(kinds[:, at].tolist(), sizes[:, at].tolist(), ranks, strict=True)
        )
        raise mismatch(f"call {at + 1} {channel} is {first}, but {second}")
    if len(one[0]) != len(other[0]):
        raise mismatch(
            f"of the calls {channel}, rank {ranks[0]} makes {len(one[0]):,} and rank {ranks[1]} "
            f"makes {len(other[0]):,}"
        )
