"""Which rank of a fake job a process is. Importing it does not import torch."""

from msgspec import Struct

from torchtwin.emulation.torchrun import rank_variables

SentMessages = dict[str, list[bytes | None]]
"""What ranks have sent, in order, by sender and receivers. None for a message whose values were not kept."""

GPUS_PER_NODE = 8


class RankSetup(Struct, frozen=True, kw_only=True):
    rank: int = 0
    world_size: int = 1
    gpus_per_node: int = GPUS_PER_NODE
    earlier: tuple[int, ...] = ()
    """The ranks that have already run."""
    messages: SentMessages = {}

    @property
    def gpus(self) -> int:
        return min(self.gpus_per_node, self.world_size)

    def variables(self) -> dict[str, str]:
        return rank_variables(self.rank, self.world_size, self.gpus_per_node, self.rank % self.gpus)
