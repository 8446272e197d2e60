"""Fitting a cluster's links to measured collectives.

The links' physical figures are fitted first, each pulled gently towards a typical value so that what the
measurements leave open stays sensible. What they still miss at each measured point is kept beside them.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from torchtwin.calibration.samples import Sample
from torchtwin.hardware.algorithms import bus_factor, routes
from torchtwin.hardware.clusters import Cluster, Correction, Curve, Layout, Library, Link, Operation
from torchtwin.twin import Floats

_NVLINK_AT_LEAST = 100e9
_TYPICAL_NVLINK = 360e9
_RELATIVE_NOISE = 0.05
_SMALL_BYTES, _BULK_BYTES = 2**20, 2**24
_SHARE_AT = "share at "


class _Sweep(NamedTuple):
    operation: Operation
    layout: Layout
    sizes: Floats
    seconds: Floats

    @property
    def best_bus(self) -> float:
        return float((self.sizes / self.seconds).max()) * bus_factor(self.operation, self.layout.ranks)

    def ratios(self, cluster: Cluster) -> Floats:
        """Measured over modelled."""
        times = [
            route.latency + np.maximum(route.floor, self.sizes * route.slowest) + self.sizes * route.copy
            for route in routes(cluster, self.operation, self.layout)
        ]
        ratios: Floats = self.seconds / np.maximum(np.min(times, axis=0), 1e-12)
        return ratios


class _Prior(NamedTuple):
    value: float
    spread: float
    """The natural logarithm of the factor by which it may well be off."""


def fit_links(samples: Sequence[Sample], library: Library, *, like: Cluster | None = None) -> Cluster:
    """`like` is a cluster with the same GPUs, whose link inside a node stands in if none was measured."""
    sweeps = _sweeps(samples)
    priors = _gloo_priors(sweeps) if library == "gloo" else _nccl_priors(sweeps, like)
    centre, spread = np.log([p.value for p in priors.values()]), np.array([p.spread for p in priors.values()])
    gpus_per_node = max(sweep.layout.most for sweep in sweeps)

    def build(point: Floats) -> Cluster:
        return _cluster(dict(zip(priors, np.exp(point).tolist(), strict=True)), gpus_per_node, library)

    def residuals(point: Floats) -> Floats:
        cluster = build(point)
        misses = [np.log(sweep.ratios(cluster)) / _RELATIVE_NOISE for sweep in sweeps]
        # A stray measurement counts for little, whereas a prior pulls the harder the further it is left.
        softened = [np.sign(miss) * np.sqrt(2 * (np.hypot(1, miss) - 1)) for miss in misses]
        return np.concatenate([*softened, (point - centre) / spread])

    cluster = build(_solve(residuals, centre, [name.endswith("bulk_latency") for name in priors]))
    return with_corrections(_without_idle_limits(cluster), samples)


def has_nvlink(cluster: Cluster) -> bool:
    return cluster.link("intra_node").bandwidth > _NVLINK_AT_LEAST


def with_corrections(cluster: Cluster, samples: Sequence[Sample]) -> Cluster:
    even = [sweep for sweep in _sweeps(samples) if sweep.layout.fewest == sweep.layout.most]
    corrections = (
        Correction(sweep.operation, sweep.layout.nodes, sweep.layout.most, _curve(sweep, cluster))
        for sweep in even
    )
    return replace(cluster, corrections=tuple(corrections))


def _curve(sweep: _Sweep, cluster: Cluster) -> Curve:
    points = list(zip(sweep.sizes.tolist(), sweep.ratios(cluster).tolist(), strict=True))
    # What was learnt about large messages says nothing about latency, so it fades out below the sweep.
    return ((points[0][0] // 64, 1.0), *points) if points[0][0] >= 2**16 else tuple(points)


def _solve(residuals: Callable[[Floats], Floats], centre: Floats, moved: list[bool]) -> Floats:
    from scipy.optimize import least_squares

    # Which protocol wins at a size changes abruptly, so there are several valleys.
    starts = [centre + shift * np.array(moved) for shift in ((0.0, -1.0, 1.0) if any(moved) else (0.0,))]
    bounds = (centre - 12, centre + 12)
    fits = [least_squares(residuals, start, bounds=bounds, ftol=1e-4) for start in starts]
    best: Floats = min(fits, key=lambda fit: fit.cost).x
    return best


def _sweeps(samples: Sequence[Sample]) -> list[_Sweep]:
    """One point for each doubling of the size, so that a dense sweep counts no more than a sparse one."""
    bins: dict[tuple[Operation, Layout], dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        octave = round(math.log2(max(sample.nbytes, 1)))
        bins[sample.operation, sample.layout][octave].append(sample)
    sweeps = []
    for (operation, layout), by_size in sorted(bins.items()):
        alike = [by_size[octave] for octave in sorted(by_size)]
        sizes = [statistics.median(sample.nbytes for sample in group) for group in alike]
        seconds = [statistics.median(sample.seconds for sample in group) for group in alike]
        sweeps.append(_Sweep(operation, layout, np.array(sizes, float), np.array(seconds)))
    return sweeps


def _gloo_priors(sweeps: list[_Sweep]) -> dict[str, _Prior]:
    priors = {"launch": _Prior(20e-6, 1.0)}
    for side in {sweep.layout.side for sweep in sweeps}:
        best = max(sweep.best_bus for sweep in sweeps if sweep.layout.side == side)
        priors |= {f"{side}.bandwidth": _Prior(max(best, 1e3), 1.0), f"{side}.latency": _Prior(50e-6, 2.0)}
    if any(sweep.layout.most > 1 for sweep in sweeps) and "intra_node.latency" not in priors:
        priors |= {"intra_node.bandwidth": _Prior(2e9, 0.1), "intra_node.latency": _Prior(50e-6, 0.1)}
    return priors


def _nccl_priors(sweeps: list[_Sweep], like: Cluster | None) -> dict[str, _Prior]:
    inside = [sweep for sweep in sweeps if sweep.layout.nodes == 1]
    between = [sweep for sweep in sweeps if sweep.layout.nodes > 1]
    priors = {"launch": _Prior(6e-6, 0.5)}
    if any(sweep.layout.most > 1 for sweep in sweeps):
        priors |= _intra_priors(inside, between, like.intra_node if like else None) | _share_priors(inside)
    if between:
        card = max(_card_rate(sweep) for sweep in between)
        priors |= {
            "inter_node.bandwidth": _Prior(card, 1.0),
            "inter_node.latency": _Prior(5e-6, 0.7),
            "inter_node.small_share": _Prior(0.25, 0.4),
            "inter_node.bulk_latency": _Prior(9e-6, 0.7),
        }
        if sends := [sweep for sweep in between if sweep.operation in ("send", "send_recv")]:
            priors["inter_node.channel_bandwidth"] = _Prior(max(s.best_bus for s in sends) / 1.5, 1.5)
        if len({sweep.layout.most for sweep in between}) > 1:
            node = max(_card_rate(sweep) * sweep.layout.most for sweep in between)
            priors["inter_node.node_bandwidth"] = _Prior(node, 1.0)
    # Large messages alone would bend the figures of small ones to mend some other misfit.
    for side, own in (("intra_node", inside), ("inter_node", between)):
        if all(sweep.sizes[0] > _SMALL_BYTES for sweep in own):
            held = [f"{side}.latency", f"{side}.small_share", *([] if own else [f"{side}.bulk_latency"])]
            priors |= {name: priors[name]._replace(spread=0.02) for name in held if name in priors}
    if all(sweep.sizes[0] > _SMALL_BYTES for sweep in sweeps):
        priors["launch"] = priors["launch"]._replace(spread=0.02)
    return priors


def _intra_priors(inside: list[_Sweep], between: list[_Sweep], like: Link | None) -> dict[str, _Prior]:
    rings = [sweep for sweep in inside if sweep.operation != "all_reduce" or sweep.layout.ranks <= 4]
    reductions = [sweep for sweep in inside if sweep.operation == "all_reduce" and sweep.layout.ranks > 4]
    seen = max((sweep.best_bus for sweep in rings or inside), default=0.0)
    switch = like.switch_bandwidth if like else None
    if like and (not inside or (switch and not rings)):
        bandwidth = _Prior(like.bandwidth, 0.05)
    elif inside:
        bandwidth = _Prior(max(seen, 1e3), 1.0)
    else:
        bandwidth = _Prior(max(_TYPICAL_NVLINK, *(0.7 * sweep.best_bus for sweep in between)), 0.2)
        switch = 0.86 * bandwidth.value
    nvlink = bandwidth.value > _NVLINK_AT_LEAST
    priors = {
        "intra_node.bandwidth": bandwidth,
        "intra_node.latency": _Prior(1e-6, 0.5),
        "intra_node.small_share": _Prior(0.45, 0.3),
        "intra_node.bulk_latency": _Prior(30e-6, 0.7),
    }
    # Only a switch that reduces lets an all-reduce beat the rings.
    if rings and reductions:
        switch = 0.86 * seen if max(sweep.best_bus for sweep in reductions) > 1.12 * seen and nvlink else None
    if switch:
        priors["intra_node.switch_bandwidth"] = _Prior(switch, 1.0 if reductions else 0.05)
    if nvlink:
        priors["intra_node.channel_bandwidth"] = _Prior(bandwidth.value / 18, 1.0)
    return priors


def _share_priors(inside: list[_Sweep]) -> dict[str, _Prior]:
    """Without a switch, a group's bandwidth depends on its size: larger ones cross PCIe, or close more rings."""
    best: dict[int, float] = {}
    for sweep in inside:
        if sweep.sizes[-1] >= _BULK_BYTES:
            best[sweep.layout.ranks] = max(best.get(sweep.layout.ranks, 0.0), sweep.best_bus)
    if len(best) < 2 or min(best.values()) > _NVLINK_AT_LEAST:
        return {}
    fastest = max(best.values())
    return {
        f"{_SHARE_AT}{ranks}": _Prior(bus / fastest, 0.5 if bus < fastest else 1e-3)
        for ranks, bus in best.items()
    }


