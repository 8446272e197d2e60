"""`emulate`: run a script for real as a few ranks of a world whose other ranks are emulated."""

import math
from collections.abc import Sequence
from statistics import median

from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import says_if_busy
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.emulation.peer_scripts import pipeline_scripts
from torchtwin.emulation.session import Report, run_ranks
from torchtwin.emulation.settings import DEFAULT_TIMEOUT_S, Run, World
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike
from torchtwin.files.units import MOST_RANKS
from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.hardware.cluster_files import load_cluster, parse_link_bandwidth
from torchtwin.hardware.clusters import Cluster, Side
from torchtwin.results import EmulateResult
from torchtwin.results.emulate import CollectiveTime, EmulatedCase

_MOST_REAL_RANKS = 64
_LONGEST_TIMEOUT_S = 86_400
_MEANINGLESS = Notice(
    "made-up-data",
    "losses, weights and checkpoints from an emulated run mean nothing: the absent ranks' data is made up.",
)
_SILENT = Notice(
    "no-collectives",
    "the script's steps hold no collectives, so each rank works alone and the cluster makes no difference. With "
    "no GPU, accelerate and Hugging Face's Trainer do that unless ACCELERATE_USE_CPU=1 or use_cpu is set.",
)


@says_if_busy
@protects_inputs
def emulate(
    command: Command,
    *,
    world_size: int | Sequence[int],
    cluster: PathLike,
    real_ranks: int | Sequence[int] = 0,
    peers: Inputs | None = None,
    bandwidth: str | Sequence[str] = (),
    straggler: float = 1.0,
    jitter: float = 0.0,
    steps: int | None = None,
    seconds: float = 60.0,
    skip: int | None = None,
    step_on: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    allow_writes: AllowWrites = (),
) -> EmulateResult:
    """Run `command` once for each world size and bandwidth, and split its step.

    A run ends with the script, or after `steps` steps, or after `seconds` of steps. `bandwidth` replaces that
    between nodes, or that inside one if every world fits in a node. One absent rank computes `straggler`
    times as long, and each varies by `jitter` percent. `peers` is a twin of a pipeline's stages.
    """
    script, described = Script.of(command, skip, step_on, allow_writes), load_cluster(cluster)
    sizes = listed(world_size)
    real = tuple(sorted(set(listed(real_ranks))))
    _check(described, sizes, real)
    at_least(1, steps=steps)
    if not (seconds >= 0 and 0 < timeout <= _LONGEST_TIMEOUT_S):
        raise TorchtwinError(
            f"cannot run for {seconds:g} s with a timeout of {timeout:g} s. Give times above 0, "
            "and a timeout of at most a day."
        )
    if not (1 <= straggler < math.inf and 0 <= jitter <= 100):
        raise TorchtwinError(
            f"a straggler of {straggler:g} or jitter of {jitter:g}% makes no sense. A straggler is a "
            "factor of 1 or more, such as 1.2, and jitter a percentage from 0 to 100."
        )
    rates: list[float | None] = [parse_link_bandwidth(text) for text in listed(bandwidth)]
    side: Side = "inter_node" if max(sizes) > described.gpus_per_node else "intra_node"
    twin = None if peers is None else read_inputs(peers)
    scripts = {
        (size, rank): pipeline_scripts(twin, rank, size, "the --peers twin") if twin else {}
        for size in sizes
        for rank in real
    }
    warnings = [_MEANINGLESS, *(twin.notes if twin else ())]
    if any(len(actions) == 1 for actions in scripts.values()):
        warnings.append(
            Notice(
                "peers-unused",
                "the --peers twin has no sends or receives for this rank, so it changes nothing.",
            )
        )
    cases = []
    for size in sizes:
        for rate in rates or [None]:
            worlds = (
                World(
                    cluster=described.with_bandwidth(side, rate) if rate else described,
                    size=size,
                    rank=rank,
                    real_ranks=real if len(real) > 1 else (),
                    timeout_s=timeout,
                    straggler=straggler,
                    jitter=jitter / 100,
                    peers=scripts[size, rank],
                )
                for rank in real
            )
            reports = run_ranks(script, Run(list(worlds), steps, seconds))
            warnings += [note for report in reports for note in report.notes]
            if reports[0].stopped and steps is None:
                warnings.append(
                    Notice(
                        "stopped-early",
                        f"the script was stopped after {seconds:g} s of steps. --seconds allows more.",
                    )
                )
            cases.append(_case(reports[0], size, rate, warnings))
    first = cases[0]
    result = EmulateResult(
        cluster=described.source,
        world_size=first.world_size,
        real_ranks=list(real),
        step_ms=first.step_ms,
        compute_ms=first.compute_ms,
        exposed_communication_ms=first.exposed_communication_ms,
        hidden_communication_ms=first.hidden_communication_ms,
        cases=cases,
        warnings=list(dict.fromkeys(warnings)),
    )
    return with_history(result, script.history)


