"""What a job needs of a GPU's memory and of the host's, for `estimate` and `plan`."""

from collections.abc import Iterator
from functools import partial

from torchtwin.reporters.document import Block, KeyFigure, Paragraph, Row, Section, Table, bar, figure
from torchtwin.reporters.wording import joined, share, size, with_band
from torchtwin.results import ClusterEstimateResult, EstimateResult
from torchtwin.results.estimate import PEAK_CAUSES, Bands, Batch, HostMemory, Memory, ModuleMemory, Peak


def memory_facts(result: EstimateResult | ClusterEstimateResult) -> dict[str, str | None]:
    if (memory := result.memory) is None:
        return {}
    outside = memory.context_bytes + memory.communication_bytes
    amounts = joined(
        f"{size(result.peak_memory_bytes)} of tensors",
        f"{size(result.reserved_memory_bytes)} with the allocator's slack"
        * bool(result.reserved_memory_bytes),
        f"{size(needed(memory))} with the context and buffers" * bool(outside),
    )
    return {
        "Memory": f"{amounts}: {headroom(memory)}",
        "Peak set by": peak_cause(result.peak, result.step_peak_memory_bytes, result.devices),
        "Largest batch": _batch(result.batch),
        "Host RAM": _host(result.host_memory, result.devices),
    }


def peak_cause(peak: Peak | None, step_bytes: int | None, devices: int) -> str | None:
    if peak is None:
        return None
    facts = [
        PEAK_CAUSES.get(peak.cause, peak.cause) + f", on rank {peak.rank}" * (devices > 1),
        f"the recorded step's own tensors come to {size(step_bytes)}" * (peak.cause != "step"),
        f"it grows by {size(peak.growth_bytes_per_step)} a step" * bool(peak.growth_bytes_per_step),
    ]
    return "; ".join(filter(None, facts))


def needed(memory: Memory) -> int:
    return memory.capacity_bytes - memory.headroom_bytes


def memory_figure(fits: bool | None, memory: Memory | None) -> KeyFigure:
    return KeyFigure(
        "Memory needed", size(needed(memory) if memory else None), "estimated", "bad" if fits is False else ""
    )


def verdict(fits: bool | None, memory: Memory | None, bands: Bands | None) -> str:
    """To follow a step's time, in a headline."""
    if memory is None or fits is False:
        return ""
    if fits is None:
        return ", but its memory grows and may not fit"
    is_narrow = bands and (bands.memory_high_bytes or 0) > memory.capacity_bytes
    return ", and it fits" + ", though by less than the error" * bool(is_narrow)


def shortfall(where: str, memory: Memory, bands: Bands | None, batch: Batch | None = None) -> str:
    """The headline of a job that does not fit."""
    ends = bands or Bands()
    amount = with_band(size(needed(memory)), ends.memory_low_bytes, ends.memory_high_bytes, size)
    remedy = f", and a batch of {batch.largest:,} would fit" if batch and batch.largest else ""
    return f"It does not fit on {where}: a GPU needs {amount} but has {size(memory.capacity_bytes)}{remedy}."


def headroom(memory: Memory) -> str:
    side = "free of" if memory.headroom_bytes >= 0 else "more than"
    return f"{size(abs(memory.headroom_bytes))} {side} {size(memory.capacity_bytes)}"


def _batch(batch: Batch | None) -> str | None:
    if batch is None or batch.recorded is None:
        return None
    if batch.largest is None:
        return f"unknown, as {batch.unknown_because}"
    largest = f"{batch.largest:,}" if batch.largest else "none fits"
    return f"{largest}; the recorded one is {batch.recorded:,}"


def _host(host: HostMemory | None, devices: int) -> str | None:
    if host is None:
        return None
    parts = joined(
        f"{size(host.tensor_bytes)} of large tensors" * bool(host.tensor_bytes),
        f"{size(host.workers_bytes)} in workers" * bool(host.workers_bytes),
    )
    return size(host.total_bytes) + " a rank" * (devices > 1) + f", with {parts}" * bool(parts)


def capacity(tensor_bytes: int | None, memory: Memory | None, where: str = "") -> Iterator[Section]:
    if memory is None or tensor_bytes is None:
        return
    rows = [("tensors", "teal", tensor_bytes), ("allocator's slack", "yellow", memory.allocator_slack_bytes)]
    blocks: list[Block] = []
    if parts := memory.parts:
        rows = [
            ("weights", "blue", parts.weights_bytes),
            ("copies of weights", "blue", parts.weight_copies_bytes),
            ("gradients", "purple", parts.gradients_bytes),
            ("optimizer", "green", parts.optimizer_bytes),
            ("activations", "teal", parts.activations_bytes),
            ("temporary buffers", "pink", parts.temporary_bytes),
            ("other tensors", "grey", parts.other_bytes),
            ("more outside the step", "grey", parts.beyond_step_bytes),
            ("libraries' workspaces", "yellow", parts.workspace_bytes),
            ("fragmentation", "yellow", parts.fragmentation_bytes),
        ]
        place = f" of `{parts.module}`" * bool(parts.module)
        blocks.append(Paragraph(f"The step is fullest in `{parts.op}`{place} ({parts.phase})."))
        if any(each.module for each in parts.activations_by_module):
            is_counted = any(each.modules > 1 for each in parts.activations_by_module)
            blocks.append(Table(parts.activations_by_module, partial(_module_row, is_counted), shown=5))
    rows += [
        ("NCCL's buffers", "orange", memory.communication_bytes),
        ("context", "grey", memory.context_bytes),
    ]
    total = sum(nbytes for _, _, nbytes in rows)

    def row(each: tuple[str, str, int]) -> Row:
        name, colour, nbytes = each
        return {
            "Part": name,
            "": bar(nbytes, colour),
            "Size": figure(nbytes, size),
            "Of the GPU": figure(nbytes / memory.capacity_bytes, share),
        }

    name, _, largest = max(rows, key=lambda each: each[2])
    why = f"The largest part is {name}, with {size(largest)} of the {size(total)} that are needed."
    rows = [each for each in rows if each[2]] + [("all that is needed", "grey", total)]
    blocks[:0] = [Paragraph(why, strong=True), Table(rows, row, shown=len(rows))]
    yield Section(f"Memory needed{where}", ["estimated"], blocks, f"On the fullest GPU: {headroom(memory)}.")


def _module_row(is_counted: bool, each: ModuleMemory) -> Row:
    return {
        "Activations of": each.module or "no module",
        "Class": each.type,
        "": bar(each.bytes, "teal"),
        "Modules": figure(each.modules) if is_counted else None,
        "Size": figure(each.bytes, size),
    }
