"""What `show`, `report` and `capture` say of a twin."""

from collections import Counter
from functools import cache
from typing import Any

import numpy as np

from torchtwin import progress
from torchtwin.errors import Notice
from torchtwin.results.breakdown import Breakdown, has_shapes, outside_operators
from torchtwin.results.show import RankSummary, Share
from torchtwin.results.uncounted import finite
from torchtwin.twin import NONE, KernelKind, Program, Step, Twin, lifetimes, main_device
from torchtwin.twin.guessed_memory import why_memory_is_unknown

_NOTABLE_SHARE = 0.2
_MOST_BYTES_PER_MS = 20e9  # beyond any GPU's cache


def summary_fields(twin: Twin, rank_number: int | None = None) -> dict[str, Any]:
    """The fields of a `ShowResult`."""
    rank, environment = twin.rank(rank_number), twin.environment
    step = rank.typical_step
    program, tally = step.program, Breakdown(twin, step)
    calls = program.counted_calls()
    is_sized = has_shapes(program)
    collectives = sum(count for call, count in calls if call.collective)
    sent = sum(call.collective.message_bytes * count for call, count in calls if call.collective)
    device = main_device(program)
    peak, by_role = _memory_at_peak(program, device) if is_sized else (None, {})
    gaps = None if step.host is None or np.isnan(step.host.gap_us).all() else step.host
    warnings, step_ms = list(twin.notes), twin.recorded_ms(step)
    if step_ms != step.step_ms:
        cause = (
            "its last kernels are lost"
            if step.traced
            else "this twin has only the host's. Convert the trace again"
        )
        text = f"The step's time is unknown: {cause}."
        warnings.append(Notice("host-ran-ahead", text))
    if doubt := why_memory_is_unknown(twin, step) if is_sized else None:
        peak, by_role = None, {}
        warnings.append(doubt)
    if step.step_ms is None and twin.origin not in ("capture", "fake"):
        warnings.append(Notice("no-timings", "The input has no timings, so times are unknown."))
    if not is_sized:
        warnings.append(
            Notice(
                "no-shapes",
                "The input has no shapes, so its work and memory are unknown. Profile with record_shapes=True.",
            )
        )
    outside, more = outside_operators(step), finite(tally.uncounted.total) if is_sized else None
    uncounted = _share_without_shapes([*tally.shares["operator"], *outside]) if len(step.kernels) else 0
    if is_sized and uncounted > _NOTABLE_SHARE:
        warnings.append(
            Notice(
                "work-without-shapes",
                f"{uncounted:.0%} of the device's time is in work without shapes, such as CUDA graphs or compiled "
                "kernels. Its bytes are unknown, and its memory is not counted.",
            )
        )
    if partly_read := _is_partly_read(tally.shares["operator"]) and step.traced and step.traced.is_complete:
        text = "Some compiled kernels are too quick to have read all of their arguments, so the bytes are unknown."
        warnings.append(Notice("bytes-unknown", text))
    if is_sized and tally.flops is None:
        warnings.append(tally.uncounted.notice())
    return {
        "ranks": len(twin.ranks),
        "ops": len(program),
        "kernels": sum(
            each.outside_kernels.launched + sum(one.kernels.launched for one in each.steps)
            for each in twin.ranks
        ),
        "collectives": collectives,
        "flops": tally.flops,
        "min_flops": tally.min_flops,
        "max_flops": None if more is None else tally.min_flops + int(more),
        "uncounted_share": tally.uncounted.time_share if tally.uncounted.total else 0.0,
        "step_ms": step_ms,
        "world_size": twin.world_size,
        "rank": rank.rank,
        "rank_classes": [[member.rank for member in members] for members in twin.rank_classes()],
        "steps": len(rank.steps),
        "origin": twin.origin,
        "device": "cuda" if device == "cpu" and len(step.kernels) else device,
        "device_name": environment.device_name or (environment.cpu if device == "cpu" else None),
        "threads": environment.threads,
        "torch_version": environment.torch_version,
        "host_ms": gaps and float(np.nansum(gaps.gap_us) + gaps.tail_us) / 1000,
        "device_busy_ms": _busy_ms(step, step_ms),
        "moved_bytes": None if uncounted > _NOTABLE_SHARE or partly_read else tally.moved_bytes,
        "collective_bytes": sent if sent or is_sized or not collectives else None,
        "peak_memory_bytes": peak,
        "recorded_peak_memory_bytes": step.peak_memory_bytes,
        "memory_bytes_by_role": by_role,
        **{f"by_{kind}": list(each) for kind, each in tally.shares.items()},
        "outside_operators": outside,
        "by_rank": _by_rank(twin) if twin.ranks[1:] else [],
        "warnings": warnings,
    }


