"""Finding how to split a model's training over a cluster that is not here."""

import math
import os
import shlex
from typing import Any

from torchtwin.api.arguments import at_least, listed
from torchtwin.api.estimate_cluster import write_timeline
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Machine, Settings, check_settings, gpu_of
from torchtwin.estimator.bands import PLANNED_MEMORY, bands_of
from torchtwin.files import PathLike, check_output
from torchtwin.files.units import MOST_RANKS
from torchtwin.hardware.arithmetic import rated_flops
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.ops.kernels import MissingPrecisionError
from torchtwin.planning.pricing import HOST_FACTOR, Pricer, beyond_limits, model_flops, shortened
from torchtwin.planning.search import (
    SHARDS,
    Findings,
    Objective,
    PlannedShard,
    Priced,
    candidates,
    divisors,
    price,
    search,
)
from torchtwin.results import PlanResult
from torchtwin.results.plan import PlannedLayout
from torchtwin.strategies.config import ModelConfig, read_config
from torchtwin.strategies.layout import (
    Attention,
    Layout,
    Recompute,
    Schedule,
    check_layout,
    clashes,
    dtype_name,
)

_DEGREES = ("tp", "pp", "dp", "micro_batch")
_MOST = {"--gpus": MOST_RANKS, "--batch": 1 << 30, "--seq": 1 << 30, "--top": 1 << 20}


@protects_inputs
def plan(
    config: PathLike,
    cluster: PathLike,
    *,
    gpus: int,
    batch: int,
    seq: int,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    micro_batch: int | None = None,
    shard: PlannedShard | None = None,
    schedule: Schedule | None = None,
    interleave: int | None = None,
    sequence_parallel: bool | None = None,
    recompute: Recompute | None = None,
    dtype: str = "bfloat16",
    attention: Attention = "flash",
    objective: Objective = "time",
    top: int = 10,
    target: PathLike | None = None,
    power_limit: float | None = None,
    host_us: float | None = None,
    timeline: PathLike | None = None,
    force: bool = False,
) -> PlanResult:
    """Search the layouts of a model, given by its Hugging Face config, on a cluster file or preset.

    `batch` is the global batch. Every choice that is None is searched, and the best `top` layouts are exact.
    With `tp`, `pp`, `dp` and `micro_batch` all given, that one layout is priced even if it does not fit, and
    the other choices default to unsharded 1F1B with no recomputation.
    `timeline` is a Perfetto file to write for the best layout.
    """
    if objective not in ("time", "energy"):
        raise TorchtwinError(f"there is no objective {objective!r}. Choose time or energy.")
    if shard not in (None, *SHARDS):
        raise TorchtwinError(f"--shard is {shard!r}. Choose from {', '.join(SHARDS)}.")
    at_least(1, tp=tp, pp=pp, dp=dp, micro_batch=micro_batch, interleave=interleave)
    for flag, count in {"--gpus": gpus, "--batch": batch, "--seq": seq, "--top": top}.items():
        if not isinstance(count, int) or not 1 <= count <= _MOST[flag]:
            raise TorchtwinError(f"{flag} cannot be {count}. Give a whole number from 1 to {_MOST[flag]:,}.")
    if timeline is not None:
        check_output(timeline, force=force, keep=[config, cluster, *listed(target)])
    choices: dict[str, Any] = {
        **{"batch": batch, "seq": seq, "tp": tp, "pp": pp, "dp": dp, "micro_batch": micro_batch},
        **{"shard": shard, "schedule": schedule, "interleave": interleave, "recompute": recompute},
        **{"sequence_parallel": sequence_parallel, "dtype": dtype_name(dtype), "attention": attention},
    }
    given = {name: value for name, value in choices.items() if value is not None}
    default_layout = Layout(**{"micro_batch": 1, **given})
    model, described = read_config(config), load_cluster(cluster)
    gpu = gpu_of(described, os.fspath(target) if target else None)
    host_us = gpu.tuning.host_us * HOST_FACTOR if host_us is None else host_us
    machine = Machine(described, gpu, Settings(power_limit_w=power_limit, host_us=host_us))
    check_settings(gpu, machine.settings)
    try:
        peak = rated_flops(default_layout.dtype, gpu.spec) * gpus
    except MissingPrecisionError:
        raise TorchtwinError(
            f"{gpu.name} has no {default_layout.dtype} arithmetic. Give --dtype float16."
        ) from None

    pricer = Pricer(model, machine)
    if all(name in given for name in _DEGREES):
        check_layout(model, default_layout, gpus)
        found = Findings([price(pricer, _within_limits(model, [default_layout])[0])], considered=1)
    elif layouts := list(candidates(model, gpus, described.gpus_per_node, given)):
        found = search(pricer, _within_limits(model, layouts), objective, top, recomputes=recompute is None)
    else:
        raise _nothing_divides(model, gpus, described.gpus_per_node, given)
    result = PlanResult(
        cluster=described.source,
        target=gpu.name,
        devices=gpus,
        parameters=model.parameters,
        objective=objective,
        layouts=[
            _row(model, each, peak, _command(config, each.layout, described.gpus_per_node))
            for each in found.priced
        ],
        considered=found.considered,
        too_large=found.too_large,
        warnings=_warnings(found, machine),
    )
    if not found.priced:
        return result
    drawn = shortened(first := found.priced[0].layout)[-1]
    best = pricer.simulate(drawn)
    if timeline is not None:
        if drawn != first:
            result.warnings.append(
                Notice(
                    "timeline-shortened",
                    f"The timeline shows a step of {drawn.micro_batches} micro-batches, not all.",
                )
            )
        result.warnings += write_timeline(best, timeline, force)
        result.timeline = os.fspath(timeline)
    return result.showing(best.view())


