"""nccl-tests output as people paste it: whole logs or bare tables, with or without a launcher's prefixes.

What a missing header would have said is worked out from the table: the operation from its columns, and the
number of ranks from the counts or from the ratio of bus to algorithm bandwidth.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchtwin.calibration.samples import Sample
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.hardware.algorithms import bus_factor
from torchtwin.hardware.clusters import Layout, Operation
from torchtwin.hardware.operation_names import operation_named
from torchtwin.hardware.typed_files import read_text

_NUMBER = r"\d+(?:\.\d*)?(?:e[+-]?\d+)?"
_ROW = re.compile(
    r"(?<![\w.])(?P<size>\d+) (?P<count>\d+) (?P<type>[a-z]\w*)"
    r"(?: (?P<reduction>[a-z]+))?(?: (?P<root>-?\d+))?"
    rf" (?P<time>{_NUMBER}) (?P<algbw>\d+\.\d+) (?P<busbw>\d+\.\d+)(?P<rest>(?: .*)?)$"
)
_DEVICE = re.compile(r"rank (\d+) (?:group (\d+) )?pid \d+ on (\S+) device \d+(?: \[[^\]]*\])? ?(.*)")
_TEST = re.compile(r"(?<![a-z_])([a-z_]+?)_perf")
_NCCL_HOST = re.compile(r"([\w.-]+):\d+:\d+ \[\d+\] nccl info")
_ITEM_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "int32": 4, "uint32": 4, "int": 4}
_ITEM_BYTES |= {"double": 8, "int64": 8, "uint64": 8}
_USUAL_GPUS_PER_NODE = 8


class _Row(NamedTuple):
    nbytes: int
    shares: int
    """The size over that of `count` elements."""
    reduces: bool
    rooted: bool
    unchecked: bool
    """In-place results that nccl-tests does not check mark all-to-all and send-receive."""
    seconds: float
    busbw: float


@dataclass
class _Table:
    line: int = 0
    test: str | None = None
    hosts: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Each rank's group and host."""
    rows: list[_Row] = field(default_factory=list)


@dataclass
class Log:
    samples: list[Sample] = field(default_factory=list)
    device_name: str | None = None
    warnings: list[str] = field(default_factory=list)


