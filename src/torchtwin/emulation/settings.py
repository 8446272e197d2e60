"""What an emulation is told, and what it reports."""

from msgspec import Struct

from torchtwin.emulation.peer_scripts import Action
from torchtwin.emulation.torchrun import rank_variables
from torchtwin.hardware.clusters import Cluster

DEFAULT_TIMEOUT_S = 30.0
RANK_VARIABLE = "TORCHTWIN_REAL_RANK"
"""Which of a run's worlds a process is in."""


class World(Struct, frozen=True, kw_only=True):
    cluster: Cluster
    size: int
    rank: int = 0
    real_ranks: tuple[int, ...] = ()
    """All the ranks that run for real, if there are several."""
    timeout_s: float = DEFAULT_TIMEOUT_S
    straggler: float = 1.0
    """How many times as long one absent rank takes to compute."""
    jitter: float = 0.0
    """The standard deviation of each absent rank's compute time, as a share of it."""
    peers: dict[int, tuple[Action, ...]] = {}
    """What each rank of this one's pipeline does in a step."""

    def variables(self) -> dict[str, str]:
        """LOCAL_RANK counts the real ranks, because scripts pick their GPU by it."""
        local_rank = (self.real_ranks or (self.rank,)).index(self.rank)
        return rank_variables(self.rank, self.size, self.cluster.gpus_per_node, local_rank)


class Run(Struct, frozen=True):
    """For the plug-in."""

    worlds: list[World]
    """One for each real rank."""
    steps: int | None
    seconds: float


class Tally(Struct):
    count: int = 0
    nbytes: int = 0
    seconds: float = 0.0


class Split(Struct, frozen=True):
    """A stretch of one rank's time, in seconds."""

    total: float
    exposed: float
    """Spent waiting for communication. The rest of the total is compute."""
    hidden: float
    """In which transfers were under way and the rank was computing."""
    peer_wait: float
    """The part of `exposed` before the other ranks had arrived."""
    overrun: float
    """The part of `exposed` that is neither that nor a transfer: what the emulation itself took."""
    operations: dict[str, Tally]
