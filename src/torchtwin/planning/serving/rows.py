"""The search's answers as rows of a result, and what their reader should know."""

import math

from msgspec import structs

from torchtwin.errors import Notice
from torchtwin.models import Mamba, Mamba2
from torchtwin.planning.serving import engines
from torchtwin.planning.serving.candidates import Answer
from torchtwin.planning.serving.commands import command_for
from torchtwin.planning.serving.outcomes import Latency, Outcome
from torchtwin.planning.serving.writer import Batch
from torchtwin.results.serving import BATCH_PARTS, LoadPoint, ServedLayout

_MEASURED_CHIPS = ("gh100", "gb100")


def row_of(answer: Answer, *, with_curve: bool) -> ServedLayout:
    candidate, outcome, gpus = answer.candidate, answer.outcome, answer.gpus
    replica, question, price = candidate.replica, candidate.question, candidate.place.price_per_hour
    layout, memory, machine = replica.layout, replica.memory, replica.machine
    row = ServedLayout(
        target=machine.gpu.name,
        gpus=gpus,
        tp=layout.tp,
        pp=layout.pp,
        dp=layout.dp * answer.replicas,
        ep=layout.ep,
        replicas=answer.replicas,
        max_batch=answer.max_batch,
        max_batch_tokens=layout.max_tokens,
        clock_mhz=replica.rounds.prices.clocks_mhz[candidate.clock]
        if candidate.clock
        else machine.settings.clock_mhz,
        fits=outcome is not None,
        missing_bytes=replica.missing_bytes,
        weight_bytes=memory.weights,
        working_bytes=memory.working,
        kv_cache_bytes=max(memory.cache, 0),
        kv_cache_requests=replica.room * layout.dp * answer.replicas,
        concurrency=answer.clients,
    )
    if outcome is None:
        return row
    tokens_per_s, energy_j = outcome.tokens_per_s, outcome.power_w * gpus / outcome.tokens_per_s
    parts_ms = (replica.rounds.parts_us(decoding_batch(answer)) / 1000).tolist()
    row = structs.replace(
        row,
        concurrency=answer.clients or (None if math.isnan(outcome.in_flight) else outcome.in_flight),
        **_statistics("ttft", outcome.ttft),
        **_statistics("tpot", outcome.tpot),
        requests_per_s=tokens_per_s / question.lengths.output,
        output_tokens_per_s=tokens_per_s,
        output_tokens_per_s_per_gpu=tokens_per_s / gpus,
        power_w=outcome.power_w,
        mean_clock_mhz=outcome.clock_mhz,
        energy_per_token_j=energy_j,
        energy_per_million_tokens_j=energy_j * 1e6,
        cost_per_million_tokens=None if price is None else price * gpus / 3600 / tokens_per_s * 1e6,
        preemptions_per_request=outcome.preemptions,
        prefill_share=outcome.prefill_share,
        decode_time=dict(zip(BATCH_PARTS, parts_ms, strict=True)) if outcome.tpot else {},
        meets_limits=answer.strain <= 1,
        keeps_up=answer.keeps_up if question.is_open else None,
        highest_rate_per_s=answer.highest_rate_per_s,
        gpus_needed=answer.replicas_needed and answer.replicas_needed * layout.gpus,
        curve=_curve(answer) if with_curve else [],
        command=command_for(answer),
    )
    row.bands = _bands(row, "experts" if question.model.experts else "dense", answer)
    return row


def decoding_batch(answer: Answer) -> Batch:
    """The mean one, of a rank or a micro-batch."""
    layout, decodes = answer.candidate.replica.layout, answer.outcome.decodes if answer.outcome else 1
    return Batch(max(round(decodes / layout.dp / layout.pp), 1), answer.candidate.question.lengths.context)


def caveats(answer: Answer) -> list[Notice]:
    replica, question, outcome = answer.candidate.replica, answer.candidate.question, answer.outcome
    model, layout, gpu = question.model, replica.layout, replica.machine.gpu
    stored, texts = model.quantization.format if model.quantization else None, {}
    room = replica.room * layout.dp * answer.replicas
    if outcome and (answer.clients or 0) > room:
        texts["kv-cache-full"] = (
            f"The KV cache holds about {room:,} of these requests, so the rest of the {answer.clients:,} wait for "
            "their first token. More GPUs, or --kv-dtype fp8 and narrower weights, make room."
        )
    elif outcome and outcome.preemptions > 0.01:
        texts["preemptions"] = (
            f"The KV cache fills up: {outcome.preemptions:.0%} of requests are preempted, and computed again."
        )
    if outcome and not outcome.tpot:
        texts["one-token"] = "No request has a second token, so there is no time for each output token."
    is_wide, is_online = (
        layout.dtype in ("bfloat16", "float16"),
        layout.dtype == "fp8" and layout.engine.name != "trtllm",
    )
    if layout.dtype != stored and (stored or not (is_wide or is_online)):
        texts["other-checkpoint"] = (
            f"This checkpoint is not in {layout.dtype}. The command needs one that is."
        )
    if gpu.spec.chip not in _MEASURED_CHIPS:
        texts["unmeasured-gpu"] = (
            f"The engines were measured on NVIDIA's Hopper and Blackwell only. On {gpu.name}, their kernels are "
            "taken to be as well tuned, and the error may lie outside the bands."
        )
    if layout.pp > 1 or any(isinstance(each, Mamba | Mamba2) for each in model.mixers):
        texts["unmeasured-layout"] = (
            "No measured run stands behind pipelines or state-space layers, and the bands leave them out."
        )
    return [*model.notes, *(Notice(code, text) for code, text in texts.items())]


def _statistics(name: str, latency: Latency | None) -> dict[str, float]:
    keys = f"{name}_ms", f"{name}_median_ms", f"{name}_p99_ms"
    return dict(zip(keys, latency, strict=True)) if latency else {}


def _bands(row: ServedLayout, kind: str, answer: Answer) -> dict[str, list[float]]:
    machine, bands = answer.candidate.replica.machine, {}
    for key, factors in engines.shipped().bands.get(kind, {}).items():
        # A rate that is served fixes the throughput.
        if (value := getattr(row, key)) and not (key == "output_tokens_per_s" and row.keeps_up):
            most = (
                machine.settings.power_limit_w or machine.gpu.spec.power_limit_w
                if key == "power_w"
                else math.inf
            )
            bands[key] = [min(value * each, max(most, value)) for each in factors]
    return bands


def _curve(answer: Answer) -> list[LoadPoint]:
    candidate, layout = answer.candidate, answer.candidate.replica.layout
    most = min(answer.max_batch, max(candidate.replica.room, 1))

    def point(batch: int, outcome: Outcome) -> LoadPoint:
        ttft_ms, tpot_ms = (each.mean if each else None for each in (outcome.ttft, outcome.tpot))
        each_gpu = outcome.tokens_per_s / layout.gpus
        return LoadPoint(batch * layout.dp, ttft_ms, tpot_ms, each_gpu, outcome.power_w / each_gpu)

    batches = sorted({max(most // share, 1) for share in (1, 3, 9, 27, most)})
    return [point(batch, candidate.full(batch)) for batch in batches]