def _card_rate(sweep: _Sweep) -> float:
    """Roughly what one GPU's network card must have carried."""
    layout = sweep.layout
    if sweep.operation in ("all_to_all", "gather", "scatter"):
        return max(sweep.best_bus * (layout.ranks - layout.most) / (layout.ranks - 1), 1e3)
    return max(sweep.best_bus / (1 if sweep.operation in ("send", "send_recv") else layout.fewest), 1e3)


def _cluster(values: dict[str, float], gpus_per_node: int, library: Library) -> Cluster:
    links: dict[str, Link | None] = {}
    sized = {name.removeprefix(_SHARE_AT): value for name, value in values.items() if _SHARE_AT in name}
    shares = tuple(sorted((int(ranks), share) for ranks, share in sized.items()))
    for side in ("intra_node", "inter_node"):
        fields = {name.partition(".")[2]: value for name, value in values.items() if name.startswith(side)}
        if "small_share" in fields:
            fields["small_bandwidth"] = min(fields.pop("small_share"), 1.0) * fields["bandwidth"]
        share_at = shares if side == "intra_node" else ()
        links[side] = Link(**fields, share_at=share_at) if fields else None
    return Cluster(
        gpus_per_node=gpus_per_node,
        library=library,
        launch=values["launch"],
        intra_node=links["intra_node"],
        inter_node=links["inter_node"],
    )


def _without_idle_limits(cluster: Cluster) -> Cluster:
    link = cluster.inter_node
    if link and link.node_bandwidth and link.node_bandwidth > 0.97 * link.bandwidth * cluster.gpus_per_node:
        return replace(cluster, inter_node=replace(link, node_bandwidth=None))
    return cluster
