"""Finding how to split a model's training over clusters that are not here, and what it costs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from torchtwin import progress
from torchtwin.api.arguments import listed
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.prices import Prices, prices_of
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Machine, Settings, check_settings, gpu_of
from torchtwin.files import PathLike, check_output
from torchtwin.files.text import suggestion
from torchtwin.files.units import MOST_RANKS, MOST_TOKENS
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.models import config_path, read_model
from torchtwin.planning import layout as choose
from torchtwin.planning.planner import CannotPlanError, Planner, Request
from torchtwin.planning.search import Findings, Objective
from torchtwin.planning.timing import simulated_counts
from torchtwin.planning.trainers import TRAINERS
from torchtwin.results import PlanResult
from torchtwin.results.plan import Option, PlannedLayout
from torchtwin.strategies.layout import dtype_name

_MOST = {
    "--gpus": MOST_RANKS,
    "--batch": 1 << 30,
    "--seq": 1 << 30,
    "--top": 1 << 20,
    "--tokens": MOST_TOKENS,
}
_NARROW_SPELLINGS = {"float8": "fp8", "fp4": "nvfp4"}


@protects_inputs
def plan(
    config: PathLike,
    cluster: PathLike | Sequence[PathLike],
    *,
    gpus: int | Sequence[int],
    batch: int,
    seq: int,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    expert_tp: int | None = None,
    micro_batch: int | None = None,
    shard: choose.Shard | None = None,
    shard_size: int | None = None,
    schedule: choose.Schedule | None = None,
    interleave: int | None = None,
    stage_layers: Sequence[int] | None = None,
    sequence_parallel: bool | None = None,
    cp_mode: choose.CpMode | None = None,
    dispatcher: choose.Dispatcher | None = None,
    overlap: choose.Overlap | None = None,
    recompute: choose.Recompute | None = None,
    offload: choose.Offload | None = None,
    dtype: str = "bfloat16",
    grad_dtype: str | None = None,
    attention: choose.AttentionKernel = "flash",
    lora: int | None = None,
    quantize: choose.Quantize | None = None,
    mtp: int | None = None,
    cuda_graphs: bool | None = None,
    trainer: str | None = None,
    tokens: int | None = None,
    price: Prices | None = None,
    objective: Objective = "time",
    top: int = 10,
    target: PathLike | None = None,
    power_limit: float | None = None,
    host_us: float | None = None,
    timeline: PathLike | None = None,
    force: bool = False,
) -> PlanResult:
    """Search the layouts of a model on a cluster file or preset. `config` is its Hugging Face config, a folder with
    that, or its name on the hub.

    `batch` is the global batch. Splits, sharding and recomputation that are None are searched, and the best `top`
    layouts are exact. With `tp`, `pp`, `dp` and `micro_batch` all given, that one layout is priced even if it does not
    fit: unsharded 1F1B with no recomputation, unless told otherwise.

    `tokens` are those of the whole run, and `price` is for an hour of one GPU. With several clusters or numbers of
    GPUs, the result is that of the cheapest, with all of them in `options`. `timeline` is a Perfetto file to write for
    the best layout.
    """
    arguments, counts, clusters = dict(locals()), listed(gpus), [str(each) for each in listed(cluster)]
    if objective not in ("time", "energy"):
        raise TorchtwinError(f"there is no objective {objective!r}. Choose time or energy.")
    if not counts or not clusters:
        raise TorchtwinError("give at least one --cluster, and one number of --gpus.")
    numbers = [*(("--gpus", count) for count in counts), ("--batch", batch), ("--seq", seq), ("--top", top)]
    for flag, count in numbers + [("--tokens", tokens)] * (tokens is not None):
        if not isinstance(count, int | float if flag == "--tokens" else int) or not 1 <= count <= _MOST[flag]:
            raise TorchtwinError(f"{flag} cannot be {count}. Give a whole number from 1 to {_MOST[flag]:,}.")
    if timeline is not None:
        check_output(timeline, force=force, keep=[config, *clusters, *listed(target)])
    given, path = _given(arguments), config_path(config)
    model = read_model(path, os.fspath(config))
    request = Request(
        model, os.fspath(config), str(path), given, bool(trainer), objective, top, tokens and int(tokens)
    )
    settings, machines = Settings(power_limit_w=power_limit, host_us=host_us), {}
    for name in clusters:
        described = load_cluster(name)
        machines[name] = Machine(
            described, gpu_of(described, os.fspath(target) if target else None), settings
        )
        check_settings(machines[name].gpu, settings)
    hourly = prices_of([(name, machine.gpu) for name, machine in machines.items()], price)
    places = list(product(zip(machines, hourly, strict=True), dict.fromkeys(counts)))
    outcomes = []
    for done, ((name, own), count) in enumerate(places):
        with progress.stage("planning each option", done, len(places)):
            outcomes.append(_outcome(name, Planner(request, machines[name], count, own), len(places) == 1))
    return _result(outcomes, timeline, force)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The fields of a layout that the user set."""
    given = {name: arguments[name] for name in choose.Layout.__annotations__ if arguments[name] is not None}
    for name in {"dtype", "grad_dtype"} & given.keys():
        given[name] = _NARROW_SPELLINGS.get(word := dtype_name(given[name]), word)
    choose.check_values(given)
    if "shard_size" in given and given.setdefault("shard", "hybrid") != "hybrid":
        raise TorchtwinError("--shard-size is for --shard hybrid.")
    if "stage_layers" in given:
        given["stage_layers"] = counts = tuple(given["stage_layers"])
        if min(counts, default=-1) < 0:
            raise TorchtwinError("--stage-layers takes a count of 0 or more for each stage, such as 7,9,9,7.")
    splits_model = any(given.get(name, 1) > 1 for name in ("tp", "pp", "cp", "ep"))
    name = given.get(
        "trainer", "transformers" if given.get("lora") and not splits_model else "megatron"
    ).lower()
    if name not in TRAINERS:
        raise TorchtwinError(f"there is no trainer {name}. {suggestion(name, TRAINERS)}")
    return given | {"trainer": TRAINERS[name]}


