"""Finding how to serve a model on GPUs that are not here, and its latency, power and cost there."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from torchtwin.api.arguments import target_names
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.prices import Prices, prices_of
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Machine, Settings, check_settings, gpu_of
from torchtwin.files import PathLike
from torchtwin.files.text import suggestion
from torchtwin.files.units import MOST_RANKS
from torchtwin.hardware.cluster_files import board_behind, load_cluster
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.gpus.catalog import board_name
from torchtwin.hardware.nodes import usual_cluster
from torchtwin.models import Model, config_path, read_model
from torchtwin.planning.layout import Layout as TrainingLayout
from torchtwin.planning.layout import flag
from torchtwin.planning.passes.pieces import size_of
from torchtwin.planning.serving import engines
from torchtwin.planning.serving import layout as choose
from torchtwin.planning.serving.arrivals import read_arrivals
from torchtwin.planning.serving.loads import LONGEST_REQUEST, Lengths
from torchtwin.planning.serving.outcomes import Limits, Statistic
from torchtwin.planning.serving.question import Objective, Place, Question
from torchtwin.planning.serving.rows import caveats, decoding_batch, row_of
from torchtwin.planning.serving.search import search, would_fit
from torchtwin.results import ServingResult
from torchtwin.results.step_view import StepView
from torchtwin.strategies.layout import dtype_name

_COUNTS = {
    **dict.fromkeys(("input_len", "output_len", "requests"), LONGEST_REQUEST),
    **dict.fromkeys(("gpus", "dp", "concurrency", "max_batch", "max_batch_tokens"), MOST_RANKS),
    **dict.fromkeys(("tp", "pp", "ep_size", "top"), 1024),
}
_RANGES = {
    **dict.fromkeys(("input_sd", "output_sd"), (0, LONGEST_REQUEST)),
    **dict.fromkeys(("max_ttft", "max_tpot"), (0.001, 1e12)),
    "rate": (1e-6, 1e7),
    "prefix_hit_rate": (0, 1),
    "memory_share": (0.01, 1),
}
_CHOICES = {
    "engine": tuple(engines.ENGINES),
    "dtype": get_args(choose.Dtype),
    "kv_dtype": get_args(choose.KvDtype),
    "sampling": get_args(choose.Sampling),
    "limits_on": get_args(Statistic),
    "objective": get_args(Objective),
}
_SPELLINGS = {
    **dict.fromkeys(("float8", "fp8_e4m3", "float8_e4m3fn"), "fp8"),
    **dict.fromkeys(("awq", "gptq", "w4a16", "nf4"), "int4"),
    **dict.fromkeys(("tensorrt-llm", "trt-llm"), "trtllm"),
    "fp4": "nvfp4",
}
_KV_DTYPES: dict[str, choose.KvDtype] = {"float16": "float16", "fp8": "fp8", "nvfp4": "fp8"}
"""NVIDIA's checkpoints in these narrow formats come with scales for a KV cache in fp8."""


