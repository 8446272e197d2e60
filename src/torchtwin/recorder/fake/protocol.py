"""What a fake capture and its plug-in tell each other. Importing it does not import torch."""

from msgspec import Struct

from torchtwin.fake_cuda.rank_setup import RankSetup, SentMessages
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.recorder.protocol import CaptureSettings
from torchtwin.twin import Group


class FakeSettings(CaptureSettings):
    setup: RankSetup = RankSetup()
    is_settled: bool = False
    """Whether the setup already takes account of the script's launcher."""
    gpu: Identity = Identity()


class Launch(Struct):
    """The ranks that torchrun or `torch.multiprocessing.spawn` was about to start."""

    nodes: int
    per_node: int


class Traffic(Struct):
    groups: tuple[Group, ...]
    sent: SentMessages