class _Outcome(NamedTuple):
    planner: Planner
    found: Findings
    rows: list[PlannedLayout]
    option: Option


def _outcome(cluster: str, planner: Planner, is_only: bool) -> _Outcome:
    try:
        found, why_not = planner.find(), None
    except CannotPlanError as error:
        if is_only:
            raise
        found, why_not = Findings(), f"{str(error)[0].upper()}{str(error)[1:]}"
    rows, machine = planner.rows(found), planner.pricer.machine
    best = rows[0] if rows and rows[0].fits else None
    option = Option(
        cluster=cluster,
        target=machine.gpu.name,
        devices=planner.gpus,
        price_per_hour=planner.price_per_hour,
        best=best,
        why_not=None if best else why_not or f"Nothing fits. {planner.shortfall(found)}",
    )
    return _Outcome(planner, found, rows, option)


def _result(outcomes: list[_Outcome], timeline: PathLike | None, force: bool) -> PlanResult:
    is_priced = all(each.option.price_per_hour is not None for each in outcomes)

    def expense(outcome: _Outcome) -> tuple[bool, float]:
        option = outcome.option
        hourly = option.price_per_hour or 0 if is_priced else 1
        return (
            (False, option.best.step_ms * option.devices * hourly) if option.best else (True, -option.devices)
        )

    outcomes = sorted(outcomes, key=expense)
    planner, found, rows, option = outcomes[0]
    request, size = planner.request, planner.size
    result = PlanResult(
        cluster=planner.pricer.machine.cluster.source,
        target=option.target,
        devices=option.devices,
        trainer=planner.usual.trainer.name,
        dtype=planner.usual.dtype,
        parameters=size.parameters,
        active_parameters=size.active_parameters,
        trained_parameters=size.trained_parameters,
        model_flops=size.flops_per_sequence * planner.usual.batch,
        tokens=request.tokens,
        objective=request.objective,
        layouts=rows,
        nearest=planner.nearest(found),
        considered=found.considered,
        too_large=found.too_large,
        warnings=planner.warnings(found),
    )
    if outcomes[1:]:
        fitting = [each.option for each in outcomes if each.option.best]
        result.options, result.cheapest_by = (
            [each.option for each in outcomes],
            "cost" if is_priced else "gpu_hours",
        )
        result.cheapest = next(iter(fitting), None)
        result.fewest_gpus = min(fitting, key=lambda each: each.devices, default=None)
        if not is_priced and len({each.target for each in result.options}) > 1:
            text = "Not every GPU has a price, so the options are ranked by GPU-hours. Give --price NAME=COST for each."
            result.warnings.append(Notice("unpriced", text))
    if not found.priced:
        return result
    first = found.priced[0].layout
    count = simulated_counts(first)[-1]
    note = f"The timeline shows a step of {count} micro-batches, not all {first.micro_batches:,}."
    note *= count < first.micro_batches
    if timeline is not None:
        from torchtwin.api.estimate_cluster import write_timeline

        if note:
            result.warnings.append(Notice("timeline-shortened", note))
        result.warnings += write_timeline(planner.pricer.simulate(first, count), timeline, force)
        result.timeline = os.fspath(timeline)
    starts = range(0, first.world_size, first.stage_size)
    stages = {start: list(range(start, start + first.stage_size)) for start in starts}
    return result.showing(
        lambda: replace(planner.pricer.simulate(first, count).view(), note=note, alike=stages)
    )