@protects_inputs
def serving(
    config: PathLike,
    target: PathLike | Sequence[PathLike] | None = None,
    *,
    gpus: int | None = None,
    input_len: int | None = None,
    output_len: int | None = None,
    input_sd: float | None = None,
    output_sd: float | None = None,
    prefix_hit_rate: float = 0.0,
    concurrency: int | None = None,
    requests: int | None = None,
    rate: float | None = None,
    arrivals: PathLike | None = None,
    max_ttft: float | None = None,
    max_tpot: float | None = None,
    limits_on: Statistic = "mean",
    objective: Objective | None = None,
    price: Prices | None = None,
    engine: str = "vllm",
    dtype: str | None = None,
    kv_dtype: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    ep_size: int | None = None,
    max_batch: int | None = None,
    max_batch_tokens: int | None = None,
    memory_share: float = choose.Layout.memory_share,
    sampling: choose.Sampling = "top-p",
    cuda_graphs: bool = True,
    cluster: PathLike | None = None,
    clock: float | None = None,
    power_limit: float | None = None,
    top: int = 5,
) -> ServingResult:
    """Search the ways to serve a model on one or more GPUs. `config` is its Hugging Face config, a folder with that,
    or its name on the hub.

    The load is `concurrency` requests in flight, a `rate` of them a second, or a CSV file of `arrivals`. With none,
    each layout gets the most requests in flight that keep within `max_ttft` and `max_tpot`, which are in milliseconds.
    With `tp` and a load given, that one layout is priced. Without `gpus`, a rate or a file gets the fewest
    that it needs.

    `dtype` is that of the weights, and by default the checkpoint's. The KV cache is in fp8 beside fp8 or nvfp4 weights,
    unless `kv_dtype` says otherwise. `price` is for an hour of one GPU.
    """
    given = _checked(dict(locals()))
    model = read_model(config_path(config), os.fspath(config))
    places = _places(target_names(target), cluster, Settings(clock, power_limit), price)
    question = _question(model, os.fspath(config), given)
    unpriced = [each.machine.gpu.name for each in places if each.price_per_hour is None]
    goal: Objective = given["objective"] or ("cost" if places[1:] and not unpriced else "gpu")
    if goal == "cost" and unpriced:
        raise TorchtwinError(
            f"--objective cost needs a price for every target. Give --price {unpriced[0]}=COST."
        )
    found = search(question, places, goal, top)
    best, size, lengths = found.answers[0], size_of(model, TrainingLayout(batch=1, seq=2)), question.lengths
    result = ServingResult(
        engine=question.usual.engine.name,
        dtype=question.usual.dtype,
        kv_dtype=question.usual.kv_dtype,
        parameters=size.parameters,
        active_parameters=size.active_parameters,
        input_len=lengths.prompt,
        output_len=lengths.output,
        prefix_hit_rate=prefix_hit_rate,
        rate_per_s=question.arrivals.rate_per_s if question.arrivals else rate,
        power_limit_w=power_limit,
        max_ttft_ms=max_ttft,
        max_tpot_ms=max_tpot,
        limits_on=given["limits_on"],
        objective=goal,
        layouts=[row_of(each, with_curve=not question.is_one_layout) for each in found.answers],
        considered=found.considered,
        too_large=found.too_large,
        would_fit=[] if best.outcome else would_fit(question, best),
    )
    result.warnings = [*_verdicts(result, places), *caveats(best)]
    if not best.outcome:
        return result
    rounds, batch = best.candidate.replica.rounds, decoding_batch(best)

    def view() -> StepView:
        drawn = rounds.simulate(batch, best.candidate.clock).view()
        held, gpus = drawn.twin.world_size, result.layouts[0].gpus
        note = f"It shows {held:,} of the {gpus:,} GPUs, and the other replicas do the same." * (held < gpus)
        return dataclasses.replace(drawn, note=note)

    return result.showing(view)


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    for name, most in _COUNTS.items():
        if (value := given[name]) is not None and (not isinstance(value, int) or not 1 <= value <= most):
            raise TorchtwinError(f"{flag(name)} cannot be {value}. Give a whole number from 1 to {most:,}.")
    for name, (least, highest) in _RANGES.items():
        if (value := given[name]) is not None and not least <= value <= highest:
            raise TorchtwinError(
                f"{flag(name)} cannot be {value:g}. Give a number from {least:g} to {highest:,.0f}."
            )
    for name, choices in _CHOICES.items():
        if given[name] is not None:
            word = dtype_name(str(given[name]).strip().lower())
            given[name] = _SPELLINGS.get(word, word)
            if given[name] not in choices:
                raise TorchtwinError(f"{flag(name)} cannot be {word}. {suggestion(word, choices)}")
    loads = [flag(name) for name in ("concurrency", "rate", "arrivals") if given[name] is not None]
    lengths = [
        name for name in ("input_len", "output_len", "input_sd", "output_sd") if given[name] is not None
    ]
    refused = {
        f"{' and '.join(loads)} each describe the load. Give one of them.": len(loads) > 1,
        "--arrivals has its own lengths. Leave out --input-len and --output-len.": given["arrivals"]
        and lengths,
        "give --input-len and --output-len, or a file of --arrivals.": not given["arrivals"]
        and not (given["input_len"] and given["output_len"]),
        "--requests is the length of a closed loop, and needs a --concurrency of at most as many.": given[
            "requests"
        ]
        and not 0 < (given["concurrency"] or 0) <= given["requests"],
        "--dp needs --tp or --gpus beside it.": given["dp"] and not (given["tp"] or given["gpus"]),
        "--no-ep and --ep-size contradict each other.": given["ep"] is False and (given["ep_size"] or 1) > 1,
    }
    for text in (text for text, applies in refused.items() if applies):
        raise TorchtwinError(text)
    return given


