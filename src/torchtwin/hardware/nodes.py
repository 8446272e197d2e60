"""The node that a GPU usually stands in, for what no cluster file or calibration shows."""

import re

from msgspec import structs

from torchtwin.hardware.cluster_files import load_preset, preset_names
from torchtwin.hardware.clusters import USUAL_GPUS_PER_NODE, Cluster, Link
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.topologies import topology_of

_USABLE = 0.75
"""What protocols leave of a link's nominal rate: so on PCIe in Vidur's tables, and on xGMI by AMD's account."""
_CARDS = r"pcie|\bnvl\b|rtx|geforce|quadro|\b(l4|l20|l40s?|a10g?|a30|a40|t4|p4|mi100|mi210)\b"
_PRESETS = {
    r"\bh100\b.*(hbm3|sxm)|\bh20\b": "dgx-h100",
    r"\bh200\b": "dgx-h200",
    r"\bg?b[23]00\b": "dgx-b200",
    r"\ba100-(sxm|pg509)": "dgx-a100",
    # Some ROCm releases give an Instinct GPU this general name, or none.
    r"\bmi3(00x|08x|25x)|^amd (radeon graphics|instinct)$": "amd-mi300x",
}
_NOMINAL = {
    r"\b[ah]800\b": 200e9,
    r"\bv100.sxm": 150e9,
    r"\bmi250": 200e9,
    r"\bmi300a": 384e9,
    r"\bmi35": 538e9,
}
_USUAL_PCIE_GB_PER_S = 32


def usual_link(gpu: str) -> Link | None:
    """By the name of a target, or a driver's name for it. A card is taken to have PCIe and no bridge."""
    name = gpu.lower()
    if re.search(_CARDS, name):
        board = catalog.boards().get(catalog.board_called(gpu) or name)
        return Link(
            bandwidth=_USABLE * 1e9 * (board.host_gb_per_s if board else _USUAL_PCIE_GB_PER_S), latency=1e-6
        )
    for pattern, preset in _PRESETS.items():
        if re.search(pattern, name):
            return load_preset(preset).intra_node
    for pattern, rate in _NOMINAL.items():
        if re.search(pattern, name):
            return Link(bandwidth=_USABLE * rate, latency=1e-6, topology=topology_of(name))
    return None


def usual_cluster(board: str) -> Cluster:
    """Its maker's own preset, or else one node with the usual link. A GPU that has none stands alone."""
    for name in sorted(preset_names(), key=lambda name: not name.startswith("dgx")):
        if (preset := load_preset(name)).target == board:
            return structs.replace(preset, source=name)
    link, source = usual_link(board), f"a node of {board}"
    return Cluster(
        gpus_per_node=USUAL_GPUS_PER_NODE if link else 1, intra_node=link, library="nccl", source=source
    )
