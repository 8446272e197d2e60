"""The ranks of a twin as a whole: their groups, and whether they can replay together. No torch here."""

from collections import defaultdict
from itertools import zip_longest

from torchtwin.errors import TorchtwinError
from torchtwin.ops import Collective
from torchtwin.twin import Group, Rank, Twin

_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce")


def step_index(twin: Twin, rank: Rank, number: int | None) -> int:
    """Ranks that replay together must take the same step, so the first rank's typical one stands for all."""
    if number is not None and not 1 <= number <= len(rank.steps):
        raise TorchtwinError(f"there is no step {number}: the input has {len(rank.steps)}, counted from 1.")
    if number is not None:
        return number - 1
    return (twin.ranks[0] if len(twin.ranks[0].steps) == len(rank.steps) else rank).typical_index


def group_table(twin: Twin) -> tuple[list[tuple[int, ...]], dict[int, list[int]]]:
    """The members of every process group, and for each rank which of those its own groups are."""
    numbers: dict[tuple[tuple[int, ...], str], int] = {}
    own = {
        rank.rank: [numbers.setdefault(_identity(group, twin), len(numbers)) for group in rank.groups]
        for rank in twin.ranks
    }
    return [members for members, _ in numbers], own


def check_together(twin: Twin, step: int | None) -> None:
    """Collectives that do not match would hang, so they are refused before anything starts."""
    if missing := sorted(set(range(twin.world_size)) - {rank.rank for rank in twin.ranks}):
        shown = ", ".join(map(str, missing[:8])) + ", …" * (len(missing) > 8)
        raise TorchtwinError(
            f"the job had {twin.world_size} ranks, but the input lacks rank {shown}. Add their files, replay one "
            "rank by itself with --rank, or emulate the others with --cluster."
        )
    groups, own = group_table(twin)
    sequences: defaultdict[tuple[int, ...], dict[int, list[str]]] = defaultdict(dict)
    for rank in twin.ranks:
        program = rank.steps[step_index(twin, rank, step)].program
        for number in program.table.column("call").tolist():
            if collective := program.calls[number].collective:
                group = own[rank.rank][collective.group]
                for channel, words in _channels(collective, rank.rank, groups[group]):
                    sequences[group, *channel].setdefault(rank.rank, []).append(words)
    for (group, *ends), by_rank in sequences.items():
        first, *others = ends or groups[group]
        for other in others:
            pairs = zip_longest(by_rank.get(first, []), by_rank.get(other, []), fillvalue="nothing")
            for position, (mine, theirs) in enumerate(pairs, 1):
                if mine != theirs:
                    raise TorchtwinError(
                        f"the ranks' collectives do not match: number {position} among ranks "
                        f"{list(ends or groups[group])} is {mine} on rank {first}, but {theirs} on rank {other}. "
                        "Give the files of one run and the same steps, or replay one rank with --rank."
                    )


def _channels(
    collective: Collective, rank: int, members: tuple[int, ...]
) -> list[tuple[tuple[int, ...], str]]:
    """Who must agree with this collective (the group, or a sender and a receiver), and on what."""
    if rank not in members or not 0 <= (collective.peer or 0) < len(members):
        raise TorchtwinError(
            f"rank {rank} has a {collective.kind} that does not fit its group, {list(members)}."
        )
    size = f" of {collective.message_bytes:,} bytes"
    if collective.kind not in ("send", "recv"):
        return [((), collective.kind + size * (collective.kind in _SAME_SIZE_EVERYWHERE))]
    if collective.peer is None:
        raise TorchtwinError(
            f"rank {rank} has a {collective.kind} whose other end is not recorded. Replay one rank with --rank."
        )
    ends = (rank, members[collective.peer])
    return [(ends if collective.kind == "send" else ends[::-1], f"a transfer{size}")]


def _identity(group: Group, twin: Twin) -> tuple[tuple[int, ...], str]:
    return group.ranks or tuple(range(twin.world_size)), group.name
