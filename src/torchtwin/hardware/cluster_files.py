"""Cluster files, and the presets, which are cluster files too."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, units
from torchtwin.files.text import shown, suggestion
from torchtwin.files.toml import VERSION, Table, beside, quoted, read_toml, text
from torchtwin.hardware.clusters import Cluster, Correction, Curve, Library, Link, Operation, Side
from torchtwin.hardware.topologies import Topology, topology_of

Name = TypeVar("Name", bound=str)

PRESETS = Path(__file__).with_name("cluster_presets")

_TOP = (
    "target",
    "gpus_per_node",
    "library",
    "launch",
    "host_per_peer",
    "intra_node",
    "inter_node",
    "host",
    "correction",
)
_COMMON = ("bandwidth", "latency", "small_bandwidth", "bulk_latency", "channel_bandwidth", "burst")
_WIRING = ("topology", "share_at")
_LINK_KEYS: dict[Side, tuple[str, ...]] = {
    "intra_node": (*_COMMON, "switch_bandwidth"),
    "inter_node": (*_COMMON, "node_bandwidth"),
}

parse_link_bandwidth = units.within(units.parse_bandwidth, "1 kB/s", "1 PB/s")
_delay = units.within(units.parse_seconds, "0 s", "1 min")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_cluster(name: PathLike) -> Cluster:
    """From a file, or else the preset of that name."""
    if os.path.exists(name) and not os.path.isdir(name):  # noqa: PTH110, PTH112 (these never raise)
        return _read_cluster(read_toml(name, "a cluster file"), Path(name).parent)
    preset = re.sub(r"[\s_]+", "-", str(name).strip().lower())
    if preset not in preset_names():
        raise TorchtwinError(
            f"{name} is neither a file nor a preset cluster. {suggestion(preset, preset_names())}"
        )
    return load_preset(preset)


def load_preset(name: str) -> Cluster:
    return _read_cluster(read_toml(PRESETS / f"{name}.toml", "a cluster file", f"the preset {name}"), PRESETS)


def board_behind(target: str) -> str:
    """A target's name, or the `base` of its file."""
    if not os.path.isfile(target):  # noqa: PTH113 (this never raises)
        return target
    return read_toml(target, "a target file").get("base", text) or ""


def _read_cluster(top: Table, folder: Path) -> Cluster:
    top.allow(_TOP)
    gpus_per_node = top.require("gpus_per_node", units.parse_ranks, "8")
    named = top.get("target", text)
    target = named and beside(folder, named)
    intra_node, inter_node = _link(top, "intra_node", target), _link(top, "inter_node")
    if not (intra_node or inter_node):
        raise top.error(
            None, "it has no links. Add [intra_node] or [inter_node], with bandwidth and latency."
        )
    host = top.table("host")
    if host is not None:
        host.allow(("cores", "lag_us", "cpu_us"))
    cpu = None if host is None else host.table("cpu_us")
    return Cluster(
        gpus_per_node=gpus_per_node,
        intra_node=intra_node,
        inter_node=inter_node,
        target=target,
        library=top.get("library", partial(_one_of, get_args(Library))) or "textbook",
        launch=top.get("launch", _delay) or 0.0,
        host_per_peer=top.get("host_per_peer", _delay) or 0.0,
        corrections=tuple(_corrections(top.table("correction"))),
        cores=None if host is None else host.get("cores", units.within(units.parse_number, "0.001", "1e6")),
        cpu_us={} if cpu is None else {name: cpu.require(name, _curve, "[]") for name in _operations(cpu)},
        lag_us=() if host is None else host.get("lag_us", _curve) or (),
        source=top.source,
    )