def _by_rank(twin: Twin) -> list[RankSummary]:
    alike: dict[Step, list[int]] = {}
    for rank in twin.ranks:
        alike.setdefault(rank.typical_step, []).append(rank.rank)
    peak_of = cache(lambda program: int(lifetimes(program).live_bytes(main_device(program)).max()))
    rows = []
    for done, (step, ranks) in enumerate(alike.items()):
        progress.report("summing up the ranks", done, len(alike))
        is_sized = has_shapes(step.program) and not why_memory_is_unknown(twin, step)
        peak = peak_of(step.program) if is_sized else None
        rows.append(RankSummary(ranks, twin.recorded_ms(step), *_compute_and_communication_ms(step), peak))
    return rows


def _compute_and_communication_ms(step: Step) -> tuple[float | None, float | None]:
    if len(kernels := step.kernels):
        times, communicates = (
            kernels.duration_us * step.device_shares(),
            kernels.kind == KernelKind.COMMUNICATION,
        )
    elif step.host is not None:
        times = np.nan_to_num(step.host.duration_us)
        communicates = step.program.of_each_op(lambda call: call.name.startswith("c10d::"))
    else:
        return None, None
    return float(times[~communicates].sum()) / 1000, float(times[communicates].sum()) / 1000


def _share_without_shapes(shares: list[Share]) -> float:
    total_ms = sum(each.time_ms or 0 for each in shares)
    return sum(each.time_ms or 0 for each in shares if not (each.flops or each.moved_bytes)) / (total_ms or 1)


def _is_partly_read(shares: list[Share]) -> bool:
    """A Triton kernel's arguments may be far larger than what it touches, as a table is in a lookup."""
    compiled = (each for each in shares if each.name.startswith("triton_") and each.time_ms)
    excess = sum(
        max((each.moved_bytes or 0) - (each.time_ms or 0) * _MOST_BYTES_PER_MS, 0) for each in compiled
    )
    return excess > _NOTABLE_SHARE * sum(each.moved_bytes or 0 for each in shares)


def _busy_ms(step: Step, step_ms: float | None) -> float | None:
    """A capture's kernels were timed under the profiler, which slows them, and its step without."""
    if not len(step.kernels) or (step.traced and not step.traced.is_complete):
        return None
    return min(step.kernels.busy_us / 1000, step_ms or np.inf)


def _memory_at_peak(program: Program, device: str) -> tuple[int, dict[str, int]]:
    lives = lifetimes(program)
    live = lives.live_bytes(device)
    peak = int(live.argmax())
    is_alive = (lives.born <= peak) & (peak <= lives.freed)
    is_left_over = (lives.born != NONE) & (peak <= lives.freed - lives.ops)
    copies = (is_alive.astype(np.int64) + is_left_over) * (lives.device == device)
    by_role: Counter[str] = Counter()
    for index in np.flatnonzero(copies).tolist():
        role = lives.role[index] or ("other_input" if lives.born[index] == NONE else "activation")
        by_role[role] += int(lives.nbytes[index] * copies[index])
    return int(live[peak]), dict(by_role.most_common())