def _check(cluster: Cluster, sizes: list[int], real: tuple[int, ...]) -> None:
    if not sizes or not all(isinstance(size, int) and 1 <= size <= MOST_RANKS for size in sizes):
        raise TorchtwinError(f"give one or more world sizes from 1 to {MOST_RANKS:,}, not {sizes}.")
    if not real or real[0] < 0 or real[-1] >= min(sizes):
        raise TorchtwinError(
            f"the real ranks {list(real)} are not in a world of {min(sizes)}, whose ranks are 0 to {min(sizes) - 1}."
        )
    if len(real) > _MOST_REAL_RANKS:
        raise TorchtwinError(
            f"{len(real):,} real ranks would each run the script on this machine. List at most {_MOST_REAL_RANKS}."
        )
    if max(sizes) > cluster.gpus_per_node:
        cluster.link("inter_node")
    if min(max(sizes), cluster.gpus_per_node) > 1:
        cluster.link("intra_node")


def _case(report: Report, size: int, rate: float | None, warnings: list[Notice]) -> EmulatedCase:
    bandwidth = rate / 1e9 if rate else None
    steps = report.steps
    if not steps and report.warm_up:
        steps = report.warm_up[-1:]
        warnings.append(
            Notice(
                "warm-up-timed", "the script ended during its warm-up steps, so the last of them was timed."
            )
        )
    if not steps:
        warnings.append(Notice("no-steps", report.shortage))
        return EmulatedCase(world_size=size, bandwidth_gb_per_s=bandwidth)
    total, exposed = (1e3 * median(getattr(s, name) for s in steps) for name in ("total", "exposed"))
    overrun = 1e3 * median(split.overrun for split in steps)
    if overrun > 0.05 * total:
        warnings.append(
            Notice(
                "emulator-overhead",
                f"among {size} ranks, {overrun:.3g} ms of the exposed communication is this machine's own: "
                "it takes longer to hand the results over than the cluster's links would.",
            )
        )
    if size > 1 and not any(split.operations for split in steps):
        warnings.append(_SILENT)
    ordered = sorted(steps, key=lambda split: split.total)
    low, typical, high = (ordered[at] for at in (len(steps) // 10, len(steps) // 2, -1 - len(steps) // 10))
    return EmulatedCase(
        world_size=size,
        bandwidth_gb_per_s=bandwidth,
        steps=len(steps),
        step_ms=total,
        step_low_ms=1e3 * low.total,
        step_high_ms=1e3 * high.total,
        compute_ms=total - exposed,
        exposed_communication_ms=exposed,
        waiting_ms=1e3 * median(split.peer_wait for split in steps),
        hidden_communication_ms=1e3 * median(split.hidden for split in steps),
        by_collective=tuple(
            CollectiveTime(name, tally.count, tally.nbytes, 1e3 * tally.seconds)
            for name, tally in sorted(typical.operations.items(), key=lambda item: -item[1].seconds)
        ),
    )