def _places(
    names: list[str], cluster: PathLike | None, settings: Settings, price: Prices | None
) -> list[Place]:
    if not names and cluster is None:
        raise TorchtwinError(
            "give a --target, or a --cluster that names one. `torchtwin targets` lists them."
        )
    described, machines = None if cluster is None else load_cluster(cluster), []
    for name in names or [""]:
        gpu = gpu_of(described or Cluster(gpus_per_node=1), name)
        check_settings(gpu, settings)
        if "fp16" not in gpu.spec.flops_per_cycle:
            raise TorchtwinError(
                f"{gpu.name} has no 16-bit arithmetic, which the engines need. Choose another target."
            )
        base = board_behind(name) if not described else ""
        machines.append(Machine(described or usual_cluster(base and board_name(base)), gpu, settings))
    hourly = prices_of([(os.fspath(cluster or each.gpu.name), each.gpu) for each in machines], price)
    return list(map(Place, machines, hourly))


def _question(model: Model, source: str, given: dict[str, Any]) -> Question:
    if (given["ep"] or (given["ep_size"] or 1) > 1) and not model.experts:
        raise TorchtwinError(f"--ep needs a model with experts, and {source} has none.")
    stored = model.quantization.format if model.quantization else "bfloat16"
    dtype: Any = given["dtype"] or _SPELLINGS.get(stored, stored)
    tuning, usual_kv = engines.shipped().tunings[given["engine"]], _KV_DTYPES.get(dtype, "bfloat16")
    usual = choose.Layout(
        engine=engines.ENGINES[given["engine"]],
        kernels=tuning.kernels,
        dtype=dtype,
        kv_dtype=given["kv_dtype"] or usual_kv,
        **{name: given[name] for name in ("sampling", "cuda_graphs", "memory_share")},
    )
    hit_rate = given["prefix_hit_rate"]
    trace = None if given["arrivals"] is None else read_arrivals(given["arrivals"], hit_rate)
    means, spreads = (given["input_len"], given["output_len"]), (given["input_sd"], given["output_sd"])
    question = Question(
        model=model,
        source=source,
        usual=usual,
        host=tuning.host,
        lengths=Lengths.of(trace) if trace else Lengths.around(*means, *spreads, hit_rate),
        limits=Limits(given["max_ttft"] or math.inf, given["max_tpot"] or math.inf, given["limits_on"]),
        rate_per_s=given["rate"],
        arrivals=trace,
        max_tokens=given["max_batch_tokens"],
        **{
            name: given[name]
            for name in ("concurrency", "requests", "gpus", "tp", "pp", "dp", "ep", "ep_size", "max_batch")
        },
    )
    if question.gpus or not (question.dp and question.tp):
        return question
    return replace(question, gpus=question.tp * (question.pp or 1) * question.dp)


def _verdicts(result: ServingResult, places: list[Place]) -> list[Notice]:
    best, texts = result.layouts[0], {}
    where = f"{best.gpus:,} × {best.target}"
    if not best.fits:
        remedy = (
            f"It would fit with {', or with '.join(result.would_fit)}."
            if result.would_fit
            else "Try a larger GPU."
        )
        texts["nothing-fits"] = (
            f"The model does not fit on {where}: with one request, each GPU is {best.missing_bytes / 2**30:,.2f} GiB "
            f"short. {remedy}"
        )
    elif not best.meets_limits:
        needs = f" It needs {best.gpus_needed:,} GPUs." if best.gpus_needed else ""
        limited = " within the limits" * bool(result.max_ttft_ms or result.max_tpot_ms)
        if best.highest_rate_per_s and result.rate_per_s and best.highest_rate_per_s < result.rate_per_s:
            texts["rate-too-high"] = (
                f"{where} cannot serve these {result.rate_per_s:,.4g} requests a second{limited}. The highest rate of "
                f"random arrivals that it can serve is {best.highest_rate_per_s:,g} a second.{needs}"
            )
        else:
            texts["limits-missed"] = f"No layout keeps within the limits. The nearest is shown first.{needs}"
    shown = {row.target for row in result.layouts}
    if best.fits and (
        absent := [each.machine.gpu.name for each in places if each.machine.gpu.name not in shown]
    ):
        texts["target-too-small"] = f"No layout fits on {', '.join(absent)}."
    return [Notice(code, text) for code, text in texts.items()]
