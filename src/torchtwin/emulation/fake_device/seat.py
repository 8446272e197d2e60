"""Which rank of a fake job a process is. Importing it does not import torch."""

from msgspec import Struct

Letters = dict[str, list[bytes | None]]
"""What ranks have sent, in order, by sender and receivers. None for a message whose values were not kept."""

GPUS_PER_NODE = 8


class Seat(Struct, frozen=True, kw_only=True):
    rank: int = 0
    world_size: int = 1
    gpus_per_node: int = GPUS_PER_NODE
    earlier: tuple[int, ...] = ()
    """The ranks that have already run."""
    letters: Letters = {}

    @property
    def gpus(self) -> int:
        return min(self.gpus_per_node, self.world_size)

    def variables(self) -> dict[str, str]:
        """What torchrun would set."""
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.world_size),
            "LOCAL_RANK": self.rank % self.gpus,
            "LOCAL_WORLD_SIZE": self.gpus,
            "GROUP_RANK": self.rank // self.gpus,
            "GROUP_WORLD_SIZE": -(-self.world_size // self.gpus),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "torchtwin",
        }
        return {name: str(value) for name, value in variables.items()}
