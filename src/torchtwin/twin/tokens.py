"""How many tokens a language model's step trains on, where its twin shows that."""

from torchtwin.twin.model import Twin
from torchtwin.twin.program import Phase

_SPLIT_A_MODEL = ("all_reduce", "reduce_scatter", "all_to_all", "send", "recv")
_SMALL_BYTES = 1 << 12
"""A loss or a count of tokens is no larger."""


def tokens_per_step(twin: Twin, batch: int | None, seq: int | None) -> int | None:
    """Over all ranks. Only replicas are known to look up different words, so a split model needs both numbers."""
    if batch and seq:
        return batch * seq
    program = twin.rank().typical_step.program
    numbers = program.table.column("call")[program.table.column("phase") == Phase.FORWARD]
    forward = {number: program.calls[number] for number in set(numbers.tolist())}
    is_split = any(
        call.collective
        and call.collective.kind in _SPLIT_A_MODEL
        and call.collective.message_bytes > _SMALL_BYTES
        for call in forward.values()
    )
    lookups = [
        (table.shape, indices, int((numbers == number).sum()))
        for number, call in forward.items()
        if call.stem == "embedding"
        and (table := call.tensor("weight"))
        and (indices := call.tensor("indices"))
    ]
    if is_split or not lookups:
        return None
    words = max(shape for shape, _, _ in lookups)
    own = [(indices, count) for shape, indices, count in lookups if shape == words and indices.shape]
    if batch and len(lengths := {indices.shape[-1] for indices, _ in own}) == 1:
        return batch * int(lengths.pop())
    return int(sum(indices.numel * count for indices, count in own)) * twin.world_size or None