def read_log(
    path: PathLike,
    *,
    operation: Operation | None = None,
    ranks: int | None = None,
    per_node: int | None = None,
) -> Log:
    """The arguments stand in for a table's header where it has none."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", read_text(path)).lower()
    lines = [" ".join(re.sub(r"[|`\"]", " ", line).split()) for line in text.split("\n")]
    log = Log(device_name=next((found[4] for line in lines if (found := _DEVICE.search(line))), None))
    hosts_seen = len(set(_NCCL_HOST.findall(text)))
    for table in _tables(lines):
        where = f"{path}, line {table.line}"
        named = operation_named(table.test) if table.test else None
        if table.test == "hypercube":
            log.warnings.append(
                f"{where}: the hypercube test is no collective of PyTorch's, and is left out."
            )
            continue
        kind = named or operation or _operation_of(table)
        layout = _listed_layout(table)
        if layout is None:
            count = ranks or _ranks_of(table, kind, where)
            layout = _assumed_layout(count, per_node, hosts_seen)
            if not (ranks and per_node):
                log.warnings.append(
                    f"{where}: the table has no list of devices, and is read as {kind} on {count} ranks, "
                    f"{layout.most} to a node. If that is wrong, give --op, --ranks or --per-node."
                )
        if not _agrees(table, kind, layout.ranks):
            raise TorchtwinError(
                f"{where}: the table's bus bandwidth is not that of {kind} on {layout.ranks} ranks. "
                "Give the whole log with its header, or correct --op and --ranks."
            )
        if layout.ranks == 1:
            log.warnings.append(f"{where}: a test on one rank uses no link, and is left out.")
        else:
            log.samples += [Sample(kind, layout, row.nbytes, row.seconds) for row in table.rows]
    if not log.samples:
        raise TorchtwinError(
            f"{path} has no nccl-tests results for two or more ranks. Give the output of a test such as "
            "all_reduce_perf, with its rows of size, count, type, time, algbw and busbw."
        )
    log.samples = list(dict.fromkeys(log.samples))
    return log


def _tables(lines: list[str]) -> Iterator[_Table]:
    table = _Table()
    for number, line in enumerate(lines, 1):
        if found := _ROW.search(line):
            if row := _row(found):
                if table.rows and row[1:4] != table.rows[-1][1:4]:
                    yield table
                    table = _Table()
                table.line = table.line or number
                table.rows.append(row)
            continue
        device, test = _DEVICE.search(line), _TEST.search(line)
        if table.rows and (device or test or "avg bus bandwidth" in line or "algbw" in line):
            yield table
            table = _Table()
        if device:
            table.hosts[int(device[1])] = (device[2] or "0", device[3])
        elif test and "concluded" not in line and (operation_named(test[1]) or test[1] == "hypercube"):
            table.test = test[1]
    if table.rows:
        yield table


def _row(found: re.Match[str]) -> _Row | None:
    nbytes, count, seconds = int(found["size"]), int(found["count"]), float(found["time"]) * 1e-6
    if not (nbytes and count and 0 < seconds < 1e6):
        return None
    # Ranks that print at once cut each other's lines, and such a row does not add up.
    if abs(nbytes / seconds / 1e9 - float(found["algbw"])) > 0.011 + 0.05 * float(found["algbw"]):
        return None
    rest = found["rest"].split()
    return _Row(
        nbytes,
        shares=round(nbytes / count / _ITEM_BYTES.get(found["type"], 1)),
        reduces=found["reduction"] not in (None, "none"),
        rooted=int(found["root"] or -1) >= 0,
        unchecked=len(rest) >= 5 and rest[4] == "n/a" and rest[0] != "n/a",
        seconds=seconds,
        busbw=float(found["busbw"]) * 1e9,
    )


def _operation_of(table: _Table) -> Operation:
    row = table.rows[-1]
    if row.rooted:
        return "reduce" if row.reduces else "gather" if row.shares > 1 else "broadcast"
    if row.shares > 1:
        return "reduce_scatter" if row.reduces else "all_to_all" if row.unchecked else "all_gather"
    many = len(table.hosts) > 2 and _agrees(table, "send_recv", len(table.hosts))
    return "send_recv" if row.unchecked or many or not row.reduces else "all_reduce"


def _ranks_of(table: _Table, operation: Operation, where: str) -> int:
    if table.rows[-1].shares > 1:
        return table.rows[-1].shares
    row = max(table.rows, key=lambda row: row.busbw)
    if operation == "all_reduce" and row.busbw:
        # The bus bandwidth has two decimals, and the time about five digits.
        factor, doubt = row.busbw * row.seconds / row.nbytes, 0.005e9 / row.busbw + 0.05e-6 / row.seconds
        sizes = [*range(1, 17), *range(20, 64, 4), *range(64, 16385, 8)]
        possible = [n for n in sizes if abs(bus_factor(operation, n) - factor) <= factor * (doubt + 1e-4)]
        if possible and possible[-1] < 1.5 * possible[0]:
            roundest: int = max(possible, key=lambda n: n & -n)
            return roundest
    raise TorchtwinError(f"{where}: the table does not show how many ranks ran {operation}. Give --ranks.")


def _agrees(table: _Table, operation: Operation, ranks: int) -> bool:
    row = max(table.rows, key=lambda row: row.busbw)
    expected = row.nbytes / row.seconds * bus_factor(operation, ranks)
    return ranks == 1 or abs(expected - row.busbw) <= 0.011e9 + 0.02 * expected


def _listed_layout(table: _Table) -> Layout | None:
    if not table.hosts or sorted(table.hosts) != list(range(len(table.hosts))):
        return None
    groups = Counter(group for group, _ in table.hosts.values())
    first = table.hosts[0][0]
    counts = Counter(host for group, host in table.hosts.values() if group == first)
    most = max(counts.values())
    on_first_host = sum(host == table.hosts[0][1] for _, host in table.hosts.values())
    sharing = max(1.0, on_first_host / most) if len(groups) > 1 else 1.0
    return Layout(counts.total(), len(counts), min(counts.values()), most, sharing)


def _assumed_layout(ranks: int, per_node: int | None, hosts_seen: int) -> Layout:
    if not per_node and hosts_seen > 1 and ranks % hosts_seen == 0:
        per_node = min(ranks // hosts_seen, _USUAL_GPUS_PER_NODE)
    return Layout.packed(ranks, per_node or _USUAL_GPUS_PER_NODE)