def _within_limits(model: ModelConfig, layouts: list[Layout]) -> list[Layout]:
    if kept := [layout for layout in layouts if not beyond_limits(model, layout)]:
        return kept
    raise TorchtwinError(
        f"the job is too large to plan: {beyond_limits(model, layouts[0])}. Check the numbers."
    )


def _row(model: ModelConfig, priced: Priced, peak: float, command: str) -> PlannedLayout:
    layout, step_s = priced.layout, priced.step_us * 1e-6
    chosen = (*_DEGREES, "shard", "schedule", "interleave", "sequence_parallel", "recompute")
    return PlannedLayout(
        **{name: getattr(layout, name) for name in chosen},
        step_ms=step_s * 1000,
        tokens_per_s=layout.batch * layout.seq / step_s,
        model_flop_utilization=model_flops(model, layout) / step_s / peak,
        energy_j=priced.energy_j,
        peak_memory_bytes=priced.peak_bytes,
        reserved_memory_bytes=priced.peak_bytes + priced.memory.allocator_slack_bytes,
        memory=priced.memory,
        headroom_bytes=priced.memory.headroom_bytes,
        fits=priced.memory.headroom_bytes >= 0,
        bands=bands_of(
            priced.likeness,
            step_s * 1000,
            priced.energy_j / step_s / layout.world_size,
            priced.memory,
            PLANNED_MEMORY,
        ),
        command=command,
    )


def _command(config: PathLike, layout: Layout, gpus_per_node: int) -> str:
    per_node = (
        math.gcd(layout.world_size, gpus_per_node) if layout.world_size > gpus_per_node else layout.world_size
    )
    nodes = layout.world_size // per_node
    where = (
        "--standalone"
        if nodes == 1
        else f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:29500"
    )
    program = shlex.join(["-m", "torchtwin.strategies", os.fspath(config), *layout.flags()])
    return f"torchrun {where} --nproc-per-node {per_node} {program}"


def _warnings(found: Findings, machine: Machine) -> list[Notice]:
    warnings = []
    if not found.priced and found.nearest_miss:
        over, layout = found.nearest_miss
        warnings.append(
            Notice(
                "nothing-fits",
                f"No layout fits on {machine.gpu.name}. The nearest is {over / 2**30:,.1f} GiB over: "
                f"{' '.join(layout.flags())}. Use more GPUs, or leave more choices to the search.",
            )
        )
    if machine.gpu.time.basis == "spec sheet":
        warnings.append(
            Notice(
                "spec-sheet",
                f"No measurement of {machine.gpu.name} is at hand: its times come from its spec sheet.",
            )
        )
    return warnings


def _nothing_divides(
    model: ModelConfig, gpus: int, gpus_per_node: int, given: dict[str, Any]
) -> TorchtwinError:
    """Says what clashes in the layout that comes nearest."""
    splits = [
        {"tp": tp, "pp": pp, "dp": gpus // (tp * pp)}
        for tp in ([given["tp"]] if "tp" in given else divisors(gpus))
        for pp in ([given["pp"]] if "pp" in given else divisors(gpus))
        if (tp <= gpus_per_node or "tp" in given)
        and gpus % (tp * pp) == 0
        and given.get("dp") in (None, gpus // (tp * pp))
    ]
    if not splits:
        fixed = " × ".join(f"--{name} {given[name]}" for name in _DEGREES[:3] if name in given)
        verb = "make" if all(name in given for name in _DEGREES[:3]) else "divide"
        return TorchtwinError(f"the layout does not divide: {fixed} does not {verb} --gpus {gpus}.")
    nearest = min(
        (Layout(**{"micro_batch": 1, **given, **split}) for split in splits),
        key=lambda each: len(clashes(model, each)),
    )
    return TorchtwinError(
        f"no layout of {gpus} GPUs divides. With --tp {nearest.tp} --pp {nearest.pp} --dp {nearest.dp}, which "
        f"comes nearest, {'; '.join(clashes(model, nearest))}."
    )
