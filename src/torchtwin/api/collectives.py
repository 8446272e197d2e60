"""`collectives`: what the network model predicts, in nccl-tests' terms."""

from collections.abc import Sequence

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.hardware.algorithms import bus_factor
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.hardware.clusters import Layout
from torchtwin.hardware.network import Network
from torchtwin.hardware.operation_names import parse_operation
from torchtwin.hardware.units import parse_bytes
from torchtwin.results.collectives import CollectiveRow, CollectivesResult

_USUAL_SIZES = tuple(4**power for power in range(5, 17))


def collectives(
    cluster: PathLike,
    *,
    ranks: int,
    op: str = "all_reduce",
    per_node: int | None = None,
    bytes: Sequence[int | str] | None = None,
) -> CollectivesResult:
    """Predict the time of an operation for each size, which is that of the larger buffer on one rank.

    `cluster` is a cluster file or the name of a preset. `per_node` defaults to its `gpus_per_node`.
    """
    described, operation = load_cluster(cluster), parse_operation(op)
    if ranks < 1 or (per_node is not None and per_node < 1):
        raise TorchtwinError(f"ranks ({ranks}) and ranks to a node ({per_node}) must be 1 or more.")
    layout = Layout.packed(ranks, per_node or described.gpus_per_node)
    warnings = []
    if layout.most > described.gpus_per_node:
        warnings.append(
            f"{described.source} has gpus_per_node = {described.gpus_per_node}. The {layout.most} ranks on a "
            "node are each taken to have the same links as those."
        )
    network, rows = Network(described), []
    for nbytes in (parse_bytes(size, bare=True) for size in bytes or _USUAL_SIZES):
        transfer = network.transfer(operation, nbytes, layout)
        rate = nbytes / transfer.steady_s / 1e9 if transfer.steady_s else 0.0
        bus = rate * bus_factor(operation, ranks)
        rows.append(CollectiveRow(nbytes, transfer.steady_s * 1e6, rate, bus, transfer.algorithm))
    return CollectivesResult(
        op=operation, ranks=ranks, nodes=layout.nodes, per_node=layout.most, rows=rows, warnings=warnings
    )