def cluster_text(cluster: Cluster, comments: Iterable[str] = ()) -> str:
    """The file that `load_cluster` reads back."""
    lines = [f"# {''.join(c if c.isprintable() else '?' for c in comment)}" for comment in comments]
    lines.append(f"version = {VERSION}")
    if cluster.target:
        lines.append(f"target = {quoted(cluster.target)}")
    lines += [f"gpus_per_node = {cluster.gpus_per_node}", f'library = "{cluster.library}"']
    for key in ("launch", "host_per_peer"):
        if seconds := getattr(cluster, key):
            lines.append(f'{key} = "{units.spell_seconds(seconds)}"')
    for side, keys in _LINK_KEYS.items():
        if link := getattr(cluster, side):
            given = [key for key in keys if key == "latency" or getattr(link, key)]
            lines += ["", f"[{side}]", *(f'{key} = "{_spell(key, getattr(link, key))}"' for key in given)]
            if side == "intra_node" and not link.share_at:
                lines.append(f'topology = "{link.topology}"')
            lines += [f"share_at.{ranks:.0f} = {share:.4g}" for ranks, share in link.share_at]
    if cluster.cores or cluster.lag_us:
        lines += ["", "[host]", *([f"cores = {cluster.cores:.3g}"] if cluster.cores else [])]
    if cluster.lag_us:
        lines.append(f"lag_us = {_spell_curve(cluster.lag_us)}  # [compute, the slowest rank's lag after it]")
    if cluster.cpu_us:
        lines += ["", "[host.cpu_us]  # [bytes sent in one step, microseconds of CPU]"]
        lines += [f"{operation} = {_spell_curve(curve)}" for operation, curve in cluster.cpu_us.items()]
    for operation in dict.fromkeys(correction.operation for correction in cluster.corrections):
        lines += ["", f"[correction.{operation}]  # NODESxGPUS = [bytes, measured time / modelled time]"]
        lines += [
            f"{correction.nodes}x{correction.per_node} = {_spell_curve(correction.ratios)}"
            for correction in cluster.corrections
            if correction.operation == operation
        ]
    return "\n".join(lines) + "\n"


def _link(top: Table, side: Side, target: str | None = None) -> Link | None:
    table = top.table(side)
    if table is None:
        return None
    table.allow((*_LINK_KEYS[side], *(_WIRING if side == "intra_node" else ())))
    table.require("bandwidth", parse_link_bandwidth, '"100 Gbit/s"')
    table.require("latency", _delay, '"10 us"')
    values: dict[str, Any] = {key: table.get(key, _parser(key)) for key in table if key not in _WIRING}
    shares = tuple(sorted(_shares(table.table("share_at"))))
    topology = table.get("topology", partial(_one_of, get_args(Topology)))
    if shares and topology not in (None, "switch"):
        raise table.error("topology", "topology and share_at both say what a group gets. Keep one of them.")
    usual = topology_of(board_behind(target)) if target and not shares else "switch"
    return Link(**values, topology=topology or usual, share_at=shares)


def _shares(table: Table | None) -> Iterator[tuple[int, float]]:
    for key in table or ():
        assert table is not None
        if not re.fullmatch(r"[1-9]\d{0,6}", key) or key == "1":
            raise table.error(
                key, f"{shown(key)} is not a group of 2 or more ranks. Write as in: share_at.4 = 0.25"
            )
        yield int(key), table.require(key, units.within(units.parse_number, "1e-6", "1000"), "")


def _parser(key: str) -> Callable[[object], float]:
    if key == "burst":
        return units.within(units.parse_bytes, "0 B", "1 TB")
    return parse_link_bandwidth if key.endswith("bandwidth") else _delay


def _spell(key: str, value: float) -> str:
    if key == "burst":
        return f"{value / 1000:.0f} kB"
    return units.spell_bandwidth(value) if key.endswith("bandwidth") else units.spell_seconds(value)


def _one_of(names: tuple[Name, ...], value: object) -> Name:
    name = re.sub(r"[\s_]+", "-", text(value).lower())
    if name not in names:
        raise TorchtwinError(f"{shown(value)} is unknown. {suggestion(name, names)}")
    return name


def _operations(table: Table) -> list[Operation]:
    table.allow(get_args(Operation))
    return cast(list[Operation], list(table))


def _corrections(section: Table | None) -> Iterable[Correction]:
    if section is None:
        return
    for operation in _operations(section):
        table = cast(Table, section.table(operation))
        for key in table:
            shape = re.fullmatch(r"([1-9]\d{0,6})x([1-9]\d{0,6})", key)
            if not shape or key == "1x1":
                raise table.error(key, f"{key} is not a layout of two or more ranks, such as 2x8.")
            yield Correction(operation, int(shape[1]), int(shape[2]), table.require(key, _curve, "[]"))


def _curve(value: object) -> Curve:
    if isinstance(value, list) and all(isinstance(point, list) and len(point) == 2 for point in value):
        points = {round(units.parse_number(size)): units.parse_number(amount) for size, amount in value}
        if len(points) == len(value) > 0 and all(1e-6 <= amount <= 1e9 for amount in points.values()):
            return tuple(sorted(points.items()))
    raise TorchtwinError(
        f"{shown(value)} is not a list of [size, value], with each size once and values from 1e-6 to 1e9."
    )


def _spell_curve(curve: Curve) -> str:
    return f"[{', '.join(f'[{size:.0f}, {value:.4g}]' for size, value in curve)}]"
