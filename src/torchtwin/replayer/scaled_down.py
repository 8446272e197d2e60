"""Replaying one rank of a many-rank twin, with its collectives emulated."""

from statistics import median

import torch

from torchtwin.emulation.peer_scripts import pipeline_scripts
from torchtwin.emulation.rank_clocks import TimedStep
from torchtwin.emulation.settings import World
from torchtwin.emulation.world import Emulation, emulated
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.clusters import Cluster
from torchtwin.replayer.cohort import group_table, step_index
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.runtime.network import Network
from torchtwin.replayer.single import replay_step
from torchtwin.results import ReplayResult
from torchtwin.twin import Rank, Twin


class _EmulatedNetwork(Network):
    """It also starts the absent pipeline stages with each step, and notes where each step's time went."""

    def __init__(self, emulation: Emulation, groups: list[tuple[int, ...]], device: str) -> None:
        super().__init__(groups, range(len(groups)), torch.device(device))
        self.laps: list[TimedStep] = []
        self._emulation = emulation

    def begin_step(self) -> None:
        self._emulation.lap()
        self._emulation.play_peers()

    def end_step(self) -> None:
        self.laps.append(self._emulation.lap())

    def largest(self, value: float) -> float:
        return value


def replay_among_emulated(twin: Twin, rank: Rank, cluster: Cluster, options: ReplayOptions) -> ReplayResult:
    step = rank.steps[step_index(twin, rank, options.step)]
    if twin.world_size == 1:
        raise TorchtwinError(
            "the input is of a job with one rank, or does not say how many it had, so there is no cluster to "
            "emulate. Give the profiler trace too, or run the script itself under `torchtwin emulate`."
        )
    groups, own = group_table(twin)
    is_whole = len(twin.ranks) == twin.world_size
    peers = pipeline_scripts(twin, rank.rank, twin.world_size, "the input") if is_whole else {}
    networks = []
    with emulated(World(cluster=cluster, size=twin.world_size, rank=rank.rank, peers=peers)) as emulation:

        def connect(device: str) -> Network:
            networks.append(
                _EmulatedNetwork(emulation, [groups[number] for number in own[rank.rank]], device)
            )
            return networks[-1]

        result = replay_step(step, twin.environment, options, connect)
        result.exposed_communication_ms = median(lap.split().exposed for lap in networks[0].laps) * 1000
        result.warnings += emulation.notes
    result.provenance = "emulated"
    return result
