"""Timing collectives on the ranks that torchrun's variables describe."""

import os
import socket
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from msgspec.structs import replace

from torchtwin import progress
from torchtwin.calibration.collective_timer import CollectiveTimer, Timing
from torchtwin.calibration.network_fit import fit_links, with_corrections
from torchtwin.calibration.samples import Sample
from torchtwin.errors import TorchtwinError, first_line
from torchtwin.hardware.algorithms import bus_factor, steps
from torchtwin.hardware.clusters import Cluster, Curve, Layout, Operation
from torchtwin.hardware.gpus.catalog import board_called
from torchtwin.hardware.nodes import usual_link
from torchtwin.replayer.runtime.ranks import leave

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PATIENCE = timedelta(seconds=90)


class Measured(NamedTuple):
    backend: str
    world_size: int
    cluster: Cluster | None
    """Only on the first rank."""
    samples: list[Sample]


class _Place(NamedTuple):
    machine: str
    node: str
    """Containers on one machine are nodes of their own, because a network lies between them."""
    cpus: tuple[int, ...]


def measure_network(
    backend: str | None, seconds: float, per_node: int | None, check_output: Callable[[], object]
) -> Measured:
    """`check_output` is called on the first rank before the work, and what it raises stops every rank."""
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    with _joined(backend, seconds) as device:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        _agree_to_start(check_output)
        places: list[Any] = [None] * world_size
        dist.all_gather_object(places, _place())
        nodes = [str(r // per_node) if per_node else place.node for r, place in enumerate(places)]
        groups = _groups(nodes, backend)
        timings: dict[Layout, list[Timing]] = {}
        limits: dict[Layout, tuple[float, float]] = {}
        lag_us: Curve = ()
        for layout, members in groups.items():
            group = dist.new_group(members)
            if rank in members:
                timer = CollectiveTimer(group, device, layout.ranks)
                report = partial(progress.report, f"timing {layout.ranks} ranks: pass")
                timings[layout] = timer.measure(seconds / len(groups), (lambda *_: None) if rank else report)
                if timer.rate_limit:
                    limits[layout] = timer.rate_limit
                lag_us = timer.lag_us  # the last group is that of all the ranks
            dist.barrier()
    if rank:
        return Measured(backend, world_size, None, [])
    samples = [
        Sample(t.operation, layout, t.nbytes, t.seconds) for layout in timings for t in timings[layout]
    ]
    if backend == "nccl":
        name = torch.cuda.get_device_name(device)
        cluster = replace(fit_links(samples, "nccl", like=usual_link(name)), target=board_called(name))
    else:
        cluster = with_corrections(_with_limits(fit_links(samples, "gloo"), limits), samples)
        cluster = replace(cluster, cores=_cores(places), cpu_us=_cpu_curves(timings), lag_us=lag_us)
    return Measured(backend, world_size, cluster, samples)


@contextmanager
def _joined(backend: str, seconds: float) -> Iterator[torch.device]:
    missing = [name for name in _VARIABLES if name not in os.environ]
    if missing or os.environ["WORLD_SIZE"] == "1":
        cause = f"{', '.join(missing)} not set" if missing else "WORLD_SIZE is 1"
        raise TorchtwinError(
            f"there is no log to fit, and no second rank to measure with ({cause}). Give nccl-tests logs, "
            "or run: torchrun --nproc-per-node 2 -m torchtwin calibrate network -o cluster.toml"
        )
    device = torch.device("cpu")
    if backend not in ("nccl", "gloo"):
        raise TorchtwinError(f"there is no backend {backend}. Use nccl or gloo.")
    if backend == "nccl":
        if not torch.cuda.is_available():
            raise TorchtwinError("NCCL needs a GPU, and PyTorch sees none. Use --backend gloo.")
        # Slurm and others may show each rank only its own GPU.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(backend, timeout=_PATIENCE + timedelta(seconds=seconds))
        yield device
    except (RuntimeError, ValueError) as error:
        raise TorchtwinError(
            f"rank {os.environ['RANK']} lost touch with the others: {first_line(error)} "
            "Check that every rank is started and can reach MASTER_ADDR."
        ) from error
    finally:
        if dist.is_initialized():
            leave()


def _agree_to_start(check_output: Callable[[], object]) -> None:
    refusal: list[str | None] = [None]
    if dist.get_rank() == 0:
        try:
            check_output()
        except TorchtwinError as error:
            refusal = [str(error)]
    dist.broadcast_object_list(refusal)
    if refusal[0]:
        raise TorchtwinError(refusal[0])


def _place() -> _Place:
    machine, network = socket.gethostname(), ""
    with suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = str(Path("/proc/self/ns/net").readlink())
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count() or 1)
    return _Place(machine, machine + network, tuple(cpus))


def _cores(places: list[_Place]) -> float:
    """The first rank's share of the CPUs that it may run on."""
    users = Counter(cpu for place in places if place.machine == places[0].machine for cpu in place.cpus)
    return sum(1 / users[cpu] for cpu in places[0].cpus)


def _groups(nodes: list[str], backend: str) -> dict[Layout, list[int]]:
    """One node, one rank from each node, and all: between them they show each link alone and together.

    GPUs are also timed in twos, fours and so on, since without a switch those get other bandwidths.
    """
    first_node = [rank for rank, node in enumerate(nodes) if node == nodes[0]]
    leaders = sorted(nodes.index(node) for node in set(nodes))
    parts = [first_node[: 2**power] for power in range(1, len(first_node).bit_length()) if backend == "nccl"]
    groups = {}
    for members in (*parts, first_node, leaders, list(range(len(nodes)))):
        counts = Counter(nodes[rank] for rank in members).values()
        if len(members) > 1:
            groups[Layout(len(members), len(counts), min(counts), max(counts))] = members
    return groups


def _with_limits(cluster: Cluster, limits: dict[Layout, tuple[float, float]]) -> Cluster:
    # The smallest group on each side comes last, and is the simplest view of its link.
    for layout, (bandwidth, burst) in sorted(limits.items(), reverse=True):
        link = replace(cluster.link(layout.side), bandwidth=float(bandwidth), burst=float(burst))
        cluster = replace(cluster, **{layout.side: link})
    return cluster


def _cpu_curves(timings: dict[Layout, list[Timing]]) -> dict[Operation, Curve]:
    layout = max(timings)
    points: dict[Operation, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings[layout]:
        count = steps(timing.operation, layout.ranks)
        sent = round(timing.nbytes * bus_factor(timing.operation, layout.ranks) / count)
        points[timing.operation][sent].append(max(timing.cpu_s / count * 1e6, 1.0))
        if timing.operation == "send":
            points["recv"][sent].append(max(timing.receiver_cpu_s * 1e6, 1.0))
    return {
        operation: tuple((size, statistics.mean(costs)) for size, costs in sorted(by_size.items()))
        for operation, by_size in points.items()
    }
