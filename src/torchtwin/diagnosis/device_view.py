"""What a recorded step's syncs and copies would cost on a GPU, and what removing some of them would save."""

import os
from dataclasses import replace

import numpy as np

from torchtwin.diagnosis.source.syntax import lines_of
from torchtwin.diagnosis.suspects import Suspect
from torchtwin.errors import TorchtwinError
from torchtwin.estimator.kernels.lowering_streams import crosses_host_link
from torchtwin.estimator.on_gpu import price_step
from torchtwin.estimator.timeline import WAKE_US, Action, simulate
from torchtwin.estimator.workload import workload_of
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results.diagnose import DeviceView
from torchtwin.twin.calls import Call
from torchtwin.twin.model import Twin
from torchtwin.twin.operators.arguments import stem

DEFAULT_TARGET = "a100-sxm4-80gb"


def gpu_named(name: str) -> Gpu:
    target = load_target(name)
    if not isinstance(target, Gpu):
        raise TorchtwinError(f"{name} is a CPU. Transfers are priced on a GPU, such as {DEFAULT_TARGET}.")
    return target


def charge(suspects: list[Suspect], twin: Twin, target: str | None, real_gpu: str | None) -> DeviceView:
    """Sets `device_ms`: how much shorter the step's timeline is without a suspect's waits and uploads."""
    gpu = gpu_named(target or catalog.board_called(real_gpu) or DEFAULT_TARGET)
    step = twin.ranks[0].typical_step
    priced, _, _ = price_step(twin, workload_of(twin, step), gpu, gpu.tuning.host_us)
    program, costs = step.program, priced.at(gpu.spec.clock_mhz).costs
    calls = program.table.column("call")
    uploads, downloads, hidden = (
        np.array([_traffic(call) for call in program.calls], bool).reshape(-1, 3)[calls].T
    )
    device_us = costs.time_us[priced.item] * priced.scale + costs.launches[priced.item] * priced.gap_us
    action = np.where(hidden, Action.HOST_WAITS_FOR_STREAM, priced.schedule.action)
    waits = action >= Action.HOST_WAITS_FOR_EVENT

    def step_us(freed: np.typing.NDArray[np.bool_], *, removed: bool) -> float:
        schedule = replace(priced.schedule, action=np.where(freed & waits, Action.LAUNCH, action))
        kept = ~(freed & removed)
        return simulate(schedule, priced.host_us * kept, device_us * kept).step_us

    whole_us = step_us(np.zeros(len(calls), bool), removed=False)
    sources = [(os.path.realpath(source.file), source.line) for source in program.sources]
    unclaimed = waits | uploads
    for suspect in (each for each in suspects if each.rule.device):
        nodes = [suspect.match.node, *suspect.match.also]
        lines = {(str(suspect.file.path), line) for node in nodes for line in lines_of(node)}
        here = np.isin(
            program.table.column("source"), [n for n, source in enumerate(sources) if source in lines]
        )
        is_upload = suspect.rule.name == "blocking-upload"
        own = here & unclaimed & (uploads | hidden if suspect.rule.device == "uploads" or is_upload else True)
        if is_upload:  # Several may share a line, and each copy still has to be made.
            rivals = sum(
                each.rule is suspect.rule and (each.file, each.line) == (suspect.file, suspect.line)
                for each in suspects
            )
        else:
            rivals, unclaimed = 1, unclaimed & ~own
        if own.any():
            suspect.device_ms = max(whole_us - step_us(own, removed=not is_upload), 0) / rivals / 1000
    transfers_us = float(device_us[uploads | downloads].sum()) + WAKE_US * int(waits.sum())
    syncs, up, down = (int(mask.sum()) for mask in (waits, uploads, downloads))
    return DeviceView(gpu.name, "estimated", syncs, up, down, transfers_us / 1000, whole_us / 1000)


def _traffic(call: Call) -> tuple[bool, bool, bool]:
    """Whether it uploads; downloads; and waits inside, to upload an index or to size a mask's result."""
    tensors = call.input_tensors
    if crosses_host_link(call):
        source = tensors[-1 if stem(call) == "copy" else 0]
        return source.device == "cpu", source.device != "cpu", False
    if not tensors or tensors[0].device == "cpu":
        return False, False, False
    indexes = stem(call) in ("index", "index_put", "_index_put_impl")
    from_host = indexes and any(spec.device == "cpu" and spec.shape for spec in tensors[1:])
    masked = stem(call) == "index" and any(spec.dtype == "bool" for spec in tensors[1:])
    return from_host, stem(call) == "_local_scalar_dense", from_host or masked
